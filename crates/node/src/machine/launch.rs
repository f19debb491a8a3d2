//! Making machines: new ones, replacements for those that shrink, and those that an earlier server left.
//!
//! A machine that is returned from here runs none of a sandbox's programs yet, unless it was taken over. One that has
//! loaded a snapshot is paused, and one that boots waits for its agent to be greeted.

use std::{
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
    sync::Arc,
};

use aenv_api::control::{VOLUME_DISK_SIZE, VOLUME_STRIDE};
use aenv_block::{Client, ExportId, Kind};
use aenv_net::{Namespace, Network};
use aenv_store::{
    Manifest, Pin,
    manifest::{Host, Memory, MountedVolume},
};
use aenv_vm::{Boot, Drive, Engine, GuestFiles, Hypervisor, Launch, Shape, Vm};
use futures::future::{OptionFuture, join_all};
use twox_hash::XxHash3_128;
use uuid::Uuid;

use super::{
    process::{DiskExport, Exports, Machine},
    resources::{Allocator, Resources},
    wake_trace,
};
use crate::{
    background::Background,
    blobs::{Blobs, MODULES_SIZE, Pinned, ids},
    error::{Error, Result},
    interrupt::{Interrupt, Wait},
    phases::Phases,
};

/// What all of a node's machines are made of.
pub struct Platform {
    pub hypervisor: Hypervisor,
    pub network: Network,
    pub guest: Arc<GuestFiles>,
    /// The modules of the kernel that guests boot now.
    pub modules: Pin,
    /// Bytes a second for each disk.
    pub disk_rate: u64,
}

impl Platform {
    /// A digest of all that a guest which boots now depends on.
    pub fn boot_inputs(&self) -> String {
        let stamp = |path: &Path| std::fs::metadata(path).ok().map(|file| (file.len(), file.mtime()));
        // The server's own binary stands for the agent, the devices and the kernel's arguments.
        let server = stamp(Path::new("/proc/self/exe"));
        let inputs = serde_json::json!([
            self.hypervisor.host(),
            self.hypervisor.cpu_template(),
            self.hypervisor.has_async_disks(),
            self.guest.kernel_release,
            stamp(&self.guest.kernel),
            self.modules.id(),
            server,
        ]);
        format!("{:032x}", XxHash3_128::oneshot(inputs.to_string().as_bytes()))
    }
}

/// How a machine's memory file is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Paging {
    /// With read-ahead, from a file that all machines of the snapshot share.
    Shared,
    /// A page at a time, from a file of its own, so that the pages that get mapped are exactly those that are touched.
    Exact,
}

pub struct Machines {
    platform: Platform,
    allocator: Arc<Allocator>,
    block: Arc<Client>,
    blobs: Arc<Blobs>,
    background: Background,
}

impl Machines {
    pub fn new(
        platform: Platform,
        allocator: Arc<Allocator>,
        block: Arc<Client>,
        blobs: Arc<Blobs>,
        background: Background,
    ) -> Self {
        Self { platform, allocator, block, blobs, background }
    }

    pub fn engine(&self) -> Engine {
        self.platform.hypervisor.engine()
    }

    /// This host, with all that its CPU has.
    pub fn host(&self) -> &Host {
        self.platform.hypervisor.host()
    }

    /// This host as a guest that boots here sees it.
    pub fn host_for_new_guests(&self) -> Host {
        self.platform.hypervisor.host_for_new_guests()
    }

    /// Says why a snapshot's memory cannot be restored here, if it has any and it cannot.
    pub fn obstacle(&self, manifest: &Manifest) -> Option<String> {
        self.platform.hypervisor.obstacle(&manifest.memory.as_ref()?.host)
    }

    pub fn can_restore_memory(&self, manifest: &Manifest) -> bool {
        manifest.memory.is_some() && self.obstacle(manifest).is_none()
    }

    pub fn mtu(&self) -> u32 {
        self.platform.network.mtu()
    }

    /// The release of the kernel that guests boot now, and the layer that holds its modules.
    pub fn kernel(&self) -> (&str, Uuid) {
        (&self.platform.guest.kernel_release, self.platform.modules.id())
    }

    /// A machine that any snapshot of its size, with the usual disk and no drives, can be [attached](Self::attach) to.
    pub async fn blank(self: &Arc<Self>, shape: Shape) -> Result<Machine> {
        self.launch(self.allocator.allocate(), shape, None, Paging::Shared).await
    }

    /// A machine that has loaded `snapshot` or, for a disk alone, is booting.
    pub async fn of(self: &Arc<Self>, snapshot: &Arc<Pinned>, paging: Paging, phases: &Phases) -> Result<Machine> {
        self.within(self.allocator.allocate(), snapshot, paging, phases).await
    }

    /// Resources that have only a network slot, for a machine that cannot be launched until that is known.
    pub async fn reserve_slot(self: &Arc<Self>) -> Result<Resources> {
        let machines = self.clone();
        let job = async move {
            let mut resources = machines.allocator.allocate();
            resources.hold_slot(machines.platform.network.create_slot().await?);
            Ok(resources)
        };
        self.background.spawn(job).await?
    }

    /// Like [`Self::of`], with resources that may have their [slot](Self::reserve_slot) already.
    pub async fn within(
        self: &Arc<Self>,
        resources: Resources,
        snapshot: &Arc<Pinned>,
        paging: Paging,
        phases: &Phases,
    ) -> Result<Machine> {
        self.fetch(snapshot).await?;
        let mut machine = self.launch(resources, snapshot.shape(), Some(snapshot.clone()), paging).await?;
        phases.mark("launch");
        self.load(&mut machine, snapshot).await?;
        Ok(machine)
    }

    /// Like [`Self::of`], for a machine that may wait long. [`Self::finish`] must follow.
    ///
    /// Under Firecracker a guest's clock runs from the load, so the timers of its programs would all be due when it
    /// woke. A snapshot that has programs is therefore not loaded yet.
    pub async fn ahead(self: &Arc<Self>, snapshot: &Arc<Pinned>) -> Result<Machine> {
        if self.engine() != Engine::Firecracker || !has_programs(&snapshot.manifest) {
            return self.of(snapshot, Paging::Shared, &Phases::start()).await;
        }
        self.fetch(snapshot).await?;
        let resources = self.allocator.allocate();
        let machine = self.launch(resources, snapshot.shape(), Some(snapshot.clone()), Paging::Shared).await?;
        Ok(Machine { awaits_load: true, ..machine })
    }

    /// Has a machine that was made [ahead](Self::ahead) load its snapshot, unless it has.
    pub async fn finish(&self, machine: &mut Machine, snapshot: &Pinned) -> Result<()> {
        if std::mem::take(&mut machine.awaits_load) { self.load(machine, snapshot).await } else { Ok(()) }
    }

    /// Makes a blank machine load a snapshot that has memory. It is a job for the same reason as [`Self::launch`].
    pub async fn attach(
        self: &Arc<Self>,
        mut machine: Machine,
        snapshot: &Arc<Pinned>,
        phases: &Phases,
    ) -> Result<Machine> {
        let (machines, attached) = (self.clone(), snapshot.clone());
        let job = async move { machines.give_layers(&mut machine, &attached).await.map(|()| machine) };
        let mut machine = self.background.spawn(job).await??;
        phases.mark("attach");
        self.load(&mut machine, snapshot).await?;
        Ok(machine)
    }

    async fn give_layers(&self, machine: &mut Machine, snapshot: &Arc<Pinned>) -> Result<()> {
        let memory = snapshot.manifest.memory.as_ref().ok_or_else(|| Error::internal("the snapshot has no memory"))?;
        self.fetch(snapshot).await?;
        let mut layers = vec![(machine.exports.modules, vec![memory.modules.id])];
        layers.extend(root_layers(&snapshot.manifest).map(|root| (machine.exports.root.id, root)));
        if self.engine().opens_memory_at_load() {
            let (attached, shared) =
                tokio::join!(self.block.attach(layers), self.share_memory(machine, snapshot, memory));
            attached?;
            // The blank file stays open, since closing it would also unmount the one that now covers it.
            machine.exports.memory = shared?;
        } else {
            layers.push((machine.exports.memory, ids(&memory.layers)));
            self.block.attach(layers).await?;
        }
        machine.snapshot = Some(snapshot.clone());
        Ok(())
    }

    /// Gives a blank machine the memory file that all machines of a snapshot map.
    async fn share_memory(&self, machine: &Machine, snapshot: &Pinned, memory: &Memory) -> Result<ExportId> {
        let size = snapshot.shape().memory_bytes();
        let shared = self.block.open(machine.resources.name(), Kind::Memory, size, Some(ids(&memory.layers))).await?;
        machine.vm.replace_memory(self.block.path(shared)).await?;
        Ok(shared)
    }

    /// An owner of the file that all machines of a snapshot map, which has no hypervisor.
    pub(super) async fn own_memory(&self, snapshot: &Pinned) -> Result<Resources> {
        let owner = self.allocator.allocate();
        let layers = snapshot.manifest.memory.as_ref().map(|memory| ids(&memory.layers));
        self.block.open(owner.name(), Kind::Memory, snapshot.shape().memory_bytes(), layers).await?;
        // No failed request can be its own, so none should wait for its end.
        self.block.abandon(owner.name()).await?;
        Ok(owner)
    }

    /// Gives a machine that has loaded a base the root disk of `snapshot`, which must have that base's memory.
    pub async fn attach_root(&self, machine: &mut Machine, snapshot: &Arc<Pinned>) -> Result<()> {
        machine.snapshot = Some(snapshot.clone());
        Ok(self.block.attach(vec![(machine.exports.root.id, ids(&snapshot.manifest.disk.layers))]).await?)
    }

    /// Fills the windows of a machine's disk for volumes, before its guest runs. The caller keeps their layers pinned.
    pub async fn attach_volumes(&self, machine: &mut Machine, volumes: &[MountedVolume]) -> Result<()> {
        let frame = machine.exports.volume_disk.ok_or_else(|| Error::internal("the guest has no disk for volumes"))?;
        if !self.block.has_windows() {
            return Err(Error::unavailable(
                "the block server is still that of an earlier release, which has no volumes; run `aenv stop`, which \
                 pauses the running sandboxes, and start the server again",
            ));
        }
        let disks = volumes.iter().map(|volume| (volume.disk.size, ids(&volume.disk.layers))).collect();
        machine.exports.volumes =
            self.block.open_windows(machine.resources.name(), frame, VOLUME_STRIDE, disks).await?;
        Ok(())
    }

    /// Replaces a paused hypervisor with one that has loaded `snapshot`, which must be its present state.
    pub async fn reload(&self, machine: &mut Machine, snapshot: &Arc<Pinned>) -> Result<()> {
        let name = machine.resources.name().to_owned();
        let shape = snapshot.shape();
        let layers = snapshot.manifest.memory.as_ref().map(|memory| ids(&memory.layers));
        // The tap takes one process at a time.
        machine.vm.process().kill();
        let memory = self.block.open(&name, Kind::Memory, shape.memory_bytes(), layers).await?;
        machine.interrupt.wait(Wait::Hypervisor, machine.vm.process().ended()).await?;
        let earlier = std::mem::replace(&mut machine.exports.memory, memory);
        if earlier != memory {
            self.block.close(&name, earlier).await?;
        }
        machine.snapshot = Some(snapshot.clone());
        tokio::fs::remove_dir_all(machine.resources.directory()).await?;
        let manifest = Some(&snapshot.manifest);
        machine.vm = self.spawn(&mut machine.resources, &machine.network, &machine.exports, shape, manifest).await?;
        self.load(machine, snapshot).await?;
        // After a fault the block server no longer withholds errors from this name, so no guest may run under it.
        machine.resources.fault().await.map_or(Ok(()), Err)
    }

    /// Reaches the hypervisor that an earlier server left in `resources`, and lets its guest run. This may wait for
    /// ever, and may be dropped and tried again.
    pub async fn reach(&self, resources: &mut Resources, slot_index: u32, shape: Shape) -> Result<Vm> {
        let process = resources.process().cloned().ok_or_else(|| Error::internal("the machine has no hypervisor"))?;
        if !resources.has_slot() {
            resources.hold_slot(self.platform.network.adopt_slot(slot_index, process.network()?).await?);
        }
        Ok(self.platform.hypervisor.take_over(resources.directory(), process, shape).await?)
    }

    /// The machine that [`Self::reach`] has reached.
    pub fn adopt(&self, mut resources: Resources, vm: Vm, exports: Exports, snapshot: Arc<Pinned>) -> Result<Machine> {
        let slot = resources.slot()?;
        let network = slot.namespace().clone();
        let slot_index = slot.index();
        let interrupt = Interrupt::default();
        Ok(Machine {
            vm,
            network,
            slot_index,
            exports,
            snapshot: Some(snapshot),
            awaits_load: false,
            resources,
            interrupt,
        })
    }

    /// Starts bringing a snapshot's wake trace into the page cache of a memory file. If that fails, the guest reads the
    /// pages itself.
    pub fn prefetch(self: &Arc<Self>, snapshot: &Pinned, memory: ExportId) {
        let Some(trace) = snapshot.manifest.memory.as_ref().and_then(|memory| memory.wake_trace) else { return };
        let machines = self.clone();
        self.background.spawn(async move {
            let trace = machines.read_blob(trace.id).await?;
            let file = machines.block.path(memory);
            Result::<()>::Ok(tokio::task::spawn_blocking(move || wake_trace::prefetch(&trace, &file)).await??)
        });
    }

    /// Starts fetching, all at once, those of the blobs that waking needs which are not on this host.
    async fn fetch(&self, snapshot: &Pinned) -> Result<()> {
        let remote: Vec<_> =
            wake_trace::blobs(snapshot).into_iter().filter(|blob| !self.blobs.is_local(*blob)).collect();
        if !remote.is_empty() {
            self.block.fetch(remote).await?;
        }
        Ok(())
    }

    async fn read_blob(&self, blob: Uuid) -> Result<Vec<u8>> {
        match fs_err::read(self.blobs.local().path(blob)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(self.block.read(blob).await?),
            bytes => Ok(bytes?),
        }
    }

    async fn load(&self, machine: &mut Machine, snapshot: &Pinned) -> Result<()> {
        let Some(memory) = &snapshot.manifest.memory else { return Ok(()) };
        let devices = self.read_blob(memory.devices.id).await?;
        match machine.load(&devices, snapshot.shape()).await {
            Err(error) => Err(machine.resources.explain(error).await),
            loaded => loaded,
        }
    }

    /// This runs as a job, so that its caller may give up. Dropped halfway, it could open an export or start a process
    /// after its resources had been released.
    async fn launch(
        self: &Arc<Self>,
        resources: Resources,
        shape: Shape,
        snapshot: Option<Arc<Pinned>>,
        paging: Paging,
    ) -> Result<Machine> {
        let machines = self.clone();
        self.background.spawn(async move { machines.assemble(resources, shape, snapshot, paging).await }).await?
    }

    async fn assemble(
        self: &Arc<Self>,
        mut resources: Resources,
        shape: Shape,
        snapshot: Option<Arc<Pinned>>,
        paging: Paging,
    ) -> Result<Machine> {
        let exports = self.open_exports(resources.name(), shape, snapshot.as_deref(), paging);
        let new_slot = (!resources.has_slot()).then(|| self.platform.network.create_slot());
        let (exports, new_slot) = tokio::join!(exports, OptionFuture::from(new_slot));
        let slot = match new_slot {
            Some(slot) => resources.hold_slot(slot?),
            None => resources.slot()?,
        };
        let network = slot.namespace().clone();
        let slot_index = slot.index();
        let exports = exports?;
        let manifest = snapshot.as_ref().map(|snapshot| &snapshot.manifest);
        let vm = self.spawn(&mut resources, &network, &exports, shape, manifest).await?;
        Ok(Machine {
            vm,
            network,
            slot_index,
            exports,
            snapshot,
            awaits_load: false,
            resources,
            interrupt: Interrupt::default(),
        })
    }

    /// Without a snapshot the exports are blank. A snapshot without memory gets empty memory, to boot in.
    async fn open_exports(
        self: &Arc<Self>,
        owner: &str,
        shape: Shape,
        snapshot: Option<&Pinned>,
        paging: Paging,
    ) -> Result<Exports> {
        let size = shape.memory_bytes();
        let manifest = snapshot.map(|snapshot| &snapshot.manifest);
        let memory = async {
            let Some(snapshot) = snapshot else { return self.block.open(owner, Kind::Memory, size, None).await };
            let layers = snapshot.manifest.memory.as_ref().map(|memory| ids(&memory.layers)).unwrap_or_default();
            if paging == Paging::Exact {
                return self.block.open_without_read_ahead(owner, size, layers).await;
            }
            let memory = self.block.open(owner, Kind::Memory, size, Some(layers)).await?;
            self.prefetch(snapshot, memory);
            Ok(memory)
        };
        let disk = async |size, layers| {
            let (id, path) = self.block.open_device(owner, size, layers).await?;
            Result::<_>::Ok(DiskExport { id, path })
        };
        let root = match manifest {
            Some(manifest) => disk(manifest.disk.size, root_layers(manifest)),
            None => disk(aenv_image::DISK_SIZE, None),
        };
        let mut drives = Vec::new();
        for drive in manifest.map_or(&[][..], |manifest| &manifest.drives) {
            drives.push(disk(drive.disk.size, Some(ids(&drive.disk.layers))));
        }
        let modules = manifest.map(|manifest| match &manifest.memory {
            Some(memory) => vec![memory.modules.id],
            None => vec![self.platform.modules.id()],
        });
        let modules = self.block.open(owner, Kind::ReadOnlyDisk, MODULES_SIZE, modules);
        let sink = self.engine().tracks_changes().then(|| self.block.open(owner, Kind::Sink, size, Some(Vec::new())));
        let has_volume_disk = manifest.is_none_or(Manifest::has_volume_disk);
        let volume_disk = has_volume_disk.then(|| self.block.open(owner, Kind::ReadOnlyDisk, VOLUME_DISK_SIZE, None));
        // None is dropped when another fails, or it could be opened after the owner's release.
        let (memory, root, drives, modules, sink, volume_disk) = tokio::join!(
            memory,
            root,
            join_all(drives),
            modules,
            OptionFuture::from(sink),
            OptionFuture::from(volume_disk)
        );
        Ok(Exports {
            drives: drives.into_iter().collect::<Result<_>>()?,
            root: root?,
            modules: modules?,
            memory: memory?,
            sink: sink.transpose()?,
            volume_disk: volume_disk.transpose()?,
            volumes: Vec::new(),
        })
    }

    async fn spawn(
        &self,
        resources: &mut Resources,
        network: &Namespace,
        exports: &Exports,
        shape: Shape,
        manifest: Option<&Manifest>,
    ) -> Result<Vm> {
        let drives = exports.drives.iter().zip(manifest.iter().flat_map(|manifest| &manifest.drives));
        let drives = drives.map(|(export, drive)| Drive { path: export.path.clone(), read_only: drive.read_only });
        let volume_disk = exports.volume_disk.map(|frame| Drive { path: self.block.path(frame), read_only: false });
        let booting = manifest.filter(|manifest| manifest.memory.is_none());
        let launch = Launch {
            directory: resources.directory(),
            bounds: Some(resources.bounds()),
            disk_rate: Some(self.platform.disk_rate),
            shape,
            network: network.as_fd().try_clone_to_owned()?,
            user: network.user()?,
            disk: exports.root.path.clone(),
            modules: self.block.path(exports.modules),
            drives: drives.chain(volume_disk).collect(),
            memory: self.block.path(exports.memory),
            changes: exports.sink.map(|sink| self.block.path(sink)),
            boot: booting.map(|manifest| Boot {
                files: self.platform.guest.clone(),
                arguments: manifest.boot_arguments.clone(),
            }),
        };
        let vm = match self.platform.hypervisor.launch(launch).await {
            Ok(vm) => vm,
            Err(error) => return Err(resources.explain(error).await),
        };
        resources.hold_process(vm.process().clone());
        Ok(vm)
    }
}

/// Whether a snapshot's disks fit a machine that was made without it.
pub fn has_usual_disks(manifest: &Manifest) -> bool {
    manifest.disk.size == aenv_image::DISK_SIZE && manifest.drives.is_empty() && manifest.has_volume_disk()
}

/// None for a base, whose root disk stays blank until a start gives it one.
fn root_layers(manifest: &Manifest) -> Option<Vec<Uuid>> {
    let is_base = manifest.memory.is_some() && manifest.disk.layers.is_empty();
    (!is_base).then(|| ids(&manifest.disk.layers))
}

/// Whether anything but the agent may run in a snapshot: a start command, services, or whatever a sandbox had started.
pub fn has_programs(manifest: &Manifest) -> bool {
    let is_of_a_sandbox = manifest.memory.as_ref().is_some_and(|memory| memory.layers.len() > memory.template_layers);
    is_of_a_sandbox || manifest.startup.is_some() || manifest.extension().workload.is_some()
}
