//! Applies a layer's entries by the OCI rules.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;

use super::tree::{self, Directory};
use crate::tarball::{self, Entry, Kind};
use crate::{BLOCK_SIZE, DISK_SIZE, Error, INODE_COUNT};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// AUFS kept its own files under this prefix, and old layers still carry them.
const AUFS_METADATA: &[u8] = b".wh..wh.";
const BUFFER_SIZE: usize = 1 << 20;
const MAX_XATTR_LIST_SIZE: usize = 64 << 10;

struct Unpacker {
    /// The last entry's directory and its path. Neighbours in a tar mostly share it.
    current: Option<(Vec<u8>, Directory)>,
    /// What this layer has put in place, which its whiteouts must spare: hashes of directory inode and name, so that
    /// links in a path do not matter and long names cost nothing.
    written: HashSet<u64>,
    hasher: RandomState,
    buffer: Vec<u8>,
}

pub fn unpack(input: &mut impl Read) -> Result<(), Error> {
    let mut unpacker =
        Unpacker { current: None, written: HashSet::new(), hasher: RandomState::new(), buffer: vec![0; BUFFER_SIZE] };
    for _ in 0..2 * INODE_COUNT {
        let Some(entry) = tarball::next_entry(input).map_err(explain)? else {
            return unpacker.leave().map_err(explain);
        };
        let mut data = input.take(entry.stored);
        let applied = unpacker.apply(&entry, &mut data).and_then(|()| {
            // Some writers leave out the last padding. The diff ID catches a layer that was cut short.
            let rest = data.limit().saturating_add(tarball::padding(entry.stored));
            io::copy(&mut data.into_inner().take(rest), &mut io::sink())
        });
        applied.map_err(|error| explain(error).context(format_args!("/{}", entry.path.escape_ascii())))?;
    }
    Err(too_many_files())
}

impl Unpacker {
    fn apply(&mut self, entry: &Entry, data: &mut impl Read) -> io::Result<()> {
        let (parent_path, name) = tree::split(&entry.path);
        if entry.stored > DISK_SIZE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if name.starts_with(WHITEOUT) {
            return self.white_out(parent_path, name);
        }
        if parent_path.starts_with(AUFS_METADATA) || matches!(&entry.kind, Kind::HardLink(to) if *to == entry.path) {
            return Ok(());
        }
        if name.is_empty() {
            if !matches!(entry.kind, Kind::Directory) {
                return Err(io::Error::other("the root is not a directory"));
            }
            self.leave()?;
            return set_metadata(&Directory::open(b"")?, b".", entry, false);
        }
        let (path, parent) = match self.current.take_if(|(path, _)| path == parent_path) {
            Some(current) => current,
            None => {
                self.leave()?;
                (parent_path.to_vec(), Directory::create(parent_path)?)
            }
        };
        self.written.insert(self.hasher.hash_one((parent.inode, name)));
        let (mut fresh, mut replaced) = (true, false);
        let file = match create(&parent, name, entry) {
            Err(Errno::EXIST) if matches!(entry.kind, Kind::Directory) && is_directory(&parent, name)? => {
                fresh = false;
                None
            }
            Err(Errno::EXIST) => {
                replaced = true;
                parent.remove(name, &|_, _| false, 0)?;
                create(&parent, name, entry)?
            }
            created => created?,
        };
        if let (Some(file), Kind::File { size, extents }) = (file, &entry.kind) {
            self.write(&file, *size, extents, data)?;
        }
        if !matches!(entry.kind, Kind::HardLink(_)) {
            set_metadata(&parent, name, entry, fresh && !parent.bequeaths)?;
        }
        self.current = Some((path, parent));
        // What was replaced may have been a link on the way to this directory.
        if replaced { self.leave() } else { Ok(()) }
    }

    fn leave(&mut self) -> io::Result<()> {
        Ok(self.current.take().map_or(Ok(()), |(_, directory)| directory.close())?)
    }

    fn white_out(&mut self, parent: &[u8], name: &[u8]) -> io::Result<()> {
        self.leave()?;
        let parent = match Directory::open(parent) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(()),
            opened => opened?,
        };
        let keep = |inode: u64, name: &[u8]| self.written.contains(&self.hasher.hash_one((inode, name)));
        match &name[WHITEOUT.len()..] {
            _ if name == OPAQUE => parent.clear(&keep, 0)?,
            b"" | b"." | b".." => return Err(io::Error::other("the whiteout names no file")),
            hidden => parent.remove(hidden, &keep, 0)?,
        }
        Ok(parent.close()?)
    }

    /// Leaves holes for whole blocks of zeros, which then take no room in the layer.
    fn write(&mut self, file: &File, size: u64, extents: &[(u64, u64)], data: &mut impl Read) -> io::Result<()> {
        let is_zero = |block: &[u8]| block == [0; BLOCK_SIZE];
        let mut written_end = 0;
        for &(start, length) in extents {
            for offset in (start..start + length).step_by(BUFFER_SIZE) {
                let piece = &mut self.buffer[..(start + length - offset).min(BUFFER_SIZE as u64) as usize];
                data.read_exact(piece)?;
                let mut at = 0;
                while at < piece.len() {
                    let run: usize =
                        piece[at..].chunks(BLOCK_SIZE).take_while(|it| !is_zero(it)).map(<[u8]>::len).sum();
                    if run > 0 {
                        file.write_all_at(&piece[at..at + run], offset + at as u64)?;
                        written_end = offset + (at + run) as u64;
                    }
                    at += run + BLOCK_SIZE;
                }
            }
        }
        if written_end < size { file.set_len(size) } else { Ok(()) }
    }
}

/// Never opens or follows what is already there. Returns the file, if the entry is one.
fn create(parent: &Directory, name: &[u8], entry: &Entry) -> rustix::io::Result<Option<File>> {
    let (parent, mode) = (&parent.handle, Mode::from_raw_mode(entry.mode));
    match &entry.kind {
        Kind::File { .. } => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            return Ok(Some(rustix::fs::openat(parent, name, flags, mode)?.into()));
        }
        Kind::Directory => rustix::fs::mkdirat(parent, name, mode)?,
        Kind::Symlink(target) => rustix::fs::symlinkat(&target[..], parent, name)?,
        Kind::HardLink(target) => rustix::fs::linkat(CWD, &target[..], parent, name, AtFlags::empty())?,
        Kind::Special { file_type, device } => rustix::fs::mknodat(parent, name, *file_type, mode, *device)?,
    }
    Ok(None)
}

fn is_directory(parent: &Directory, name: &[u8]) -> io::Result<bool> {
    let status = rustix::fs::statat(&parent.handle, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(FileType::from_raw_mode(status.st_mode).is_dir())
}

/// A `pristine` entry is new and inherited nothing, so it is root's and has its plain permissions already.
/// The order matters: a change of owner clears set-ID bits and capabilities.
fn set_metadata(parent: &Directory, name: &[u8], entry: &Entry, pristine: bool) -> io::Result<()> {
    let parent = &parent.handle;
    let path = if entry.path.is_empty() { name } else { &entry.path };
    if !pristine {
        let mut names = Vec::with_capacity(MAX_XATTR_LIST_SIZE);
        rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut names))?;
        for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && !is_host_label(name)) {
            rustix::fs::lremovexattr(path, name)?;
        }
    }
    if !pristine || (entry.uid, entry.gid) != (0, 0) {
        let (uid, gid) = (Uid::from_raw(entry.uid), Gid::from_raw(entry.gid));
        rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    if (!pristine || entry.mode > 0o777) && !matches!(entry.kind, Kind::Symlink(_)) {
        rustix::fs::chmodat(parent, name, Mode::from_raw_mode(entry.mode), AtFlags::empty())?;
    }
    for (name, value) in entry.xattrs.iter().filter(|(name, _)| !is_host_label(name)) {
        match rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty()) {
            // Like Docker, passes over what Linux cannot hold: other systems' attributes, and users' ones on links.
            Ok(()) | Err(Errno::NOTSUP) => {}
            Err(Errno::PERM) if name.starts_with(b"user.") => {}
            Err(Errno::NOSPC | Errno::TOOBIG | Errno::RANGE) => return Err(Errno::TOOBIG.into()),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(rustix::fs::utimensat(parent, name, &tree::timestamps(entry.mtime), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// An SELinux label belongs to the policy of the machine that wrote it.
fn is_host_label(name: &[u8]) -> bool {
    name == b"security.selinux"
}

fn explain(error: io::Error) -> Error {
    use io::ErrorKind::{ArgumentListTooLong, FileTooLarge, NotFound, StorageFull, UnexpectedEof};
    let out_of_inodes = || rustix::fs::statvfs("/").is_ok_and(|status| status.f_ffree == 0);
    match (error.kind(), Errno::from_io_error(&error)) {
        (StorageFull, _) if out_of_inodes() => too_many_files(),
        (StorageFull | FileTooLarge, _) => {
            Error::invalid(format!("the image does not fit in {} GiB; make it smaller", DISK_SIZE >> 30))
        }
        (ArgumentListTooLong, _) => Error::invalid("its extended attributes do not fit in 4 KiB; remove some"),
        (UnexpectedEof, _) => Error::damaged("the layer is cut short, or is not a tar"),
        (NotFound, _) => Error::damaged("the link's target does not exist"),
        (_, Some(Errno::IO | Errno::ROFS | Errno::NOMEM | Errno::UCLEAN | Errno::BADMSG | Errno::MFILE)) => {
            Error::internal(format!("cannot write it: {error}; check the server's free space and kernel log"))
        }
        _ => Error::damaged(error),
    }
}

fn too_many_files() -> Error {
    Error::invalid(format!("the image has too many files (the limit is {INODE_COUNT} inodes); remove some"))
}
