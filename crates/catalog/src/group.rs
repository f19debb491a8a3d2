//! Changes to SQLite that share a transaction, and so a sync.
//!
//! A task begins the transaction, lends it to each change that is waiting by then, and commits it. Nobody waits for
//! company: a group is whoever arrived while the one before was being synced.
//!
//! - No change is answered before the commit, and readers have connections of their own. So nothing that a power loss
//!   could undo is ever acted on.
//! - If a change fails or is dropped midway, or the commit fails, the whole transaction is rolled back. Each change then
//!   runs again in a transaction of its own. So a caller only ever gets the error of its own change.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};

use crate::{
    Result,
    pool::{Pool, Transaction},
};

/// A transaction that began by reading would not wait for another process's write.
pub(crate) const BEGIN_IN_SQLITE: &str = "BEGIN IMMEDIATE";
/// Bounds how long a group's first change waits for the others.
const LARGEST_GROUP: usize = 64;

/// Where a waiting change gets the transaction.
type Turn = oneshot::Sender<(Transaction<'static>, Member)>;

pub(crate) struct Groups {
    writer: Pool,
    arrivals: mpsc::UnboundedSender<Turn>,
    /// Held by the task whose group is under way.
    waiting: Arc<Mutex<mpsc::UnboundedReceiver<Turn>>>,
}

/// A change's way to give the transaction back, and with it where to tell of the commit.
pub(crate) struct Member(oneshot::Sender<(Transaction<'static>, oneshot::Sender<()>)>);

impl Groups {
    pub fn new(writer: Pool) -> Self {
        let (arrivals, waiting) = mpsc::unbounded_channel();
        Self { writer, arrivals, waiting: Arc::new(Mutex::new(waiting)) }
    }

    /// Waits for a turn with a group's transaction.
    pub async fn join(&self) -> Result<(Transaction<'static>, Member)> {
        let (turn, granted) = oneshot::channel();
        self.arrivals.send(turn).map_err(|_| given_up())?;
        // A task for each change means that none is left waiting. Most find that an earlier one has served theirs.
        let writer = self.writer.clone();
        let waiting = self.waiting.clone();
        tokio::spawn(async move { run_group(&writer, &mut *waiting.lock().await).await });
        Ok(granted.await.map_err(|_| given_up())?)
    }
}

impl Member {
    /// Returns once the whole group is durable.
    pub async fn commit(self, transaction: Transaction<'static>) -> Result<()> {
        let (report, committed) = oneshot::channel();
        self.0.send((transaction, report)).map_err(|_| given_up())?;
        Ok(committed.await.map_err(|_| given_up())?)
    }
}

/// No caller sees this, since its change runs again alone.
fn given_up() -> sqlx::Error {
    sqlx::Error::WorkerCrashed
}

/// Returning early rolls the group back, and dropping its members' channels tells them so.
async fn run_group(writer: &Pool, waiting: &mut mpsc::UnboundedReceiver<Turn>) {
    if waiting.is_empty() {
        return;
    }
    let Ok(mut transaction) = writer.begin(BEGIN_IN_SQLITE).await else {
        // Otherwise each would wait for the failures of all before it.
        while waiting.try_recv().is_ok() {}
        return;
    };
    let mut reports = Vec::new();
    while reports.len() < LARGEST_GROUP
        && let Ok(turn) = waiting.try_recv()
    {
        let (give_back, given_back) = oneshot::channel();
        transaction = match turn.send((transaction, Member(give_back))) {
            // Its caller left before it had changed anything.
            Err((transaction, _)) => transaction,
            Ok(()) => {
                let Ok((transaction, report)) = given_back.await else { return };
                reports.push(report);
                transaction
            }
        };
    }
    if transaction.commit().await.is_ok() {
        for report in reports {
            let _ = report.send(());
        }
    }
}
