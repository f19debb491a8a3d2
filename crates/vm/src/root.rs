//! The root directory that a hypervisor runs in.
//!
//! Firecracker's snapshots record the paths of their drives, so these names never change. The mounts exist only in the
//! process's own mount namespace, and so end with it. Everything in the directory is root's but for the hypervisor's
//! devices and sockets, and it can add nothing once it has made those.

use std::{
    fs::{File, Permissions},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{
            fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, FileType, Mode, mknodat},
    mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount_bind, mount_change, mount_remount, unmount},
    process::{Gid, Pid, Uid, chdir, pivot_root, umask},
    thread::{
        CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space, remove_capability_from_bounding_set,
        set_no_new_privs, set_thread_groups, set_thread_res_gid, set_thread_res_uid, unshare_unsafe,
    },
};

use crate::{Boot, Drive, Engine, Launch, Process, cgroup::Groups, console::Console};

pub const DISK: &str = "disk";
pub const MODULES: &str = "modules";
pub const MEMORY: &str = "memory";
pub const CHANGES: &str = "changes";
pub const STAGED: &str = "staged";
pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
pub const DEVICES: &str = "devices";
pub const CONSOLE: &str = "console";
pub const SOCKET: &str = "socket";
pub const FIRECRACKER: &str = "firecracker";

const NO_CGROUPS: &str = "cannot put the hypervisor in its cgroups";

/// A launch's drives, with their names.
pub fn drives(launch: &Launch) -> impl Iterator<Item = (String, &Drive)> {
    launch.drives.iter().enumerate().map(|(index, drive)| (format!("drive{index}"), drive))
}

/// A socket's path through a descriptor of its directory, since the real path may be too long for an address.
pub struct SocketPath {
    _directory: File,
    pub path: PathBuf,
}

impl SocketPath {
    pub fn new(directory: &Path, name: &str) -> io::Result<Self> {
        let directory = fs_err::File::open(directory)?.into_file();
        Ok(Self { path: format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into(), _directory: directory })
    }
}

struct Bind {
    source: PathBuf,
    target: PathBuf,
    writable: bool,
}

/// Starts `command` in the launch's root, network namespace and cgroups.
pub async fn spawn(engine: Engine, binary: &Path, launch: &Launch, mut command: Command) -> Result<Process> {
    let bind = |source: &Path, name: &str, writable| Bind { source: source.into(), target: name.into(), writable };
    let mut binds = vec![
        bind(&launch.disk, DISK, true),
        bind(&launch.modules, MODULES, false),
        // QEMU opens its memory for writing, although it maps it privately.
        bind(&launch.memory, MEMORY, engine != Engine::Firecracker),
    ];
    binds.extend(launch.changes.as_deref().map(|changes| bind(changes, CHANGES, true)));
    binds.extend(drives(launch).map(|(name, drive)| bind(&drive.path, &name, !drive.read_only)));
    if let Some(Boot { files: guest, .. }) = &launch.boot {
        binds.extend([bind(&guest.kernel, KERNEL, false), bind(&guest.initramfs, INITRAMFS, false)]);
    }
    // Shared libraries, and QEMU's firmware.
    let mut system = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"].map(Path::new).to_vec();
    match engine {
        Engine::Firecracker => binds.push(bind(binary, FIRECRACKER, false)),
        Engine::Qemu | Engine::Emulated if binary.starts_with("/usr") => {}
        Engine::Qemu | Engine::Emulated => {
            system.extend(binary.ancestors().nth(2).filter(|prefix| prefix.parent().is_some()))
        }
    }
    let own_root = launch.bounds.is_some();
    let system = system.into_iter().filter(|path| own_root && path.exists());
    binds.extend(system.map(|path| bind(path, path.to_string_lossy().trim_start_matches('/'), false)));

    let (root, network, user) = (launch.directory.clone(), launch.network.try_clone()?, launch.user);
    let bounds = launch.bounds.clone();
    let cpus = launch.shape.cpus;
    for name in [DEVICES, STAGED] {
        fs_err::File::create(root.join(name))?.set_permissions(Permissions::from_mode(0o666))?;
    }
    command.env_clear().process_group(0).stdout(Console::pipe(&root)?).stderr(Console::pipe(&root)?);
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    // Namespaces and users belong to threads. One that changes them and then ends can start the process without forking
    // the whole server.
    std::thread::Builder::new().spawn(move || {
        let _runtime = runtime.enter();
        let _ = sender.send((|| {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
            block_hangups();
            let mut unjoined = Groups::default();
            if let Some(bounds) = bounds {
                let name = root.file_name().unwrap_or_default().to_string_lossy();
                let groups = bounds.groups(&name, cpus).context(NO_CGROUPS)?;
                enter(&root, &binds, engine, user).context("cannot make the hypervisor's root")?;
                // Mounting holds a lock of the whole host, so it is done before this thread competes with busy guests.
                unjoined = groups.join().context(NO_CGROUPS)?;
                give_up_privileges(user).context("cannot give the hypervisor a user of its own")?;
            } else {
                binds.iter().try_for_each(|bind| symlink(&bind.source, root.join(&bind.target)))?;
                command.current_dir(&root);
            }
            let advice = "cannot start the hypervisor, which any user must be able to run; see `aenv doctor`";
            let mut child = command.spawn().context(advice)?;
            let process = Process::open(Pid::from_child(&child), true);
            anyhow::Ok((process.inspect_err(|_| drop((child.kill(), child.wait())))?, unjoined))
        })());
    })?;
    let (process, unjoined) = receiver.await??;
    unjoined.admit(process.id()).await.context(NO_CGROUPS)?;
    Ok(process)
}

/// For this thread and its children. When a server exits, the kernel sends SIGHUP to any child's process group that has a
/// stopped member. Both hypervisors install a handler that ends the guest, so ignoring the signal would not do.
fn block_hangups() {
    // SAFETY: the set is plain data, which is initialised before it is read. The mask is this thread's alone.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGHUP);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}

/// Stops the hypervisor from adding to its root, or replacing the socket that the next server connects to.
pub fn close(root: &Path) -> io::Result<()> {
    fs_err::set_permissions(root, Permissions::from_mode(0o755))
}

fn enter(root: &Path, binds: &[Bind], engine: Engine, user: u32) -> Result<()> {
    let own = UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    // SAFETY: the hazard of `unshare` is a descriptor table that differs between threads, and that stays shared.
    unsafe { unshare_unsafe(UnshareFlags::FS | own) }?;
    umask(Mode::from_raw_mode(0o022));
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_bind(root, root)?;
    chdir(root)?;
    fs_err::set_permissions(".", Permissions::from_mode(0o1777))?;
    fs_err::set_permissions(CONSOLE, Permissions::from_mode(0o666))?;
    fs_err::create_dir_all("dev/net")?;
    let device = |path: &Path, kind, number| {
        mknodat(CWD, path, kind, Mode::RUSR | Mode::WUSR, number)?;
        chown(path, Some(user), Some(user))
    };
    let kvm = (engine != Engine::Emulated).then_some("/dev/kvm");
    for path in ["/dev/null", "/dev/urandom", "/dev/net/tun"].into_iter().chain(kvm) {
        device(Path::new(&path[1..]), FileType::CharacterDevice, fs_err::metadata(path)?.rdev())?;
    }
    for Bind { source, target, writable } in binds {
        let metadata = fs_err::metadata(source)?;
        if metadata.file_type().is_block_device() {
            device(target, FileType::BlockDevice, metadata.rdev())?;
            continue;
        }
        if metadata.is_dir() {
            fs_err::create_dir_all(target)?;
        } else {
            target.parent().map(fs_err::create_dir_all).transpose()?;
            fs_err::File::create(target)?;
        }
        mount_bind(source, target).with_context(|| format!("cannot bind {}", source.display()))?;
        if !writable {
            mount_remount(target, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?;
        }
    }
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(chdir("/")?)
}

/// For this thread and its children. Ceasing to be root clears the capabilities that are held.
fn give_up_privileges(user: u32) -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    set_no_new_privs(true)?;
    set_thread_groups(&[])?;
    let (user, group) = (Uid::from_raw(user), Gid::from_raw(user));
    set_thread_res_gid(group, group, group)?;
    set_thread_res_uid(user, user, user)
}
