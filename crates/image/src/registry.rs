//! The manifests and blobs of one repository. Each call here is one attempt.

use std::time::Duration;

use aenv_api::template::RegistryCredentials;
use aenv_registry::{Access, Backoff, Client, Repository, Request};
use bytes::Bytes;
use reqwest::header::{ACCEPT, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderName, LINK, LOCATION, RANGE};
use reqwest::{Body, Method, Response, StatusCode, Url};
use tokio::sync::watch;

use crate::name::Reference;
use crate::{Error, ErrorKind, digest, manifest};

/// Bounds the wait for a reply, and silence within it. A cache may have to fetch what it is asked for.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// Bounds silence within an upload, and after it, when a registry may read the whole blob again.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");
const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone)]
pub struct Registry {
    /// The image's name in this registry.
    pub reference: Reference,
    /// The login that a client gave for it.
    pub given: Option<RegistryCredentials>,
    repository: Repository,
}

impl Registry {
    pub fn new(
        client: &Client,
        reference: Reference,
        given: Option<RegistryCredentials>,
        access: Access,
    ) -> Result<Self, Error> {
        reference.digest().map(digest::validate).transpose()?;
        let repository = client.repository(&repository_of(&reference), access, given.clone())?;
        Ok(Self { reference, given, repository })
    }

    /// The host to dial, and the path under `/v2/`.
    pub fn repository(&self) -> String {
        repository_of(&self.reference)
    }

    pub fn login(&self) -> Option<RegistryCredentials> {
        self.repository.login()
    }

    /// The digest that the name stands for, unless the registry will not say without sending the manifest. Registries do
    /// not count this as a pull.
    pub async fn current_digest(&self) -> Result<Option<String>, Error> {
        let request = self.manifest_request(Method::HEAD, self.reference.digest());
        let reply = match in_time(self.repository.send(&request)).await? {
            Err(error) if matches!(error.status(), Some(400 | 405 | 501)) => return Ok(None),
            reply => reply?,
        };
        let stated = self.reference.digest().or(header(&reply, CONTENT_DIGEST));
        Ok(stated.filter(|stated| digest::validate(stated).is_ok()).map(str::to_owned))
    }

    /// The manifest or index with this digest, or else the one under the reference's tag.
    pub async fn manifest(&self, wanted: Option<&str>) -> Result<Vec<u8>, Error> {
        wanted.map(digest::validate).transpose()?;
        let mut reply = self.send(&self.manifest_request(Method::GET, wanted)).await?;
        let body = document(&mut reply).await?;
        let stated = header(&reply, CONTENT_DIGEST).filter(|stated| stated.starts_with("sha256:"));
        if let Some(expected) = wanted.or(stated) {
            digest::verify("the manifest's digest", expected, &digest::of(&body))?;
        }
        Ok(body)
    }

    /// Another tag of the same repository.
    pub fn with_tag(&self, tag: &str) -> Self {
        let (registry, repository) = (self.reference.registry(), self.reference.repository());
        Self { reference: Reference::with_tag(registry.into(), repository.into(), tag.into()), ..self.clone() }
    }

    /// The first page of the list of a manifest's referrers.
    pub fn referrers_url(&self, subject: &str) -> Result<Url, Error> {
        digest::validate(subject)?;
        Ok(self.repository.url(&format!("referrers/{subject}")))
    }

    /// A page of referrers, and the address of any next one in this registry. Nothing if it has no such API.
    pub async fn referrers(&self, page: Url) -> Result<Option<(Vec<u8>, Option<Url>)>, Error> {
        let origin = page.origin();
        let request = Request::new(Method::GET, page).header(ACCEPT, INDEX_TYPE);
        let mut reply = match in_time(self.repository.send(&request)).await? {
            Err(error) if matches!(error.status(), Some(400 | 404 | 405 | 501)) => return Ok(None),
            reply => reply?,
        };
        let next = header(&reply, LINK).and_then(next_link).and_then(|target| reply.url().join(target).ok());
        Ok(Some((document(&mut reply).await?, next.filter(|next| next.origin() == origin))))
    }

    fn manifest_request(&self, method: Method, digest: Option<&str>) -> Request {
        let name = digest.or(self.reference.tag()).unwrap_or("latest");
        Request::new(method, self.repository.url(&format!("manifests/{name}"))).header(ACCEPT, MANIFEST_TYPES)
    }

    /// Asks for a blob from `offset` on. Also returns the offset at which the reply starts, which may be lower.
    ///
    /// It asks by digest alone, so a manifest's foreign `urls` are never followed.
    pub async fn blob(&self, digest: &str, offset: u64) -> Result<(Response, u64), Error> {
        let mut request = Request::new(Method::GET, self.repository.url(&format!("blobs/{digest}")));
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        let reply = match in_time(self.repository.send(&request)).await? {
            Err(error) if error.status() == Some(416) => {
                return Err(Error::damaged("a blob is shorter than its manifest states"));
            }
            reply => reply?,
        };
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            return Ok((reply, 0));
        }
        let start = header(&reply, CONTENT_RANGE).and_then(|range| range.strip_prefix("bytes ")?.split_once('-'));
        match start.and_then(|(start, _)| start.parse().ok()) {
            Some(start) if start <= offset => Ok((reply, start)),
            _ => Err(Error::unreachable("it sent other bytes than were asked for")),
        }
    }

    /// Uploads a blob unless the registry has it. `body` makes a body that tells the given sender of each piece.
    pub async fn put_blob(
        &self,
        digest: &str,
        size: u64,
        body: impl Fn(watch::Sender<()>) -> Body + Send + Sync + 'static,
    ) -> Result<(), Error> {
        match self.send(&Request::new(Method::HEAD, self.repository.url(&format!("blobs/{digest}")))).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return found.map(drop),
        }
        let start = Request::new(Method::POST, self.repository.url("blobs/uploads/")).header(CONTENT_LENGTH, "0");
        let started = self.send(&start).await?;
        let target = header(&started, LOCATION).ok_or_else(|| Error::unreachable("it named no place to upload to"))?;
        let mut url = self.repository.resolve(&started, target)?;
        url.query_pairs_mut().append_pair("digest", digest);

        let (sending, mut sent) = watch::channel(());
        // In one piece, since not every registry takes a blob in chunks.
        let request = Request::new(Method::PUT, url)
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, size.to_string())
            .body(move || body(sending.clone()));
        let mut upload = std::pin::pin!(self.repository.send(&request));
        loop {
            tokio::select! {
                biased;
                // Each piece starts the time limit anew.
                Ok(()) = sent.changed() => {}
                result = &mut upload => return Ok(result.map(drop)?),
                () = tokio::time::sleep(UPLOAD_TIMEOUT) => return Err(Error::unreachable("it did not answer")),
            }
        }
    }

    /// Stores a manifest under the reference's tag.
    pub async fn put_manifest(&self, manifest: Bytes, media_type: &'static str) -> Result<(), Error> {
        let request = self.manifest_request(Method::PUT, None).header(CONTENT_TYPE, media_type);
        self.send(&request.body(move || manifest.clone().into())).await.map(drop)
    }

    async fn send(&self, request: &Request) -> Result<Response, Error> {
        Ok(in_time(self.repository.send(request)).await??)
    }
}

pub async fn next_piece(reply: &mut Response) -> Result<Option<Bytes>, Error> {
    Ok(in_time(reply.chunk()).await?.map_err(|error| aenv_registry::Error::of_connection("the registry", &error))?)
}

async fn document(reply: &mut Response) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while let Some(piece) = next_piece(reply).await? {
        body.extend_from_slice(&piece);
        manifest::check_size(body.len() as u64)?;
    }
    Ok(body)
}

/// The target in a header such as `</v2/a?last=b>; rel="next"`.
fn next_link(header: &str) -> Option<&str> {
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"))?;
    Some(target)
}

/// Repeats work that failed because a registry could not serve it, briefly, since a client is waiting.
pub async fn with_retries<T, F>(mut attempt: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let mut backoff = Backoff::new(3, Duration::from_secs(20));
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unreachable && backoff.wait(error.retry_after()).await => {}
            result => return result,
        }
    }
}

fn repository_of(reference: &Reference) -> String {
    format!("{}/{}", reference.resolve_registry(), reference.repository())
}

async fn in_time<T>(step: impl Future<Output = T>) -> Result<T, Error> {
    tokio::time::timeout(READ_TIMEOUT, step).await.map_err(|_| Error::unreachable("it did not answer"))
}

fn header(reply: &Response, name: HeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}
