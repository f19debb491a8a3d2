//! The schema and its queries: which snapshots, templates, sandboxes and nodes exist.
//!
//! A method that changes anything is one transaction, durable on return. Transactions are serializable: SQLite runs one
//! at a time, and those that PostgreSQL refuses are run again.

#[macro_use]
mod query;
#[macro_use]
mod change;

mod blobs;
mod builds;
mod copy;
mod jobs;
mod keys;
mod nodes;
mod open;
mod ownership;
mod reserve;
mod sandbox;
mod sandboxes;
mod snapshots;
mod steps;
mod stored;
mod tags;

use std::{borrow::Cow, sync::Arc};

use sqlx::AnyPool;
use tokio::{sync::watch, time::Instant};

pub use crate::{
    builds::{Build, Reference, Template},
    change::Released,
    jobs::Job,
    nodes::{Member, Report, Standing, Whereabouts},
    open::{Database, url},
    query::{Cursor, Page},
    sandbox::{Event, Idempotency, OnTimeout, Options, Sandbox, State},
    sandboxes::SandboxFilter,
    snapshots::Snapshot,
    stored::{Entry, Unstored},
    tags::{TemplateName, displaced_tag},
};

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

impl Error {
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
            _ => self.is_disk_full() || self.is_conflict() || self.code().is_some_and(|code| is_passing(&code)),
        }
    }

    /// PostgreSQL's failure to serialize, a deadlock, and a reference that came or went unseen.
    fn is_conflict(&self) -> bool {
        self.code().is_some_and(|code| matches!(&*code, "40001" | "40P01" | "23503"))
    }

    /// The database's own code for its refusal.
    fn code(&self) -> Option<Cow<'_, str>> {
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
            _ => Self::Database(error),
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Catalog(Arc<Inner>);

struct Inner {
    readers: AnyPool,
    /// SQLite has one writer at a time, and makes the others poll. Queueing for one connection is quicker.
    writer: AnyPool,
    /// Apart, so that a busy process neither loses its lease nor misses those of others.
    leases: AnyPool,
    is_shared: bool,
    /// Only for SQLite.
    reserve: Option<Arc<reserve::Reserve>>,
    /// Whose changes these are. Empty for a gateway.
    node: String,
    /// Until when a cluster's node may make changes.
    lease: Option<watch::Sender<Instant>>,
}

impl Catalog {
    /// Whether other processes change it too.
    pub fn is_shared(&self) -> bool {
        self.0.is_shared
    }

    /// The ID of the node that opened it.
    pub fn node(&self) -> &str {
        &self.0.node
    }
}
