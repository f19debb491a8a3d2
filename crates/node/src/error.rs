//! Failures, sorted by the reply that they deserve.

use aenv_catalog::{Sandbox as Record, State};
use aenv_vm::Shape;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request cannot be met as it stands.
    Invalid,
    NotFound,
    /// The sandbox is in the wrong state for it.
    Conflict,
    /// A limit is reached, and waiting frees it.
    TooMany,
    /// Another node should be asked. Nothing was done.
    Misdirected,
    /// Trying again may help.
    Unavailable,
    Internal,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// For programs to match on.
    pub code: Option<&'static str>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), code: None }
    }

    pub fn with_code(self, code: impl Into<Option<&'static str>>) -> Self {
        Self { code: code.into(), ..self }
    }

    /// The answer about a sandbox that has ended.
    pub fn ended(record: &Record) -> Self {
        let (id, State::Ended { ending, cause, last }) = (&record.id, &record.state) else {
            return Self::no_sandbox(&record.id, None);
        };
        let advice =
            last.map(|_| format!("; `aenv restore {id}` starts it from its last snapshot")).unwrap_or_default();
        Self::no_sandbox(id, Some(&format!("{cause}{advice}"))).with_code(ending.code())
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// `cause` is why it ended, if that is still known.
    pub fn no_sandbox(id: &str, cause: Option<&str>) -> Self {
        let reason = cause.map_or("; see `aenv list`".to_owned(), |cause| format!(": {cause}"));
        Self::new(ErrorKind::NotFound, format!("sandbox {id} was not found{reason}")).with_code("sandbox_not_found")
    }

    pub fn no_template(name: &str) -> Self {
        let advice = match name {
            "base" => "make it with `aenv template default base`, or `aenv pull IMAGE --name base`",
            "code-interpreter-v1" => "make it with `aenv template default code-interpreter-v1`",
            // Harbor waits for the build when it reads "does not exist".
            _ => {
                "it does not exist, or its build has not finished; see `aenv template list` and `aenv snapshot list`, \
                 or make it with `aenv pull IMAGE --name NAME`"
            }
        };
        Self::new(ErrorKind::NotFound, format!("template or snapshot '{name}' was not found; {advice}"))
    }

    pub(crate) fn resize(shape: Shape) -> Self {
        Self::invalid(format!(
            "saved memory fits only its own size, {} CPUs and {} MiB; leave the size out, or use the disk alone",
            shape.cpus, shape.memory_mib
        ))
    }

    pub(crate) fn moved(id: &str) -> Self {
        aenv_catalog::Error::Moved(id.to_owned()).into()
    }

    pub(crate) fn closing() -> Self {
        Self::new(ErrorKind::Unavailable, "the server is stopping; try again when it is back")
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let internal = |error| Self::new(ErrorKind::Internal, format!("{error:#}"));
        error.downcast().unwrap_or_else(|error| match error.downcast_ref() {
            Some(cause @ (aenv_catalog::Error::Unreachable(_) | aenv_catalog::Error::NoLease)) => {
                Self::new(ErrorKind::Unavailable, cause.to_string())
            }
            _ => internal(error),
        })
    }
}

macro_rules! internal {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new(ErrorKind::Internal, error.to_string())
            }
        }
    )*};
}
internal!(std::io::Error, tokio::task::JoinError);

impl From<aenv_catalog::Error> for Error {
    fn from(error: aenv_catalog::Error) -> Self {
        let kind = match error {
            aenv_catalog::Error::Unreachable(_) | aenv_catalog::Error::NoLease => ErrorKind::Unavailable,
            aenv_catalog::Error::Moved(_) => ErrorKind::Misdirected,
            _ => ErrorKind::Internal,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<aenv_store::Error> for Error {
    fn from(error: aenv_store::Error) -> Self {
        let passing = matches!(error, aenv_store::Error::Unavailable(_));
        Self::new(if passing { ErrorKind::Unavailable } else { ErrorKind::Internal }, error.to_string())
    }
}

impl From<aenv_image::Error> for Error {
    fn from(error: aenv_image::Error) -> Self {
        let kind = match error.kind() {
            aenv_image::ErrorKind::InvalidInput | aenv_image::ErrorKind::Unauthorized => ErrorKind::Invalid,
            aenv_image::ErrorKind::NotFound => ErrorKind::NotFound,
            aenv_image::ErrorKind::Unreachable => ErrorKind::Unavailable,
            aenv_image::ErrorKind::Internal => ErrorKind::Internal,
        };
        Self::new(kind, error.to_string())
    }
}
