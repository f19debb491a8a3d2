//! Connecting to either database.

use std::{
    num::NonZeroU16,
    path::{Path, PathBuf},
    sync::Arc,
};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, Connection, any::AnyPoolOptions};
use tokio::{sync::watch, time::Instant};

use crate::{
    Catalog, Inner, Result,
    group::Groups,
    pool::Pool,
    postgres,
    reserve::{Need, Reserve},
    schema::{Migration, migrate_postgres, migrate_sqlite},
};

/// The one node of a SQLite catalog.
pub(crate) const LOCAL: &str = "local";
const NODE_CONNECTIONS: u16 = 8;
const GATEWAY_CONNECTIONS: u16 = 16;
const LEASE_CONNECTIONS: usize = 3;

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

/// Settings that have a default. More may be added, so start from [`OpenOptions::default`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The most connections to PostgreSQL, besides those for leases.
    pub connections: Option<NonZeroU16>,
    /// Lets a test play a later release.
    #[doc(hidden)]
    pub later_migrations: Vec<Migration>,
}

impl Catalog {
    /// Makes or migrates the schema as needed. A cluster's node must [renew](Self::renew) before it changes anything.
    pub async fn open(database: &Database) -> Result<Self> {
        Self::open_with(database, &OpenOptions::default()).await
    }

    pub async fn open_with(database: &Database, options: &OpenOptions) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let inner = match database {
            Database::Sqlite(file) => {
                let reserve = Reserve::beside(file);
                let (writer, readers) = loop {
                    match open_sqlite(&url(file), &options.later_migrations).await {
                        Err(error) if reserve.can_cure(&error) && reserve.spend(Need::Vital) => {}
                        pools => break pools?,
                    }
                };
                let leases = writer.clone();
                let reserve = Some(Arc::new(reserve));
                let groups = Some(Groups::new(writer.clone()));
                Inner {
                    readers,
                    writer,
                    leases,
                    is_shared: false,
                    reserve,
                    groups,
                    node: LOCAL.to_owned(),
                    lease: None,
                }
            }
            Database::Postgres { url, node } => {
                let server = Arc::new(postgres::Server::find(url).await?);
                let usual = if node.is_some() { NODE_CONNECTIONS } else { GATEWAY_CONNECTIONS };
                let connections = options.connections.map_or(usual, NonZeroU16::get);
                let pool = Pool::Postgres(postgres::Pool::new(server.clone(), connections.into())?);
                migrate_postgres(&pool, &options.later_migrations).await?;
                let leases = Pool::Postgres(postgres::Pool::new(server, LEASE_CONNECTIONS)?);
                let lease = node.as_ref().map(|_| watch::Sender::new(Instant::now()));
                let node = node.clone().unwrap_or_default();
                Inner {
                    readers: pool.clone(),
                    writer: pool,
                    leases,
                    is_shared: true,
                    reserve: None,
                    groups: None,
                    node,
                    lease,
                }
            }
        };
        let catalog = Self(Arc::new(inner), None);
        catalog.refill_reserve().await;
        Ok(catalog)
    }

    pub async fn close(&self) {
        for pool in [&self.0.readers, &self.0.writer, &self.0.leases] {
            pool.close().await;
        }
    }
}

/// How sqlx names a SQLite file.
pub fn url(file: &Path) -> String {
    format!("sqlite:{}?mode=rwc", percent_encode(file.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC))
}

/// The writer's pool, and the readers'.
async fn open_sqlite(url: &str, later: &[Migration]) -> Result<(Pool, Pool)> {
    // A pool would hide the reason for a failure behind its own timeout. This connection makes SQLite's log and its
    // index, and stays open until the pools have connected, since the last connection to close removes those files.
    let mut first = AnyConnection::connect(url).await?;
    let pools = async {
        migrate_sqlite(&mut first, later).await?;
        // The file remembers this. Every connection then syncs each commit, by SQLite's default.
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&mut first).await?;
        Ok((sqlite(url, 1).await?, sqlite(url, 4).await?))
    };
    let pools = pools.await;
    first.close().await?;
    pools
}

async fn sqlite(url: &str, connections: u32) -> Result<Pool> {
    let options = AnyPoolOptions::new().max_connections(connections).test_before_acquire(false);
    // The kernel caches the file, so a larger cache for each connection would only grow with the catalog.
    let options = options.after_connect(|connection, _| {
        Box::pin(async move { sqlx::query("PRAGMA cache_size = -256").execute(connection).await.map(drop) })
    });
    Ok(Pool::Sqlite(options.idle_timeout(None).max_lifetime(None).connect(url).await?))
}
