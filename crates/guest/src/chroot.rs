//! Working among the files of a container, or of a disk that is being built, as if they were the agent's own.
//!
//! The thread changes its root directory for that time, so no link among those files can lead out of them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{chroot, fchdir};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::error::{Context, Result};

/// A directory that can serve as a root.
pub struct Root(OwnedFd);

/// Gives the thread its own root back.
struct Restore(Root);

impl Root {
    /// The one filesystem at `top`, without anything that is mounted below it now or later.
    pub fn of_filesystem(top: impl AsFd) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        Ok(Self(open_tree(top, "", flags)?))
    }

    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::open(path.as_ref(), flags, Mode::empty())?))
    }

    /// Runs `work` on this thread with this root. It must start no thread, which would keep that root.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        // SAFETY: only the root and working directory are unshared, so other threads keep sharing the descriptor table.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        let _restore = Restore(Self::open("/")?);
        self.adopt()?;
        Ok(work())
    }

    fn adopt(&self) -> io::Result<()> {
        fchdir(&self.0)?;
        Ok(chroot(".")?)
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // Going on would put later requests' files in the wrong place.
        if self.0.adopt().is_err() {
            std::process::abort();
        }
    }
}

/// Runs `work` with `root`, or with the agent's own if there is none.
pub fn within<T>(root: Option<&Root>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match root {
        Some(root) => root.enter(work).or_reply("enter the service's files")?,
        None => work(),
    }
}
