//! A hypervisor process, with its network slot and its files.

use std::{os::fd::AsFd, path::PathBuf, sync::Arc, time::Duration};

use aenv_block::{ExportId, Kind};
use aenv_net::{Namespace, Slot};
use aenv_store::Manifest;
use aenv_vm::{Boot, Drive, Launch, Process, Shape, Vm};
use anyhow::{Context, Result};
use futures::future::{OptionFuture, join_all};
use serde::{Deserialize, Serialize};

use crate::{
    Phases,
    services::{MODULES_SIZE, Services},
    snapshot::{Pinned, ids},
    trace,
};

pub struct Machine {
    pub vm: Vm,
    pub network: Namespace,
    pub parts: Parts,
    /// The snapshot that its files show. A blank machine has none yet.
    pub origin: Option<Arc<Pinned>>,
    pub lease: Lease,
}

/// How another server finds a machine's resources.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parts {
    pub slot: u32,
    /// The root disk, then the drives.
    pub disks: Vec<ExportId>,
    pub modules: ExportId,
    pub memory: ExportId,
    /// Present for an engine that tracks changes.
    pub sink: Option<ExportId>,
    /// The device or file of each of the disks.
    pub paths: Vec<PathBuf>,
}

impl Machine {
    /// A machine that any snapshot of its size, with the usual disk and no drives, can be [attached](Self::attach) to. Its memory file is its own.
    pub async fn blank(services: &Arc<Services>, shape: Shape) -> Result<Self> {
        Self::launch(services, shape, None).await
    }

    /// A machine that has loaded `snapshot` and is paused or, for a disk alone, is booting. It maps the same memory
    /// file as all others of that snapshot.
    pub async fn of(services: &Arc<Services>, snapshot: &Arc<Pinned>, phases: &Phases) -> Result<Self> {
        trace::fetch(services, snapshot).await?;
        let mut machine = Self::launch(services, snapshot.shape(), Some(snapshot)).await?;
        phases.mark("launch");
        machine.load(services, snapshot).await?;
        Ok(machine)
    }

    /// Makes a blank machine load a snapshot that has memory.
    pub async fn attach(&mut self, services: &Arc<Services>, snapshot: &Arc<Pinned>, phases: &Phases) -> Result<()> {
        let memory = snapshot.manifest.memory.as_ref().context("the snapshot has no memory")?;
        trace::fetch(services, snapshot).await?;
        let (mapped, disk) = (self.parts.memory, ids(&snapshot.manifest.disk.layers));
        let layers =
            [(mapped, ids(&memory.layers)), (self.parts.disks[0], disk), (self.parts.modules, vec![memory.modules.id])];
        services.block.attach(layers.into()).await?;
        self.origin = Some(snapshot.clone());
        phases.mark("attach");
        self.load(services, snapshot).await
    }

    async fn load(&mut self, services: &Services, snapshot: &Pinned) -> Result<()> {
        let Some(memory) = &snapshot.manifest.memory else { return Ok(()) };
        self.vm.load(&services.read_blob(memory.devices.id).await?).await
    }

    async fn launch(services: &Arc<Services>, shape: Shape, snapshot: Option<&Arc<Pinned>>) -> Result<Self> {
        let mut lease = Lease::new(services, aenv_api::id::short());
        let manifest = snapshot.map(|snapshot| &snapshot.manifest);
        let saved = manifest.map(|manifest| manifest.memory.as_ref());
        let open = |kind, size, layers| services.block.open(&lease.name, kind, size, layers);
        let memory = async {
            let layers = saved.map(|memory| memory.map_or(Vec::new(), |memory| ids(&memory.layers)));
            let memory = open(Kind::Memory, shape.memory_bytes(), layers).await?;
            snapshot.iter().for_each(|snapshot| trace::prefetch(services, snapshot, memory));
            anyhow::Ok(memory)
        };
        let disks: Vec<_> = match manifest {
            Some(manifest) => manifest.disks().map(|disk| (disk.size, Some(ids(&disk.layers)))).collect(),
            None => vec![(aenv_image::DISK_SIZE, None)],
        };
        let disks =
            join_all(disks.into_iter().map(|(size, layers)| services.block.open_device(&lease.name, size, layers)));
        let layers = saved.map(|memory| vec![memory.map_or(services.modules.id(), |memory| memory.modules.id)]);
        let modules = open(Kind::ReadOnlyDisk, MODULES_SIZE, layers);
        let sink = services
            .hypervisor
            .engine()
            .tracks_changes()
            .then(|| open(Kind::Sink, shape.memory_bytes(), Some(Vec::new())));
        // All run to their ends, so that the lease releases whatever was made.
        let (memory, disks, modules, sink, slot) =
            tokio::join!(memory, disks, modules, OptionFuture::from(sink), services.network.create_slot());
        let slot = lease.slot.insert(slot?);
        let (disks, paths) = disks.into_iter().collect::<Result<_>>()?;
        let (index, network) = (slot.index(), slot.namespace().clone());
        let parts = Parts { slot: index, disks, paths, modules: modules?, memory: memory?, sink: sink.transpose()? };
        let vm = spawn(services, &mut lease, &network, &parts, shape, manifest).await?;
        Ok(Self { vm, network, parts, origin: snapshot.cloned(), lease })
    }

    /// Replaces the frozen hypervisor with one that has loaded `snapshot`, which must be its present state.
    pub async fn reload(&mut self, services: &Services, snapshot: &Arc<Pinned>) -> Result<()> {
        let (name, shape) = (self.lease.name.clone(), snapshot.shape());
        let layers = snapshot.manifest.memory.as_ref().map(|memory| ids(&memory.layers));
        // The tap takes one process at a time.
        self.vm.process().kill();
        let memory = services.block.open(&name, Kind::Memory, shape.memory_bytes(), layers).await?;
        self.vm.ended().await;
        if memory != self.parts.memory {
            services.block.close(&name, std::mem::replace(&mut self.parts.memory, memory)).await?;
        }
        self.origin = Some(snapshot.clone());
        fs_err::remove_dir_all(services.home.machines().join(&name))?;
        self.vm = spawn(services, &mut self.lease, &self.network, &self.parts, shape, Some(&snapshot.manifest)).await?;
        self.load(services, snapshot).await
    }

    pub fn slot(&mut self) -> Result<&mut Slot> {
        self.lease.slot.as_mut().context("the machine has no network slot")
    }

    /// Takes over a machine of an earlier server, whose process is in `lease`.
    pub async fn adopt(services: &Services, mut lease: Lease, parts: Parts, origin: Arc<Pinned>) -> Result<Self> {
        let process = lease.process.clone().context("its hypervisor ended while no server was running")?;
        let slot = lease.slot.insert(services.network.adopt_slot(parts.slot, process.network()?).await?);
        let network = slot.namespace().clone();
        let vm = services.hypervisor.adopt(services.home.machines().join(&lease.name), process).await?;
        Ok(Self { vm, network, parts, origin: Some(origin), lease })
    }
}

async fn spawn(
    services: &Services,
    lease: &mut Lease,
    network: &Namespace,
    parts: &Parts,
    shape: Shape,
    manifest: Option<&Manifest>,
) -> Result<Vm> {
    let (disk, paths) = parts.paths.split_first().context("the machine has no disk")?;
    let drives = paths.iter().zip(manifest.iter().flat_map(|manifest| &manifest.drives));
    let vm = services.hypervisor.launch(Launch {
        directory: services.home.machines().join(&lease.name),
        bounds: Some(services.bounds.clone()),
        disk_rate: Some(services.limits.disk_rate),
        shape,
        network: network.as_fd().try_clone_to_owned()?,
        user: network.user()?,
        disk: disk.clone(),
        modules: services.block.path(parts.modules),
        drives: drives.map(|(path, drive)| Drive { path: path.clone(), read_only: drive.read_only }).collect(),
        memory: services.block.path(parts.memory),
        changes: parts.sink.map(|sink| services.block.path(sink)),
        boot: manifest
            .filter(|manifest| manifest.memory.is_none())
            .map(|manifest| Boot { files: services.guest.clone(), arguments: manifest.boot_arguments.clone() }),
    });
    let vm = vm.await?;
    lease.hold(vm.process().clone());
    Ok(vm)
}

/// Everything on the host that goes by one name: exports, a directory and a record, and perhaps a process and a slot.
/// Dropping it kills the process at once, and releases the rest in the background.
pub struct Lease {
    pub name: String,
    pub process: Option<Arc<Process>>,
    slot: Option<Slot>,
    services: Arc<Services>,
}

impl Lease {
    pub fn new(services: &Arc<Services>, name: String) -> Self {
        Self { name, process: None, slot: None, services: services.clone() }
    }

    pub fn hold(&mut self, process: Arc<Process>) {
        self.services.gauge.hypervisors.lock().insert(self.name.clone(), process.id());
        self.process = Some(process);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (name, process, slot) = (std::mem::take(&mut self.name), self.process.take(), self.slot.take());
        process.iter().for_each(|process| process.kill());
        let services = self.services.clone();
        self.services.jobs.spawn(async move {
            if let Some(process) = process
                && tokio::time::timeout(Duration::from_secs(1), process.ended()).await.is_err()
            {
                // It cannot end while a write of its own waits for a full disk.
                let _ = services.block.abandon(&name).await;
                process.ended().await;
            }
            services.gauge.hypervisors.lock().remove(&name);
            // Either may never have been made.
            let _ = std::fs::remove_file(services.home.run_records().join(&name));
            let _ = std::fs::remove_dir_all(services.home.machines().join(&name));
            if let Err(error) = services.block.release(&name).await {
                tracing::warn!("cannot close the files of machine {name}: {error:#}");
            }
            if let Some(slot) = slot {
                slot.release().await;
            }
            services.bounds.release(&name).await;
        });
    }
}

/// Ends the machines whose disks could not be read. Their commands would otherwise fail like any faulty program.
pub async fn end_those_without_disks(services: Arc<Services>) {
    let check = async || {
        let failed = services.block.failed_disks().await?;
        if !failed.is_empty() {
            let processes = Process::find_rooted_in(&services.home.machines())?;
            failed
                .iter()
                .filter_map(|name| processes.get(&services.home.machines().join(name)))
                .for_each(Process::kill);
        }
        anyhow::Ok(())
    };
    let watch = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if let Err(error) = check().await {
                tracing::warn!("cannot check the sandboxes' disks: {error:#}");
            }
        }
    };
    services.closing.run_until_cancelled(watch).await;
}
