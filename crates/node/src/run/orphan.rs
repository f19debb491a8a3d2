//! Taking over the runs that an earlier server left.
//!
//! This has two steps. Finding the orphans and pinning their layers asks nothing of any hypervisor, so it is quick, and it
//! is done before the collector starts. Reaching each one can take any time, and is left to its sandbox's own task. A
//! guest is given up only when it is known to be gone, or has been out of reach for a long time for no passing reason.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_block::ExportId;
use aenv_store::Pin;
use aenv_vm::Vm;
use futures::FutureExt;
use uuid::Uuid;

use super::{
    guest::{Booted, Run, RunFactory},
    layers::LayerIds,
    record::{Activity, RunRecord},
};
use crate::{
    blobs::{Blobs, Pinned},
    error::{Error, ErrorKind, Result},
    interrupt::Interrupt,
    machine::{Allocator, Resources},
};

/// How long an error that is not known to pass is tried again.
const LONGEST_FAILURE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Orphanage {
    factory: Arc<RunFactory>,
    allocator: Arc<Allocator>,
    blobs: Arc<Blobs>,
}

impl Orphanage {
    pub fn new(factory: Arc<RunFactory>, allocator: Arc<Allocator>, blobs: Arc<Blobs>) -> Self {
        Self { factory, allocator, blobs }
    }

    /// Returns the orphan on each of the `wanted` machines, or why there is none, and clears all other machines away.
    /// After a failure, everything is as it was.
    pub async fn collect(&self, wanted: &BTreeSet<String>) -> Result<HashMap<String, Result<Orphan, String>>> {
        let mut hypervisors: HashMap<_, _> = self.allocator.hypervisors()?.into_iter().collect();
        let served = self.factory.block.owners().await?;
        let names = self.allocator.names()?.into_iter().chain(served.iter().chain(wanted).cloned());
        let mut records = Vec::new();
        for name in names.collect::<BTreeSet<_>>() {
            records.push((RunRecord::read(&self.allocator.record_path(&name))?, name));
        }
        self.blobs.local().sweep()?;

        // Nothing below may fail, since dropping a machine's resources kills its guest.
        let mut orphans = HashMap::new();
        for (record, name) in records {
            let mut resources = self.allocator.named(name.clone());
            if let Some(process) = hypervisors.remove(&name) {
                resources.hold_process(Arc::new(process));
            }
            if wanted.contains(&name) {
                let is_served = served.contains(&name);
                orphans.insert(name, record.and_then(|record| self.pin(resources, record, is_served)));
            }
        }
        Ok(orphans)
    }

    fn pin(&self, resources: Resources, record: RunRecord, is_served: bool) -> Result<Orphan, String> {
        if record.activity != Activity::Reloading {
            if resources.process().is_none() {
                return Err("its hypervisor ended while no server was running".to_owned());
            }
            if !is_served {
                return Err("the block server ended while no server was running".to_owned());
            }
        }
        let pins = self.blobs.pins();
        let origin = Pinned::new(pins, record.origin.clone()).map_err(|error| error.message)?;
        let mut layers: Vec<_> = record.layers.all().chain([record.modules]).collect();
        if let Activity::Capturing(coming) = &record.activity {
            layers.extend(coming.all());
        }
        let layers = layers.into_iter().map(|layer| pins.pin(layer)).collect::<Result<_, _>>();
        Ok(Orphan {
            factory: self.factory.clone(),
            blobs: self.blobs.clone(),
            origin: Arc::new(origin),
            _layers: layers.map_err(|error| error.to_string())?,
            failing_since: None,
            resources,
            record,
        })
    }
}

/// A guest of an earlier server's that this one has not reached yet. Dropping it kills the guest.
pub struct Orphan {
    factory: Arc<RunFactory>,
    blobs: Arc<Blobs>,
    resources: Resources,
    record: RunRecord,
    origin: Arc<Pinned>,
    _layers: Vec<Pin>,
    failing_since: Option<Instant>,
}

/// What [`Orphan::reach`] found.
pub enum Reached {
    Running { vm: Box<Vm>, layers: LayerIds },
    BetweenHypervisors,
}

pub enum Adopted {
    /// [`Run::greet`] must follow.
    Running(Box<Run>),
    /// It was being shrunk, and this snapshot is the guest as it is now.
    Saved(Arc<Pinned>),
}

impl Orphan {
    /// Leaves the guest running, for the next server.
    pub fn abandon(self) {
        std::mem::forget(self);
    }

    /// Keeps trying, and fails only if the guest is lost. It may be dropped at any moment, and called again.
    pub async fn reach(&mut self) -> Result<Reached> {
        let mut pause = Duration::from_millis(50);
        loop {
            let error = match self.try_to_reach().await {
                Ok(reached) => return Ok(reached),
                Err(error) => error,
            };
            let has_exited = self.resources.process().is_some_and(|process| process.ended().now_or_never().is_some());
            if has_exited && self.record.activity != Activity::Reloading {
                return Err(self.resources.explain(error).await);
            }
            if self.failing_since.is_none() {
                tracing::warn!("cannot take its guest over yet, and will keep trying: {error}");
            }
            let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
            if error.is_damage() || error.kind != ErrorKind::Unavailable && failing_for > LONGEST_FAILURE {
                return Err(error);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn try_to_reach(&mut self) -> Result<Reached> {
        self.blobs.locate_snapshot(&self.origin).await?;
        if self.record.activity == Activity::Reloading {
            return Ok(Reached::BetweenHypervisors);
        }
        let vm = self.factory.machines.reach(&mut self.resources, self.record.slot, self.origin.shape()).await?;
        let layers = self.finish_capture().await?;
        // The earlier server may also have died between putting a merge to use and recording that.
        let mut disks = Vec::new();
        for (name, layers) in &layers.disks {
            disks.extend(self.record.exports.disk(*name).map(|export| (export, layers.clone())));
        }
        self.factory.block.attach(disks).await?;
        Ok(Reached::Running { vm: Box::new(vm), layers })
    }

    /// The run's layers, with those that the earlier server's last capture added.
    async fn finish_capture(&self) -> Result<LayerIds> {
        let mut layers = self.record.layers.clone();
        let Activity::Capturing(coming) = &self.record.activity else { return Ok(layers) };
        let exports = &self.record.exports;
        let made =
            |coming: &[Uuid]| coming.iter().copied().filter(|layer| self.blobs.is_local(*layer)).collect::<Vec<_>>();
        for (name, chain) in &mut layers.disks {
            let Some((_, coming)) = coming.disks.iter().find(|(other, _)| other == name) else { continue };
            self.settle_seal(exports.disk(*name), coming).await?;
            chain.extend(made(coming));
        }
        self.settle_seal(exports.sink, &coming.memory).await?;
        layers.memory.extend(made(&coming.memory));
        Ok(layers)
    }

    /// The block server may still be working on the earlier server's request to seal the first of the `coming` layers.
    /// A repeated request waits for that one, so whether it succeeds or not, the layer's file then exists or never will.
    async fn settle_seal(&self, export: Option<ExportId>, coming: &[Uuid]) -> Result<()> {
        let (Some(export), Some(layer)) = (export, coming.first()) else { return Ok(()) };
        match self.factory.block.seal(export, *layer).await.map_err(Error::from) {
            Err(error) if error.kind == ErrorKind::Unavailable && !error.is_disk_full() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn adopt(self, reached: Reached, interrupt: &Interrupt) -> Result<Adopted> {
        let Reached::Running { vm, layers } = reached else { return Ok(Adopted::Saved(self.origin)) };
        let RunRecord { exports, guest, booted_on, modules, spoiled, .. } = self.record;
        let restored_from = self.origin.manifest.memory.as_ref().map(|memory| &memory.host);
        let host = booted_on.unwrap_or_else(|| restored_from.unwrap_or(self.factory.machines.host()).clone());
        let mut machine = self.factory.machines.adopt(self.resources, *vm, exports, self.origin.clone())?;
        machine.set_interrupt(interrupt.clone());
        let mut run = self.factory.assemble(machine, self.origin, Booted { guest, modules, host }, layers)?;
        run.layers.inherit(spoiled)?;
        Ok(Adopted::Running(Box::new(run)))
    }
}
