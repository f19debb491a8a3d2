//! A sparse disk file, and what is in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use aenv_image::{DISK_SIZE, Error, Image};
use rustix::fs::SeekFrom;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::process::Command;

use crate::shell;

pub const TOOLS: [&str; 4] = ["mke2fs", "debugfs", "e2fsck", "umoci"];

/// Each path's description.
pub type Tree = BTreeMap<String, String>;

pub fn converter() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "converter", "--ignored", "--nocapture"]);
    command
}

pub struct Disk(TempDir);

impl Disk {
    pub async fn formatted() -> Self {
        let disk = Self(TempDir::new().unwrap());
        File::create(disk.path()).unwrap().set_len(DISK_SIZE).unwrap();
        aenv_image::format_disk(&disk.path()).await.unwrap();
        disk
    }

    /// 16 MiB and 64 inodes, so that a small layer meets the limits.
    pub fn tiny() -> Self {
        let disk = Self(TempDir::new().unwrap());
        shell(disk.0.path(), "mke2fs -q -t ext4 -b 4096 -N 64 disk 16M");
        disk
    }

    pub async fn of(image: &Image) -> Self {
        let disk = Self::formatted().await;
        disk.apply(image).await.unwrap();
        disk
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("disk")
    }

    pub fn allocated(&self) -> u64 {
        self.path().metadata().unwrap().blocks() * 512
    }

    pub async fn apply(&self, image: &Image) -> Result<(), Error> {
        for (index, layer) in image.layers().iter().enumerate() {
            let mut read = 0;
            let result = image.apply_layer(index, &self.path(), converter(), |done| read = done).await;
            self.wait_until_attached(false).await;
            result?;
            assert_eq!(read, layer.size);
        }
        Ok(())
    }

    /// A loop device outlives its mount and its process, so without one neither is left.
    pub async fn wait_until_attached(&self, expected: bool) {
        let backs = |device: std::fs::DirEntry| std::fs::read_to_string(device.path().join("loop/backing_file")).ok();
        for _ in 0..3000 {
            let mut files = std::fs::read_dir("/sys/block").unwrap().flatten().filter_map(backs);
            if files.any(|file| Path::new(file.trim()) == self.path()) == expected {
                return;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        panic!("a loop device is {}", if expected { "missing" } else { "left" });
    }

    /// Checks the filesystem, then describes it through a mount that only one thread sees.
    pub fn tree(&self) -> Tree {
        shell(self.0.path(), "e2fsck -fn disk");
        let read = || {
            // SAFETY: the file table stays shared; only this thread's mounts and working directory become its own.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }.unwrap();
            shell(self.0.path(), "mount --make-rslave /; mkdir -p mount; mount -o loop,ro disk mount");
            let tree = describe(&self.0.path().join("mount"));
            // A child that another test started meanwhile holds copies of our descriptors until it runs its program.
            shell(self.0.path(), "umount --lazy mount");
            tree
        };
        std::thread::scope(|scope| scope.spawn(read).join().unwrap())
    }
}

pub fn describe(root: &Path) -> Tree {
    let (mut tree, mut pending) = (Tree::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let status = path.symlink_metadata().unwrap();
        let content = if status.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            String::new()
        } else if status.is_file() {
            format!("links={} size={} {}", status.nlink(), status.size(), content(&path))
        } else {
            format!("links={} device={:x} {:?}", status.nlink(), status.rdev(), path.read_link().ok())
        };
        // Directories that no entry names have the time of their making.
        let mtime = match status.mtime() {
            0 | 1_700_000_000.. if status.is_dir() => "none".to_owned(),
            seconds => format!("{seconds}.{:09}", status.mtime_nsec()),
        };
        let (mode, uid, gid) = (status.mode(), status.uid(), status.gid());
        let name = path.strip_prefix(root).unwrap().as_os_str().as_bytes().escape_ascii();
        tree.insert(format!("/{name}"), format!("{mode:o} {uid}:{gid} {mtime} {:?} {content}", xattrs(&path)));
    }
    tree
}

/// Short text as it is; otherwise a hash of the blocks that are not zero, with their places.
fn content(path: &Path) -> String {
    let file = File::open(path).unwrap();
    if file.metadata().unwrap().len() < 64 {
        return std::fs::read(path).unwrap().escape_ascii().to_string();
    }
    let (mut hasher, mut next) = (Sha256::new(), 0);
    while let Ok(offset) = rustix::fs::seek(&file, SeekFrom::Data(next)) {
        let mut block = [0; 4096];
        assert!(file.read_at(&mut block, offset).unwrap() > 0);
        if block != [0; 4096] {
            hasher.update([&offset.to_le_bytes()[..], &block].concat());
        }
        next = offset + 4096;
    }
    hex::encode(hasher.finalize())
}

fn xattrs(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let names = names[..length].split(|byte| *byte == 0).filter(|name| !matches!(*name, b"" | b"security.selinux"));
    let read = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.escape_ascii().to_string(), hex::encode(&value[..length]))
    };
    names.map(read).collect()
}

#[track_caller]
pub fn assert_same(ours: &Tree, reference: &Tree) {
    let differing = ours.keys().chain(reference.keys()).filter(|path| ours.get(*path) != reference.get(*path));
    let differences = Vec::from_iter(differing.take(10).map(|path| (path, ours.get(path), reference.get(path))));
    assert!(differences.is_empty(), "path, ours and the reference: {differences:#?}");
}

/// Every path but the root, separated by spaces.
pub fn paths(tree: &Tree) -> String {
    Vec::from_iter(tree.keys().skip(1).map(String::as_str)).join(" ")
}
