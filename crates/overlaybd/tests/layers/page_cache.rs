//! Reads that must not wait for a disk.

use std::fs::File;
use std::io::{ErrorKind, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::Path;

use aenv_overlaybd::{Disk, FileSource, ReadAt, page_cache};
use rustix::fs::{Advice, MemfdFlags, fadvise, memfd_create};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

const SIZE: usize = 4 << 20;

/// Checks `read`, which gives all of the bytes 7 that the file at `path` holds.
fn assert_waits_only_when_allowed(path: &Path, read: impl Fn(&mut [u8]) -> std::io::Result<()>) {
    let file = File::open(path).unwrap();
    if preadv2(&file, &mut [IoSliceMut::new(&mut [0])], 0, ReadWriteFlags::NOWAIT) == Err(Errno::OPNOTSUPP) {
        return eprintln!("skipped: the temporary directory's filesystem cannot tell what it has cached");
    }
    file.sync_all().unwrap();
    let mut buffer = vec![0; SIZE];
    // The attempt starts the disk's read, which may win the race.
    let refusal = (0..100).find_map(|_| {
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        page_cache::only(|| read(&mut buffer)).err()
    });
    assert_eq!(refusal.unwrap().kind(), ErrorKind::WouldBlock);
    read(&mut buffer).unwrap();
    buffer.fill(0);
    page_cache::only(|| read(&mut buffer)).unwrap();
    assert!(buffer == vec![7; SIZE]);
}

#[test]
fn layers_and_written_data_that_are_not_cached_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    std::fs::write(path("layer"), vec![7; SIZE]).unwrap();
    let source = FileSource::open(&path("layer")).unwrap();
    assert_waits_only_when_allowed(&path("layer"), |buffer| source.read_exact_at(buffer, 0));

    let disk = Disk::create(Vec::new(), SIZE as u64, &path("data"), &path("journal")).unwrap();
    disk.write_at(&vec![7; SIZE], 0).unwrap();
    assert_waits_only_when_allowed(&path("data"), |buffer| disk.read_at(buffer, 0));
}

#[test]
fn a_filesystem_that_refuses_the_flag_is_read_as_usual() {
    let file = File::from(memfd_create("layer", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(b"bytes", 0).unwrap();
    let read = |buffer: &mut [u8], offset| page_cache::only(|| page_cache::read_exact_at(&file, buffer, offset));
    let mut buffer = [0; 4];
    read(&mut buffer, 1).unwrap();
    assert_eq!(&buffer, b"ytes");
    assert_eq!(read(&mut buffer, 2).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}
