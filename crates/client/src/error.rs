//! Why a call failed, in words that say what to do about it.

use aenv_api::{ErrorBody, agent::connect};
use reqwest::{Response, StatusCode};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The call was refused before anything was sent.
    #[error("{0}")]
    Argument(String),
    /// No connection was made, so the request had no effect.
    #[error("cannot reach {url}: {cause}; start the server with `aenv serve`, or name another with `aenv auth`")]
    Unreachable { url: String, cause: String },
    /// The connection failed later, so the request may have had its effect.
    #[error("the connection to the server was lost: {0}")]
    Interrupted(String),
    /// The server answered with an error.
    #[error("{message}")]
    Status { status: u16, message: String },
    /// The agent answered with an error.
    #[error(transparent)]
    Agent(#[from] connect::Error),
    /// A file on this machine could not be used.
    #[error(transparent)]
    File(#[from] std::io::Error),
    #[error("the reply makes no sense ({0}); check that the URL names an aenv server")]
    Protocol(String),
}

impl Error {
    /// The HTTP status of the server's answer.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// Whether the fault lay on the way to the server or the guest, so that a later attempt may get through.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Interrupted(_) | Self::Status { status: 502..=504, .. })
    }

    pub(crate) async fn from_response(response: Response) -> Self {
        let status = response.status();
        let body = response.bytes().await.unwrap_or_default();
        if let Ok(error) = serde_json::from_slice::<connect::Error>(&body) {
            return error.into();
        }
        let mut message = match serde_json::from_slice::<ErrorBody>(&body) {
            Ok(error) => error.message,
            Err(_) => format!("the server answered {status}; check that the URL names an aenv server"),
        };
        if status == StatusCode::UNAUTHORIZED && !message.contains("aenv auth") {
            message.push_str("; run `aenv auth` with the key in the server's $AENV_HOME/secrets/api-key");
        }
        Self::Status { status: status.as_u16(), message }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Protocol(error.to_string())
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        // The outer errors only repeat that a request failed.
        let mut cause: &dyn std::error::Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        let cause = cause.to_string();
        match error.url() {
            Some(url) if error.is_connect() => Self::Unreachable { url: url.origin().ascii_serialization(), cause },
            _ if error.is_builder() => Self::Argument(cause),
            _ => Self::Interrupted(cause),
        }
    }
}
