//! One repository of an OCI or Docker registry.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use aenv_api::template::RegistryCredentials;
use bytes::Bytes;
use docker_credential::DockerCredential;
use futures::{Stream, StreamExt, TryStreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::HeaderValue;

use crate::source::Blob;
use crate::{Error, ErrorKind, digest, manifest};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Bounds silence within a blob, and the whole of any other exchange.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// Bounds silence within an upload, and after it, when a registry may read the whole blob again.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
const USER_AGENT: &str = concat!("aenv/", env!("CARGO_PKG_VERSION"));
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub fn parse_reference(text: &str) -> Result<Reference, Error> {
    text.parse().map_err(|error| {
        Error::invalid(format!(
            "{text:?} is not an image name ({error}); write it in lower case as [registry/]name[:tag][@digest]"
        ))
    })
}

pub struct Registry {
    reference: Reference,
    /// Logs in, renews tokens reads blobs, and uploads.
    client: Client,
    /// Reads manifests, which `client` would buffer whatever their size.
    http: reqwest::Client,
    login: RegistryAuth,
    pub credentials: Option<RegistryCredentials>,
}

impl Registry {
    pub async fn connect(
        reference: Reference,
        credentials: Option<RegistryCredentials>,
        operation: RegistryOperation,
    ) -> Result<Self, Error> {
        // Credential helpers are programs, and certificates are read from disk.
        let task = tokio::task::spawn_blocking(move || Self::new(reference, credentials, operation));
        let Ok(Ok(registry)) = tokio::time::timeout(READ_TIMEOUT, task).await else {
            return Err(Error::internal("Docker's credential helper did not answer; repair it, or give credentials"));
        };
        let mut registry = registry?;
        let login = registry.client.auth(&registry.reference, &registry.login, operation);
        if let Some(token) = in_time(login).await? {
            registry.login = RegistryAuth::Bearer(token);
        }
        Ok(registry)
    }

    fn new(
        reference: Reference,
        credentials: Option<RegistryCredentials>,
        operation: RegistryOperation,
    ) -> Result<Self, Error> {
        let host = reference.resolve_registry();
        let credentials = credentials.or_else(|| stored_login(host));
        let login = match credentials.clone() {
            Some(known) => RegistryAuth::Basic(known.username, known.password),
            None => RegistryAuth::Anonymous,
        };
        let mut config = ClientConfig {
            connect_timeout: Some(CONNECT_TIMEOUT),
            // The time that an upload takes would count as silence.
            read_timeout: (operation == RegistryOperation::Pull).then_some(READ_TIMEOUT),
            // Not every registry takes a blob in chunks.
            use_monolithic_push: true,
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        };
        let mut http =
            reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(READ_TIMEOUT).user_agent(USER_AGENT);
        if is_loopback(host) {
            config.protocol = ClientProtocol::Http;
            // Naming a proxy and exempting everything is the only way to make this client ignore `HTTP_PROXY`.
            config.http_proxy = Some(format!("http://{host}"));
            config.no_proxy = Some("*,0.0.0.0/0,::/0".to_owned());
            http = http.no_proxy();
        }
        let failed = |error: &dyn std::error::Error| {
            let cause = root_cause(error);
            Error::internal(format!("cannot make an HTTP client: {cause}; check that ca-certificates is installed"))
        };
        let client = Client::try_from(config).map_err(|error| failed(&error))?;
        Ok(Self { reference, client, http: http.build().map_err(|error| failed(&error))?, login, credentials })
    }

    /// The host to dial, and the path under `/v2/`.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.reference.resolve_registry(), self.reference.repository())
    }

    /// The manifest or index with this digest, or else the one under the reference's tag.
    pub async fn manifest(&self, wanted: Option<&str>) -> Result<Vec<u8>, Error> {
        wanted.map(digest::validate).transpose()?;
        let host = self.reference.resolve_registry();
        let scheme = if is_loopback(host) { "http" } else { "https" };
        let name = wanted.or(self.reference.tag()).unwrap_or("latest");
        let url = format!("{scheme}://{host}/v2/{}/manifests/{name}", self.reference.repository());
        let request = self.http.get(url).header(reqwest::header::ACCEPT, MANIFEST_TYPES);
        let request = match &self.login {
            RegistryAuth::Anonymous => request,
            RegistryAuth::Basic(username, password) => request.basic_auth(username, Some(password)),
            RegistryAuth::Bearer(token) => request.bearer_auth(token),
        };
        let mut response = request.send().await.map_err(|error| unreachable(&error))?;
        if !response.status().is_success() {
            return Err(refusal(response.status().as_u16()));
        }
        let mut body = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(|error| unreachable(&error))? {
            body.extend_from_slice(&piece);
            manifest::check_size(body.len() as u64)?;
        }
        let stated = response.headers().get("docker-content-digest").and_then(|value| value.to_str().ok());
        if let Some(expected) = wanted.or(stated.filter(|stated| stated.starts_with("sha256:"))) {
            digest::verify("the manifest's digest", expected, &digest::of(&body))?;
        }
        Ok(body)
    }

    /// Asks by digest alone, so a manifest's foreign `urls` are never followed.
    pub async fn blob(&self, digest: &str) -> Result<Blob, Error> {
        let blob = in_time(self.client.pull_blob_stream(&self.reference, digest)).await?;
        let blob = blob.stream.map_err(|error| match error.get_ref().and_then(|it| it.downcast_ref::<DigestError>()) {
            Some(mismatch) => Error::damaged(format!("a blob's digest does not match ({mismatch})")),
            None => unreachable(&error),
        });
        Ok(blob.boxed())
    }

    pub async fn has_blob(&self, digest: &str) -> Result<bool, Error> {
        in_time(self.client.blob_exists(&self.reference, digest)).await
    }

    pub async fn put_blob(
        &self,
        digest: &str,
        size: u64,
        pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), Error> {
        let (sending, mut sent) = tokio::sync::watch::channel(());
        let watched = pieces.inspect_ok(move |_| sending.send_replace(()));
        let mut upload =
            std::pin::pin!(self.client.push_blob_stream(&self.reference, watched.err_into(), digest, Some(size)));
        loop {
            tokio::select! {
                biased;
                // Each piece starts the time limit anew.
                Ok(()) = sent.changed() => {}
                result = &mut upload => return result.map(drop).map_err(explain),
                () = tokio::time::sleep(UPLOAD_TIMEOUT) => return Err(unreachable(&io::Error::from(io::ErrorKind::TimedOut))),
            }
        }
    }

    /// Stores a manifest under the reference's tag.
    pub async fn put_manifest(&self, manifest: Bytes, media_type: &'static str) -> Result<(), Error> {
        in_time(self.client.push_manifest_raw(&self.reference, manifest, HeaderValue::from_static(media_type)))
            .await
            .map(drop)
    }
}

fn is_loopback(host: &str) -> bool {
    let name = host.split(':').next().unwrap_or(host);
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A login that is missing or unreadable must not stop a public image from being pulled.
fn stored_login(host: &str) -> Option<RegistryCredentials> {
    let legacy = (host == "index.docker.io").then_some("https://index.docker.io/v1/");
    legacy.into_iter().chain([host]).find_map(|server| {
        match docker_credential::get_credential(server).or_else(|_| docker_credential::get_podman_credential(server)) {
            Ok(DockerCredential::UsernamePassword(username, password)) => {
                Some(RegistryCredentials { username, password })
            }
            Ok(DockerCredential::IdentityToken(_)) | Err(_) => None,
        }
    })
}

async fn in_time<T>(request: impl Future<Output = Result<T, OciDistributionError>>) -> Result<T, Error> {
    tokio::time::timeout(READ_TIMEOUT, request).await.map_err(|error| unreachable(&error))?.map_err(explain)
}

fn explain(error: OciDistributionError) -> Error {
    match &error {
        OciDistributionError::RequestError(failure) if let Some(status) = failure.status() => refusal(status.as_u16()),
        OciDistributionError::AuthenticationFailure(_) | OciDistributionError::UnauthorizedError { .. } => refusal(401),
        OciDistributionError::ServerError { code, .. } => refusal(*code),
        OciDistributionError::RegistryError { envelope, .. } => match envelope.errors.first().map(|it| &it.code) {
            Some(OciErrorCode::BlobUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound) => refusal(404),
            Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => refusal(401),
            Some(OciErrorCode::Toomanyrequests) => refusal(429),
            _ => unreachable(&error),
        },
        _ => unreachable(&error),
    }
}

fn refusal(status: u16) -> Error {
    match status {
        401 | 403 => Error::new(
            ErrorKind::Unauthorized,
            "the registry denied access; check the name, and for a private image give valid credentials or run \
             `docker login` as the server's user",
        ),
        404 => Error::new(ErrorKind::NotFound, "not found in the registry; check the name and the tag"),
        429 => Error::new(ErrorKind::Unreachable, "the registry's rate limit is reached; log in, or try again later"),
        _ => Error::new(
            ErrorKind::Unreachable,
            format!("the registry answered with HTTP status {status}; check its address, or try again later"),
        ),
    }
}

fn unreachable(error: &dyn std::error::Error) -> Error {
    let cause = root_cause(error);
    Error::new(
        ErrorKind::Unreachable,
        format!(
            "the connection to the registry failed: {cause}; check its address and the server's network, then try again"
        ),
    )
}

/// The outer errors say only that a request failed, and may quote a signed URL.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_loopback_is_plain_http() {
        assert!(["localhost", "localhost:5000", "127.0.0.1:5000", "127.8.0.1"].into_iter().all(super::is_loopback));
        assert!(
            !["localhost.example.test", "127.0.0.1.example.test", "10.0.0.1:80"].into_iter().any(super::is_loopback)
        );
    }
}
