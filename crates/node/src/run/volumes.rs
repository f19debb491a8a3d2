//! Sealing what a guest has written to its volumes, apart from any snapshot of it.

use aenv_api::control;
use aenv_store::manifest::MountedVolume;

use super::{guest::Run, record::Activity};
use crate::{
    error::{Error, Result},
    interrupt::Interrupt,
};

/// A run's volumes at one moment. Their layers are safe on the host's disk, and the run keeps them pinned.
pub struct SealedVolumes {
    pub volumes: Vec<MountedVolume>,
    /// Why the guest did not write what it had only cached. The volumes are then as after a loss of power.
    pub unflushed: Option<Error>,
}

impl Run {
    /// Also works once the guest has ended. A guest that lives goes on afterwards, whatever the outcome.
    ///
    /// Neither a delete nor the deadline cuts this short, since the volumes must outlive both. The agent's own time
    /// limits bound it.
    pub async fn seal_volumes(&mut self) -> Result<SealedVolumes> {
        let interrupt = self.machine.interrupt().clone();
        self.machine.set_interrupt(Interrupt::default());
        let sealed = self.freeze_and_seal_volumes().await;
        self.machine.set_interrupt(interrupt);
        sealed
    }

    async fn freeze_and_seal_volumes(&mut self) -> Result<SealedVolumes> {
        self.check_capture()?;
        self.use_merges().await?;
        let reserved = self.layers.reserve();
        self.write_record(Activity::Capturing(reserved.ids()))?;
        let unflushed = self.freeze_volumes().await.err();
        if unflushed.is_some() {
            // A guest that only waits for the block server has lost nothing, and a later attempt will get all of it.
            self.factory.block.check().await?;
        }
        let sealed = self.layers.save_volumes(reserved).await;
        if unflushed.is_none() {
            self.thaw().await?;
        }
        sealed?;
        self.sync().await?;
        self.start_merges();
        let mut manifest = self.origin.manifest.clone();
        self.layers.describe_disks(&mut manifest);
        Ok(SealedVolumes { volumes: manifest.volumes(), unflushed })
    }

    async fn freeze_volumes(&mut self) -> Result<()> {
        if self.machine.has_exited() {
            return Err(self.machine.exit_error().await);
        }
        self.unpark().await?;
        self.freeze_through_agent(control::FREEZE_VOLUMES_PATH).await
    }
}
