//! The readers of tar streams: ours for images, and the one that unpacks downloads from guests.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::Path,
};

use aenv_archive::{Rules, unpack};
use aenv_image::tarball::{Entry, Kind, clean, next_entry, padding};

const BLOCK: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

/// Hardly any changed header would pass its checksum. So each block whose checksum begins with a zero, as real ones
/// do, gets the right one.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.as_chunks_mut::<BLOCK>().0.iter_mut().filter(|block| block[CHECKSUM.start] == b'0') {
        block[CHECKSUM].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
    bytes
}

/// Reads every entry as the converter does.
pub fn image_tar(bytes: &[u8]) {
    let bytes = with_checksums(bytes);
    let mut rest = bytes.as_slice();
    while let Ok(Some(entry)) = next_entry(&mut rest) {
        check(&entry);
        let length = entry.stored.saturating_add(padding(entry.stored));
        let Some(after) = rest.get(length as usize..) else { return };
        rest = after;
    }
}

fn check(entry: &Entry) {
    let stays_inside = |path: &[u8]| path == clean(path) && !path.split(|byte| *byte == b'/').any(|name| name == b"..");
    assert!(stays_inside(&entry.path));
    assert!(entry.mode <= 0o7777);
    assert!((0..1_000_000_000).contains(&entry.mtime.tv_nsec));
    match &entry.kind {
        Kind::File { size, extents } => {
            let mut end = 0;
            for &(offset, length) in extents {
                assert!(offset >= end, "extents are in order, and do not overlap");
                end = offset.checked_add(length).expect("an extent has an end");
            }
            assert!(end <= *size);
            assert_eq!(extents.iter().map(|&(_, length)| length).sum::<u64>(), entry.stored);
        }
        Kind::HardLink(target) => assert!(stays_inside(target) && entry.stored == 0),
        Kind::Directory | Kind::Symlink(_) | Kind::Special { .. } => assert_eq!(entry.stored, 0),
    }
}

/// Unpacks as `aenv download` does, beside a file that must stay as it is, with a link that leads there.
pub fn transfer_tar(bytes: &[u8]) {
    const TYPE_FLAG: usize = 156;
    let bytes = with_checksums(bytes);
    // A sparse file of any size would be written out in full.
    if bytes.chunks(BLOCK).any(|block| block.get(TYPE_FLAG) == Some(&b'S')) {
        return;
    }
    let scratch = tempfile::tempdir().expect("there is a temporary directory");
    let outside = scratch.path().join("outside");
    let destination = scratch.path().join("destination");
    fs::create_dir(&outside).expect("it is writable");
    fs::write(outside.join("file"), "mine").expect("it is writable");
    fs::create_dir(&destination).expect("it is writable");
    symlink("../outside", destination.join("link")).expect("it is writable");

    let state = || {
        [scratch.path(), &outside, &outside.join("file")].map(|path| {
            let found = fs::symlink_metadata(path).expect("it is still there");
            (found.ino(), found.mode(), found.nlink(), found.len(), found.modified().ok())
        })
    };
    let before = state();
    let _ = unpack(&mut bytes.as_slice(), &destination, Rules::Confined { top: Path::new("") });
    assert_eq!(state(), before);
    check_harmless(&destination);
}

/// Also opens each directory up, so that it can be removed.
fn check_harmless(path: &Path) {
    // A path can be too long to look up.
    let Ok(found) = fs::symlink_metadata(path) else { return };
    assert!(found.is_dir() || found.is_file() || found.is_symlink(), "{path:?} is a device or a pipe");
    assert_eq!(found.mode() & 0o6000, 0, "{path:?} has a set-ID bit");
    if found.is_dir() {
        fs::set_permissions(path, Permissions::from_mode(0o700)).expect("it is ours");
        for child in fs::read_dir(path).expect("it is readable").flatten() {
            check_harmless(&child.path());
        }
    }
}
