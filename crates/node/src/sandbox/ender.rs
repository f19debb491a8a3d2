//! Ending sandboxes, and deciding whether one that met a failure must end.
//!
//! Nothing here reads a snapshot before an end is recorded, or waits for a guest beyond a moment for its journal. So ending
//! works whatever is wrong.

use std::{collections::BTreeMap, sync::Arc};

use aenv_api::observation::Ending;
use aenv_catalog::{Event, Sandbox as Record, State};
use parking_lot::Mutex;

use super::{records::Records, state::Sandbox};
use crate::{
    error::{Error, Result},
    machine::Pool,
    run::Death,
};

const UNSAVED: &str = "volume_not_saved";

pub struct Ender {
    records: Records,
    pool: Arc<Pool>,
    counts: Mutex<BTreeMap<&'static str, u64>>,
}

impl Ender {
    pub fn new(records: Records, pool: Arc<Pool>) -> Self {
        Self { records, pool, counts: Mutex::default() }
    }

    /// How many sandboxes have ended here since the server started, by the code of the cause.
    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        self.counts.lock().clone()
    }

    /// If the end cannot be recorded, nothing has changed.
    pub(super) async fn end(&self, sandbox: &mut Sandbox, ending: Ending, cause: &str) -> Result<()> {
        match ending.is_intended() {
            true => sandbox.recorder().read_last().await,
            false => sandbox.recorder().read_host().await,
        }
        let mut record = sandbox.record().ended(ending, cause.to_owned());
        if !ending.is_intended() {
            record.history.push(Event { time: record.end_at, text: sandbox.console(), is_console: true });
        }
        if let State::Paused { snapshot } = sandbox.record().state {
            self.pool.discard(snapshot);
        }
        self.records.commit(sandbox, record, None).await?;
        tracing::info!(code = ending.code(), "ended");
        *self.counts.lock().entry(ending.code()).or_default() += 1;
        Ok(())
    }

    /// `loss` is what its volumes lack, if anything.
    pub(super) async fn time_out(&self, sandbox: &mut Sandbox, loss: Option<String>) -> Result<()> {
        self.end(sandbox, Ending::Timeout, &with_loss("it reached its timeout", loss.as_deref())).await
    }

    /// A sandbox that has failed gives up its last snapshot, and the client learns why it had ended. It also learns of
    /// any `loss` in the sandbox's volumes.
    pub(super) async fn delete(&self, sandbox: &mut Sandbox, loss: Option<String>) -> Result<()> {
        let State::Ended { ending, cause, .. } = sandbox.record().state.clone() else {
            self.end(sandbox, Ending::Deleted, &with_loss("it was deleted", loss.as_deref())).await?;
            let Some(loss) = loss else { return Ok(()) };
            return Err(Error::internal(format!("sandbox {} was deleted, but {loss}", sandbox.id())).with_code(UNSAVED));
        };
        let record = Record { state: State::Ended { ending, cause, last: None }, ..sandbox.draft() };
        self.records.commit(sandbox, record, None).await?;
        Err(Error::ended(sandbox.record()))
    }

    /// Ends a sandbox whose guest is gone, even if that cannot be recorded.
    pub(super) async fn fail(&self, sandbox: &mut Sandbox, Death { ending, cause }: Death) {
        tracing::warn!("failed: {cause}");
        if let Err(error) = self.end(sandbox, ending, &cause).await {
            tracing::error!("cannot record its end: {error}");
            sandbox.drop_guest(sandbox.record().ended(ending, cause));
        }
    }

    /// Follows a failed `operation` on a running guest, which is never left frozen. Returns `error` with the outcome.
    pub(super) async fn carry_on(&self, sandbox: &mut Sandbox, operation: &str, error: Error) -> Error {
        let is_ending = sandbox.interrupt().is_ending();
        let Ok(run) = sandbox.run() else { return error };
        let thawed = run.thaw().await;
        let outcome = match thawed {
            // The interrupt may itself have killed the hypervisor, and the delete or the deadline is the true cause.
            _ if is_ending => "is ending".to_owned(),
            // The error may only be a symptom, such as memory that can no longer be read.
            _ if run.machine().has_exited() => {
                let death = run.death().await;
                let outcome = format!("has ended ({})", death.cause);
                self.fail(sandbox, death).await;
                outcome
            }
            Ok(()) => "is still running".to_owned(),
            Err(obstacle) => {
                let cause = format!("it could not go on after a failed {operation}: {obstacle}");
                self.fail(sandbox, Death { ending: Ending::Failed, cause }).await;
                format!("has ended ({obstacle})")
            }
        };
        sandbox.open_entrance();
        error.context(format!("the {operation} failed, and sandbox {} {outcome}", sandbox.id()))
    }
}

/// The cause of an end, and what the sandbox's volumes lack.
pub(super) fn with_loss(cause: &str, loss: Option<&str>) -> String {
    loss.map_or_else(|| cause.to_owned(), |loss| format!("{cause}, and {loss}"))
}
