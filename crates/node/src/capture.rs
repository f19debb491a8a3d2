//! Taking a snapshot of a run: freeze, seal what changed, and let the guest go on before anything is synced.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use aenv_api::control;
use aenv_block::ExportId;
use aenv_store::{
    Manifest, Pin,
    manifest::{Memory, VERSION},
};
use anyhow::{Context, Result, bail};
use futures::future::join_all;

use crate::{
    Error, ErrorKind, Phases, agent, blobs,
    chain::Chain,
    pages::copy_staged,
    run::Run,
    services::Services,
    snapshot::{Pinned, reference},
};

/// The free bytes below which no guest is frozen.
const LEAST_DISK: u64 = 32 << 20;

/// What becomes of the guest once it is captured.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Continue,
    /// It stays frozen, for the caller to drop or to [thaw](Run::thaw).
    Stop,
}

impl Run {
    /// Returns a snapshot that is safe on disk. After a failure the guest may be frozen, and nothing is lost: whatever
    /// was sealed is part of the next snapshot.
    pub async fn capture(&mut self, with_memory: bool, then: Then, phases: &Phases) -> Result<Pinned> {
        self.prepare_capture(with_memory).await?;
        let snapshot = self.capture_unsynced(with_memory, then, phases).await?;
        self.sync().await?;
        phases.mark("sync");
        if then == Then::Continue {
            self.tidy();
        }
        Ok(snapshot)
    }

    /// Fails, without touching the guest, if a capture is bound to.
    pub fn check_capture(&self) -> Result<()> {
        if let Some(reason) = &self.spoiled {
            bail!("{reason}");
        }
        // A guest's writes wait for a full disk, and freezing it would wait for them.
        let (free, _) = self.services.gauge.disk();
        if free < LEAST_DISK {
            let message = format!("the host's disk has only {} MiB free; free some, and try again", free >> 20);
            bail!(Error::new(ErrorKind::Unavailable, message).with_code("disk_full"));
        }
        Ok(())
    }

    pub async fn prepare_capture(&mut self, with_memory: bool) -> Result<()> {
        self.check_capture()?;
        // A restored guest has all its memory.
        self.set_balloon(0).await?;
        if !with_memory {
            self.unpark().await?;
        }
        self.shorten().await
    }

    pub async fn capture_unsynced(&mut self, with_memory: bool, then: Then, phases: &Phases) -> Result<Pinned> {
        let reserve = || self.services.pins.reserve();
        let (mut layers, staged, devices): (Vec<_>, _, _) =
            (self.chains.iter().map(|_| reserve()).collect(), reserve(), reserve());
        self.write_record(&[&layers[..], std::slice::from_ref(&staged)].concat())?;
        let memory = layers.pop().context("a run has a chain of memory")?;
        // At worst all of the guest's memory is staged.
        let room = self.services.admission.spare(self.origin.shape().memory_bytes());
        let room = room.filter(|_| self.services.can_stage);
        // What a failure left staged must not end up above newer pages in the sink.
        let stage = with_memory && self.machine.parts.sink.is_some();
        let stage = stage && (room.is_some() || !self.machine.vm.staged()?.is_empty()?);
        let room = room.filter(|_| stage);
        phases.mark("prepare");

        let frozen_at = Instant::now();
        let state = match with_memory {
            true => Some(self.save_machine(layers, memory, stage, then, phases).await?),
            false => {
                // Without the memory, whatever the guest has only cached would be missing.
                self.tell(control::FREEZE_PATH).await?;
                phases.mark("freeze");
                let sealed = seal_all(&self.services, &self.machine.parts.disks, layers).await;
                self.extend(sealed)?;
                None
            }
        };
        phases.mark("save");
        if then == Then::Continue {
            self.thaw(with_memory).await?;
            phases.mark("thaw");
            self.catch_up(frozen_at.elapsed());
        }
        if stage {
            self.keep_staged(staged, then).await.context("cannot save the guest's memory")?;
            drop(room);
            phases.mark("copy");
        }

        if let Some(state) = &state {
            self.services.pins.blobs().create(devices.id(), |mut file| file.write_all(state))?;
            self.unsynced.push(devices.clone());
        }
        let mut manifest =
            Manifest { version: VERSION, defaults: self.defaults.clone(), ..self.origin.manifest.clone() };
        let mut chains = self.chains.iter().map(Chain::references);
        manifest.disks_mut().zip(&mut chains).for_each(|(disk, layers)| disk.layers = layers);
        let earlier = manifest.memory.take();
        manifest.memory = state.and(chains.next()).map(|layers| Memory {
            layers,
            template_layers: earlier.as_ref().map_or(0, |memory| memory.template_layers),
            devices: reference(&devices),
            modules: reference(&self.modules),
            wake_trace: earlier.and_then(|memory| memory.wake_trace),
            guest: self.guest.clone(),
            host: self.services.hypervisor.host().clone(),
        });
        Ok(Pinned::create(&self.services.pins, manifest)?)
    }

    /// Lets the guest go on after a capture. It does no harm if the guest was not frozen.
    pub async fn thaw(&mut self, with_memory: bool) -> Result<()> {
        if with_memory { self.go_on().await } else { self.tell(control::THAW_PATH).await }
    }

    /// A guest's clock may stand still while it is frozen. Once that adds up, it is set again in the background.
    pub fn catch_up(&mut self, frozen: Duration) {
        self.lag += frozen;
        if self.lag > agent::CLOCK_TOLERANCE {
            let link = self.link.clone();
            self.lag = Duration::ZERO;
            tokio::spawn(async move { agent::call(&link, control::CLOCK_PATH, &agent::clock()).await });
        }
    }

    /// Starts any merges that are due.
    pub fn tidy(&mut self) {
        self.chains.iter_mut().for_each(|chain| chain.tidy(&self.services));
    }

    /// Saves devices, memory and disks as of one moment, and returns the devices' state.
    async fn save_machine(
        &mut self,
        disks: Vec<Pin>,
        memory: Pin,
        stage: bool,
        then: Then,
        phases: &Phases,
    ) -> Result<Vec<u8>> {
        let (services, parts, vm) = (&self.services, &self.machine.parts, &mut self.machine.vm);
        vm.pause().await?;
        phases.mark("freeze");
        let disks = seal_all(services, &parts.disks, disks);
        let (state, mut sealed, memory) = match parts.sink {
            Some(sink) => {
                // The hypervisor forgets what it wrote, but the sink keeps it until a seal succeeds.
                let state = vm.save(stage).await?;
                phases.mark("dump");
                let (disks, memory) = tokio::join!(disks, seal(services, sink, memory));
                (Ok(state), disks, memory)
            }
            None => {
                // Left empty by a failure, which only makes the next layer larger.
                let mut saved = std::mem::take(&mut self.saved_pages);
                let (mapped, blobs, size) =
                    (vm.memory(), services.pins.blobs().clone(), self.origin.shape().memory_bytes());
                let copy = tokio::task::spawn_blocking(move || {
                    saved.save(mapped, &blobs, memory.id(), size, then).map(|()| (saved, memory))
                });
                let (state, disks, copy) = tokio::join!(vm.save(false), disks, copy);
                let memory = copy.unwrap_or_else(|error| Err(error.into())).context("cannot save the guest's memory");
                let memory = memory.map(|(saved, layer)| {
                    self.saved_pages = saved;
                    Some(layer)
                });
                (state, disks, memory)
            }
        };
        sealed.push(memory);
        self.extend(sealed).and(state)
    }

    /// Turns the staged pages into a layer, above any that the sink held.
    async fn keep_staged(&mut self, layer: Pin, then: Then) -> Result<()> {
        let (staged, blobs, id) = (self.machine.vm.staged()?, self.services.pins.blobs().clone(), layer.id());
        let size = self.origin.shape().memory_bytes();
        let staged =
            tokio::task::spawn_blocking(move || copy_staged(&staged, &blobs, id, size).map(|()| staged)).await??;
        self.unsynced.push(layer.clone());
        self.chains.last_mut().context("a run has a chain of memory")?.push(layer);
        // Freeing the pages takes a while, and those of a guest that ends go with it. Any that stay are saved again.
        if then == Then::Continue {
            tokio::task::spawn_blocking(move || staged.clear()).await??;
        }
        Ok(())
    }

    /// What was sealed belongs to its chain, whatever else failed. Returns the first failure.
    fn extend(&mut self, sealed: Vec<Result<Option<Pin>>>) -> Result<()> {
        let mut result = Ok(());
        for (chain, layer) in self.chains.iter_mut().zip(sealed) {
            match layer {
                Ok(Some(layer)) => {
                    self.unsynced.push(layer.clone());
                    chain.push(layer);
                }
                Ok(None) => {}
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    pub async fn sync(&mut self) -> Result<()> {
        if let Err(error) = blobs::sync(self.services.pins.blobs(), self.unsynced.iter().map(Pin::id)).await {
            // The kernel reports lost writes only once, so a second attempt would succeed and mean nothing.
            if !blobs::is_passing(&error) {
                self.spoiled =
                    Some(format!("the host's disk lost its data ({error}); copy its files out and delete it"));
                self.write_record(&[])?;
            }
            return Err(error.into());
        }
        self.unsynced.clear();
        Ok(())
    }

    /// Puts finished merges to use.
    async fn shorten(&mut self) -> Result<()> {
        for index in 0..self.chains.len() {
            let Some(shortened) = self.chains[index].shortened(&self.services).await else { continue };
            let export = match self.machine.parts.disks.get(index) {
                Some(disk) => Some((*disk, shortened.ids())),
                // Nobody reads the sink, so this only closes the layers that it sealed.
                None => self.machine.parts.sink.map(|sink| (sink, Vec::new())),
            };
            self.services.block.attach(export.into_iter().collect()).await?;
            let _replaced = std::mem::replace(&mut self.chains[index], shortened);
            self.write_record(&[])?;
        }
        Ok(())
    }
}

async fn seal_all(services: &Services, exports: &[ExportId], layers: Vec<Pin>) -> Vec<Result<Option<Pin>>> {
    join_all(exports.iter().zip(layers).map(|(export, layer)| seal(services, *export, layer))).await
}

/// Returns the layer, unless nothing was written.
pub async fn seal(services: &Services, export: ExportId, layer: Pin) -> Result<Option<Pin>> {
    match services.block.seal(export, layer.id()).await {
        // Only the reply was lost.
        Err(_) if services.pins.blobs().path(layer.id()).exists() => Ok(Some(layer)),
        sealed => Ok(sealed.context("cannot seal the sandbox's changes")?.then_some(layer)),
    }
}
