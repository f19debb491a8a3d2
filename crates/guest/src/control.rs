//! The host's calls: identity, clock, drives, and holding the disks still.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_api::agent::connect::parse;
use aenv_api::control::{
    CLOCK_PATH, Clock, Drive, FREEZE_PATH, FREEZE_VOLUMES_PATH, INIT_PATH, Init, InitReply, InitRequest, PageRecords,
    SYNC_PATH, THAW_PATH, TRIM_PATH, Volume,
};
use aenv_api::service::{self, BUILD_ROOT};
use hyper::StatusCode;
use rustix::time::{ClockId, Timespec, clock_settime};
use tokio::sync::Mutex;

use crate::agent::{Agent, Identity};
use crate::boot::disks::{Disks, leave_room};
use crate::boot::localhost::Localhost;
use crate::boot::network::Interface;
use crate::boot::uplink::Uplink;
use crate::boot::{modules, page_records, root, volumes};
use crate::chroot::Root;
use crate::error::{Code, Context, Error, Result, blocking, checked};
use crate::paths::make_directories;
use crate::process::{Cgroups, History};
use crate::server::Connection;
use crate::server::reply::{self, Reply};
use crate::services;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;

/// Performs the control call at `path`.
pub async fn call(agent: &Rc<Agent>, connection: &Connection, path: &str, body: &[u8]) -> Result<Reply> {
    match (path, &agent.machine) {
        (INIT_PATH, None) => init(agent, connection, parse(body)?).await?,
        (INIT_PATH, Some(machine)) => {
            init(agent, connection, parse(body)?).await?;
            return Ok(reply::json(&InitReply::new(machine.page_records)));
        }
        (CLOCK_PATH, Some(_)) => set_clock(parse(body)?)?,
        (SYNC_PATH, Some(machine)) => machine.sync().await?,
        (FREEZE_PATH, Some(machine)) => machine.for_each_filesystem(|it| it.set_frozen(true), "freeze").await?,
        (FREEZE_VOLUMES_PATH, Some(machine)) => {
            let freeze = |it: &mut Filesystem| if it.is_volume { it.set_frozen(true) } else { Ok(()) };
            machine.for_each_filesystem(freeze, "freeze").await?;
        }
        (THAW_PATH, Some(machine)) => machine.thaw().await?,
        (TRIM_PATH, Some(machine)) => {
            machine.sync().await?;
            blocking(|| Cgroups::trim().or_reply("free cached files")).await?;
        }
        (CLOCK_PATH | SYNC_PATH | FREEZE_PATH | THAW_PATH | TRIM_PATH, None) => {}
        (service::START_PATH, _) => services::start(agent, parse(body)?).await?,
        (service::WAIT_PATH, _) => return Ok(reply::json(&agent.services.wait().await)),
        (service::REMOVE_PATH, _) => agent.services.remove().await?,
        _ => return Err(Error::new(Code::Unimplemented, format!("this agent has no {path}; rebuild the template"))),
    }
    Ok(reply::empty(StatusCode::NO_CONTENT))
}

async fn init(agent: &Agent, connection: &Connection, request: InitRequest) -> Result<()> {
    let Init { clock, entropy, sandbox_id, template_id, access_token, defaults, mtu, expose_localhost, drives, room } =
        request.init;
    if let Some(machine) = &agent.machine {
        set_clock(clock)?;
        machine.reseed(entropy).or_reply("reseed the random number generator")?;
    }
    let identity = Arc::new(Identity { sandbox_id, template_id, access_token, defaults, ..Identity::default() });
    let previous = agent.identity.replace(identity.clone());
    if identity.sandbox_id != previous.sandbox_id {
        agent.processes.journal().clear();
    }
    if request.rolled_back || identity.sandbox_id != previous.sandbox_id {
        agent.reservations.clear();
        agent.processes.set_history(if request.rolled_back { History::RolledBack } else { History::Copied });
    }
    agent.connections.drop_others_from_host(connection);
    if let Some(machine) = &agent.machine {
        machine.mount_root(request.build_drives.is_some()).await?;
        if request.build_drives.is_some() {
            let root = Root::open(BUILD_ROOT).or_reply("open the disk")?;
            agent.identity.replace(Arc::new(Identity { root: Some(Arc::new(root)), ..(*identity).clone() }));
        }
        machine.thaw().await?;
        machine.set_mtu(mtu).or_reply(format_args!("set the MTU to {mtu}"))?;
        if let Some(localhost) = &machine.localhost {
            // A guest that has removed its interface has no ports to expose, and must still resume.
            let exposed = localhost.borrow_mut().set_exposed(expose_localhost);
            exposed.context("expose loopback listeners").unwrap_or_else(crate::report);
        }
        agent.services.expose_localhost(expose_localhost);
        if let Some(room) = room.filter(|_| !machine.bounded.replace(true)) {
            let top = if request.build_drives.is_some() { BUILD_ROOT } else { "/" };
            leave_room(Path::new(top), &machine.disks.root, room).or_reply("bound the disk")?;
        }
        machine.mount(drives, request.build_drives.unwrap_or(0)).await?;
        machine.mount_volumes(request.volumes).await?;
    }
    if identity.defaults.workdir != previous.defaults.workdir
        && let Ok(caller) = identity.act(None, Ok).or_else(|_| identity.act(Some("0"), Ok))
        && let Some(workdir) = &caller.workdir
    {
        // A sandbox is still of use without it, and the first command that needs it names the problem.
        let _ = make_directories(workdir, Some(&caller.user));
    }
    Ok(())
}

fn set_clock(clock: Clock) -> Result<()> {
    let (seconds, nanos) = (clock.unix_nanos / 1_000_000_000, clock.unix_nanos % 1_000_000_000);
    clock_settime(ClockId::Realtime, Timespec { tv_sec: seconds as i64, tv_nsec: nanos as i64 })
        .or_reply("set the clock")
}

/// The guest's kernel, through handles opened at boot so that a restore looks up no path.
pub struct Machine {
    random: File,
    disks: Disks,
    has_root: Arc<AtomicBool>,
    /// Whether the root filesystem has been given its room.
    bounded: Cell<bool>,
    offers_modules: Cell<bool>,
    /// The indexes of the drives that are mounted.
    mounted: RefCell<Vec<u32>>,
    volumes: Arc<Mutex<MountedVolumes>>,
    /// The writable ones, the root first. Locked for as long as a freeze takes, so that a thaw cannot overtake it.
    filesystems: Arc<Mutex<Vec<Filesystem>>>,
    /// Absent if the kernel cannot give the agent a link of its own. `interface` is then the network device itself.
    pub uplink: Option<Uplink>,
    interface: Interface,
    /// Absent if the kernel cannot run its program.
    localhost: Option<RefCell<Localhost>>,
    mtu: Cell<Option<u32>>,
    page_records: Option<PageRecords>,
}

#[derive(Default)]
struct MountedVolumes {
    /// By their IDs.
    roots: BTreeMap<String, Arc<Root>>,
    points: volumes::MountPoints,
}

struct Filesystem {
    mount_path: String,
    top: File,
    is_volume: bool,
    frozen: bool,
}

impl Filesystem {
    fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        if self.frozen != frozen {
            let (request, already) = if frozen { (FIFREEZE, libc::EBUSY) } else { (FITHAW, libc::EINVAL) };
            // SAFETY: neither request reads its argument.
            match checked(unsafe { libc::ioctl(self.top.as_raw_fd(), request, 0) }) {
                Err(error) if error.raw_os_error() != Some(already) => return Err(error),
                _ => self.frozen = frozen,
            }
        }
        Ok(())
    }
}

impl Machine {
    /// Takes hold of the booted guest.
    pub fn open(
        uplink: Option<Uplink>,
        interface: Interface,
        localhost: Option<Localhost>,
        disks: Disks,
    ) -> io::Result<Self> {
        Ok(Self {
            random: File::open("/dev/urandom")?,
            disks,
            has_root: Arc::default(),
            bounded: Cell::new(false),
            offers_modules: Cell::new(false),
            mounted: RefCell::default(),
            volumes: Arc::default(),
            filesystems: Arc::default(),
            uplink,
            interface,
            localhost: localhost.map(RefCell::new),
            mtu: Cell::new(None),
            page_records: page_records::find(),
        })
    }

    fn set_mtu(&self, mtu: u32) -> io::Result<()> {
        if self.mtu.get() == Some(mtu) {
            return Ok(());
        }
        if let Some(uplink) = &self.uplink {
            uplink.device.set_mtu(mtu)?;
        }
        match self.interface.set_mtu(mtu) {
            // The guest has deleted its interface, or moved it to another namespace.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            result => result?,
        }
        self.mtu.set(Some(mtu));
        Ok(())
    }

    pub fn has_root(&self) -> bool {
        self.has_root.load(Ordering::Acquire)
    }

    /// Does nothing after the first time. The lock stays with the work, which outlives a call whose host has gone.
    async fn mount_root(&self, is_for_build: bool) -> Result<()> {
        let mut filesystems = self.filesystems.clone().lock_owned().await;
        if self.has_root() {
            return Ok(());
        }
        let disk = self.disks.root.clone();
        let has_root = self.has_root.clone();
        blocking(move || {
            let top = if is_for_build { root::mount_aside(&disk) } else { root::mount(&disk) };
            let top = top.or_reply("mount the root disk")?;
            filesystems.push(Filesystem { mount_path: "/".to_owned(), top, is_volume: false, frozen: false });
            has_root.store(true, Ordering::Release);
            Ok(())
        })
        .await
    }

    /// Lets `modprobe` find the modules, if the image has it by now. It may wait for a thaw.
    pub async fn offer_modules(&self) {
        if !self.offers_modules.get() && modules::has_modprobe() {
            let linked = blocking(|| modules::link_for_modprobe().or_reply("link the kernel's modules")).await;
            // The disk may be full or frozen for now, so the next command tries again.
            self.offers_modules.set(linked.is_ok());
        }
    }

    pub fn mtu(&self) -> Option<u32> {
        self.mtu.get()
    }

    /// The first `build_drives` are mounted inside the disk that is being built.
    async fn mount(&self, mut drives: Vec<Drive>, build_drives: u32) -> Result<()> {
        drives.retain(|drive| !self.mounted.borrow().contains(&drive.index));
        // One drive may lie inside another.
        drives.sort_by_key(|drive| Path::new(&drive.mount_path).components().count());
        for drive in drives {
            let base = Path::new(if drive.index < build_drives { BUILD_ROOT } else { "/" });
            let top =
                self.disks.mount(&drive, base).or_reply(format_args!("mount the drive at {}", drive.mount_path))?;
            self.mounted.borrow_mut().push(drive.index);
            let filesystem =
                top.map(|top| Filesystem { mount_path: drive.mount_path, top, is_volume: false, frozen: false });
            self.filesystems.lock().await.extend(filesystem);
        }
        Ok(())
    }

    /// Like [`Self::mount_root`], the locks stay with the work.
    async fn mount_volumes(&self, wanted: Vec<Volume>) -> Result<()> {
        let mut mounted = self.volumes.clone().lock_owned().await;
        let missing: Vec<_> =
            wanted.into_iter().enumerate().filter(|(_, it)| !mounted.roots.contains_key(&it.id)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let disk = self.disks.volumes.clone();
        let disk = disk.ok_or_else(|| Error::new(Code::Internal, "the guest has no disk for volumes"))?;
        let mut filesystems = self.filesystems.clone().lock_owned().await;
        blocking(move || {
            for (window, volume) in missing {
                let mount_path = volume.paths.join(" and ");
                let top = volumes::mount(&disk, window, &volume, &mut mounted.points);
                let top = top.or_reply(format_args!("mount the volume at {mount_path}"))?;
                let root = Root::of_filesystem(&top).or_reply("keep the volume open")?;
                mounted.roots.insert(volume.id, Arc::new(root));
                if !volume.read_only {
                    filesystems.push(Filesystem { mount_path, top, is_volume: true, frozen: false });
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn volume(&self, id: &str) -> Option<Arc<Root>> {
        self.volumes.lock().await.roots.get(id).cloned()
    }

    fn reseed(&self, bytes: [u8; 32]) -> io::Result<()> {
        #[repr(C)]
        struct Entropy {
            bits: i32,
            size: i32,
            bytes: [u8; 32],
        }
        let entropy = Entropy { bits: 256, size: 32, bytes };
        // SAFETY: `Entropy` is the kernel's `rand_pool_info` with `size` bytes. The second request has no argument.
        unsafe {
            checked(libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, &raw const entropy))?;
            checked(libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG, 0))
        }
    }

    async fn sync(&self) -> Result<()> {
        self.for_each_filesystem(|it| Ok(rustix::fs::syncfs(&it.top)?), "sync").await
    }

    async fn for_each_filesystem(&self, work: fn(&mut Filesystem) -> io::Result<()>, verb: &'static str) -> Result<()> {
        let mut filesystems = self.filesystems.clone().lock_owned().await;
        blocking(move || {
            filesystems.iter_mut().try_for_each(|it| work(it).or_reply(format_args!("{verb} {}", it.mount_path)))
        })
        .await
    }

    /// Needs no other thread, since they may all be waiting for it.
    async fn thaw(&self) -> Result<()> {
        let mut filesystems = self.filesystems.lock().await;
        filesystems.iter_mut().try_for_each(|it| it.set_frozen(false).or_reply(format_args!("thaw {}", it.mount_path)))
    }
}
