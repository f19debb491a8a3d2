//! Requests to one repository, with one login.
//!
//! A request goes out with whatever authorization the session has. If the registry refuses it, the session logs in with
//! each of its logins in turn, until the registry accepts one or none is left. Only the registry's own origin, and the
//! token service that it names, ever see a login or a token.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::template::{AwsKeys, RegistryCredentials};
use parking_lot::Mutex;
use reqwest::{
    Body, Method, RequestBuilder, Response, StatusCode, Url,
    header::{AUTHORIZATION, HeaderName, HeaderValue},
};

use crate::{
    Error, ErrorKind,
    client::Registry,
    ecr,
    login::{self, Challenge},
};

const MOST_STEPS: usize = 12;
/// How long pulls and pushes use a token, and how long the host's login is used to get new ones. This bounds how long a
/// login that has been withdrawn keeps working, and how long a new `docker login` goes unnoticed.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// What is done with a repository.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    Pull,
    /// Like `Pull`, but the host's login is tried if the given one is refused. It is for layers that are read long after
    /// their image was pulled, when the login of that time may have expired.
    LazyPull,
    Push,
}

/// A request that can be sent more than once.
pub struct Request {
    method: Method,
    url: Url,
    headers: Vec<(HeaderName, String)>,
    body: Option<Box<dyn Fn() -> Body + Send + Sync>>,
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), body: None }
    }

    pub fn header(mut self, name: HeaderName, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// `body` is called each time that the request is sent.
    pub fn body(self, body: impl Fn() -> Body + Send + Sync + 'static) -> Self {
        Self { body: Some(Box::new(body)), ..self }
    }

    fn prepare(&self, mut builder: RequestBuilder, authorization: Option<&HeaderValue>) -> RequestBuilder {
        for (name, value) in &self.headers {
            builder = builder.header(name, value);
        }
        if let Some(authorization) = authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        match &self.body {
            Some(body) => builder.body(body()),
            None => builder,
        }
    }
}

/// What all users of one repository with one login share.
pub struct Session {
    scope: String,
    access: Access,
    given: Option<RegistryCredentials>,
    grant: Mutex<Arc<Grant>>,
    /// Held during a login, so that parallel requests log in once.
    logging_in: tokio::sync::Mutex<()>,
}

/// The outcome of a session's latest login.
struct Grant {
    made_at: Instant,
    challenge: Option<Challenge>,
    login: Option<RegistryCredentials>,
    authorization: Option<HeaderValue>,
}

#[derive(Clone, Copy)]
enum Candidate {
    Given,
    /// The host's login, as it was read at this time or later.
    Host(Instant),
}

/// How far one request has come through its session's logins.
struct Attempts {
    candidates: std::vec::IntoIter<Candidate>,
    tried: Vec<Option<(String, String)>>,
    /// Whether it has used a grant that another request obtained meanwhile.
    has_borrowed: bool,
    /// A better explanation than that the registry denied access.
    failure: Option<Error>,
    /// Whether the latest login could not be found, or was refused by the token service.
    is_login_at_fault: bool,
}

impl Session {
    pub fn new(path: &str, access: Access, given: Option<RegistryCredentials>) -> Self {
        let actions = if access == Access::Push { "pull,push" } else { "pull" };
        let grant = Grant { made_at: Instant::now(), challenge: None, login: None, authorization: None };
        let scope = format!("repository:{path}:{actions}");
        Self { scope, access, given, grant: Mutex::new(Arc::new(grant)), logging_in: tokio::sync::Mutex::default() }
    }

    /// A sandbox's reads must not depend on the token service, or on a helper, while the registry takes what they have.
    fn may_use(&self, grant: &Grant) -> bool {
        self.access == Access::LazyPull || grant.made_at.elapsed() < KEPT_FOR
    }

    fn attempts(&self) -> Attempts {
        let now = Instant::now();
        let mut candidates = Vec::new();
        if self.given.is_some() {
            candidates.push(Candidate::Given);
        }
        if self.given.is_none() || self.access == Access::LazyPull {
            candidates.push(Candidate::Host(now.checked_sub(KEPT_FOR).unwrap_or(now)));
            candidates.push(Candidate::Host(now));
        }
        Attempts {
            candidates: candidates.into_iter(),
            tried: Vec::new(),
            has_borrowed: false,
            failure: None,
            is_login_at_fault: false,
        }
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Repository {
    /// `scheme://host/v2/path/`.
    base: Url,
    registry: Arc<Registry>,
    session: Arc<Session>,
}

impl Repository {
    pub(crate) fn new(base: Url, registry: Arc<Registry>, session: Arc<Session>) -> Self {
        Self { base, registry, session }
    }

    /// The address of a path such as `manifests/latest`.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path()));
        url
    }

    /// Resolves an address that `reply` names, and refuses one that would give up TLS.
    pub fn resolve(&self, reply: &Response, target: &str) -> Result<Url, Error> {
        login::onward(&self.base, reply.url(), target)
    }

    /// The login with which the registry was last answered, or else the given one.
    pub fn login(&self) -> Option<RegistryCredentials> {
        self.session.grant.lock().login.clone().or_else(|| self.session.given.clone())
    }

    /// Logs in and follows redirects until the reply is a success. The caller bounds the time.
    pub async fn send(&self, request: &Request) -> Result<Response, Error> {
        let mut attempts = self.session.attempts();
        let mut url = request.url.clone();
        for _ in 0..MOST_STEPS {
            let is_registry = url.origin() == self.base.origin();
            let server = if is_registry { "the registry" } else { "the registry's storage" };
            let grant = self.session.grant.lock().clone();
            let authorization = grant.authorization.as_ref().filter(|_| is_registry && self.session.may_use(&grant));
            let prepare = |builder| request.prepare(builder, authorization);
            let reply = self.registry.exchange(server, request.method.clone(), &url, prepare).await?;
            let status = reply.status();
            if status.is_success() {
                return Ok(reply);
            }
            if let Some(target) = login::redirect(&reply) {
                // A pull checks a whole blob's digest before it is used, and no login leaves the registry's origin.
                let needs_no_tls = self.session.access == Access::Pull && request.url.path().contains("/blobs/sha256:");
                let plain = reply.url().join(target).ok().filter(|url| needs_no_tls && url.scheme() == "http");
                url = plain.map_or_else(|| self.resolve(&reply, target), Ok)?;
                continue;
            }
            if !is_registry {
                // Storage that lacks a blob may be behind, or the signed address may have expired. But a registry that
                // sends requests for manifests elsewhere leaves it to that server to say which exist.
                let is_missing = status == StatusCode::NOT_FOUND && request.url.path().contains("/manifests/");
                return Err(if is_missing { Error::not_found() } else { Error::of_outage(server, &reply) });
            }
            let refusal = Error::of_refusal(&reply);
            let challenge = match (status.as_u16(), Challenge::of(&reply)) {
                (401 | 403, Some(challenge)) => Some(challenge),
                // Amazon ECR answers an expired login with 403 and no challenge.
                (401 | 403, None) if grant.challenge.is_some() => grant.challenge.clone(),
                // Some registries hide their repositories from strangers, and challenge them only at the top.
                (401 | 403 | 404, _) if authorization.is_none() => self.top_challenge().await?,
                _ => None,
            };
            drop(reply);
            let Some(challenge) = challenge else { return Err(refusal) };
            // Without tokens, a denial is of the login and says nothing of the repository.
            let may_be_absent = refusal.may_be_absent() || matches!(challenge, Challenge::Bearer { .. });
            if !self.log_in(&grant, challenge, &mut attempts).await? {
                return Err(attempts
                    .failure
                    .unwrap_or(refusal)
                    .with_absence(may_be_absent && !attempts.is_login_at_fault));
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "the registry redirects too often; repair it"))
    }

    async fn top_challenge(&self) -> Result<Option<Challenge>, Error> {
        let mut top = self.base.clone();
        top.set_path("/v2/");
        let reply = self.registry.exchange("the registry", Method::GET, &top, |request| request).await?;
        if reply.status() == StatusCode::TOO_MANY_REQUESTS || reply.status().is_server_error() {
            return Err(Error::of_outage("the registry", &reply));
        }
        Ok(Challenge::of(&reply).filter(|_| reply.status() == StatusCode::UNAUTHORIZED))
    }

    /// Replaces the grant that was `refused`. Returns false if there is no login left to try.
    async fn log_in(&self, refused: &Arc<Grant>, challenge: Challenge, attempts: &mut Attempts) -> Result<bool, Error> {
        let _logging_in = self.session.logging_in.lock().await;
        let current = self.session.grant.lock().clone();
        // Only once, or requests that are all refused would keep trying each other's grants.
        if !Arc::ptr_eq(&current, refused) && !std::mem::replace(&mut attempts.has_borrowed, true) {
            return Ok(true);
        }
        for candidate in attempts.candidates.by_ref() {
            let found = self.find_login(candidate).await;
            attempts.is_login_at_fault |= found.is_err();
            let login = match found {
                Ok(login) => {
                    // What kept an earlier login from being found no longer explains anything.
                    attempts.failure.take_if(|_| login.is_some());
                    login
                }
                // A public image needs none.
                Err(error) if matches!(candidate, Candidate::Host(_)) => {
                    attempts.failure = Some(error);
                    None
                }
                Err(error) if error.kind() == ErrorKind::Denied => {
                    attempts.failure = Some(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            let identity = login.clone().map(|login| (login.username, login.password));
            if attempts.tried.contains(&identity) {
                continue;
            }
            attempts.tried.push(identity);
            match challenge.answer(&self.registry, &self.base, &self.session.scope, login.as_ref()).await {
                Ok(None) => {}
                Ok(authorization) => {
                    attempts.is_login_at_fault &= login.is_none();
                    let grant = Grant { made_at: Instant::now(), challenge: Some(challenge), login, authorization };
                    *self.session.grant.lock() = Arc::new(grant);
                    return Ok(true);
                }
                Err(error) if error.kind() == ErrorKind::Denied => {
                    attempts.is_login_at_fault |= login.is_some();
                    attempts.failure.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    async fn find_login(&self, candidate: Candidate) -> Result<Option<RegistryCredentials>, Error> {
        match candidate {
            Candidate::Host(since) => self.registry.host_login(since).await,
            Candidate::Given => match self.session.given.as_ref().and_then(AwsKeys::in_login) {
                Some(keys) => ecr::exchange(&self.registry, keys).await.map(Some),
                None => Ok(self.session.given.clone()),
            },
        }
    }
}
