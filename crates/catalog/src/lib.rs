//! The schema and its queries: which snapshots, templates and sandboxes exist.
//!
//! A method that changes anything is one transaction, durable on return.

mod builds;
mod jobs;
mod keys;
mod query;
mod sandboxes;
mod snapshots;
mod steps;
mod stored;
mod tags;

use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{AnyPool, Row, any::AnyPoolOptions};

pub use crate::{
    builds::{Build, Reference, Template},
    jobs::Job,
    query::{Cursor, Page},
    sandboxes::{Event, Idempotency, OnTimeout, Options, Sandbox, SandboxFilter, State},
    snapshots::{Released, Snapshot},
    stored::{Entry, Unstored},
    tags::TemplateName,
};

/// Entry `n` takes the schema from version `n` to `n + 1`. A released entry never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/2.sql"),
    include_str!("../migrations/3.sql"),
    include_str!("../migrations/4.sql"),
    include_str!("../migrations/5.sql"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the catalog failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the catalog has schema {0}, which is newer than this aenv's; upgrade aenv to use it")]
    Newer(usize),
    #[error(transparent)]
    Manifest(#[from] aenv_store::manifest::Error),
    #[error("the catalog holds a damaged value ({0}); restore it from a backup")]
    Damaged(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Catalog {
    readers: AnyPool,
    /// SQLite has one writer at a time, and makes the others poll. Queueing for one connection is quicker.
    writer: AnyPool,
}

impl Catalog {
    /// Opens the SQLite file, making or migrating it as needed.
    pub async fn open(file: &Path) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let url = url(file);
        let pool = |connections| {
            let options = AnyPoolOptions::new().max_connections(connections).test_before_acquire(false);
            options.idle_timeout(None).max_lifetime(None).connect(&url)
        };
        let writer = pool(1).await?;
        migrate(&writer).await?;
        // The file remembers this. Every connection then syncs each commit, by SQLite's default.
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&writer).await?;
        Ok(Self { readers: pool(4).await?, writer })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

/// How sqlx names a SQLite file.
pub fn url(file: &Path) -> String {
    format!("sqlite:{}?mode=rwc", percent_encode(file.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC))
}

async fn migrate(pool: &AnyPool) -> Result<()> {
    let mut transaction = pool.begin().await?;
    sqlx::raw_sql("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")
        .execute(&mut *transaction)
        .await?;
    let version = sqlx::query("SELECT COALESCE(MAX(version), 0) FROM migrations").fetch_one(&mut *transaction).await?;
    let version = query::convert(version.try_get::<i64, _>(0)?)?;
    for (migration, version) in MIGRATIONS.get(version..).ok_or(Error::Newer(version))?.iter().zip(version + 1..) {
        sqlx::raw_sql(*migration).execute(&mut *transaction).await?;
        sqlx::query("INSERT INTO migrations VALUES ($1)").bind(version as i64).execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}
