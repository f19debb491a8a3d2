//! The layers of a run's disks and of its memory.
//!
//! A layer that has been sealed joins its chain at once, whatever else fails, because the changes in it exist nowhere
//! else. So after a failed capture, the next snapshot has everything.

use std::sync::Arc;

use aenv_api::control::PageRecords;
use aenv_block::{Client, ExportId};
use aenv_store::{Manifest, Pin, manifest::BlobRef};
use futures::future::{BoxFuture, join_all};
use uuid::Uuid;

use super::memory::{MemoryLayers, MemorySaver, MemorySavers, Then};
use crate::{
    blobs::{Blobs, Chain, Merger, can_sync_again, ids, seal},
    capacity::Gauge,
    error::{Error, Result},
    machine::{DiskName, Exports, Machine},
    phases::Phases,
};

/// The free bytes on the host's disk below which no guest is frozen.
const LEAST_DISK: u64 = 32 << 20;

/// The IDs of the layers in each of a run's chains, bottom first.
#[derive(Debug, Clone, PartialEq)]
pub struct LayerIds {
    pub disks: Vec<(DiskName, Vec<Uuid>)>,
    pub memory: Vec<Uuid>,
}

impl LayerIds {
    pub fn of(manifest: &Manifest) -> Self {
        Self {
            disks: DiskName::all_in(manifest).map(|(name, disk)| (name, ids(&disk.layers))).collect(),
            memory: manifest.memory.as_ref().map(|memory| ids(&memory.layers)).unwrap_or_default(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Uuid> {
        self.disks.iter().flat_map(|(_, layers)| layers).chain(&self.memory).copied()
    }
}

/// The names of the layers that one capture may add.
pub struct Reserved {
    pub disks: Vec<(DiskName, Pin)>,
    pub memory: MemoryLayers,
}

impl Reserved {
    pub fn ids(&self) -> LayerIds {
        LayerIds {
            disks: self.disks.iter().map(|(name, layer)| (*name, vec![layer.id()])).collect(),
            memory: vec![self.memory.frozen.id(), self.memory.deferred.id()],
        }
    }
}

/// What makes and keeps the layers of all of a node's runs.
pub struct LayerStore {
    blobs: Arc<Blobs>,
    block: Arc<Client>,
    merger: Merger,
    savers: MemorySavers,
    gauge: Arc<Gauge>,
}

impl LayerStore {
    pub fn new(blobs: Arc<Blobs>, block: Arc<Client>, merger: Merger, savers: MemorySavers, gauge: Arc<Gauge>) -> Self {
        Self { blobs, block, merger, savers, gauge }
    }

    /// The chains of a run that came from `origin`, and whose layers are now `layers`.
    pub fn open(self: &Arc<Self>, origin: &Manifest, exports: &Exports, layers: LayerIds) -> Result<Layers> {
        let pin =
            |layers: Vec<Uuid>| layers.into_iter().map(|layer| self.blobs.pins().pin(layer)).collect::<Result<_, _>>();
        let mut disks = Vec::new();
        for (name, layers) in layers.disks {
            let disk = DiskName::all_in(origin).find_map(|(other, disk)| (other == name).then_some(disk));
            let (Some(disk), Some(export)) = (disk, exports.disk(name)) else {
                return Err(Error::internal(format!("the machine lacks {name}")));
            };
            disks.push(DiskChain { name, export, chain: Chain::new(pin(layers)?, disk.image_layers, disk.size) });
        }
        let shape = aenv_vm::Shape { cpus: origin.cpus, memory_mib: origin.memory_mib };
        let shared = origin.memory.as_ref().map_or(0, |memory| memory.template_layers);
        let memory = MemoryChain {
            chain: Chain::new(pin(layers.memory)?, shared, shape.memory_bytes()),
            saver: self.savers.for_machine(exports, shape)?,
        };
        Ok(Layers { store: self.clone(), disks, memory, unsynced: Vec::new(), spoiled: None })
    }

    async fn seal_disks(
        &self,
        disks: &[DiskChain],
        layers: Vec<(DiskName, Pin)>,
    ) -> Vec<(DiskName, Result<Option<Pin>>)> {
        let mut seals = Vec::new();
        for (name, layer) in layers {
            let export = disks.iter().find(|disk| disk.name == name).map(|disk| disk.export);
            seals.extend(
                export.map(|export| async move { (name, seal(&self.block, self.blobs.local(), export, layer).await) }),
            );
        }
        join_all(seals).await
    }
}

struct DiskChain {
    name: DiskName,
    export: ExportId,
    chain: Chain,
}

struct MemoryChain {
    chain: Chain,
    saver: Box<dyn MemorySaver>,
}

pub struct Layers {
    store: Arc<LayerStore>,
    disks: Vec<DiskChain>,
    memory: MemoryChain,
    /// The blobs that were made since the last sync.
    unsynced: Vec<Pin>,
    /// Why no further snapshot could be trusted.
    spoiled: Option<String>,
}

/// A machine that has been saved, but for any memory that can wait until its guest has gone on.
pub struct SavedMachine {
    pub devices: Vec<u8>,
    pub deferred: Option<BoxFuture<'static, Result<Pin>>>,
}

impl Layers {
    pub fn ids(&self) -> LayerIds {
        let disks = self.disks.iter().map(|disk| (disk.name, disk.chain.ids())).collect();
        LayerIds { disks, memory: self.memory.chain.ids() }
    }

    pub fn spoiled(&self) -> Option<&str> {
        self.spoiled.as_deref()
    }

    pub fn spoil(&mut self, reason: &str) {
        self.spoiled = Some(reason.to_owned());
    }

    /// Takes on what an earlier server knew. Nothing tells which layers it had synced, so all local ones count as new.
    pub fn inherit(&mut self, spoiled: Option<String>) -> Result<()> {
        self.spoiled = spoiled;
        for layer in self.ids().all().filter(|layer| self.store.blobs.is_local(*layer)) {
            self.unsynced.push(self.store.blobs.pins().pin(layer)?);
        }
        Ok(())
    }

    /// Fails if a capture is bound to.
    pub fn check(&self) -> Result<()> {
        if let Some(reason) = &self.spoiled {
            return Err(Error::internal(reason));
        }
        // A guest's writes wait while the disk is full, and freezing the guest would wait for them.
        let (free, _) = self.store.gauge.disk();
        if free < LEAST_DISK {
            return Err(Error::disk_full(format!(
                "the host's disk has only {} MiB free; free some, and try again",
                free >> 20
            )));
        }
        Ok(())
    }

    pub fn reserve(&self) -> Reserved {
        let pins = self.store.blobs.pins();
        Reserved {
            disks: self.disks.iter().map(|disk| (disk.name, pins.reserve())).collect(),
            memory: MemoryLayers { frozen: pins.reserve(), deferred: pins.reserve() },
        }
    }

    /// Seals what has been written to the disks.
    pub async fn save_disks(&mut self, reserved: Reserved) -> Result<()> {
        let sealed = self.store.seal_disks(&self.disks, reserved.disks).await;
        self.add_to_disks(sealed)
    }

    /// Like [`Self::save_disks`], for the volumes alone.
    pub async fn save_volumes(&mut self, mut reserved: Reserved) -> Result<()> {
        reserved.disks.retain(|(name, _)| name.is_volume());
        self.save_disks(reserved).await
    }

    /// Saves a paused machine's devices, memory and disks.
    pub async fn save_machine(
        &mut self,
        machine: &mut Machine,
        reserved: Reserved,
        then: Then,
        phases: &Phases,
    ) -> Result<SavedMachine> {
        let mut sealed = Vec::new();
        let seal_disks = Box::pin(async { sealed = self.store.seal_disks(&self.disks, reserved.disks).await });
        let saved = self.memory.saver.save(machine, reserved.memory, then, seal_disks, phases).await;
        let disks = self.add_to_disks(sealed);
        if let Some(layer) = saved.frozen? {
            self.add_to_memory(layer);
        }
        disks?;
        Ok(SavedMachine { devices: saved.devices?, deferred: saved.deferred })
    }

    /// Adds every layer that was sealed, and returns the first failure.
    fn add_to_disks(&mut self, sealed: Vec<(DiskName, Result<Option<Pin>>)>) -> Result<()> {
        let mut result = Ok(());
        for (name, layer) in sealed {
            match (layer, self.disks.iter_mut().find(|disk| disk.name == name)) {
                (Ok(Some(layer)), Some(disk)) => {
                    self.unsynced.push(layer.clone());
                    disk.chain.push(layer);
                }
                (Ok(_), _) => {}
                (Err(error), _) => result = result.and(Err(error)),
            }
        }
        result
    }

    pub fn set_page_records(&mut self, records: Option<PageRecords>) {
        self.memory.saver.set_page_records(records);
    }

    pub fn add_to_memory(&mut self, layer: Pin) {
        self.unsynced.push(layer.clone());
        self.memory.chain.push(layer);
    }

    /// Makes a blob that is synced with the layers.
    pub fn write_blob(&mut self, bytes: &[u8]) -> Result<Pin> {
        let blob = self.store.blobs.pins().reserve();
        self.store.blobs.local().create(blob.id(), |mut file| std::io::Write::write_all(&mut file, bytes))?;
        self.unsynced.push(blob.clone());
        Ok(blob)
    }

    /// Gives a manifest's disks the layers that they have now.
    pub fn describe_disks(&self, manifest: &mut Manifest) {
        let mut volumes = manifest.volumes();
        for disk in &self.disks {
            let described = match disk.name {
                DiskName::Root => Some(&mut manifest.disk),
                DiskName::Drive(index) => manifest.drives.get_mut(index).map(|drive| &mut drive.disk),
                DiskName::Volume(window) => volumes.get_mut(window).map(|volume| &mut volume.disk),
            };
            if let Some(described) = described {
                described.layers = disk.chain.references();
            }
        }
        if !volumes.is_empty() {
            manifest.set_volumes(volumes);
        }
    }

    pub fn describe_memory(&self) -> Vec<BlobRef> {
        self.memory.chain.references()
    }

    /// Says that a new hypervisor has loaded all that was saved.
    pub fn restart(&mut self) {
        self.memory.saver.restart();
    }

    /// The files of the memory's layers that have not been synced yet.
    pub fn unsynced_memory(&self) -> Vec<std::path::PathBuf> {
        let layers = self.memory.chain.ids();
        let unsynced = self.unsynced.iter().map(Pin::id).filter(|blob| layers.contains(blob));
        unsynced.map(|layer| self.store.blobs.local().path(layer)).collect()
    }

    pub async fn sync(&mut self) -> Result<()> {
        let blobs: Vec<_> = self.unsynced.iter().map(Pin::id).collect();
        if let Err(error) = self.store.blobs.sync(blobs).await {
            if !can_sync_again(&error) {
                self.spoiled =
                    Some(format!("the host's disk lost its data ({error}); copy its files out and delete it"));
                return Err(Error::internal(error.to_string()));
            }
            return Err(error.into());
        }
        self.unsynced.clear();
        Ok(())
    }

    /// Starts any merges that are due.
    pub fn start_merges(&mut self) {
        for disk in &mut self.disks {
            disk.chain.tidy(&self.store.merger);
        }
        self.memory.chain.tidy(&self.store.merger);
    }

    pub fn start_volume_merges(&mut self) {
        for disk in self.disks.iter_mut().filter(|disk| disk.name.is_volume()) {
            disk.chain.tidy(&self.store.merger);
        }
    }

    /// Like [`Self::use_a_merge`], among some of the disks.
    pub async fn use_a_disk_merge(
        &mut self,
        machine: &Machine,
        is_wanted: fn(DiskName) -> bool,
    ) -> Result<Option<Chain>> {
        for disk in self.disks.iter_mut().filter(|disk| is_wanted(disk.name)) {
            if let Some(shortened) = disk.chain.shortened(&self.store.merger, machine.interrupt()).await? {
                self.store.block.attach(vec![(disk.export, shortened.ids())]).await?;
                return Ok(Some(std::mem::replace(&mut disk.chain, shortened)));
            }
        }
        Ok(None)
    }

    /// Puts one finished merge to use, if there is any. Returns the chain that it replaced, which must be kept until the
    /// run's record no longer names its layers.
    pub async fn use_a_merge(&mut self, machine: &Machine) -> Result<Option<Chain>> {
        if let Some(replaced) = self.use_a_disk_merge(machine, |_| true).await? {
            return Ok(Some(replaced));
        }
        let Some(shortened) = self.memory.chain.shortened(&self.store.merger, machine.interrupt()).await? else {
            return Ok(None);
        };
        self.memory.saver.close_layers().await?;
        Ok(Some(std::mem::replace(&mut self.memory.chain, shortened)))
    }
}
