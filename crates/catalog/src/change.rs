//! Transactions, and what every one of them must keep true of snapshots.

use std::time::Duration;

use sqlx::any::AnyRow;
use tokio::time::Instant;
use uuid::Uuid;

use crate::{
    Catalog, Error, Result,
    group::{BEGIN_IN_SQLITE, Member},
    pool::Transaction,
    query::{Query, first},
};

const MOST_ATTEMPTS: u32 = 40;
/// After so many attempts a change queues with the others that keep losing. Otherwise a crowd that writes one row, as a
/// fork's children do, has one winner a round, and the unlucky ones run out of attempts.
const QUEUE_AFTER: u32 = 6;
/// This mode conflicts with itself, but with no read or write, and any small table would do. Unlike a query for an
/// advisory lock, the statement leaves the transaction's view open, so that the change sees what those before it did.
const QUEUE: &str = "LOCK TABLE facts IN SHARE UPDATE EXCLUSIVE MODE";
/// How long a change waits for the lease, which is renewed moments after the database is back.
const LEASE_WITHIN: Duration = Duration::from_secs(3);
/// A node that is cut off must not keep its locks, and a session whose client has given up must not wait on for one.
/// And a scan, however cheap, conflicts with every write to its table.
const BEGIN_IN_POSTGRES: &str = "BEGIN ISOLATION LEVEL SERIALIZABLE;
    SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL lock_timeout = '15s';
    SET LOCAL enable_seqscan = off; SET LOCAL jit = off";

/// Runs a block as one transaction, again if its group fails, if it conflicts with another, or if the reserve can make
/// room for it. Gives its value and what it released.
macro_rules! transact {
    ($catalog:expr, |$change:ident| $body:expr) => {
        transact!($catalog, $crate::reserve::Need::Ordinary, |$change| $body)
    };
    ($catalog:expr, $need:expr, |$change:ident| $body:expr) => {{
        let mut attempts = 0;
        let mut is_grouped = !$catalog.is_shared();
        loop {
            let attempt = $catalog.in_time(Box::pin(async {
                let mut $change = $catalog.begin_attempt(attempts, is_grouped).await?;
                let value = $body;
                Ok((value, $change.commit().await?))
            }));
            match attempt.await {
                Err(_) if is_grouped => is_grouped = false,
                Err(error) if error.is_worth_repeating(&mut attempts) => $crate::change::back_off(attempts).await,
                Err(error) if error.is_disk_full() && Box::pin($catalog.make_room($need, attempts)).await => {}
                Err(error) => break Err(error),
                Ok(outcome) => {
                    $catalog.refill_reserve().await;
                    break Ok(outcome);
                }
            }
        }
    }};
}

/// What a change let go of.
#[derive(Debug, Default)]
#[must_use]
pub struct Released {
    /// Snapshots that users can no longer start from.
    pub builds: Vec<Uuid>,
    /// Blobs that lost a reference, which may have been their last.
    pub blobs: Vec<Uuid>,
}

pub(crate) struct Change<'a> {
    transaction: Transaction<'static>,
    /// Present if the transaction is a group's.
    member: Option<Member>,
    pub node: &'a str,
    pub released: Released,
}

impl Error {
    pub(crate) fn is_worth_repeating(&self, attempts: &mut u32) -> bool {
        *attempts += 1;
        *attempts < MOST_ATTEMPTS && self.is_repeatable()
    }
}

pub(crate) async fn back_off(attempts: u32) {
    let [chance] = aenv_api::id::random();
    tokio::time::sleep(Duration::from_micros(40) * attempts * u32::from(chance)).await;
}

impl Catalog {
    pub fn has_lease(&self) -> bool {
        self.0.lease.as_ref().is_none_or(|lease| *lease.borrow() > Instant::now())
    }

    /// Fails unless this process may change the catalog and the store.
    pub async fn require_lease(&self) -> Result<()> {
        let Some(mut lease) = self.0.lease.as_ref().map(|lease| lease.subscribe()) else { return Ok(()) };
        let held = tokio::time::timeout(LEASE_WITHIN, lease.wait_for(|until| *until > Instant::now())).await;
        held.map(drop).map_err(|_| Error::NoLease)
    }

    pub(crate) async fn begin(&self) -> Result<Change<'_>> {
        self.require_lease().await?;
        let begin = if self.is_shared() { BEGIN_IN_POSTGRES } else { BEGIN_IN_SQLITE };
        let transaction = self.0.writer.begin(begin).await?;
        Ok(Change { transaction, member: None, node: self.node(), released: Released::default() })
    }

    pub(crate) async fn begin_attempt(&self, earlier_attempts: u32, is_grouped: bool) -> Result<Change<'_>> {
        if is_grouped && let Some(groups) = &self.0.groups {
            let (transaction, member) = groups.join().await?;
            return Ok(Change { transaction, member: Some(member), node: self.node(), released: Released::default() });
        }
        let mut change = self.begin().await?;
        if self.is_shared() && earlier_attempts >= QUEUE_AFTER {
            change.run(sql!(QUEUE)).await?;
        }
        Ok(change)
    }

    /// Runs one statement as a transaction, and says whether it changed a row.
    pub(crate) async fn change(&self, statement: impl Fn() -> Query + Sync) -> Result<bool> {
        Ok(transact!(self, |change| change.run(statement()).await?)?.0)
    }
}

impl Change<'_> {
    pub async fn commit(self) -> Result<Released> {
        match self.member {
            Some(member) => member.commit(self.transaction).await?,
            None => self.transaction.commit().await?,
        }
        Ok(self.released)
    }

    /// Says whether it changed a row.
    pub async fn run(&mut self, query: Query) -> Result<bool> {
        Ok(self.transaction.run(&query).await? > 0)
    }

    pub async fn all<T>(&mut self, query: Query, read: fn(&AnyRow) -> Result<T>) -> Result<Vec<T>> {
        self.transaction.rows(&query).await?.iter().map(read).collect()
    }

    pub async fn one<T>(&mut self, query: Query, read: fn(&AnyRow) -> Result<T>) -> Result<Option<T>> {
        Ok(self.all(query, read).await?.pop())
    }

    pub async fn finds(&mut self, query: Query) -> Result<bool> {
        Ok(self.one(query, |_| Ok(())).await?.is_some())
    }

    /// Notes that a snapshot's root is behind. This node writes it, unless another is at it already.
    pub async fn touch(&mut self, snapshot: Uuid) -> Result<()> {
        let changes = i64::from_ne_bytes(aenv_api::id::random());
        let insert = "INSERT INTO unstored VALUES ($1, $2, $3) ON CONFLICT (snapshot_id) DO UPDATE SET changes = $2";
        self.run(sql!(insert, snapshot, changes, self.node)).await.map(drop)
    }

    /// Removes a snapshot if nothing refers to it any more.
    pub async fn collect(&mut self, snapshot: Uuid) -> Result<()> {
        // One at a time: looking at a template's sandboxes would conflict with each start from it.
        if self.finds(sql!("SELECT 1 FROM builds WHERE snapshot_id = $1", snapshot)).await?
            || self.finds(sql!("SELECT 1 FROM sandboxes WHERE snapshot_id = $1 LIMIT 1", snapshot)).await?
            || self.is_volume(snapshot).await?
        {
            return Ok(());
        }
        let blobs = sql!("DELETE FROM snapshot_blobs WHERE snapshot_id = $1 RETURNING blob_id", snapshot);
        let blobs: Vec<Uuid> = self.all(blobs, first).await?;
        self.released.blobs.extend(blobs);
        self.run(sql!("DELETE FROM snapshots WHERE id = $1", snapshot)).await?;
        self.touch(snapshot).await
    }
}
