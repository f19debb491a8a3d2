//! The crate's one error.

use std::fmt::Display;
use std::time::Duration;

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
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    retry_after: Option<Duration>,
    is_rate_limited: bool,
    may_be_absent: bool,
}

impl Error {
    /// Whose fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the registry asked for fewer requests.
    pub fn is_rate_limited(&self) -> bool {
        self.is_rate_limited
    }

    /// How long the registry asked to be left alone.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether this is how a registry answers for an image that it lacks.
    pub(crate) fn may_be_absent(&self) -> bool {
        self.may_be_absent
    }

    /// For a failure after the registry has shown that it has the image.
    pub(crate) fn of_present_image(self) -> Self {
        Self { may_be_absent: false, ..self }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None, is_rate_limited: false, may_be_absent: false }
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

    pub(crate) fn unreachable(cause: &str) -> Self {
        let message = format!("the registry failed: {cause}; check it and the server's network, then try again");
        Self::new(ErrorKind::Unreachable, message)
    }

    pub(crate) fn context(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub(crate) fn advise(self, advice: impl Display) -> Self {
        Self { message: format!("{}; {advice}", self.message), ..self }
    }

    /// One error for the failures of a search, each of which names its image. It is of the kind of the last.
    pub(crate) fn of_search(mut failures: Vec<Self>) -> Self {
        let message = Vec::from_iter(failures.iter().map(|error| error.message.as_str())).join(". ");
        let last = failures.pop().unwrap_or_else(|| Self::internal(""));
        Self { message, ..last }
    }

    /// One error for the failures of several repositories. It has the kind of the last, unless trying again may help with
    /// any of them.
    pub(crate) fn of_all(mut failures: Vec<(String, Self)>) -> Self {
        if failures.len() == 1 {
            return failures.remove(0).1;
        }
        let messages = Vec::from_iter(failures.iter().map(|(repository, error)| format!("{repository}: {error}")));
        let passing = failures.iter().map(|(_, error)| error).filter(|error| error.kind == ErrorKind::Unreachable);
        let decisive = passing.min_by_key(|error| error.retry_after).or(failures.last().map(|(_, error)| error));
        Self {
            kind: decisive.map_or(ErrorKind::Internal, Self::kind),
            message: messages.join(". "),
            retry_after: decisive.and_then(Self::retry_after),
            is_rate_limited: decisive.is_some_and(Self::is_rate_limited),
            may_be_absent: failures.iter().all(|(_, error)| error.may_be_absent),
        }
    }
}

impl From<aenv_registry::Error> for Error {
    fn from(error: aenv_registry::Error) -> Self {
        let kind = match error.kind() {
            aenv_registry::ErrorKind::Invalid => ErrorKind::InvalidInput,
            aenv_registry::ErrorKind::Denied => ErrorKind::Unauthorized,
            aenv_registry::ErrorKind::NotFound => ErrorKind::NotFound,
            _ => ErrorKind::Unreachable,
        };
        let is_rate_limited = error.kind() == aenv_registry::ErrorKind::RateLimited;
        Self {
            kind,
            message: error.to_string(),
            retry_after: error.retry_after(),
            is_rate_limited,
            may_be_absent: error.may_be_absent(),
        }
    }
}
