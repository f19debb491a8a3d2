//! Mounting volumes.
//!
//! All of them are on one disk, each in a window of its own. The agent makes a partition of a window only when the host
//! has filled it. A partition has a page cache of its own, so nothing that the kernel read of the blank disk shows in it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use aenv_api::control::{VOLUME_STRIDE, Volume};
use rustix::mount::{MountFlags, mount_bind};

use super::disks::{leave_room, make_mount_point, mount_writable};
use super::mount_at;
use crate::error::{Context, checked};

const BLKPG: libc::Ioctl = 0x1269;
const BLKPG_ADD_PARTITION: libc::c_int = 1;
const BLKROSET: libc::Ioctl = 0x125d;

/// The kernel's `blkpg_ioctl_arg`.
#[repr(C)]
struct PartitionRequest {
    operation: libc::c_int,
    flags: libc::c_int,
    length: libc::c_int,
    partition: *const Partition,
}

/// The kernel's `blkpg_partition`.
#[repr(C)]
struct Partition {
    start: u64,
    length: u64,
    number: libc::c_int,
    unused_names: [u8; 128],
}

/// The paths at which volumes are mounted, each as it was given and without its links.
#[derive(Default)]
pub struct MountPoints(Vec<(PathBuf, PathBuf)>);

impl MountPoints {
    /// The host has judged the paths as they were given. Through a link, one volume could still hide another unnoticed.
    fn make(&mut self, path: &str) -> io::Result<PathBuf> {
        let overlap = |one: &Path, other: &Path| one.starts_with(other) || other.starts_with(one);
        let target = make_mount_point(Path::new(path))?;
        let mut known = self.0.iter();
        if let Some((other, _)) = known.find(|(given, real)| overlap(real, &target) && !overlap(given, path.as_ref())) {
            let message = format!("a link makes it overlap the one at {}; choose another path", other.display());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        self.0.push((path.into(), target.clone()));
        Ok(target)
    }
}

/// Mounts the volume in one window of `disk` at each of its paths. Returns the top of its filesystem.
pub fn mount(disk: &Path, window: usize, volume: &Volume, points: &mut MountPoints) -> io::Result<File> {
    let (first, others) = volume.paths.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let target = points.make(first)?;
    let device = add_partition(disk, window, volume.size).context("make its device")?;
    if volume.read_only {
        mount_at(&target, &device, "ext4", MountFlags::RDONLY, c"")?;
        // Only now, since the mount may have had a journal to replay.
        forbid_writes(&device).context("make its device read-only")?;
    } else {
        mount_writable(&target, &device)?;
        if let Some(capacity) = volume.capacity {
            let space = rustix::fs::statvfs(&target)?;
            let used = space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize;
            leave_room(&target, &device, capacity.saturating_sub(used))?;
        }
    }
    for path in others {
        mount_bind(&target, points.make(path)?).context(format_args!("mount it at {path} too"))?;
    }
    File::open(target)
}

fn add_partition(disk: &Path, window: usize, size: u64) -> io::Result<PathBuf> {
    let number = window as libc::c_int + 1;
    let partition =
        Partition { start: window as u64 * VOLUME_STRIDE.get(), length: size, number, unused_names: [0; 128] };
    let length = size_of::<Partition>() as libc::c_int;
    let request = PartitionRequest { operation: BLKPG_ADD_PARTITION, flags: 0, length, partition: &partition };
    let file = File::open(disk)?;
    // SAFETY: both structures have the kernel's layout, and outlive the call, which only reads them.
    match checked(unsafe { libc::ioctl(file.as_raw_fd(), BLKPG, &raw const request) }) {
        // An earlier greeting got this far.
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
        added => added?,
    }
    Ok(format!("{}{number}", disk.display()).into())
}

/// Keeps a remount from making the volume writable, whose changes would then be lost without a word.
fn forbid_writes(device: &Path) -> io::Result<()> {
    let file = File::open(device)?;
    let is_read_only: libc::c_int = 1;
    // SAFETY: this request reads one int.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), BLKROSET, &raw const is_read_only) })
}
