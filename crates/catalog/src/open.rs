//! Connecting to either database, and migrating its schema.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, AnyPool, Connection, Row, any::AnyPoolOptions};
use tokio::{sync::watch, time::Instant};

use crate::{
    Catalog, Error, Inner, Result,
    query::convert,
    reserve::{Need, Reserve},
};

/// Entry `n` takes the schema from version `n` to `n + 1`. A released entry never changes.
const MIGRATIONS: &[&str] = &[include_str!("../migrations/1.sql")];
/// The one node of a SQLite catalog.
pub(crate) const LOCAL: &str = "local";
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Database {
    Sqlite(PathBuf),
    /// With the ID of the node that connects, unless a gateway does.
    Postgres {
        url: String,
        node: Option<String>,
    },
}

impl Catalog {
    /// Makes or migrates the schema as needed. A cluster's node must [renew](Self::renew) before it changes anything.
    pub async fn open(database: &Database) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let inner = match database {
            Database::Sqlite(file) => {
                let reserve = Reserve::beside(file);
                let (writer, readers) = loop {
                    match open_sqlite(&url(file)).await {
                        Err(error) if reserve.can_cure(&error) && reserve.spend(Need::Vital) => {}
                        pools => break pools?,
                    }
                };
                let leases = writer.clone();
                let reserve = Some(Arc::new(reserve));
                Inner { readers, writer, leases, is_shared: false, reserve, node: LOCAL.to_owned(), lease: None }
            }
            Database::Postgres { url, node } => {
                // A pool would hide the reason for a failure behind its own timeout.
                let first = tokio::time::timeout(CONNECT_WITHIN, AnyConnection::connect(url)).await;
                let mut first = first.map_err(|_| Error::Unreachable("it did not answer".to_owned()))??;
                migrate(&mut first, "BEGIN; SELECT pg_advisory_xact_lock(1634037366)").await?;
                first.close().await?;
                let pool = postgres(url, if node.is_some() { 8 } else { 16 })?;
                let (leases, lease) = (postgres(url, 3)?, node.as_ref().map(|_| watch::Sender::new(Instant::now())));
                let node = node.clone().unwrap_or_default();
                Inner { readers: pool.clone(), writer: pool, leases, is_shared: true, reserve: None, node, lease }
            }
        };
        let catalog = Self(Arc::new(inner));
        catalog.refill_reserve().await;
        Ok(catalog)
    }

    pub async fn close(&self) {
        let closing = async {
            for pool in [&self.0.readers, &self.0.writer, &self.0.leases] {
                pool.close().await;
            }
            Ok(())
        };
        // Connections to a database that is cut off never end.
        let _ = self.in_time(Box::pin(closing)).await;
    }
}

/// How sqlx names a SQLite file.
pub fn url(file: &Path) -> String {
    format!("sqlite:{}?mode=rwc", percent_encode(file.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC))
}

/// The writer's pool, and the readers'.
async fn open_sqlite(url: &str) -> Result<(AnyPool, AnyPool)> {
    // A pool would hide the reason for a failure behind its own timeout. This connection makes SQLite's log and its
    // index, and stays open until the pools have connected, since the last connection to close removes those files.
    let mut first = AnyConnection::connect(url).await?;
    let pools = async {
        migrate(&mut first, "BEGIN").await?;
        // The file remembers this. Every connection then syncs each commit, by SQLite's default.
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&mut first).await?;
        Ok((sqlite(url, 1).await?, sqlite(url, 4).await?))
    };
    let pools = pools.await;
    first.close().await?;
    pools
}

async fn sqlite(url: &str, connections: u32) -> Result<AnyPool> {
    let options = AnyPoolOptions::new().max_connections(connections).test_before_acquire(false);
    // The kernel caches the file, so a larger cache for each connection would only grow with the catalog.
    let options = options.after_connect(|connection, _| {
        Box::pin(async move { sqlx::query("PRAGMA cache_size = -256").execute(connection).await.map(drop) })
    });
    Ok(options.idle_timeout(None).max_lifetime(None).connect(url).await?)
}

fn postgres(url: &str, connections: u32) -> Result<AnyPool> {
    let options = AnyPoolOptions::new().max_connections(connections).test_before_acquire(false);
    // One that has rested may have died with a restart of the database.
    let options = options.before_acquire(|connection, rest| {
        Box::pin(async move {
            if rest.idle_for > Duration::from_millis(250) {
                connection.ping().await?;
            }
            Ok(true)
        })
    });
    Ok(options.acquire_timeout(CONNECT_WITHIN).idle_timeout(Duration::from_secs(30)).connect_lazy(url)?)
}

async fn migrate(connection: &mut AnyConnection, begin: &'static str) -> Result<()> {
    let mut transaction = connection.begin_with(begin).await?;
    sqlx::raw_sql("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")
        .execute(&mut *transaction)
        .await?;
    let version = sqlx::query("SELECT COALESCE(MAX(version), 0) FROM migrations").fetch_one(&mut *transaction).await?;
    let version = convert(version.try_get::<i64, _>(0)?)?;
    for (migration, version) in MIGRATIONS.get(version..).ok_or(Error::Newer(version))?.iter().zip(version + 1..) {
        sqlx::raw_sql(*migration).execute(&mut *transaction).await?;
        sqlx::query("INSERT INTO migrations VALUES ($1)").bind(version as i64).execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}
