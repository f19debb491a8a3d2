//! The crate's one error.

use std::fmt::Display;

/// Whose fault a failure is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The name, archive or image is malformed, damaged, unsupported or too large.
    InvalidInput,
    /// The registry has no such image or blob.
    NotFound,
    /// The registry wants credentials, or other ones.
    Unauthorized,
    /// The registry did not answer, or could not serve the request.
    Unreachable,
    /// This host failed.
    Internal,
}

/// A failure whose message names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Whose fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub(crate) fn damaged(cause: impl Display) -> Self {
        Self::invalid(format!("{cause}; the image is damaged, so build and push or save it again"))
    }

    pub(crate) fn context(self, subject: impl Display) -> Self {
        Self::new(self.kind, format!("{subject}: {}", self.message))
    }
}
