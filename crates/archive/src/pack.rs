//! Writing a tree as a tar.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tar::{Builder, EntryType, Header, HeaderMode};

use crate::{ExtendedAttributes, MAX_REMEMBERED, PATH_OVERHEAD, at};

/// Writes the file or tree at `source` to `output`, calling its top `name`.
///
/// `source` is followed if it is a link, and links below it are kept. Owners are numbers. Sockets are left out, and so
/// is what lies in those directories below `source` that `hollow` lists. After a failure the tar has no end marker.
pub fn pack(source: &Path, name: &Path, hollow: &[PathBuf], output: &mut dyn Write) -> io::Result<()> {
    pack_tree(source, name, hollow, output, Detail::Plain)
}

/// Like [`pack`], with the extended attributes of files and directories as PAX records.
pub fn pack_with_attributes(source: &Path, name: &Path, hollow: &[PathBuf], output: &mut dyn Write) -> io::Result<()> {
    pack_tree(source, name, hollow, output, Detail::WithAttributes)
}

#[derive(PartialEq)]
enum Detail {
    Plain,
    WithAttributes,
}

fn pack_tree(source: &Path, name: &Path, hollow: &[PathBuf], output: &mut dyn Write, detail: Detail) -> io::Result<()> {
    let source = source.canonicalize().map_err(at(source))?;
    if source.starts_with("/proc") && source.is_file() {
        let problem = io::Error::new(ErrorKind::InvalidInput, "its size is unknown until it is read; use `cat`");
        return Err(at(&source)(problem));
    }
    // Dropping a builder would write the end marker. It owns nothing.
    let tar = ManuallyDrop::new(Builder::new(output));
    let mut packer = Packer { tar, detail, linked: HashMap::new(), remembered: 0 };
    let mut open = Vec::new();
    if packer.add(&source, name).map_err(at(&source))? {
        open.push((fs::read_dir(&source).map_err(at(&source))?, name.to_owned()));
    }
    while let Some((children, parent)) = open.last_mut() {
        let Some(child) = children.next().transpose().map_err(at(parent))? else {
            open.pop();
            continue;
        };
        let (path, name) = (child.path(), parent.join(child.file_name()));
        if packer.add(&path, &name).map_err(at(&path))? && !hollow.contains(&path) {
            open.push((fs::read_dir(&path).map_err(at(&path))?, name));
        }
    }
    packer.tar.finish()?;
    packer.tar.get_mut().flush()
}

struct Packer<'a> {
    tar: ManuallyDrop<Builder<&'a mut dyn Write>>,
    detail: Detail,
    /// The first name of each file that has several, by device and inode. Those that do not fit become copies.
    linked: HashMap<(u64, u64), PathBuf>,
    remembered: usize,
}

impl Packer<'_> {
    /// Writes one entry, and says whether it is a directory.
    fn add(&mut self, path: &Path, name: &Path) -> io::Result<bool> {
        let metadata = fs::symlink_metadata(path)?;
        let kind = metadata.file_type();
        if kind.is_socket() {
            return Ok(false);
        }
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(&metadata, HeaderMode::Complete);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0).cast_unsigned());
        let first = self.earlier_name(&metadata, name);
        if self.detail == Detail::WithAttributes && first.is_none() && (kind.is_file() || kind.is_dir()) {
            ExtendedAttributes::of_file(path)?.append_to(&mut self.tar)?;
        }
        if let Some(first) = first {
            self.add_link(header, EntryType::Link, name, &first)?;
        } else if kind.is_symlink() {
            self.add_link(header, EntryType::Symlink, name, &fs::read_link(path)?)?;
        } else if kind.is_file() {
            // It may have been swapped for a link or a pipe since it was looked at.
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let mut contents = File::from(rustix::fs::open(path, flags, Mode::empty())?).take(metadata.len());
            self.tar.append_data(&mut header, name, &mut contents)?;
            if contents.limit() > 0 {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it shrank while it was read"));
            }
        } else {
            header.set_device_major(rustix::fs::major(metadata.rdev()))?;
            header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
            self.tar.append_data(&mut header, name, io::empty())?;
        }
        Ok(kind.is_dir())
    }

    fn add_link(&mut self, mut header: Header, kind: EntryType, name: &Path, target: &Path) -> io::Result<()> {
        header.set_entry_type(kind);
        header.set_size(0);
        // The builder would tidy a short target, and it keeps a long one as it is.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.tar.append_data(&mut header, name, io::empty()),
            Err(_) => self.tar.append_link(&mut header, name, target),
        }
    }

    fn earlier_name(&mut self, metadata: &Metadata, name: &Path) -> Option<PathBuf> {
        if !metadata.is_file() || metadata.nlink() < 2 {
            return None;
        }
        let key = (metadata.dev(), metadata.ino());
        let earlier = self.linked.get(&key).cloned();
        if earlier.is_none() && self.remembered < MAX_REMEMBERED {
            self.remembered += name.as_os_str().len() + PATH_OVERHEAD;
            self.linked.insert(key, name.to_owned());
        }
        earlier
    }
}
