//! Sealing what a guest has written to its volumes, apart from any snapshot of it.

use std::time::Duration;

use aenv_api::control;
use aenv_store::manifest::MountedVolume;

use super::{
    guest::{Frozen, Run},
    memory::Then,
    record::Activity,
};
use crate::{
    error::{Error, Result},
    interrupt::{Interrupt, Urgency, Wait},
    machine::DiskName,
};

/// A run's volumes at one moment. Their layers are safe on the host's disk, and the run keeps them pinned.
pub struct SealedVolumes {
    pub volumes: Vec<MountedVolume>,
    /// Why the guest did not write what it had only cached. The volumes are then as after a loss of power.
    pub unflushed: Option<Error>,
}

/// How long a save of volumes may take, and how long an end waits for one that keeps failing.
pub fn volume_patience(agent_timeout: Duration) -> Duration {
    agent_timeout.saturating_mul(5)
}

impl Run {
    /// Also works once the guest has ended. With [`Then::Stop`] the volumes stay frozen until [`Run::thaw`] or a greeting,
    /// whatever the outcome, so that no program is told of a write which they lack.
    ///
    /// Neither a delete nor the deadline cuts this short, since the volumes must outlive both. It has a limit of its own.
    pub async fn seal_volumes(&mut self, then: Then) -> Result<SealedVolumes> {
        let limit = Interrupt::default();
        let patience = volume_patience(self.link.agent_timeout());
        let reach_limit = async {
            tokio::time::sleep(patience).await;
            limit.set(Urgency::Delete);
            std::future::pending().await
        };
        let interrupt = self.machine.interrupt().clone();
        self.machine.set_interrupt(limit.clone());
        let sealed = tokio::select! {
            sealed = self.freeze_and_seal_volumes(then) => sealed,
            never = reach_limit => never,
        };
        self.machine.set_interrupt(interrupt);
        sealed.map_err(|error| match limit.is_ending() {
            true => Error::internal(format!("saving them took over {} s", patience.as_secs())),
            false => error,
        })
    }

    /// Starts any merges of the volumes' layers that are due, for a later save to use.
    pub fn start_volume_merges(&mut self) {
        self.layers.start_volume_merges();
    }

    pub fn holds_volumes_frozen(&self) -> bool {
        self.are_volumes_frozen
    }

    async fn freeze_and_seal_volumes(&mut self, then: Then) -> Result<SealedVolumes> {
        self.check_capture()?;
        while let Some(_replaced) = self.layers.use_a_disk_merge(&self.machine, DiskName::is_volume).await? {
            self.write_record(Activity::None)?;
        }
        let reserved = self.layers.reserve();
        self.write_record(Activity::Capturing(reserved.ids()))?;
        let unflushed = self.freeze_volumes().await.err();
        if unflushed.is_some() {
            // A guest that only waits for the block server has lost nothing, and a later attempt will get all of it.
            self.factory.block.check().await?;
        }
        let limit = self.machine.interrupt().clone();
        let sealed = limit.wait(Wait::Transfer, self.layers.save_volumes(reserved)).await;
        let sealed = sealed.inspect_err(|_| self.end_after_cut_save())?;
        if then == Then::Continue && unflushed.is_none() {
            self.thaw().await?;
        }
        sealed?;
        self.sync().await?;
        if then == Then::Continue {
            self.start_volume_merges();
        }
        let mut manifest = self.origin.manifest.clone();
        self.layers.describe_disks(&mut manifest);
        Ok(SealedVolumes { volumes: manifest.volumes(), unflushed })
    }

    async fn freeze_volumes(&mut self) -> Result<()> {
        if self.machine.has_exited() {
            return Err(self.machine.exit_error().await);
        }
        self.unpark().await?;
        self.freeze_through_agent(control::FREEZE_VOLUMES_PATH).await?;
        // A capture that follows must still freeze the root, or the CPUs.
        self.frozen = Frozen::No;
        self.are_volumes_frozen = true;
        Ok(())
    }
}
