//! Ranges of one blob in an OCI registry.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_api::template::RegistryCredentials;
use bytes::Bytes;
use docker_credential::DockerCredential;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::header::{CONTENT_RANGE, HeaderName, LOCATION, RANGE, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::Error;
use crate::error::root_cause;
use crate::location::{hash_of, is_loopback, is_plain_path};

const MOST_STEPS: usize = 8;
const LONGEST_TOKEN_REPLY: usize = 1 << 20;
const LONGEST_RETRY_AFTER: u64 = 30;

/// Made on first use: one that follows the proxy settings, and one for loopback that does not.
#[derive(Default)]
pub struct Clients([OnceCell<Client>; 2]);

enum Login {
    Anonymous,
    Basic(RegistryCredentials),
    Bearer(String),
}

impl Login {
    fn apply(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Anonymous => request,
            Self::Basic(credentials) => request.basic_auth(&credentials.username, Some(&credentials.password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

pub struct RegistryBlob {
    clients: Arc<Clients>,
    repository: String,
    digest: String,
    url: Url,
    credentials: Option<RegistryCredentials>,
    /// Locked while it is renewed, so that parallel requests log in once.
    login: tokio::sync::Mutex<Arc<Login>>,
    /// Where the registry last sent us, which is used until it fails.
    redirect: Mutex<Option<Url>>,
    /// When the registry's rate limit ends.
    limited_until: Mutex<Option<Instant>>,
}

impl RegistryBlob {
    pub fn new(
        clients: Arc<Clients>,
        repository: &str,
        digest: &str,
        credentials: Option<RegistryCredentials>,
    ) -> Result<Self, Error> {
        hash_of(digest)?;
        let url = repository.split_once('/').filter(|_| is_plain_path(repository)).and_then(|(host, path)| {
            let host = if host == "docker.io" { "index.docker.io" } else { host };
            let url = |scheme| Url::parse(&format!("{scheme}://{host}/v2/{path}/blobs/{digest}")).ok();
            url("http").filter(is_loopback).or_else(|| url("https"))
        });
        Ok(Self {
            clients,
            repository: repository.to_owned(),
            digest: digest.to_owned(),
            url: url.ok_or_else(|| Error::Invalid(format!("{repository:?} is not a repository; write host/path")))?,
            credentials,
            login: Arc::new(Login::Anonymous).into(),
            redirect: Mutex::default(),
            limited_until: Mutex::default(),
        })
    }

    pub fn place(&self) -> String {
        format!("the registry {}", self.repository)
    }

    /// Starts reading `range` of the `size` bytes. Gives the reply, and how much of it comes before the range.
    pub async fn read(
        &self,
        size: u64,
        range: Range<u64>,
    ) -> Result<(u64, BoxStream<'static, Result<Bytes, Error>>), Error> {
        if self.limited_until.lock().is_some_and(|end| Instant::now() < end) {
            return Err(self.refusal(StatusCode::TOO_MANY_REQUESTS));
        }
        let span = format!("{}-{}", range.start, range.end - 1);
        let reply = self.follow(&span).await?;
        let stated = header(&reply, CONTENT_RANGE).and_then(|value| value.strip_prefix("bytes ")?.split_once('/'));
        let skip = match reply.status() {
            StatusCode::PARTIAL_CONTENT if stated.is_some_and(|stated| stated.0 == span) => 0,
            StatusCode::OK if reply.content_length().is_none_or(|length| length == size) => range.start,
            _ => return Err(unavailable(&self.place(), "it sent other bytes than were asked for")),
        };
        let place = self.place();
        Ok((skip, reply.bytes_stream().map_err(move |error| unavailable(&place, &root_cause(&error))).boxed()))
    }

    /// Asks for `span`, logging in and following redirects until the reply is a success.
    async fn follow(&self, span: &str) -> Result<Response, Error> {
        let mut remembered = self.redirect.lock().clone();
        let mut url = remembered.clone().unwrap_or_else(|| self.url.clone());
        let mut logged_in = false;
        for _ in 0..MOST_STEPS {
            let ours = url.origin() == self.url.origin();
            let login = if ours { self.login.lock().await.clone() } else { Arc::new(Login::Anonymous) };
            let request = login.apply(self.get(&url).await?).header(RANGE, format!("bytes={span}"));
            // A guard, because a request that stays silent is dropped.
            let forget = Forget(remembered.is_some().then_some(&self.redirect));
            let reply = request.send().await.map_err(|error| self.unreachable(&error))?;
            let status = reply.status();
            if status.is_success() {
                std::mem::forget(forget);
                *self.redirect.lock() = (url != self.url).then_some(url);
                return Ok(reply);
            } else if status == StatusCode::TOO_MANY_REQUESTS {
                let seconds = header(&reply, RETRY_AFTER).and_then(|value| value.parse().ok()).unwrap_or(0);
                *self.limited_until.lock() =
                    Some(Instant::now() + Duration::from_secs(LONGEST_RETRY_AFTER.min(seconds)));
                return Err(self.refusal(status));
            } else if remembered.take().is_some() {
                url = self.url.clone();
            } else if let Some(target) = header(&reply, LOCATION).filter(|_| status.is_redirection()) {
                url = self.onward(&url, target)?;
            } else if !ours {
                return Err(unavailable(&self.place(), &format!("its storage answered with HTTP status {status}")));
            } else if status == StatusCode::UNAUTHORIZED && !logged_in {
                let mut current = self.login.lock().await;
                if Arc::ptr_eq(&current, &login) {
                    *current = Arc::new(self.log_in(header(&reply, WWW_AUTHENTICATE).unwrap_or_default()).await?);
                    logged_in = true;
                }
            } else {
                return Err(self.refusal(status));
            }
        }
        Err(unavailable(&self.place(), "it redirects too often"))
    }

    async fn log_in(&self, challenge: &str) -> Result<Login, Error> {
        let basic = self.credentials().await.map_or(Login::Anonymous, Login::Basic);
        let (scheme, parameters) = challenge.split_once(' ').unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("bearer") {
            return Ok(basic);
        }
        let realm = parameter(parameters, "realm").ok_or_else(|| self.refusal(StatusCode::UNAUTHORIZED))?;
        let path = self.repository.split_once('/').unwrap_or_default().1;
        let scope = format!("repository:{path}:pull");
        let query = [("scope", Some(&*scope)), ("service", parameter(parameters, "service"))];
        let request = basic.apply(self.get(&self.onward(&self.url, realm)?).await?).query(&query);
        let mut reply = request.send().await.map_err(|error| self.unreachable(&error))?;
        if !reply.status().is_success() {
            return Err(self.refusal(reply.status()));
        }
        let mut body = Vec::new();
        while body.len() < LONGEST_TOKEN_REPLY
            && let Some(piece) = reply.chunk().await.map_err(|error| self.unreachable(&error))?
        {
            body.extend_from_slice(&piece);
        }
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let token = serde_json::from_slice(&body).ok().and_then(|grant: Grant| grant.token.or(grant.access_token));
        token.map(Login::Bearer).ok_or_else(|| unavailable(&self.place(), "its login service gave no token"))
    }

    /// Those that were given, or else those that Docker or Podman keeps.
    async fn credentials(&self) -> Option<RegistryCredentials> {
        if self.credentials.is_some() {
            return self.credentials.clone();
        }
        let server = match self.url.authority() {
            "index.docker.io" => "https://index.docker.io/v1/".to_owned(),
            host => host.to_owned(),
        };
        let stored = tokio::task::spawn_blocking(move || {
            docker_credential::get_credential(&server).or_else(|_| docker_credential::get_podman_credential(&server))
        });
        let DockerCredential::UsernamePassword(username, password) = stored.await.ok()?.ok()? else { return None };
        Some(RegistryCredentials { username, password })
    }

    /// Resolves an address that the registry named. A registry with TLS may not send us anywhere without.
    fn onward(&self, from: &Url, target: &str) -> Result<Url, Error> {
        let url = from.join(target).ok().filter(|url| ["https", self.url.scheme()].contains(&url.scheme()));
        url.ok_or_else(|| Error::Denied(format!("{} refers to an address without TLS; repair it", self.place())))
    }

    async fn get(&self, url: &Url) -> Result<RequestBuilder, Error> {
        let loopback = is_loopback(url);
        let client = self.clients.0[usize::from(loopback)].get_or_try_init(|| async {
            let builder = Client::builder().user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")));
            let builder = builder.redirect(reqwest::redirect::Policy::none());
            if loopback { builder.no_proxy() } else { builder }.build()
        });
        Ok(client.await.map_err(|error| self.unreachable(&error))?.get(url.clone()))
    }

    fn refusal(&self, status: StatusCode) -> Error {
        match status.as_u16() {
            401 | 403 => Error::Denied(format!(
                "{} denied access; give valid credentials, or run `docker login` as the server's user",
                self.place()
            )),
            404 => Error::Missing { digest: self.digest.clone(), place: self.place() },
            416 => Error::Damaged("it is shorter than its manifest says".into()),
            429 => Error::Unavailable(format!("{} limits our rate; log in, or try again later", self.place())),
            _ => unavailable(&self.place(), &format!("it answered with HTTP status {status}")),
        }
    }

    fn unreachable(&self, error: &reqwest::Error) -> Error {
        unavailable(&self.place(), &root_cause(error))
    }
}

/// Drops the remembered redirect, if given one.
struct Forget<'a>(Option<&'a Mutex<Option<Url>>>);

impl Drop for Forget<'_> {
    fn drop(&mut self) {
        if let Some(redirect) = self.0 {
            *redirect.lock() = None;
        }
    }
}

fn unavailable(place: &str, cause: &str) -> Error {
    Error::Unavailable(format!("cannot read from {place}: {cause}; check it and the network, then try again"))
}

fn header(reply: &Response, name: HeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}

/// A value from `name="value",other=value`.
fn parameter<'a>(mut parameters: &'a str, name: &str) -> Option<&'a str> {
    loop {
        let (key, rest) = parameters.split_once('=')?;
        let (value, rest) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => rest.split_once(',').unwrap_or((rest, "")),
        };
        if key.trim_matches([',', ' ']).eq_ignore_ascii_case(name) {
            return Some(value);
        }
        parameters = rest;
    }
}
