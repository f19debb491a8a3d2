//! A guest on a machine, from a boot or a restore until it is paused or ends.

use std::{sync::Arc, time::Duration};

use aenv_api::control::{self, Init, ProcessDefaults};
use aenv_catalog::{Sandbox as Record, Snapshot};
use aenv_net::Policy;
use aenv_store::{
    Manifest, Pin,
    manifest::{Drive, Guest},
};
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;

use crate::{
    Error, Link, Phases, agent,
    chain::Chain,
    machine::{Lease, Machine, Parts},
    pages::SavedPages,
    pool::Stock,
    restraint::Restraint,
    services::Services,
    snapshot::{Pinned, ids},
    trace,
};

/// How long a guest that is being taken over waits for the database.
const LONGEST_OUTAGE: Duration = Duration::from_secs(600);

const RECORD_VERSION: u32 = 1;
/// How long a build waits for room.
pub const BUILD_PATIENCE: Duration = Duration::from_secs(600);

/// Where a run's machine comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Supply {
    /// The snapshot's own shelf of the pool.
    Pooled,
    /// The shelf of blank machines: for a snapshot that no other guest shares.
    Blank,
    Fresh,
}

pub struct Run {
    pub services: Arc<Services>,
    pub machine: Machine,
    pub link: Link,
    _cut: DropGuard,
    pub origin: Arc<Pinned>,
    pub guest: Guest,
    pub modules: Pin,
    /// The origin's, with the sandbox's variables on top.
    pub defaults: ProcessDefaults,
    /// The root disk's, those of the drives, and last the memory's.
    pub chains: Vec<Chain>,
    pub saved_pages: SavedPages,
    /// The blobs made since the last sync.
    pub unsynced: Vec<Pin>,
    /// Why no further snapshot could be trusted.
    pub spoiled: Option<String>,
    /// How long it has been frozen since its clock was set.
    pub lag: Duration,
    pub restraint: Arc<Restraint>,
    /// While this is set, `origin` is the guest as it is now, and its hypervisor may be gone.
    pub is_reloading: bool,
}

/// What the next server needs to take a run over. It lives as long as the processes do, so across upgrades.
#[derive(Serialize, Deserialize)]
struct RunRecord {
    version: u32,
    parts: Parts,
    origin_id: Uuid,
    origin: Manifest,
    guest: Guest,
    modules: Uuid,
    chains: Vec<Vec<Uuid>>,
    /// The layers that the chains were about to gain, and then a second one of memory. Each counts if its file exists.
    coming: Vec<Uuid>,
    spoiled: Option<String>,
    is_reloading: bool,
}

/// What an earlier server left of a running sandbox.
pub enum Remains {
    Running(Box<Run>),
    /// It was between two hypervisors.
    Saved(Arc<Pinned>),
}

impl Run {
    /// Starts a guest for a build, when there is room. Returns once its CPUs run, or, if it boots, once its agent listens.
    /// [`Self::greet`] must follow.
    pub async fn start(services: &Arc<Services>, origin: Arc<Pinned>, supply: Supply, phases: &Phases) -> Result<Self> {
        let ticket = services.admission.admit(BUILD_PATIENCE).await?;
        let run = Self::start_under(services, origin, supply, &Policy::default(), phases).await?;
        ticket.spend();
        Ok(run)
    }

    /// Like [`Self::start`], but at once, with `policy` in force before any program of the snapshot's runs.
    pub async fn start_under(
        services: &Arc<Services>,
        origin: Arc<Pinned>,
        supply: Supply,
        policy: &Policy,
        phases: &Phases,
    ) -> Result<Self> {
        let (machine, guest, modules, memory) = match &origin.manifest.memory {
            Some(memory) => {
                if let Some(obstacle) = services.hypervisor.obstacle(&memory.host) {
                    return Err(anyhow!(Error::invalid(format!(
                        "the snapshot's memory cannot be restored here: {obstacle}. Pull a template again; a paused \
                         sandbox can boot from its disk, by connecting with `memory: false`"
                    ))));
                }
                ensure!(memory.guest.protocol <= control::VERSION, "the snapshot has a newer agent; upgrade aenv");
                let machine = restore(services, &origin, supply, policy, phases).await?;
                (machine, memory.guest.clone(), memory.modules.id, ids(&memory.layers))
            }
            None => {
                let mut machine = Machine::of(services, &origin, phases).await?;
                // A booting guest runs nothing from its disk until it is greeted.
                machine.slot()?.enforce(policy.clone()).await?;
                machine.vm.booted().await.context("the guest did not boot")?;
                phases.mark("boot");
                let (kernel, agent) = (services.guest.kernel_release.clone(), env!("CARGO_PKG_VERSION").to_owned());
                (machine, Guest { kernel, agent, protocol: control::VERSION }, services.modules.id(), Vec::new())
            }
        };
        let chains = origin.manifest.disks().map(|disk| ids(&disk.layers)).chain([memory]).collect();
        let run = Self::new(services, machine, origin, guest, modules, chains)?;
        run.write_record(&[])?;
        Ok(run)
    }

    /// Takes over the run that an earlier server left under the lease's name. [`Self::greet`] must follow.
    pub async fn adopt(services: &Arc<Services>, lease: Lease, is_served: bool) -> Result<Remains> {
        let record = fs_err::read(services.home.run_records().join(&lease.name));
        let record: RunRecord = serde_json::from_slice(&record.context("the host restarted")?)?;
        let (origin, began) = (Snapshot { id: record.origin_id, manifest: record.origin }, std::time::Instant::now());
        // A failure ends the guest, which the database's absence is no reason for.
        let origin = loop {
            match Pinned::locate(services, origin.clone()).await {
                Err(error) if error.kind == crate::ErrorKind::Unavailable && began.elapsed() < LONGEST_OUTAGE => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                located => break located?,
            }
        };
        if record.is_reloading {
            return Ok(Remains::Saved(origin));
        }
        ensure!(lease.process.is_some(), "its hypervisor ended while no server was running");
        ensure!(is_served, "the block server ended while no server was running");
        let mut machine = Machine::adopt(services, lease, record.parts, origin.clone()).await?;
        let is_local = |layer: &Uuid| services.pins.blobs().path(*layer).exists();
        let mut chains = record.chains;
        // The earlier server may have died while it had the guest paused, was sealing, or was swapping layers.
        machine.vm.resume().await?;
        // A guest that is still booting has no balloon yet.
        let _ = machine.vm.set_balloon(origin.shape(), 0).await;
        for (export, coming) in machine.parts.disks.iter().chain(&machine.parts.sink).zip(&record.coming) {
            // Whatever its outcome, no earlier request for that layer is under way afterwards.
            let _ = services.block.seal(*export, *coming).await;
        }
        let last = chains.len().saturating_sub(1);
        for (index, layer) in record.coming.into_iter().enumerate().filter(|(_, layer)| is_local(layer)) {
            chains.get_mut(index.min(last)).into_iter().for_each(|chain| chain.push(layer));
        }
        services.block.attach(machine.parts.disks.iter().copied().zip(chains.clone()).collect()).await?;
        let local = chains.iter().flatten().copied().filter(is_local);
        let unsynced = local.map(|layer| services.pins.pin(layer)).collect::<Result<_, _>>()?;
        let run = Self::new(services, machine, origin, record.guest, record.modules, chains)?;
        Ok(Remains::Running(Box::new(Self { unsynced, spoiled: record.spoiled, ..run })))
    }

    /// Whether a newer release wrote the record of the run named `name`.
    pub fn is_newer(services: &Services, name: &str) -> bool {
        let record = std::fs::read(services.home.run_records().join(name)).unwrap_or_default();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap_or_default();
        record["version"].as_u64() > Some(RECORD_VERSION.into())
    }

    fn new(
        services: &Arc<Services>,
        machine: Machine,
        origin: Arc<Pinned>,
        guest: Guest,
        modules: Uuid,
        chains: Vec<Vec<Uuid>>,
    ) -> Result<Self> {
        let shared_memory = origin.manifest.memory.as_ref().map_or(0, |memory| memory.template_layers);
        let disks = origin.manifest.disks().map(|disk| (disk.image_layers, disk.size));
        let chain = |(layers, (floor, size)): (Vec<Uuid>, _)| {
            Ok(Chain::new(
                layers.into_iter().map(|layer| services.pins.pin(layer)).collect::<Result<_, _>>()?,
                floor,
                size,
            ))
        };
        let chains = chains.into_iter().zip(disks.chain([(shared_memory, origin.shape().memory_bytes())]));
        let chains = chains.map(chain).collect::<Result<_>>()?;
        let cut = CancellationToken::new();
        Ok(Self {
            services: services.clone(),
            link: Link::new(machine.network.clone(), cut.clone()),
            _cut: cut.drop_guard(),
            modules: services.pins.pin(modules)?,
            defaults: origin.manifest.defaults.clone(),
            chains,
            saved_pages: SavedPages::default(),
            unsynced: Vec::new(),
            spoiled: None,
            lag: Duration::ZERO,
            restraint: Arc::default(),
            is_reloading: false,
            machine,
            origin,
            guest,
        })
    }

    pub fn write_record(&self, coming: &[Pin]) -> Result<()> {
        let record = RunRecord {
            version: RECORD_VERSION,
            parts: self.machine.parts.clone(),
            origin_id: self.origin.id,
            origin: self.origin.manifest.clone(),
            guest: self.guest.clone(),
            modules: self.modules.id(),
            chains: self.chains.iter().map(Chain::ids).collect(),
            coming: coming.iter().map(Pin::id).collect(),
            spoiled: self.spoiled.clone(),
            is_reloading: self.is_reloading,
        };
        let path = self.services.home.run_records().join(&self.machine.lease.name);
        Ok(aenv_store::replace_file(&path, serde_json::to_vec(&record)?, aenv_store::Outlast::Process)?)
    }

    /// Gives the guest the time, fresh randomness and the identity of `sandbox`, or none while a template is made.
    pub async fn greet(&mut self, sandbox: Option<&Record>) -> Result<()> {
        self.defaults.env.extend(sandbox.iter().flat_map(|sandbox| sandbox.env.clone()));
        let booted = Some(&self.origin.manifest).filter(|manifest| manifest.memory.is_none());
        let drive = |(drive, index): (&Drive, u32)| control::Drive {
            index,
            mount_path: drive.mount_path.clone(),
            read_only: drive.read_only,
            sub_path: drive.sub_path.clone(),
            room: drive.disk.room,
        };
        let init = Init {
            clock: agent::clock(),
            entropy: aenv_api::id::random(),
            sandbox_id: sandbox.map(|sandbox| sandbox.id.clone()).unwrap_or_default(),
            template_id: sandbox.map(|sandbox| sandbox.template_id.clone()).unwrap_or_default(),
            access_token: sandbox.map(|sandbox| sandbox.access_token.clone()),
            defaults: self.defaults.clone(),
            mtu: self.services.network.mtu(),
            expose_localhost: sandbox.is_none_or(|record| record.options.network.expose_localhost_ports != Some(false)),
            drives: booted.iter().flat_map(|manifest| &manifest.drives).zip(0..).map(drive).collect(),
            room: booted.and_then(|manifest| manifest.disk.room),
        };
        self.while_alive(agent::init(&self.link, &init)).await
    }

    /// Makes a control call that has no arguments.
    pub async fn tell(&self, path: &str) -> Result<()> {
        self.while_alive(agent::call(&self.link, path, &serde_json::Map::new())).await
    }

    pub async fn while_alive(&self, call: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            result = call => result,
            cause = self.machine.vm.ended() => Err(anyhow!(self.explain(cause).await)),
        }
    }

    /// Adds to the cause of the guest's end any data that could not be read for it.
    pub async fn explain(&self, cause: String) -> String {
        match self.services.block.failure(&self.machine.lease.name).await {
            Ok(Some(failure)) => format!("its disk or memory could not be read: {failure} ({cause})"),
            _ => cause,
        }
    }
}

async fn restore(
    services: &Arc<Services>,
    snapshot: &Arc<Pinned>,
    supply: Supply,
    policy: &Policy,
    phases: &Phases,
) -> Result<Machine> {
    let stock = match supply {
        Supply::Pooled => Some(Stock::Loaded(snapshot.clone())),
        Supply::Blank
            if snapshot.manifest.disk.size == aenv_image::DISK_SIZE && snapshot.manifest.drives.is_empty() =>
        {
            Some(Stock::Blank(snapshot.shape()))
        }
        _ => None,
    };
    let resume = async |mut machine: Machine| {
        let is_blank = machine.origin.is_none();
        if is_blank {
            machine.attach(services, snapshot, phases).await?;
        }
        phases.mark("load");
        machine.slot()?.enforce(policy.clone()).await?;
        machine.vm.resume().await?;
        phases.mark("resume");
        // Only now, since on a busy host it would hold the load up.
        if is_blank {
            trace::prefetch(services, snapshot, machine.parts.memory);
        }
        Ok(machine)
    };
    if let Some(machine) = stock.and_then(|stock| services.pool.take(&stock)) {
        match resume(machine).await {
            // It may have died while it waited.
            Err(error) => tracing::warn!("a machine from the pool failed: {error:#}"),
            resumed => return resumed,
        }
    }
    resume(Machine::of(services, snapshot, phases).await?).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_record_of_the_first_release_opens_whole() {
        let text = include_str!("../fixtures/run-1.json");
        let record: super::RunRecord = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::json!(record), text.parse::<serde_json::Value>().unwrap());
    }
}
