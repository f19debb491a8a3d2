//! Finds, makes and empties the image's directories. Paths are relative to the root, which is the working directory.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

const DEFAULT_ACL: &str = "system.posix_acl_default";
const MAX_DEPTH: usize = 512;
const MAX_LINKS: usize = 40;

/// An open directory, and the time it had before anything in it changed.
pub struct Directory {
    pub handle: OwnedFd,
    pub inode: u64,
    /// Whether new entries take a group, mode or ACL from it.
    pub bequeaths: bool,
    mtime: Timespec,
}

impl Directory {
    /// Follows links in every part of `path`.
    pub fn open(path: &[u8]) -> rustix::io::Result<Self> {
        Self::open_at(CWD, if path.is_empty() { b"." } else { path }, OFlags::empty())
    }

    fn open_at(parent: impl AsFd, path: &[u8], flags: OFlags) -> rustix::io::Result<Self> {
        let handle = rustix::fs::openat(parent, path, OFlags::DIRECTORY | OFlags::CLOEXEC | flags, Mode::empty())?;
        let status = rustix::fs::fstat(&handle)?;
        let bequeaths = Mode::from_raw_mode(status.st_mode).contains(Mode::SGID)
            || rustix::fs::fgetxattr(&handle, DEFAULT_ACL, &mut [0_u8; 0]).is_ok();
        let mtime = Timespec { tv_sec: status.st_mtime, tv_nsec: status.st_mtime_nsec as _ };
        Ok(Self { handle, inode: status.st_ino, bequeaths, mtime })
    }

    /// Opens `path`, first making whatever is missing, also behind dangling links.
    pub fn create(path: &[u8]) -> rustix::io::Result<Self> {
        match Self::open(path) {
            Err(Errno::NOENT) => make_directories(path, &mut { MAX_LINKS }).and_then(|()| Self::open(path)),
            opened => opened,
        }
    }

    /// Puts the directory's time back.
    pub fn close(self) -> rustix::io::Result<()> {
        rustix::fs::futimens(&self.handle, &timestamps(self.mtime))
    }

    /// Removes `name` and all below it, except what `keep` accepts, by directory inode and name, and the way to that.
    pub fn remove(&self, name: &[u8], keep: &impl Fn(u64, &[u8]) -> bool, depth: usize) -> io::Result<()> {
        let kept = keep(self.inode, name);
        let removed = match Self::open_at(&self.handle, name, OFlags::NOFOLLOW) {
            Ok(child) => {
                child.clear(keep, depth + 1)?;
                child.close()?;
                if kept { Ok(()) } else { rustix::fs::unlinkat(&self.handle, name, AtFlags::REMOVEDIR) }
            }
            Err(Errno::NOTDIR | Errno::LOOP) if kept => Ok(()),
            Err(Errno::NOTDIR | Errno::LOOP) => rustix::fs::unlinkat(&self.handle, name, AtFlags::empty()),
            Err(error) => Err(error),
        };
        match removed {
            Err(Errno::NOENT | Errno::NOTEMPTY) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Does [`Self::remove`] to every entry.
    pub fn clear(&self, keep: &impl Fn(u64, &[u8]) -> bool, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!("directories are nested more than {MAX_DEPTH} deep")));
        }
        let entries = Dir::read_from(&self.handle)?.collect::<Result<Vec<_>, _>>()?;
        let names = entries.iter().map(|entry| entry.file_name().to_bytes());
        names.filter(|name| !matches!(*name, b"." | b"..")).try_for_each(|name| self.remove(name, keep, depth))
    }
}

fn make_directories(path: &[u8], links_left: &mut usize) -> rustix::io::Result<()> {
    let ends = (1..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/'));
    for prefix in ends.map(|end| &path[..end]) {
        if !matches!(rustix::fs::stat(prefix), Err(Errno::NOENT)) {
            continue;
        }
        let (parent, name) = split(prefix);
        if let Ok(target) = rustix::fs::readlink(prefix, Vec::new()) {
            *links_left = links_left.checked_sub(1).ok_or(Errno::LOOP)?;
            let base = if target.as_bytes().starts_with(b"/") { b"" } else { parent };
            make_directories(&[base, b"/", target.as_bytes()].concat(), links_left)?;
        } else {
            let parent = Directory::open(parent)?;
            rustix::fs::mkdirat(&parent.handle, name, Mode::from_raw_mode(0o755))?;
            parent.close()?;
        }
    }
    Ok(())
}

/// A path's directory and last part.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((b"", path), |slash| (&path[..slash], &path[slash + 1..]))
}

pub fn timestamps(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}
