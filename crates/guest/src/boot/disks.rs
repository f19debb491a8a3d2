//! Telling the disks apart, and mounting them.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aenv_api::control::{Drive, VOLUME_DISK_SIZE};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_remount, move_mount, open_tree, unmount,
};

use super::mount_at;
use crate::error::{Context, checked};
use crate::paths::make_directories;

const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
/// By default ext4 would soon after fill 4 MiB of each guest's own memory with the state of every block group.
const WRITABLE_OPTIONS: &CStr = c"noinit_itable,no_prefetch_block_bitmaps";

/// The guest's disks.
pub struct Disks {
    pub root: PathBuf,
    pub modules: PathBuf,
    drives: Vec<PathBuf>,
    /// The one whose windows hold volumes.
    pub volumes: Option<PathBuf>,
}

impl Disks {
    /// Reads `/sys`, once the drivers have found their devices.
    ///
    /// The host attaches the root, the modules, the drives, and then the network device. An engine may list them in
    /// that order or the opposite one, so a disk is known by its distance from the network device. The last drive may
    /// be the disk for volumes, which is known by its size.
    pub fn find() -> Option<Self> {
        let number = |device: &Path| {
            let virtio = fs::read_link(device.join("device")).ok()?;
            virtio.file_name()?.to_str()?.strip_prefix("virtio")?.parse::<u32>().ok()
        };
        let network = number(&Path::new("/sys/class/net").join(super::network::NAME))?;
        let distance = |disk: fs::DirEntry| Some((number(&disk.path())?.abs_diff(network), disk.file_name()));
        let mut disks: Vec<_> = fs::read_dir("/sys/block").ok()?.flatten().filter_map(distance).collect();
        disks.sort_unstable();
        let mut disks = disks.into_iter().rev().map(|(_, name)| Path::new("/dev").join(name));
        let root = disks.next()?;
        let modules = disks.next()?;
        let mut drives: Vec<_> = disks.collect();
        let volumes = drives.pop_if(|last| size_of_disk(last) == Some(VOLUME_DISK_SIZE));
        Some(Self { root, modules, drives, volumes })
    }

    /// Mounts a drive at its path below `base`. Returns the top of its filesystem if that is writable.
    pub fn mount(&self, drive: &Drive, base: &Path) -> io::Result<Option<File>> {
        let invalid = |message| io::Error::new(io::ErrorKind::InvalidInput, message);
        let device = self.drives.get(drive.index as usize).ok_or_else(|| invalid("no such disk is attached"))?;
        let target = make_mount_point(&base.join(drive.mount_path.trim_start_matches('/')))?;
        match drive.read_only {
            true => mount_at(&target, device, "ext4", MountFlags::RDONLY, c"")?,
            false => mount_writable(&target, device)?,
        }
        drive.room.map(|room| leave_room(&target, device, room)).transpose()?;
        let top = File::open(&target)?;
        if let Some(sub_path) = drive.sub_path.as_deref().filter(|path| !path.is_empty()) {
            let part =
                openat2(&top, sub_path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
            let flags =
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
            let part = part.and_then(|part| open_tree(part, "", flags));
            unmount(&target, UnmountFlags::DETACH)?;
            let part = part.context(format_args!("open its directory {sub_path}"))?;
            move_mount(part, "", CWD, &target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        }
        Ok((!drive.read_only).then_some(top))
    }
}

fn size_of_disk(device: &Path) -> Option<u64> {
    let sectors = fs::read_to_string(Path::new("/sys/block").join(device.file_name()?).join("size")).ok()?;
    sectors.trim().parse::<u64>().ok()?.checked_mul(512)
}

/// Makes a directory to mount on, and returns its path without links.
pub fn make_mount_point(path: &Path) -> io::Result<PathBuf> {
    make_directories(path, None)?;
    let target = path.canonicalize()?;
    if target.parent().is_none() || ["/dev", "/proc", "/sys"].iter().any(|own| target.starts_with(own)) {
        let message = "that path belongs to the system; choose another, such as /mnt/data";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(target)
}

/// Mounts an ext4 filesystem, and grows it if its disk is larger.
pub fn mount_writable(target: &Path, device: &Path) -> io::Result<()> {
    mount_at(target, device, "ext4", MountFlags::NOATIME, WRITABLE_OPTIONS)?;
    // The first write would load as many block groups as share their tables, which in our images is all of them. A
    // kernel that lacks the setting loads none ahead.
    let _ = fs::write(setting_path(device, "mb_prefetch"), "1");
    let mut disk = File::open(device)?;
    let mut superblock = [0; 1024];
    disk.read_exact_at(&mut superblock, 1024)?;
    let field = |offset: usize| u64::from(u32::from_le_bytes(superblock.as_chunks().0[offset / 4]));
    let (blocks, block_size) = (field(0x4) | field(0x150) << 32, 1024 << field(0x18));
    let available = disk.seek(SeekFrom::End(0))? / block_size;
    if available > blocks {
        grow(target, available).context("grow the filesystem to the size of its disk")?;
    }
    Ok(())
}

/// Sets aside all of a filesystem's free space but `room` bytes, so that writing more fails as on a full disk.
pub fn leave_room(target: &Path, device: &Path, room: u64) -> io::Result<()> {
    let setting = setting_path(device, "reserved_clusters");
    let space = rustix::fs::statvfs(target)?;
    let reserved: u64 = fs::read_to_string(&setting)?.trim().parse().map_err(io::Error::other)?;
    fs::write(setting, (reserved + space.f_bavail.saturating_sub(room / space.f_frsize)).to_string())
}

fn setting_path(device: &Path, name: &str) -> PathBuf {
    Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default()).join(name)
}

fn grow(target: &Path, blocks: u64) -> io::Result<()> {
    // Under `noinit_itable` a resize writes out the new inode tables, a 64th of the new space. Otherwise it leaves
    // them to a background task, which the second remount cancels.
    mount_remount(target, MountFlags::NOATIME, c"init_itable")?;
    let top = File::open(target)?;
    // SAFETY: this request reads one u64.
    checked(unsafe { libc::ioctl(top.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) })?;
    Ok(mount_remount(target, MountFlags::NOATIME, c"noinit_itable")?)
}
