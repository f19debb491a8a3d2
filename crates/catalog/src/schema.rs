//! Migrating the schema, in a way that leaves the previous release running beside the new one.
//!
//! The database records two versions. The fact `schema` is the last migration that was applied. The greatest row of the
//! table `migrations` is the oldest schema that a process may have and still use the database. That table has this
//! meaning because every release, the first included, refuses to start if it holds a version beyond its own.

use std::time::Duration;

use aenv_api::team::{Quota, Team};
use sqlx::{AnyConnection, Connection, Row};

use crate::{
    Error, Result,
    pool::{Pool, Transaction},
    query::{convert, first},
    starts::count_from_now,
    teams::insert_team,
};

/// Entry `n` takes the schema from version `n` to `n + 1`. A released entry never changes.
const MIGRATIONS: &[Migration] = &[
    Migration { sql: include_str!("../migrations/1.sql"), oldest_to_run: 1 },
    Migration { sql: include_str!("../migrations/2.sql"), oldest_to_run: 1 },
    Migration { sql: include_str!("../migrations/3.sql"), oldest_to_run: 1 },
    Migration { sql: include_str!("../migrations/4.sql"), oldest_to_run: 1 },
    Migration { sql: include_str!("../migrations/5.sql"), oldest_to_run: 1 },
];

/// The first version that counts starts.
const COUNTS_STARTS: usize = 2;
/// The first version that has teams.
pub(crate) const HAS_TEAMS: usize = 3;

/// One process migrates at a time, and keeps the others waiting only while it is there to do so. All queries of a table
/// queue behind a migration that waits for it, so that wait is short, and is repeated.
const BEGIN_IN_POSTGRES: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SELECT pg_advisory_xact_lock(1634037366); SET LOCAL lock_timeout = '1s'";
const MOST_ATTEMPTS: u32 = 60;
/// What the cluster has for its own work between two attempts.
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);

#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Migration {
    pub sql: &'static str,
    /// The oldest schema whose release works on the result in PostgreSQL.
    ///
    /// Older releases bear a new table, a new index, and a new last column of `TEXT` or `BIGINT` that has a default or may
    /// be null. But a new column of `sandboxes` or `jobs` fails one request on each of the first release's connections.
    pub oldest_to_run: usize,
}

pub(crate) async fn migrate_sqlite(connection: &mut AnyConnection, later: &[Migration]) -> Result<()> {
    migrate(Transaction::Sqlite(connection.begin().await?), later).await
}

pub(crate) async fn migrate_postgres(pool: &Pool, later: &[Migration]) -> Result<()> {
    for attempt in 0..MOST_ATTEMPTS {
        match migrate(pool.begin(BEGIN_IN_POSTGRES).await?, later).await {
            // A lock that timed out, or a deadlock.
            Err(error) if error.code().is_some_and(|code| matches!(&*code, "55P03" | "40P01")) => {}
            result => return result,
        }
        if attempt == 0 {
            tracing::warn!("the schema's migration waits for a table that another session is using");
        }
        tokio::time::sleep(BETWEEN_ATTEMPTS).await;
    }
    Err(Error::misconfigured(
        "the schema cannot be migrated while another session, such as a backup, holds its tables; find that session in \
         pg_stat_activity, and start again once it has ended",
    ))
}

async fn migrate(mut transaction: Transaction<'_>, later: &[Migration]) -> Result<()> {
    let known: Vec<_> = MIGRATIONS.iter().chain(later).collect();
    transaction.script("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)").await?;
    let oldest_to_run = match transaction.rows(&sql!("SELECT COALESCE(MAX(version), 0) FROM migrations")).await?.pop() {
        Some(row) => convert(row.try_get(0)?)?,
        None => 0,
    };
    if oldest_to_run > known.len() {
        return Err(Error::Newer(oldest_to_run));
    }
    let mut applied = oldest_to_run;
    // The first migration makes the table of facts, and the first release did not write this one.
    if applied > 0
        && let Some(row) = transaction.rows(&sql!("SELECT value FROM facts WHERE name = 'schema'")).await?.pop()
    {
        applied = applied.max(first(&row)?);
    }
    for (migration, version) in known.into_iter().zip(1_usize..).skip(applied) {
        transaction.script(migration.sql).await?;
        if version == COUNTS_STARTS {
            transaction.run(&count_from_now()).await?;
        }
        if version == HAS_TEAMS {
            transaction.run(&insert_team(&Team::default(), &Quota::default())?).await?;
        }
        // SQLite refuses an older release's `INSERT` that has too few values, and a single server has no rollout.
        let is_sqlite = matches!(transaction, Transaction::Sqlite(_));
        let oldest_to_run = if is_sqlite { version } else { migration.oldest_to_run };
        let bar_older = "INSERT INTO migrations VALUES ($1) ON CONFLICT DO NOTHING";
        transaction.run(&sql!(bar_older, oldest_to_run as i64)).await?;
        let record =
            "INSERT INTO facts (name, value) VALUES ('schema', $1) ON CONFLICT (name) DO UPDATE SET value = $1";
        transaction.run(&sql!(record, &version.to_string())).await?;
    }
    transaction.commit().await
}
