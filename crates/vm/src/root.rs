//! The root directory that a hypervisor runs in.
//!
//! Firecracker's snapshots record the paths of their drives, so these names never change. The mounts exist only in the
//! process's own mount namespace, and so end with it.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{
            fs::{MetadataExt, symlink},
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
    process::{Pid, chdir, pivot_root},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use crate::{Boot, Drive, Engine, Launch, Process, console::Console};

pub const DISK: &str = "disk";
pub const MODULES: &str = "modules";
pub const MEMORY: &str = "memory";
pub const CHANGES: &str = "changes";
pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
pub const DEVICES: &str = "devices";
pub const CONSOLE: &str = "console";
pub const SOCKET: &str = "socket";
pub const FIRECRACKER: &str = "firecracker";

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

/// Starts `command` in the launch's root and network namespace.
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
        _ if binary.starts_with("/usr") => {}
        _ => system.extend(binary.ancestors().nth(2).filter(|prefix| prefix.parent().is_some())),
    }
    let system = system.into_iter().filter(|path| launch.own_root && path.exists());
    binds.extend(system.map(|path| bind(path, path.to_string_lossy().trim_start_matches('/'), false)));

    let (root, own_root, network) = (launch.directory.clone(), launch.own_root, launch.network.try_clone()?);
    command.env_clear().process_group(0).stdout(Console::pipe(&root)?).stderr(Console::pipe(&root)?);
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    // Namespaces belong to threads. One that enters them and then ends can start the process without forking the
    // whole server.
    std::thread::Builder::new().spawn(move || {
        let _runtime = runtime.enter();
        let _ = sender.send((|| {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
            if own_root {
                enter(&root, &binds, engine).context("cannot make the hypervisor's root")?;
            } else {
                binds.iter().try_for_each(|bind| symlink(&bind.source, root.join(&bind.target)))?;
                command.current_dir(&root);
            }
            let mut child = command.spawn().context("cannot start the hypervisor; see `aenv doctor`")?;
            Ok(Process::open(Pid::from_child(&child), true).inspect_err(|_| drop((child.kill(), child.wait())))?)
        })());
    })?;
    receiver.await?
}

fn enter(root: &Path, binds: &[Bind], engine: Engine) -> Result<()> {
    // SAFETY: the hazard of `unshare` is a descriptor table that differs between threads, and that stays shared.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_bind(root, root)?;
    chdir(root)?;
    fs_err::create_dir_all("dev/net")?;
    let kvm = (engine != Engine::Emulated).then_some("/dev/kvm");
    for device in ["/dev/null", "/dev/urandom", "/dev/net/tun"].into_iter().chain(kvm) {
        let number = fs_err::metadata(device)?.rdev();
        mknodat(CWD, &device[1..], FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number)?;
    }
    for Bind { source, target, writable } in binds {
        if fs_err::metadata(source)?.is_dir() {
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
