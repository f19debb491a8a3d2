//! From the initramfs to a system that serves, without reading the root disk.
//!
//! The host saves a guest at that point, and restores it for any image. [`root::mount`] does the rest.

pub mod bpf;
pub mod devices;
pub mod disks;
pub mod etc;
pub mod localhost;
pub mod modules;
pub mod namespace;
pub mod network;
pub mod page_records;
pub mod root;
pub mod uplink;
pub mod volumes;

use std::ffi::CStr;
use std::fs;
use std::io;
use std::path::Path;
use std::time::Duration;

use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit};

use self::disks::Disks;
use self::localhost::Localhost;
use self::network::Interface;
use self::uplink::{Preparation, Uplink};
use crate::control::Machine;
use crate::error::Context;
use crate::paths::make_directories;
use crate::process::Cgroups;

/// The same in every sandbox, so that a restore has nothing to rewrite.
pub const HOSTNAME: &str = "sandbox";

/// Images made for Docker expect any user to be able to ping and to listen on port 80.
pub const NETWORK_SETTINGS: [(&str, &str); 2] =
    [("net/ipv4/ping_group_range", "0 2147483647"), ("net/ipv4/ip_unprivileged_port_start", "0")];

const SETTINGS: [(&str, &str); 8] = [
    ("kernel/modprobe", "/proc/1/exe"),
    // The kernel derives these from the size of the memory. A container has those of its host, which is far larger.
    ("vm/overcommit_memory", "1"),
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_watches", "524288"),
    ("fs/inotify/max_user_instances", "1024"),
    // As on current distributions. Elasticsearch refuses to start with the kernel's own number of mappings.
    ("kernel/pid_max", "4194304"),
    ("vm/max_map_count", "1048576"),
    // Keeps each CPU's list of freed pages as short as the kernel allows. Those pages never go back to the host, and are
    // reused last first. Firecracker's disks take one stretch of memory for each request, so files would be read into
    // them 4 KiB at a time.
    ("vm/percpu_pagelist_high_fraction", "2147483647"),
];

/// Brings the guest up to the point where it can serve.
pub fn boot() -> io::Result<(Machine, Cgroups)> {
    let module_failures = modules::load_initial().context("read /modules in the initramfs")?;
    let explain = |error| io::Error::other(format!("{error}{module_failures}"));
    mount_system()?;
    let device = wait_for("the network device", || Interface::named(network::NAME).ok()).map_err(explain)?;
    let disks = wait_for("the disks", Disks::find).map_err(explain)?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the hostname")?;
    let open_files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, open_files).context("raise the limit on open files")?;
    let signals = Rlimit { current: Some(1 << 16), maximum: Some(1 << 16) };
    setrlimit(Resource::Sigpending, signals).context("raise the limit on queued signals")?;
    // As in Docker. The commands' cgroups bound their processes instead.
    setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None }).context("lift the limit on processes")?;

    // A sandbox that lacks one of these can still be entered and mended.
    let settings = SETTINGS.into_iter().chain(NETWORK_SETTINGS).map(|(name, value)| set(name, value));
    let others = [devices::offer().context("set up /dev"), modules::mount(&disks.modules)];
    settings.chain(others).filter_map(Result::err).for_each(crate::report);

    let (uplink, interface) = connect(device).context("configure the network")?;
    let localhost = Localhost::expose(interface.index).context("expose loopback listeners").map_err(crate::report).ok();
    Ok((Machine::open(uplink, interface, localhost, disks)?, Cgroups::create().context("set up cgroups")?))
}

/// Changes a setting of the kernel, or of one of the thread's namespaces.
pub fn set(name: &str, value: &str) -> io::Result<()> {
    fs::write(format!("/proc/sys/{name}"), value).context(format_args!("set {name}"))
}

/// Returns the agent's own link, if the kernel can give it one, and the guest's interface.
fn connect(device: Interface) -> io::Result<(Option<Uplink>, Interface)> {
    let (uplink, interface) = match Preparation::new() {
        Ok(preparation) => preparation.take(device).map(|(uplink, interface)| (Some(uplink), interface))?,
        Err(error) => {
            crate::report(format_args!("{error}; the agent shares eth0, so the guest's firewall can cut it off"));
            (None, device)
        }
    };
    network::bring_up_loopback()?;
    interface.configure()?;
    Ok((uplink, interface))
}

/// Drivers normally find their devices before their module has finished loading, and then this never sleeps.
fn wait_for<T>(device: &str, find: impl Fn() -> Option<T>) -> io::Result<T> {
    for _ in 0..500 {
        if let Some(found) = find() {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(io::Error::other(format!("{device} did not appear")))
}

fn mount_system() -> io::Result<()> {
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let kernel = data | MountFlags::NOEXEC;
    for (target, kind, flags, options) in [
        ("/proc", "proc", kernel, c""),
        ("/sys", "sysfs", kernel, c""),
        ("/dev", "devtmpfs", MountFlags::NOSUID, c""),
        ("/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, c"gid=5,mode=620,ptmxmode=666"),
        ("/dev/shm", "tmpfs", data, c"mode=1777"),
        ("/dev/mqueue", "mqueue", kernel, c""),
        ("/sys/fs/cgroup", "cgroup2", kernel, c""),
    ] {
        mount_at(target, kind, kind, flags, options)?;
    }
    devices::link_descriptors()
}

pub fn mount_at(
    target: impl AsRef<Path>,
    source: impl AsRef<Path>,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> io::Result<()> {
    let (source, target) = (source.as_ref(), target.as_ref());
    make_directories(target, None).context(format_args!("make {}", target.display()))?;
    mount(source, target, kind, flags, options).context(format_args!(
        "mount {} on {}",
        source.display(),
        target.display()
    ))
}
