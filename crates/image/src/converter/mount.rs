//! The disk as this process's root.
//!
//! The mount is attached nowhere: it lives in an anonymous mount namespace that no other process sees, and that pins
//! none of the host's mounts as a copied namespace would. It and the loop device end with the process, however it ends.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{CWD, FileType, Gid, Mode};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::{BLOCK_SIZE, Error};

const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;
const LOOP_ATTEMPTS: usize = 256;
/// `noload` leaves the journal unused. The others keep the kernel from touching blocks that the layer does not need.
const MOUNT_FLAGS: [&str; 5] =
    ["noload", "noinit_itable", "no_prefetch_block_bitmaps", "nodioread_nolock", "nobarrier"];
const SUPERBLOCK_STATE_OFFSET: u64 = 1024 + 0x3a;
const STATE_CLEAN: [u8; 2] = [1, 0];

/// The kernel's `struct loop_config`, with the fields that stay zero run together.
#[repr(C)]
struct LoopConfig {
    file: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

pub struct Root {
    host_root: File,
    mount: OwnedFd,
    device: File,
    device_path: String,
}

impl Root {
    pub fn enter(disk: &Path) -> Result<Self, Error> {
        let failed = |step: &str, error: io::Error| {
            Error::internal(format!(
                "cannot {step} {}: {error}; converting images needs root, and a kernel with loop devices and ext4",
                disk.display()
            ))
        };
        let file = File::options().read(true).write(true).open(disk).map_err(|error| failed("open", error))?;
        let (device, device_path) = attach(&file).map_err(|error| failed("attach a loop device to", error))?;
        let mount = mount(&device_path).map_err(|error| failed("mount", error))?;
        let host_root = File::open("/").map_err(|error| failed("enter", error))?;
        change_root(&mount).map_err(|error| failed("enter", error))?;
        // New files then have the owner and mode that most entries ask for.
        rustix::thread::set_thread_gid(Gid::ROOT).map_err(|error| failed("enter", error.into()))?;
        rustix::process::umask(Mode::empty());
        Ok(Self { host_root, mount, device, device_path })
    }

    /// Unmounts, and confirms that every write reached the disk.
    pub fn leave(self) -> Result<(), Error> {
        let leave = || {
            rustix::fs::syncfs(File::open("/")?)?;
            change_root(&self.host_root)?;
            drop(self.mount);
            self.device.sync_all()?;
            // An exclusive open fails while the device is mounted.
            let device = File::options().read(true).custom_flags(libc::O_EXCL).open(&self.device_path)?;
            let mut state = [0; 2];
            device.read_exact_at(&mut state, SUPERBLOCK_STATE_OFFSET)?;
            if state == STATE_CLEAN { Ok(()) } else { Err(io::Error::other("the filesystem has errors")) }
        };
        leave().map_err(|error| {
            Error::internal(format!("cannot write the layer: {error}; check the server's free space and kernel log"))
        })
    }
}

fn change_root(directory: impl AsFd) -> io::Result<()> {
    rustix::process::fchdir(directory)?;
    Ok(rustix::process::chroot(".")?)
}

fn mount(device: &str) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&context, "source", device)?;
    rustix::mount::fsconfig_set_string(&context, "errors", "remount-ro")?;
    MOUNT_FLAGS.into_iter().try_for_each(|flag| rustix::mount::fsconfig_set_flag(&context, flag))?;
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOATIME;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn attach(file: &File) -> io::Result<(File, String)> {
    // Older loop drivers take the size that the kernel has cached, which for a FUSE file may be stale until asked for.
    file.metadata()?;
    let control = open_device("/dev/loop-control", FileType::CharacterDevice, || Ok(rustix::fs::makedev(10, 237)))?;
    let config = LoopConfig {
        file: file.as_raw_fd().cast_unsigned(),
        block_size: BLOCK_SIZE as u32,
        before_flags: [0; 13],
        // Direct I/O passes large requests on whole. The kernel drops the flag where the file cannot do it.
        flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
        after_flags: [0; 30],
    };
    for _ in 0..LOOP_ATTEMPTS {
        // SAFETY: this request takes no argument.
        let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) };
        if number < 0 {
            return Err(io::Error::last_os_error());
        }
        let path = format!("/dev/loop{number}");
        let configured = open_device(&path, FileType::BlockDevice, || device_number(number)).and_then(|device| {
            // SAFETY: the kernel only reads `config`, which has the layout it expects and outlives the call.
            let status = unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) };
            if status == 0 { Ok(device) } else { Err(io::Error::last_os_error()) }
        });
        match configured {
            // Another process took the device first, or is still releasing it.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
            other => return Ok((other?, path)),
        }
    }
    Err(Errno::BUSY.into())
}

/// The minor number depends on the driver's `max_part`.
fn device_number(index: i32) -> io::Result<u64> {
    let text = std::fs::read_to_string(format!("/sys/block/loop{index}/dev"))?;
    let parse = |(major, minor): (&str, &str)| Some(rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?));
    text.trim().split_once(':').and_then(parse).ok_or_else(|| Errno::NODEV.into())
}

/// A container's `/dev` does not gain nodes as the kernel adds devices.
fn open_device(path: &str, file_type: FileType, number: impl Fn() -> io::Result<u64>) -> io::Result<File> {
    if !Path::new(path).exists() {
        match rustix::fs::mknodat(CWD, path, file_type, Mode::RUSR | Mode::WUSR, number()?) {
            Err(Errno::EXIST) => {}
            made => made?,
        }
    }
    File::options().read(true).write(true).open(path)
}
