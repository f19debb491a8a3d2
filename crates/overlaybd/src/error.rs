//! What can go wrong with a layer.

use std::io;

use crate::MAX_LAYERS;

/// Why a layer, stack or disk could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The storage underneath failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The bytes are some other kind of file.
    #[error("not an overlaybd layer")]
    NotALayer,
    /// The bytes break the format's rules or fail a checksum.
    #[error("damaged layer: {0}")]
    Damaged(String),
    /// The layer may be valid, but is beyond this reader's features or limits.
    #[error("unsupported layer: {0}")]
    Unsupported(String),
    /// The stack would be higher than [`MAX_LAYERS`].
    #[error("a stack holds at most {MAX_LAYERS} layers; merge some of them")]
    TooManyLayers,
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            Error::NotALayer | Error::Damaged(_) => Self::new(io::ErrorKind::InvalidData, error),
            Error::Unsupported(_) | Error::TooManyLayers => Self::new(io::ErrorKind::Unsupported, error),
        }
    }
}

pub(crate) fn damaged(reason: impl Into<String>) -> Error {
    Error::Damaged(reason.into())
}

/// A caller's mistake, as opposed to a file's.
pub(crate) fn invalid_input(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}
