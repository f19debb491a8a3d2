//! The process that holds `/dev/fuse` and the control socket, so that both outlive a worker.

use std::{
    ffi::CString,
    os::fd::{AsFd, AsRawFd},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::{Paths, REPLACE_ME, ublk};

/// Mounts the filesystem and runs workers until one stops cleanly. Standard input is the listening control socket.
///
/// `worker(takeover)` is the command that calls [`crate::run_worker`].
pub fn run(paths: &Paths, worker: impl Fn(bool) -> Command) -> Result<()> {
    // Every sandbox on the host depends on these processes. Containers may forbid the exemption.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    // If a worker is stopped when the server exits, the kernel sends SIGHUP to this whole process group.
    // SAFETY: ignoring a signal installs no handler, so no code runs because of it.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };

    let device = fs_err::OpenOptions::new().read(true).write(true).open("/dev/fuse");
    let device = device.context("FUSE is unavailable; run `modprobe fuse`, or pass /dev/fuse into the container")?;
    // What a keeper that was killed left behind.
    let _ = unmount(paths.mount(), UnmountFlags::DETACH);
    fs_err::create_dir_all(paths.mount())?;
    let options = CString::new(format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", device.as_raw_fd()))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOATIME;
    mount("aenv", paths.mount(), "fuse.aenv", flags, options.as_c_str()).context("cannot mount FUSE")?;

    let result = (|| {
        ublk::page_cache::start_trimming(paths)?;
        let mut quick_failures = 0;
        for takeover in std::iter::once(false).chain(std::iter::repeat(true)) {
            let started = Instant::now();
            let status = worker(takeover).stdout(device.as_fd().try_clone_to_owned()?).status()?;
            if status.success() {
                break;
            }
            if status.code() == Some(REPLACE_ME) {
                continue;
            }
            tracing::error!("the worker ended with {status}");
            // Only a worker that gives up has an exit code of 1.
            quick_failures = if started.elapsed() < Duration::from_millis(200) { quick_failures + 1 } else { 0 };
            if status.code() == Some(1) || quick_failures > 10 {
                bail!("no worker can serve; sandboxes lose their disks and memory");
            }
        }
        Ok(())
    })();
    // Whoever uses a device that has no server waits for one, and cannot even be killed.
    ublk::remove_all(paths);
    unmount(paths.mount(), UnmountFlags::DETACH).context("cannot unmount FUSE")?;
    result
}
