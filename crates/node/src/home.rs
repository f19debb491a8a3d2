//! The directory that holds all of a server's state.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

/// A home, locked against other servers.
pub struct Home {
    root: PathBuf,
    _lock: File,
}

impl Home {
    pub fn lock(root: &Path) -> Result<Self> {
        fs_err::create_dir_all(root)?;
        let root = fs_err::canonicalize(root)?;
        let lock =
            fs_err::OpenOptions::new().create(true).write(true).truncate(false).open(root.join("lock"))?.into_file();
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another server is using {}; run `aenv stop`, or give this one its own AENV_HOME", root.display())
            }
            result => result?,
        }
        if let Err(error) = write_process_id(&lock) {
            tracing::warn!(
                "cannot write to {}/lock, so `aenv stop` will not find this server: {error}",
                root.display()
            );
            lock.set_len(0)?;
        }
        let home = Self { root, _lock: lock };
        for directory in [home.local(), home.secrets(), home.run(), home.root.join("catalog")] {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
            made.with_context(|| format!("cannot make {}", directory.display()))?;
        }
        Ok(home)
    }

    /// The ID of the process that has locked the home at `root`, if any.
    pub fn server(root: &Path) -> Option<u32> {
        let path = root.join("lock");
        let locked = matches!(File::open(&path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
        std::fs::read_to_string(path).ok()?.parse().ok().filter(|_| locked)
    }

    pub fn catalog_file(root: &Path) -> PathBuf {
        root.join("catalog/catalog.sqlite")
    }

    /// What this home is known by in a cluster. The first call makes it.
    pub fn node_id(&self) -> Result<String> {
        let path = self.root.join("node-id");
        if !path.exists() {
            aenv_store::replace_file(&path, format!("{}\n", aenv_api::id::short()), aenv_store::Outlast::Host)?;
        }
        let id = fs_err::read_to_string(&path)?.trim().to_owned();
        anyhow::ensure!(!id.is_empty(), "{} is empty; delete it, and this host joins as a new node", path.display());
        Ok(id)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Data that exists nowhere else: layers, device state, and files being received.
    pub fn local(&self) -> PathBuf {
        self.root.join("local")
    }

    pub fn secrets(&self) -> PathBuf {
        self.root.join("secrets")
    }

    /// What describes running processes. It is a tmpfs, so that it ends when they do and never waits for a disk.
    pub fn run(&self) -> PathBuf {
        self.root.join("run")
    }

    /// The kernel and modules that `aenv setup` installs.
    pub(crate) fn guest(&self) -> PathBuf {
        self.root.join("guest")
    }

    /// Says which local layers are base snapshots.
    pub(crate) fn bases(&self) -> PathBuf {
        self.root.join("bases")
    }

    pub(crate) fn machines(&self) -> PathBuf {
        self.run().join("machines")
    }

    pub(crate) fn run_records(&self) -> PathBuf {
        self.run().join("records")
    }

    pub(crate) fn network(&self) -> PathBuf {
        self.run().join("network")
    }

    /// Whether a server has left anything on the host.
    pub(crate) fn is_active(&self) -> Result<bool> {
        Ok(fs_err::metadata(self.run())?.dev() != fs_err::metadata(&self.root)?.dev())
    }

    pub(crate) fn activate(&self) -> Result<()> {
        // Guests' changed pages pass through it as they are saved. Admission bounds those, so the tmpfs must not.
        let options = c"mode=700,size=100%";
        let mounted = match self.is_active()? {
            true => mount_remount(self.run(), MountFlags::NOSUID, options),
            false => mount("aenv", self.run(), "tmpfs", MountFlags::NOSUID, options),
        };
        mounted.context("cannot mount a tmpfs; the server needs root, and in a container, privileges")?;
        Ok([self.machines(), self.run_records(), self.network()].iter().try_for_each(fs_err::create_dir_all)?)
    }

    pub fn deactivate(&self) -> Result<()> {
        if !self.is_active()? {
            return Ok(());
        }
        unmount(self.run(), UnmountFlags::DETACH).with_context(|| format!("cannot unmount {}", self.run().display()))
    }
}

/// Overwrites the last server's ID in place, since a full disk might not give the file's block back.
fn write_process_id(lock: &File) -> io::Result<()> {
    let id = std::process::id().to_string();
    // Meanwhile the file must not read as the ID of some other process.
    lock.write_all_at(b"?", 0)?;
    lock.set_len(id.len() as u64)?;
    lock.write_all_at(id.as_bytes(), 0)
}
