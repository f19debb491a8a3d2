//! Failures, and which of them pass.

use std::borrow::Cow;

use sqlx::postgres::PgDatabaseError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the catalog failed: {0}")]
    Database(sqlx::Error),
    #[error("the database cannot be reached ({0}); try again when it is back")]
    Unreachable(String),
    #[error("this node has no lease, since it cannot reach the database; try again when it can")]
    NoLease,
    #[error("sandbox {0} belongs to another node now; try again")]
    Moved(String),
    #[error("the catalog has schema {0}, which is newer than this aenv's; upgrade aenv to use it")]
    Newer(usize),
    #[error(transparent)]
    Manifest(#[from] aenv_store::manifest::Error),
    #[error("the catalog holds a damaged value ({0}); restore it from a backup")]
    Damaged(String),
    #[error("the database holds a catalog already; give an empty one")]
    NotEmpty,
}

/// [`Error`] was released without room for further variants, so this travels inside [`Error::Database`].
#[derive(Debug, thiserror::Error)]
#[error("volume {0} has another writer")]
struct VolumeTaken(String);

impl Error {
    /// The name of the volume, if a sandbox was refused because another has taken or changed one that it is to write.
    pub fn taken_volume(&self) -> Option<&str> {
        let Self::Database(sqlx::Error::AnyDriverError(cause)) = self else { return None };
        cause.downcast_ref().map(|VolumeTaken(name)| name.as_str())
    }

    pub(crate) fn volume_taken(name: &str) -> Self {
        Self::Database(sqlx::Error::AnyDriverError(Box::new(VolumeTaken(name.to_owned()))))
    }

    /// Whether the database had no room on its disk. Nothing was changed.
    pub fn is_disk_full(&self) -> bool {
        // PostgreSQL's `disk_full`, and SQLite's `FULL` and `IOERR_SHMSIZE`.
        self.code().is_some_and(|code| matches!(&*code, "53100" | "13" | "4874"))
    }

    /// Whether trying again may help. That includes a [full disk](Self::is_disk_full).
    pub fn is_transient(&self) -> bool {
        let is_passing = |code: &str| match code.parse::<u16>() {
            // SQLite's `BUSY`, `LOCKED`, `NOMEM`, `CANTOPEN` (as for want of descriptors) and `PROTOCOL`.
            Ok(number) if code.len() < 5 => matches!(number & 0xff, 5 | 6 | 7 | 14 | 15),
            // PostgreSQL's lack of resources, a lock or statement that timed out, and a transaction that idled too long.
            _ => code.starts_with("53") || matches!(code, "55P03" | "57014" | "25P03"),
        };
        match self {
            Self::Unreachable(_) | Self::NoLease | Self::Moved(_) | Self::Database(sqlx::Error::PoolClosed) => true,
            _ => self.is_disk_full() || self.is_repeatable() || self.code().is_some_and(|code| is_passing(&code)),
        }
    }

    /// Whether nothing was changed, and the same work is likely to succeed at once.
    pub(crate) fn is_repeatable(&self) -> bool {
        // PostgreSQL's failure to serialize, a deadlock, a reference that came or went unseen, and a full table of the
        // locks by which it serializes.
        let is_conflict = self.code().is_some_and(|code| matches!(&*code, "40001" | "40P01" | "23503" | "53200"));
        is_conflict || self.is_stale_statement()
    }

    /// Whether a prepared statement is not what its connection takes it for: a migration has changed its columns, or a
    /// pooler has changed the session.
    pub(crate) fn is_stale_statement(&self) -> bool {
        let Self::Database(sqlx::Error::Database(refusal)) = self else { return false };
        let Some(refusal) = refusal.try_downcast_ref::<PgDatabaseError>() else { return false };
        // The code alone stands for any feature that is not supported.
        let has_other_columns = refusal.code() == "0A000" && refusal.routine() == Some("RevalidateCachedQuery");
        has_other_columns || self.shows_shared_sessions()
    }

    /// Whether another client has prepared a statement in this connection's session, or the session is another than before.
    pub(crate) fn shows_shared_sessions(&self) -> bool {
        self.code().is_some_and(|code| code == "42P05" || code == "26000")
    }

    pub(crate) fn silent() -> Self {
        Self::Unreachable("it did not answer".to_owned())
    }

    pub(crate) fn read_only() -> Self {
        Self::Unreachable("the server at its address is read-only, like a standby or a former primary".to_owned())
    }

    pub(crate) fn misconfigured(message: impl Into<String>) -> Self {
        Self::Database(sqlx::Error::InvalidArgument(message.into()))
    }

    /// The database's own code for its refusal.
    pub(crate) fn code(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Database(sqlx::Error::Database(refusal)) => refusal.code(),
            _ => None,
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        // PostgreSQL's classes for a failed connection, a lack of them, and a shutdown.
        let is_away = |code: &str| code.len() == 5 && ["08", "533", "57P"].iter().any(|class| code.starts_with(class));
        match &error {
            sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut => Self::Unreachable(error.to_string()),
            sqlx::Error::Database(refusal) if refusal.code().is_some_and(|code| is_away(&code)) => {
                Self::Unreachable(error.to_string())
            }
            sqlx::Error::Database(refusal) if refusal.code().is_some_and(|code| code == "25006") => Self::read_only(),
            _ => Self::Database(error),
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
