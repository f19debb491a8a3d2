//! Firecracker and QEMU behind one interface.
//!
//! A [`Hypervisor`] launches a [`Vm`] in a root of its own, where its files have the same names every time. The VM
//! either boots or waits to load a snapshot; from then on it can be paused, saved and resumed.

mod affinity;
mod cgroup;
mod console;
mod cpu;
mod direct_io;
mod engine;
mod exit;
mod firecracker;
mod free_pages;
mod guest;
mod host;
mod late_memory;
mod memory;
mod process;
mod qemu;
mod root;
mod staged;

use std::{
    io::Read,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use aenv_store::manifest::Host;
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

pub use crate::{
    affinity::{Affinity, saved_on},
    cgroup::{Bounds, Cgroup},
    cpu::CpuTemplate,
    engine::Engine,
    exit::{Exit, ExitReason},
    firecracker::PRLIMIT,
    guest::GuestFiles,
    host::is_pvm,
    memory::{LoadedMemory, MappedMemory, PAGE_SIZE, Pages},
    process::{Process, Usage, counter},
    staged::Staged,
};
use crate::{
    console::Console,
    firecracker::Firecracker,
    qemu::{Accelerator, Qemu},
};

/// Bounds every request to a hypervisor. Saving a large guest onto a slow disk is the longest.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

const IO_URING_DISABLED: &str = "/proc/sys/kernel/io_uring_disabled";

/// Many times the device state of the largest guest.
const LARGEST_STATE: u64 = 16 << 20;

/// A machine's size, which its snapshots keep.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub cpus: u32,
    pub memory_mib: u32,
}

impl Shape {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

/// What a VM is made of.
pub struct Launch {
    /// A new directory, on a filesystem that allows devices, which becomes the hypervisor's root.
    pub directory: PathBuf,
    /// Where its cgroups go, under the directory's name. Without this nothing confines it, and the directory is a
    /// working directory with links in it, which is the least that any launcher could do.
    pub bounds: Option<Bounds>,
    /// The most bytes a second that each disk moves.
    pub disk_rate: Option<u64>,
    pub shape: Shape,
    /// The network namespace that holds its tap.
    pub network: OwnedFd,
    /// The user and group that it runs as if it is confined, who must own the tap.
    pub user: u32,
    pub disk: PathBuf,
    pub modules: PathBuf,
    pub drives: Vec<Drive>,
    /// Mapped privately as the guest's memory.
    pub memory: PathBuf,
    /// Where an engine that [tracks changes](Engine::tracks_changes) writes changed pages when it saves.
    pub changes: Option<PathBuf>,
    /// What to boot. Without it, the VM waits for [`Vm::load`].
    pub boot: Option<Boot>,
}

impl Launch {
    /// The name of each disk and whether it is read-only, in the order by which the guest tells them apart.
    fn disks(&self) -> impl Iterator<Item = (String, bool)> {
        let drives = root::drives(self).map(|(name, drive)| (name, drive.read_only));
        [(root::DISK.to_owned(), false), (root::MODULES.to_owned(), true)].into_iter().chain(drives)
    }
}

/// A disk beyond the root and the modules.
pub struct Drive {
    pub path: PathBuf,
    pub read_only: bool,
}

pub struct Boot {
    pub files: Arc<GuestFiles>,
    /// Added to the kernel's command line.
    pub arguments: String,
}

pub struct Hypervisor {
    engine: Engine,
    binary: PathBuf,
    host: Host,
    cpu_template: CpuTemplate,
    has_async_disks: bool,
}

impl Hypervisor {
    pub fn new(engine: Engine, binary: &Path) -> Result<Self> {
        let binary = fs_err::canonicalize(binary)?;
        let host = host::describe(engine, &binary)?;
        // PVM shows its guests a CPU of its own making.
        let has_template = engine == Engine::Firecracker && !host.is_pvm;
        let cpu_template = if has_template { CpuTemplate::portable() } else { CpuTemplate::default() };
        Ok(Self { engine, host, binary, cpu_template, has_async_disks: false })
    }

    /// Replaces [`CpuTemplate::portable`], for the guests that boot from now on.
    pub fn with_cpu_template(self, cpu_template: CpuTemplate) -> Result<Self> {
        let engine = self.engine;
        ensure!(engine == Engine::Firecracker, "the {engine} engine has no CPU templates; unset cpu_template");
        Ok(Self { cpu_template, ..self })
    }

    /// Has the guests that boot from now on reach their disks through io_uring, so that a slow read does not hold up
    /// their network. QEMU's never does.
    pub fn with_async_disks(self) -> Result<Self> {
        // Kernels before 6.6 lack the setting, and allow it.
        let is_forbidden = std::fs::read_to_string(IO_URING_DISABLED).is_ok_and(|level| level.trim() != "0");
        ensure!(
            !is_forbidden || self.engine != Engine::Firecracker,
            "this host forbids hypervisors to use io_uring; run `sysctl kernel.io_uring_disabled=0`, or turn async_disks off"
        );
        Ok(Self { has_async_disks: true, ..self })
    }

    pub fn has_async_disks(&self) -> bool {
        self.has_async_disks
    }

    pub fn version(&self) -> &str {
        affinity::version(&self.host)
    }

    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// This host, with all that its CPU has.
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn cpu_template(&self) -> &CpuTemplate {
        &self.cpu_template
    }

    /// This host as a guest that boots here sees it.
    pub fn host_for_new_guests(&self) -> Host {
        let mut host = self.host.clone();
        host.cpu_features.retain(|flag| self.cpu_template.shows(flag));
        host
    }

    /// Says why memory saved on `origin` cannot be restored here, if it cannot.
    pub fn obstacle(&self, origin: &Host) -> Option<String> {
        self.host.obstacle(origin)
    }

    /// Starts a hypervisor process. One that boots is running on return.
    pub async fn launch(&self, launch: Launch) -> Result<Vm> {
        fs_err::create_dir(&launch.directory)?;
        let console = Console::open(&launch.directory)?;
        let command = match self.engine {
            Engine::Firecracker => Firecracker::command(&launch)?,
            Engine::Qemu => Qemu::command(&self.binary, Accelerator::Kvm, &launch).await?,
            Engine::Emulated => Qemu::command(&self.binary, Accelerator::Emulation, &launch).await?,
        };
        let process = root::spawn(self.engine, &self.binary, &launch, command).await?;
        if launch.bounds.is_some() {
            process.offer_to_oom_killer();
        }
        let mut vm = self.connect(launch.directory.clone(), Arc::new(process), console).await?;
        root::close(&launch.directory)?;
        if let Driver::Firecracker(firecracker) = &mut vm.driver {
            supervise(&vm.process, &vm.console, firecracker.configure(&launch, self)).await?;
            // An unconfined hypervisor may have ordinary files, which gain by the host's cache.
            if self.has_async_disks && launch.bounds.is_some() {
                vm.async_disks = launch.disks().map(|(name, _)| name).collect();
            }
            if launch.boot.is_some() {
                vm.make_disks_direct()?;
            }
        }
        Ok(vm)
    }

    /// Takes over a hypervisor that an earlier server launched in `directory`.
    pub async fn adopt(&self, directory: PathBuf, process: Arc<Process>) -> Result<Vm> {
        let console = Console::open(&directory)?;
        self.connect(directory, process, console).await
    }

    /// Like [`Self::adopt`], and lets the guest run if it was paused. This waits for as long as the process lives and
    /// never kills it, since a hypervisor that is stopped or waits for a disk may still come back with its guest.
    pub async fn take_over(&self, directory: PathBuf, process: Arc<Process>, shape: Shape) -> Result<Vm> {
        let console = Console::open(&directory)?;
        process.offer_to_oom_killer();
        let resume = async {
            let mut driver = self.driver(&directory, &console).await?;
            // A guest that is still booting has no balloon yet, so deflating it may be refused.
            match &mut driver {
                Driver::Firecracker(firecracker) => {
                    firecracker.resume().await?;
                    let _ = firecracker.set_balloon(shape, 0).await;
                }
                Driver::Qemu(qemu) => {
                    qemu.resume().await?;
                    let _ = qemu.set_balloon(shape, 0).await;
                }
            }
            anyhow::Ok(driver)
        };
        let driver = tokio::select! {
            driver = resume => driver?,
            exit = Exit::wait(&process, &console) => return Err(exit.into()),
        };
        Ok(Vm { driver, directory, process, console, loaded: None, async_disks: Vec::new() })
    }

    async fn connect(&self, directory: PathBuf, process: Arc<Process>, console: Console) -> Result<Vm> {
        let driver = supervise(&process, &console, self.driver(&directory, &console)).await?;
        Ok(Vm { driver, directory, process, console, loaded: None, async_disks: Vec::new() })
    }

    async fn driver(&self, directory: &Path, console: &Console) -> Result<Driver> {
        Ok(match self.engine {
            Engine::Firecracker => Driver::Firecracker(Firecracker::connect(directory, console).await?),
            Engine::Qemu | Engine::Emulated => Driver::Qemu(Qemu::connect(directory).await?),
        })
    }
}

/// Marks the error of a hypervisor that would not load a snapshot.
#[derive(Debug)]
pub struct Unloadable;

impl std::fmt::Display for Unloadable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("cannot load the snapshot")
    }
}

/// Where an engine that tracks changes writes the changed pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DirtyPages {
    /// [`Vm::staged`].
    File,
    /// [`Launch::changes`].
    Sink,
}

enum Driver {
    Firecracker(Firecracker),
    Qemu(Qemu),
}

/// One hypervisor process. Its directory is the caller's to remove.
pub struct Vm {
    driver: Driver,
    directory: PathBuf,
    process: Arc<Process>,
    console: Console,
    loaded: Option<LoadedMemory>,
    /// The names of the disks that it reaches through io_uring.
    async_disks: Vec<String>,
}

macro_rules! drive {
    ($vm:ident.$method:ident($($argument:expr),*)) => {
        supervise(&$vm.process, &$vm.console, async {
            match &mut $vm.driver {
                Driver::Firecracker(driver) => driver.$method($($argument),*).await,
                Driver::Qemu(driver) => driver.$method($($argument),*).await,
            }
        })
    };
}

impl Vm {
    /// Waits until a booting guest's agent listens.
    pub async fn booted(&self) -> Result<()> {
        supervise(&self.process, &self.console, self.console.wait_for("aenv-guest: ready")).await
    }

    /// Loads device state from [`Vm::save`], and leaves the guest paused.
    pub async fn load(&mut self, devices: &[u8]) -> Result<()> {
        drive!(self.load(&self.directory, devices)).await.context(Unloadable)?;
        self.make_disks_direct()
    }

    /// It must follow their opening, which is at the boot or the load.
    fn make_disks_direct(&self) -> Result<()> {
        if self.async_disks.is_empty() {
            return Ok(());
        }
        direct_io::enable(&self.process, &self.async_disks)
            .context("cannot reach the hypervisor's files, which needs leave to trace it; turn async_disks off")
    }

    /// Notes where the memory lies, for [`Vm::loaded_memory`]. It must come between the load and the first resume.
    pub fn note_loaded_memory(&mut self, shape: Shape) {
        let located = self.memory().locate().ok();
        self.loaded = located.filter(|memory| memory.covers(shape.memory_bytes()) && memory.is_readable());
    }

    /// Absent for a guest that has booted or that an earlier server loaded, and if the host forbids reading it.
    pub fn loaded_memory(&self) -> Option<LoadedMemory> {
        self.loaded.clone()
    }

    /// Replaces [`Launch::memory`] before a load. It is for a confined VM whose engine
    /// [opens its memory late](Engine::opens_memory_at_load).
    pub async fn replace_memory(&self, file: PathBuf) -> Result<()> {
        late_memory::replace(&self.process, file).await.context("cannot give the hypervisor its memory")
    }

    pub async fn resume(&mut self) -> Result<()> {
        drive!(self.resume()).await.context("cannot resume the guest")
    }

    /// Stops the guest's CPUs and devices.
    pub async fn pause(&mut self) -> Result<()> {
        drive!(self.pause()).await.context("cannot pause the guest")
    }

    /// [`Vm::save_with`], to [`DirtyPages::File`] if `stage` is set and else to [`DirtyPages::Sink`].
    pub async fn save(&mut self, stage: bool) -> Result<Vec<u8>> {
        self.save_with(if stage { DirtyPages::File } else { DirtyPages::Sink }).await
    }

    /// Returns a paused guest's device state. An engine that [tracks changes](Engine::tracks_changes) also writes the
    /// pages that changed since its last save, and then forgets them. For the others, read [`Vm::memory`].
    pub async fn save_with(&mut self, dirty_pages: DirtyPages) -> Result<Vec<u8>> {
        let saved = supervise(&self.process, &self.console, async {
            match (&mut self.driver, dirty_pages) {
                (Driver::Firecracker(driver), DirtyPages::File) => driver.save(root::STAGED).await,
                (Driver::Firecracker(driver), DirtyPages::Sink) => driver.save(root::CHANGES).await,
                (Driver::Qemu(driver), _) => driver.save_devices().await,
            }
        });
        saved.await.context("cannot save the guest")?;
        self.read_devices()
    }

    /// Returns a paused guest's device state, and has no page written or forgotten. Gives none if the hypervisor cannot
    /// save the one without the other.
    pub async fn save_devices_alone(&mut self) -> Result<Option<Vec<u8>>> {
        // So that an earlier state cannot be taken for this one.
        fs_err::File::create(self.directory.join(root::DEVICES))?;
        drive!(self.save_devices()).await.context("cannot save the guest")?;
        Ok(Some(self.read_devices()?).filter(|devices| !devices.is_empty()))
    }

    fn read_devices(&self) -> Result<Vec<u8>> {
        let file = fs_err::File::open(self.directory.join(root::DEVICES))?;
        let mut devices = Vec::new();
        ensure!(file.take(LARGEST_STATE).read_to_end(&mut devices)? < LARGEST_STATE as usize, "its state is too large");
        Ok(devices)
    }

    /// Asks the guest to keep this much of its memory unused. It takes the memory back before it would run out.
    pub async fn set_balloon(&mut self, shape: Shape, mib: u32) -> Result<()> {
        drive!(self.set_balloon(shape, mib)).await.context("cannot resize the guest's balloon")
    }

    pub fn staged(&self) -> std::io::Result<Staged> {
        Staged::open(&self.directory)
    }

    pub fn memory(&self) -> MappedMemory {
        MappedMemory::of(self.process.id())
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    /// The last output of the hypervisor and of the guest's console.
    pub fn console(&self) -> String {
        self.console.text()
    }

    /// Waits until the process ends, and says why it did.
    pub async fn ended(&self) -> String {
        self.exit().await.to_string()
    }

    /// Like [`Vm::ended`], for a caller that acts on the reason.
    pub async fn exit(&self) -> Exit {
        Exit::wait(&self.process, &self.console).await
    }
}

/// Runs a request, but not past the end of the process, and explains a failure by that end if it came.
async fn supervise<T>(process: &Process, console: &Console, request: impl Future<Output = Result<T>>) -> Result<T> {
    let error = tokio::select! {
        biased;
        result = tokio::time::timeout(REQUEST_TIMEOUT, request) => match result {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error,
            Err(_) => {
                // A late reply would be taken for the next request's.
                process.kill();
                return Err(anyhow!("the hypervisor did not answer within {REQUEST_TIMEOUT:?}"));
            }
        },
        exit = Exit::wait(process, console) => return Err(exit.into()),
    };
    if !error.is::<std::io::Error>() {
        return Err(error);
    }
    // A socket closes a moment before its process has ended.
    let exit = tokio::time::timeout(Duration::from_secs(2), Exit::wait(process, console)).await;
    Err(exit.map_or(error, Into::into))
}
