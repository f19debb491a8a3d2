//! Carrying out the governor's requests on a running sandbox. Clients notice none of them, but for the time they take.

use std::sync::Arc;

use aenv_api::observation::Ending;
use aenv_catalog::{Sandbox as Record, State};

use super::{ender::Ender, records::Records, request::Reclaim, starter::Starter, state::Sandbox};
use crate::{
    blobs::{Blobs, Pinned},
    error::Result,
    interrupt::Urgency,
    run::Death,
};

pub struct Reclaimer {
    records: Records,
    ender: Arc<Ender>,
    starter: Arc<Starter>,
    blobs: Arc<Blobs>,
}

impl Reclaimer {
    pub fn new(records: Records, ender: Arc<Ender>, starter: Arc<Starter>, blobs: Arc<Blobs>) -> Self {
        Self { records, ender, starter, blobs }
    }

    pub(super) async fn reclaim(&self, sandbox: &mut Sandbox, reclaim: Reclaim) -> Result<()> {
        match reclaim {
            Reclaim::Balloon { mib } => sandbox.run()?.set_balloon(mib).await,
            Reclaim::Park => sandbox.run()?.park().await,
            Reclaim::Unpark => sandbox.run()?.unpark().await,
            Reclaim::Shrink => self.shrink(sandbox).await,
        }
    }

    async fn shrink(&self, sandbox: &mut Sandbox) -> Result<()> {
        sandbox.recorder().read_counters().await;
        let run = sandbox.run()?;
        run.check_capture()?;
        let snapshot = match run.save_for_shrink().await {
            Ok(snapshot) => snapshot,
            Err(error) => {
                let error = self.ender.carry_on(sandbox, "shrink", error).await;
                tracing::warn!("{error}");
                return Err(error);
            }
        };
        if let Err(error) = run.reload(snapshot.clone()).await {
            tracing::warn!("cannot shrink in place: {error}");
            return self.move_to_new_machine(sandbox, snapshot).await;
        }
        // The hypervisor is a new process, which the meter must learn of.
        sandbox.open_entrance();
        sandbox.run()?.settle_after_shrink().await
    }

    /// Finishes a shrink whose machine is lost. The guest keeps everything but its connections. If it cannot start it is
    /// left paused, for a later resume.
    pub(super) async fn move_to_new_machine(&self, sandbox: &mut Sandbox, snapshot: Arc<Pinned>) -> Result<()> {
        sandbox.close_entrance();
        let mut paused =
            Record { state: State::Paused { snapshot: snapshot.id }, paused_with_memory: true, ..sandbox.draft() };
        paused.note("it was paused, as its hypervisor was lost while it shrank");
        let saved = async {
            self.blobs.sync(snapshot.manifest.blobs().filter(|blob| self.blobs.is_local(*blob))).await?;
            self.records.commit(sandbox, paused, Some(&snapshot)).await
        };
        if let Err(error) = saved.await {
            let cause = format!("it could not be saved after a failed shrink: {error}");
            self.ender.fail(sandbox, Death { ending: Ending::Failed, cause }).await;
            return Err(error);
        }
        let replaced = self.starter.replace_machine(sandbox, snapshot).await;
        // A paused sandbox has no deadline, so one that cut this start short would otherwise never be met.
        if replaced.is_err() && sandbox.interrupt().urgency() == Urgency::Timeout {
            self.ender.time_out(sandbox, None).await?;
        }
        replaced
    }
}
