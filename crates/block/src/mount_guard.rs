//! A third hold on the FUSE connection, for when the keeper and the worker both die.
//!
//! The kernel fails all requests once the last descriptor of `/dev/fuse` is closed, and guests would pass those errors
//! to their programs. While this copy is open the requests wait instead, until the node has killed the hypervisors.
//!
//! The copy is in a thread that has a descriptor table of its own. In the shared table it would stay open until every
//! thread had ended, and a thread that waits for a dead worker's answer cannot end while it is open.

use std::{io, os::fd::OwnedFd, path::Path, sync::mpsc, thread};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// Dropping it closes the copy.
pub struct MountGuard {
    _dropped: mpsc::Sender<()>,
}

impl MountGuard {
    pub fn take_from(keeper: Pid) -> io::Result<Self> {
        let number = device_number(keeper)?;
        let (sender, dropped) = mpsc::channel();
        let (report, outcome) = mpsc::channel();
        thread::Builder::new().name("mount guard".into()).spawn(move || match copy_into_own_table(keeper, number) {
            Ok(_device) => {
                let _ = report.send(Ok(()));
                let _ = dropped.recv();
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Self { _dropped: sender })
    }
}

/// The number of the keeper's descriptor of `/dev/fuse`. It has a second one for a moment, to start a worker.
fn device_number(keeper: Pid) -> io::Result<i32> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", keeper.as_raw_nonzero()))?.flatten();
    let devices = entries.filter(|entry| entry.path().read_link().is_ok_and(|file| file == Path::new("/dev/fuse")));
    let numbers = devices.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.min().ok_or_else(|| io::Error::other("the keeper does not hold /dev/fuse"))
}

fn copy_into_own_table(process: Pid, number: i32) -> io::Result<OwnedFd> {
    // SAFETY: this gives the thread an empty table, and leaves that of the other threads as it is. The thread has been
    // handed no descriptor, and hands none out, so no number is ever used in the wrong table.
    if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let process = pidfd_open(process, PidfdFlags::empty())?;
    Ok(pidfd_getfd(&process, number, PidfdGetfdFlags::empty())?)
}
