//! What can go wrong with a store or a registry.

use std::{io, path::Path};

/// Why a blob or root could not be read, written or collected.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The blob is not, or no longer, where its location says.
    #[error("the blob {digest} is missing from {place}; upload it again, or pull or build again what refers to it")]
    Missing { digest: String, place: String },
    /// A newer aenv wrote this, and it was left untouched.
    #[error("{what} has format version {version}, which is too new for this aenv; upgrade aenv")]
    Newer { what: String, version: u32 },
    /// Stored bytes fail their checksum or break their format.
    #[error("{0}")]
    Damaged(String),
    /// A name, setting or file that the caller gave cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The credentials were refused.
    #[error("{0}")]
    Denied(String),
    /// Trying again later may succeed.
    #[error("{0}")]
    Unavailable(String),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Missing { .. } => io::ErrorKind::NotFound,
            Error::Newer { .. } => io::ErrorKind::Unsupported,
            Error::Damaged(_) => io::ErrorKind::InvalidData,
            Error::Invalid(_) => io::ErrorKind::InvalidInput,
            Error::Denied(_) => io::ErrorKind::PermissionDenied,
            Error::Unavailable(_) => io::ErrorKind::TimedOut,
        };
        Self::new(kind, error)
    }
}

/// Whether the host was out of descriptors, memory or threads, so that trying again may help.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock)
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS))
}

/// Names the file that could not be created. A shortage is no fault of the file's, and wrapping would hide its code.
pub(crate) fn not_created(path: &Path, error: io::Error) -> io::Error {
    if is_shortage(&error) {
        return error;
    }
    io::Error::new(error.kind(), format!("cannot create {}: {error}", path.display()))
}

/// The outer errors say only that a request failed, and may quote a signed URL.
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
