//! Taking a snapshot of a run: freeze, seal what changed, and let the guest go on before anything is synced.
//!
//! The run's record names the new layers before any is made, so a server that dies in the middle loses none. After a
//! failure the guest may still be frozen, and the caller must thaw or drop it.

use std::time::Instant;

use aenv_store::{
    Manifest,
    manifest::{Memory, VERSION},
};
use aenv_vm::Pages;
use futures::future::OptionFuture;

use super::{
    guest::{Frozen, Run},
    layers::{Reserved, SavedMachine},
    memory::Then,
    record::Activity,
};
use crate::{
    blobs::{Pinned, reference},
    error::{Context, Result},
    interrupt::Wait,
    machine::wake_trace,
    phases::Phases,
};

/// What a snapshot keeps of a guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// Its disks, memory and devices.
    Everything,
    /// Its disks alone, so that it starts by booting.
    Disks,
}

impl Contents {
    /// From the `memory` of a client's request.
    pub fn with_memory(memory: bool) -> Self {
        if memory { Self::Everything } else { Self::Disks }
    }
}

impl Run {
    /// Returns a snapshot that is safe on the host's disk.
    pub async fn capture(&mut self, contents: Contents, then: Then, phases: &Phases) -> Result<Pinned> {
        self.prepare_capture(contents).await?;
        let snapshot = self.capture_unsynced(contents, then, phases).await?;
        self.sync().await?;
        phases.mark("sync");
        if then == Then::Continue {
            self.start_merges();
        }
        Ok(snapshot)
    }

    /// Freezes a guest that was started as [`Supply::Traced`](super::Supply), and records the memory that it has touched.
    pub async fn record_wake_trace(&mut self) -> Result<wake_trace::Recorded> {
        // A running guest would go on freeing pages, which drops them from the cache of the file that is read below.
        self.freeze_cpus().await?;
        let pins = self.factory.pins.clone();
        let memory = self.machine.vm().memory();
        let file = self.factory.block.path(self.machine.exports().memory);
        Ok(tokio::task::spawn_blocking(move || wake_trace::record(&pins, &memory.touched()?.ranges, &file)).await??)
    }

    /// Fails, without touching the guest, if a capture is bound to.
    pub fn check_capture(&self) -> Result<()> {
        self.layers.check()
    }

    pub fn start_merges(&mut self) {
        self.layers.start_merges();
    }

    /// Does whatever may have to be waited for, while the guest still runs.
    pub(super) async fn prepare_capture(&mut self, contents: Contents) -> Result<()> {
        self.check_capture()?;
        // A guest that is restored from the snapshot should have all of its memory.
        self.set_balloon(0).await?;
        if contents == Contents::Disks {
            self.unpark().await?;
        }
        while let Some(_replaced) = self.layers.use_a_merge(&self.machine).await? {
            self.write_record(Activity::None)?;
        }
        Ok(())
    }

    pub(super) async fn capture_unsynced(&mut self, contents: Contents, then: Then, phases: &Phases) -> Result<Pinned> {
        let reserved = self.layers.reserve();
        self.write_record(Activity::Capturing(reserved.ids()))?;
        phases.mark("prepare");

        let frozen_at = Instant::now();
        match contents {
            Contents::Everything => self.freeze_cpus().await?,
            Contents::Disks if self.frozen == Frozen::Filesystems => {}
            Contents::Disks => self.freeze_filesystems().await?,
        }
        phases.mark("freeze");
        let loaded = self.machine.vm().loaded_memory().filter(|_| contents == Contents::Everything);
        let touched = loaded.map(|memory| tokio::task::spawn_blocking(move || memory.touched()));
        let saved = self.save_frozen(contents, reserved, then, phases).await?;
        phases.mark("save");
        if then == Then::Continue {
            self.thaw().await?;
            phases.mark("thaw");
            self.catch_up(frozen_at.elapsed());
        }

        let mut manifest = Manifest {
            version: VERSION,
            defaults: self.defaults.clone(),
            memory: None,
            ..self.origin.manifest.clone()
        };
        let mut extension = self.origin.manifest.extension();
        extension.is_workload_pending = false;
        extension.is_rolled_back = false;
        manifest.set_extension(&extension);
        self.layers.describe_disks(&mut manifest);
        if let Some(saved) = saved {
            if let Some(deferred) = saved.deferred {
                self.layers.add_to_memory(deferred.await.context("cannot save the guest's memory")?);
                phases.mark("copy");
            }
            // Without a trace of its own, the guest only wakes more slowly.
            let touched = OptionFuture::from(touched).await.and_then(|touched| touched.ok()?.ok());
            manifest.memory = Some(self.describe_memory(&saved.devices, touched)?);
        }
        Pinned::create(&self.factory.pins, manifest)
    }

    /// Sealing waits for the block server for as long as that takes, so a delete may cut it short.
    async fn save_frozen(
        &mut self,
        contents: Contents,
        reserved: Reserved,
        then: Then,
        phases: &Phases,
    ) -> Result<Option<SavedMachine>> {
        let interrupt = self.machine.interrupt().clone();
        let save = async {
            match contents {
                Contents::Everything => {
                    self.layers.save_machine(&mut self.machine, reserved, then, phases).await.map(Some)
                }
                Contents::Disks => self.layers.save_disks(reserved).await.map(|()| None),
            }
        };
        let saved = interrupt.wait(Wait::Transfer, save).await;
        saved.inspect_err(|_| self.end_after_cut_save())?
    }

    /// A layer may have been sealed and not added to its chain, so this guest must never be saved again.
    pub(super) fn end_after_cut_save(&mut self) {
        self.layers.spoil("a save of its disks was cut short");
        self.machine.vm().process().kill();
    }

    fn describe_memory(&mut self, devices: &[u8], touched: Option<Pages>) -> Result<Memory> {
        let devices = self.layers.write_blob(devices)?;
        let trace =
            touched.map(|pages| self.layers.write_blob(&wake_trace::of_working_set(pages.ranges))).transpose()?;
        let earlier = self.origin.manifest.memory.as_ref();
        Ok(Memory {
            layers: self.layers.describe_memory(),
            template_layers: earlier.map_or(0, |memory| memory.template_layers),
            devices: reference(&devices),
            modules: reference(&self.modules),
            wake_trace: trace.as_ref().map(reference).or(earlier.and_then(|memory| memory.wake_trace)),
            guest: self.guest.clone(),
            host: aenv_vm::saved_on(self.factory.machines.host(), &self.booted_on),
        })
    }

    pub(super) async fn sync(&mut self) -> Result<()> {
        let synced = self.layers.sync().await;
        // The kernel will not tell the next server that data was lost, so the record must.
        if synced.is_err() && self.layers.spoiled().is_some() {
            self.write_record(Activity::None)?;
        }
        synced
    }
}
