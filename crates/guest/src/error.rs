//! Turning system errors into messages and Connect errors.

use std::fmt::Display;
use std::io::{self, ErrorKind};

pub use aenv_api::agent::connect::{Code, Error};

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// An error that blames the request.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::InvalidArgument, message)
}

/// Says what was being done when a system call failed.
pub trait Context<T>: Sized {
    /// Prefixes the error with "cannot `action`".
    fn context(self, action: impl Display) -> io::Result<T>;

    /// Like [`Context::context`], for a reply to a client.
    fn or_reply(self, action: impl Display) -> Result<T> {
        self.context(action).map_err(|error| Error::new(code(error.kind()), error.to_string()))
    }
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("cannot {action}: {error}")))
    }
}

fn code(kind: ErrorKind) -> Code {
    use ErrorKind::*;
    match kind {
        NotFound => Code::NotFound,
        AlreadyExists => Code::AlreadyExists,
        PermissionDenied | ReadOnlyFilesystem => Code::PermissionDenied,
        StorageFull | QuotaExceeded | OutOfMemory | WouldBlock => Code::ResourceExhausted,
        InvalidInput | InvalidData | InvalidFilename | UnexpectedEof | IsADirectory | NotADirectory => {
            Code::InvalidArgument
        }
        BrokenPipe | DirectoryNotEmpty | CrossesDevices | ExecutableFileBusy => Code::FailedPrecondition,
        _ => Code::Internal,
    }
}

/// Reads the result of a C call that sets `errno`.
pub fn checked(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Runs work that may wait on a disk away from the thread that serves connections.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::new(Code::Internal, error.to_string()))?
}
