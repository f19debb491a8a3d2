//! Failures, sorted by what the caller can do about them. The kind crosses the control socket beside the message.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// Trying again may help: the block server does not answer, the store or a registry is away or refuses, or the
    /// host is out of descriptors or memory.
    Unavailable,
    /// Data is missing or corrupt.
    Damaged,
    /// The host's disk has no room.
    DiskFull,
    /// Anything else, and every refusal by a block server from before kinds were sent.
    #[default]
    #[serde(other)]
    Other,
}

/// What every error of a [`Client`](crate::Client) can be downcast to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error {
    #[serde(default)]
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Joins the messages of `error` and its causes, under the kind of the outermost one that has a kind.
    pub(crate) fn of(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        Self::new(error.chain().find_map(kind_of).unwrap_or_default(), format!("{error:#}"))
    }

    pub(crate) fn of_io(error: &io::Error) -> Self {
        Self::new(kind_of(error).unwrap_or_default(), error.to_string())
    }

    /// Says what failed, and keeps the kind.
    pub(crate) fn within(self, subject: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{subject}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::DiskFull => Self::new(io::ErrorKind::StorageFull, error),
            _ => Self::other(error),
        }
    }
}

fn kind_of(error: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
    if let Some(error) = error.downcast_ref::<Error>() {
        return Some(error.kind);
    }
    if let Some(error) = error.downcast_ref::<aenv_store::Error>() {
        use aenv_store::Error::{Damaged, Denied, Invalid, Missing, Newer, Unavailable};
        return Some(match error {
            Missing { .. } | Damaged(_) => ErrorKind::Damaged,
            Denied(_) | Unavailable(_) => ErrorKind::Unavailable,
            Newer { .. } | Invalid(_) => ErrorKind::Other,
        });
    }
    if let Some(error) = error.downcast_ref::<aenv_overlaybd::Error>() {
        use aenv_overlaybd::Error::{Damaged, Io, NotALayer, TooManyLayers, Unsupported};
        return match error {
            Io(error) => kind_of(error),
            NotALayer | Damaged(_) => Some(ErrorKind::Damaged),
            Unsupported(_) | TooManyLayers => Some(ErrorKind::Other),
        };
    }
    let error = error.downcast_ref::<io::Error>()?;
    // `source` skips the error that an `io::Error` wraps.
    if let Some(kind) = error.get_ref().and_then(|inner| kind_of(inner)) {
        return Some(kind);
    }
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Some(ErrorKind::DiskFull),
        // A layer's file is shorter than its index says.
        io::ErrorKind::UnexpectedEof => Some(ErrorKind::Damaged),
        _ => aenv_store::is_shortage(error).then_some(ErrorKind::Unavailable),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn a_kind_survives_every_wrapping_and_the_socket() {
        let missing = aenv_store::Error::Missing { digest: "d".into(), place: "p".into() };
        let causes: [(io::Error, _); 10] = [
            (missing.into(), ErrorKind::Damaged),
            (aenv_overlaybd::Error::NotALayer.into(), ErrorKind::Damaged),
            (aenv_store::Error::Unavailable("damaged".into()).into(), ErrorKind::Unavailable),
            (aenv_store::Error::Denied("no".into()).into(), ErrorKind::Unavailable),
            (io::Error::from_raw_os_error(libc::EMFILE), ErrorKind::Unavailable),
            (io::Error::from_raw_os_error(libc::ENOMEM), ErrorKind::Unavailable),
            (io::Error::from_raw_os_error(libc::ENOSPC), ErrorKind::DiskFull),
            (io::Error::from_raw_os_error(libc::ENOENT), ErrorKind::Other),
            (io::Error::from_raw_os_error(libc::EIO), ErrorKind::Other),
            (aenv_overlaybd::Error::Unsupported("new".into()).into(), ErrorKind::Other),
        ];
        for (cause, kind) in causes {
            let message = format!("outer: layer: {cause}");
            let inner = io::Error::from(Error::of_io(&cause).within("layer"));
            let outer = Err::<(), _>(aenv_overlaybd::Error::Io(inner)).context("outer").unwrap_err();
            let received: Error = serde_json::from_value(serde_json::json!(Error::of(outer))).unwrap();
            assert_eq!((received.kind(), received.to_string()), (kind, message));
        }
    }

    #[test]
    fn a_failure_with_no_kind_or_an_unknown_one_is_other() {
        for failure in [r#"{"message":"m"}"#, r#"{"message":"m","kind":"later"}"#] {
            assert_eq!(serde_json::from_str::<Error>(failure).unwrap().kind(), ErrorKind::Other);
        }
    }
}
