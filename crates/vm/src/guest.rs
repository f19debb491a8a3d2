//! What a guest boots.

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{PAGE_SIZE, Shape};

/// Arguments for every engine.
///
/// Zeroing pages on allocation would only make snapshots larger. A kernel that zeroes them as they are freed counts on
/// their staying so, and snapshots leave free pages out.
pub fn kernel_arguments(shape: Shape) -> String {
    // The smallest free blocks that go back to the host. Firecracker maps each anew, and a process has 65,530 mappings.
    let order = (shape.memory_bytes() / PAGE_SIZE / 16_384).next_power_of_two().ilog2().clamp(5, 9);
    format!(
        "console=ttyS0 loglevel=1 panic=-1 cryptomgr.notests init_on_alloc=0 init_on_free=0 audit=0 i8042.noaux \
         i8042.nomux i8042.nopnp i8042.dumbkbd page_reporting.page_reporting_order={order}"
    )
}

pub struct GuestFiles {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// An ext4 image of the kernel's modules.
    pub modules: PathBuf,
    pub kernel_release: String,
}

impl GuestFiles {
    /// Uses what `aenv setup` put in `directory`, and writes an initramfs that runs `agent` to `initramfs`.
    pub fn prepare(directory: &Path, kernel: Option<&Path>, agent: &[u8], initramfs: PathBuf) -> Result<Self> {
        let files = Self::find(directory, kernel, initramfs)?;
        files.write_initramfs(directory, agent)?;
        Ok(files)
    }

    /// The first half of [`Self::prepare`], which writes nothing.
    pub fn find(directory: &Path, kernel: Option<&Path>, initramfs: PathBuf) -> Result<Self> {
        let release = fs_err::read_to_string(directory.join("release"));
        let release = release.context("there is no guest kernel yet; run `aenv setup`")?;
        let kernel_release = kernel.map_or(release.trim().to_owned(), |kernel| kernel.display().to_string());
        let kernel = kernel.map_or(directory.join("vmlinux"), Path::to_owned);
        fs_err::metadata(&kernel).context("the guest kernel is missing; correct AENV_KERNEL or run `aenv setup`")?;
        Ok(Self { kernel, initramfs, modules: directory.join("modules.img"), kernel_release })
    }

    /// The second half of [`Self::prepare`].
    pub fn write_initramfs(&self, directory: &Path, agent: &[u8]) -> Result<()> {
        let mut archive = Cpio::default();
        archive.add("dev", libc::S_IFDIR | 0o755, (0, 0), &[]);
        archive.add("dev/console", libc::S_IFCHR | 0o600, (5, 1), &[]);
        archive.add("init", libc::S_IFREG | 0o755, (0, 0), agent);
        archive.add("modules", libc::S_IFDIR | 0o755, (0, 0), &[]);
        for entry in fs_err::read_dir(directory.join("boot-modules"))? {
            let entry = entry?;
            let name = format!("modules/{}", entry.file_name().to_string_lossy());
            archive.add(&name, libc::S_IFREG | 0o644, (0, 0), &fs_err::read(entry.path())?);
        }
        archive.add("TRAILER!!!", 0, (0, 0), &[]);
        fs_err::write(&self.initramfs, archive.bytes)?;
        // Hypervisors read it as users of their own.
        Ok(fs_err::set_permissions(&self.initramfs, Permissions::from_mode(0o644))?)
    }
}

/// An archive in the "newc" format, the one that the kernel unpacks.
#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    entries: u32,
}

impl Cpio {
    fn add(&mut self, name: &str, mode: u32, (major, minor): (u32, u32), data: &[u8]) {
        self.entries += 1;
        let (size, name_size) = (data.len() as u32, name.len() as u32 + 1);
        let fields = [self.entries, mode, 0, 0, 1, 0, size, 0, 0, major, minor, name_size, 0];
        let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        for part in [header.as_bytes(), data] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
