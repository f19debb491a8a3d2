//! Failures, sorted by the reply that they deserve.
//!
//! Every layer of this crate returns the one [`Error`]. Its kind and code are set where the cause is known, and adding
//! context keeps them, so nothing ever has to read a message to decide what to do.

use std::{fmt::Display, io};

use aenv_catalog::{Among, Catalog, Hint, Sandbox as Record, State};
use aenv_vm::{Exit, ExitReason, Shape};

/// A guest, or its hypervisor, ended by itself during a request.
const CRASHED: &str = "sandbox_guest_crashed";
/// Data is missing or corrupt, so trying again cannot help.
const DAMAGED: &str = "snapshot_damaged";
const DISK_FULL: &str = "disk_full";
const RATE_LIMITED: &str = "registry_rate_limited";
/// The hypervisor refused the saved state of the devices. The snapshot's disk is unaffected.
const UNLOADABLE: &str = "snapshot_unloadable";
const UNRESPONSIVE: &str = "sandbox_guest_unresponsive";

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
        Self::no_template_but(name, None)
    }

    /// Like [`Self::no_template`], with what the user may have meant. That takes queries, so it is for a request that fails.
    pub async fn unknown_template(catalog: &Catalog, name: &str, among: Among) -> Self {
        Self::no_template_but(name, catalog.hint(name, among).await)
    }

    fn no_template_but(name: &str, hint: Option<Hint>) -> Self {
        // Harbor waits for the build when it reads "does not exist".
        let cause = "it does not exist, or its build has not finished";
        let hint = hint.filter(|hint| *hint != Hint::Near(name.to_owned()));
        let advice = match (name, hint) {
            ("base", None | Some(Hint::Near(_))) => {
                "make it with `aenv template default base`, or `aenv pull IMAGE --name base`".to_owned()
            }
            ("code-interpreter-v1", None | Some(Hint::Near(_))) => {
                "make it with `aenv template default code-interpreter-v1`".to_owned()
            }
            ("mcp-gateway", None | Some(Hint::Near(_))) => {
                "with `mcp`, name a template of your own that has the program `mcp-gateway`".to_owned()
            }
            (_, Some(hint)) => format!("{cause}; {hint}"),
            (_, None) => format!(
                "{cause}; see `aenv template list` and `aenv snapshot list`, or make it with `aenv pull IMAGE --name NAME`"
            ),
        };
        Self::new(ErrorKind::NotFound, format!("template or snapshot '{name}' was not found; {advice}"))
    }

    /// The guest's agent does not answer. `message` says what can be done about it.
    pub fn unresponsive(message: impl Into<String>) -> Self {
        Self::unavailable(message).with_code(UNRESPONSIVE)
    }

    pub(crate) fn is_unresponsive(&self) -> bool {
        self.code == Some(UNRESPONSIVE)
    }

    pub(crate) fn damaged(message: impl Into<String>) -> Self {
        Self::sorted(DAMAGE, message)
    }

    pub(crate) fn is_damage(&self) -> bool {
        self.code == Some(DAMAGED)
    }

    pub(crate) fn crashed(message: impl Into<String>) -> Self {
        Self::internal(message).with_code(CRASHED)
    }

    /// Whether a saved guest that failed to wake like this would do so again, although its disk would boot.
    pub(crate) fn blames_saved_memory(&self) -> bool {
        matches!(self.code, Some(UNLOADABLE | UNRESPONSIVE | CRASHED))
    }

    pub(crate) fn disk_full(message: impl Into<String>) -> Self {
        Self::sorted(NO_SPACE, message)
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.code == Some(DISK_FULL)
    }

    pub(crate) fn is_rate_limit(&self) -> bool {
        self.code == Some(RATE_LIMITED)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    fn sorted((kind, code): Sort, message: impl Into<String>) -> Self {
        Self::new(kind, message).with_code(code)
    }

    pub(crate) fn context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Adds the next step.
    pub(crate) fn advise(self, advice: impl Display) -> Self {
        Self { message: format!("{}; {advice}", self.message), ..self }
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
    /// Keeps the whole message, and takes the kind from the outermost cause that has one.
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        let was_killed = error.downcast_ref::<Exit>().is_some_and(|exit| exit.reason == ExitReason::Killed);
        if error.is::<aenv_vm::Unloadable>() && !was_killed {
            return Self::internal(message).with_code(UNLOADABLE);
        }
        let sorted = error.downcast_ref().map(of_block).or_else(|| error.chain().find_map(sort));
        Self::sorted(sorted.unwrap_or(INTERNAL), message)
    }
}

macro_rules! from_sorted {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::sorted(sort(&error).unwrap_or(INTERNAL), error.to_string())
            }
        }
    )*};
}
from_sorted!(
    io::Error,
    tokio::task::JoinError,
    aenv_block::Error,
    aenv_catalog::Error,
    aenv_image::Error,
    aenv_store::Error
);

/// A kind and a code.
type Sort = (ErrorKind, Option<&'static str>);

const INTERNAL: Sort = (ErrorKind::Internal, None);
const UNAVAILABLE: Sort = (ErrorKind::Unavailable, None);
const DAMAGE: Sort = (ErrorKind::Internal, Some(DAMAGED));
const NO_SPACE: Sort = (ErrorKind::Unavailable, Some(DISK_FULL));

/// The one place where other crates' errors get their kinds.
fn sort(cause: &(dyn std::error::Error + 'static)) -> Option<Sort> {
    if let Some(error) = cause.downcast_ref::<Error>() {
        return Some((error.kind, error.code));
    }
    if let Some(error) = cause.downcast_ref::<io::Error>() {
        return of_io(error);
    }
    (cause.downcast_ref().map(of_block))
        .or_else(|| cause.downcast_ref().map(of_catalog))
        .or_else(|| cause.downcast_ref().map(of_store))
        .or_else(|| cause.downcast_ref().map(of_image))
}

fn of_io(error: &io::Error) -> Option<Sort> {
    match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded, _) => Some(NO_SPACE),
        (io::ErrorKind::OutOfMemory, _) | (_, Some(libc::EMFILE | libc::ENFILE)) => Some(UNAVAILABLE),
        // It may wrap an error that has a kind, or the system's own under the name of a file.
        _ => match error.get_ref() {
            Some(inner) => sort(inner).or_else(|| sort(inner.source()?)),
            None => None,
        },
    }
}

fn of_block(error: &aenv_block::Error) -> Sort {
    match error.kind() {
        aenv_block::ErrorKind::Unavailable => UNAVAILABLE,
        aenv_block::ErrorKind::Damaged => DAMAGE,
        aenv_block::ErrorKind::DiskFull => NO_SPACE,
        _ => INTERNAL,
    }
}

fn of_catalog(error: &aenv_catalog::Error) -> Sort {
    match error {
        aenv_catalog::Error::Moved(_) => (ErrorKind::Misdirected, None),
        _ if error.is_disk_full() => NO_SPACE,
        _ if error.is_transient() => UNAVAILABLE,
        _ => INTERNAL,
    }
}

fn of_store(error: &aenv_store::Error) -> Sort {
    match error {
        // Credentials expire and are renewed, and the data is unharmed meanwhile.
        aenv_store::Error::Unavailable(_) | aenv_store::Error::Denied(_) => UNAVAILABLE,
        aenv_store::Error::Missing { .. } | aenv_store::Error::Damaged(_) => DAMAGE,
        _ => INTERNAL,
    }
}

fn of_image(error: &aenv_image::Error) -> Sort {
    match error.kind() {
        aenv_image::ErrorKind::InvalidInput | aenv_image::ErrorKind::Unauthorized => (ErrorKind::Invalid, None),
        aenv_image::ErrorKind::NotFound => (ErrorKind::NotFound, None),
        aenv_image::ErrorKind::Unreachable if error.is_rate_limited() => (ErrorKind::Unavailable, Some(RATE_LIMITED)),
        aenv_image::ErrorKind::Unreachable => UNAVAILABLE,
        aenv_image::ErrorKind::Internal => INTERNAL,
    }
}

/// Says what was being done when an error came, and keeps its kind and code.
pub(crate) trait Context<T> {
    fn context(self, context: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, context: impl Display) -> Result<T> {
        self.map_err(|error| error.into().context(context))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted(error: impl Into<Error>) -> Sort {
        let error = error.into();
        (error.kind, error.code)
    }

    #[test]
    fn a_kind_survives_every_wrapping() {
        let away = || aenv_store::Error::Unavailable("the store is away".to_owned());
        assert_eq!(sorted(away()), UNAVAILABLE);
        assert_eq!(sorted(io::Error::from(away())), UNAVAILABLE);
        let wrapped = Error::from(anyhow::Error::from(io::Error::from(away())).context("inner")).context("outer");
        assert_eq!(wrapped.message, "outer: inner: the store is away");
        assert_eq!(sorted(anyhow::Error::from(wrapped).context("again")), UNAVAILABLE);
    }

    #[test]
    fn only_missing_or_corrupt_data_is_damage() {
        let missing = aenv_store::Error::Missing { digest: "d".to_owned(), place: "p".to_owned() };
        assert_eq!(sorted(missing), DAMAGE);
        assert_eq!(sorted(aenv_store::Error::Damaged("bad checksum".to_owned())), DAMAGE);
        assert_eq!(sorted(aenv_store::Error::Denied("no".to_owned())), UNAVAILABLE);
        assert_eq!(sorted(aenv_catalog::Error::NoLease), UNAVAILABLE);
        assert_eq!(sorted(io::Error::from_raw_os_error(libc::EMFILE)), UNAVAILABLE);
        assert_eq!(sorted(io::Error::from_raw_os_error(libc::ENOSPC)), NO_SPACE);
        assert_eq!(sorted(anyhow::anyhow!("the blob is missing and damaged")), INTERNAL);
    }
}
