//! Why a request to a registry failed.

use std::time::{Duration, SystemTime};

use reqwest::{Response, header::RETRY_AFTER};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, a login or a setting cannot be used.
    Invalid,
    /// The login was refused, or one is needed.
    Denied,
    NotFound,
    /// The registry, or its token service, asks for fewer requests.
    RateLimited,
    /// Trying again may help.
    Unavailable,
}

/// Its message names the cause and the next step. It holds no secret and no signed address.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    status: Option<u16>,
    retry_after: Option<Duration>,
    may_be_absent: bool,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The HTTP status with which the registry itself refused the request.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// How long the registry asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether this is how the registry answers for something that it lacks. That is a 404, or a denial that the login is
    /// not to blame for: registries that use tokens do not tell an unknown repository from a private one.
    pub fn may_be_absent(&self) -> bool {
        self.may_be_absent
    }

    pub(crate) fn with_absence(self, may_be_absent: bool) -> Self {
        Self { may_be_absent, ..self }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            status: None,
            retry_after: None,
            may_be_absent: kind == ErrorKind::NotFound,
        }
    }

    pub(crate) fn denied() -> Self {
        let message = "the registry denied access; check the name, and for a private image give valid credentials or \
            run `docker login` as the server's user";
        Self::new(ErrorKind::Denied, message)
    }

    pub(crate) fn not_found() -> Self {
        Self::new(ErrorKind::NotFound, "not found in the registry; check the name and the tag")
    }

    /// For a reply of the registry itself.
    pub(crate) fn of_refusal(reply: &Response) -> Self {
        let status = reply.status().as_u16();
        let error = match status {
            401 | 403 => Self::denied(),
            404 => Self::not_found(),
            _ => Self::of_outage("the registry", reply),
        };
        Self { status: Some(status), ..error }
    }

    /// For a reply from `server` that says nothing about the login or the image.
    pub(crate) fn of_outage(server: &str, reply: &Response) -> Self {
        let error = match reply.status().as_u16() {
            429 => Self::new(
                ErrorKind::RateLimited,
                format!("{server} has reached its rate limit for this server; log in, or try again later"),
            ),
            status => Self::new(
                ErrorKind::Unavailable,
                format!("{server} answered with HTTP status {status}; check its address, or try again later"),
            ),
        };
        let retry_after = reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        Self { retry_after: retry_after.and_then(parse_retry_after), ..error }
    }

    /// For a request to `server` that got no reply, or only part of one.
    pub fn of_connection(server: &str, mut error: &dyn std::error::Error) -> Self {
        // The outer errors say only that a request failed, and may quote a signed address.
        while let Some(source) = error.source() {
            error = source;
        }
        let cause = error.to_string();
        // The HTTP client passes TLS errors on without their type.
        let advice = if cause.contains("certificate") {
            "it must be in date and name the host, and its CA belongs in /etc/docker/certs.d/HOST/ or `registry_certs`"
        } else if cause.contains("corrupt message") {
            "if it has no TLS, add it to `insecure_registries`"
        } else {
            "check its address and the server's network, then try again"
        };
        Self::new(ErrorKind::Unavailable, format!("the connection to {server} failed: {cause}; {advice}"))
    }
}

/// The header holds seconds or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    if let Ok(seconds) = text.parse::<u32>() {
        return Some(Duration::from_secs(seconds.into()));
    }
    httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()
}
