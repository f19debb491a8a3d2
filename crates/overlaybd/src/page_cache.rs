//! Reading files without waiting for their disk.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;

use rustix::io::{Errno, ReadWriteFlags, preadv2};

thread_local! {
    /// The formats between a caller and its files have no way to pass this on.
    static IS_CACHED_ONLY: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, in which a read on this thread of bytes that the host has not cached fails at once with
/// [`WouldBlock`](io::ErrorKind::WouldBlock). On a filesystem that cannot tell, reads wait as usual.
pub fn only<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_CACHED_ONLY.set(self.0);
        }
    }
    let _restore = Restore(IS_CACHED_ONLY.replace(true));
    work()
}

/// Fills `buf` from `offset` of `file`, and heeds [`only`].
pub fn read_exact_at(file: &File, buf: &mut [u8], offset: u64) -> io::Result<()> {
    // To `preadv2`, the largest offset means the file's own position.
    if !IS_CACHED_ONLY.get() || offset == u64::MAX {
        return file.read_exact_at(buf, offset);
    }
    let mut done = 0;
    while done < buf.len() {
        let position = offset + done as u64;
        match preadv2(file, &mut [IoSliceMut::new(&mut buf[done..])], position, ReadWriteFlags::NOWAIT) {
            Err(Errno::AGAIN) => return Err(io::ErrorKind::WouldBlock.into()),
            // Either the filesystem refuses the flag, or a plain read says what is wrong.
            Ok(0) | Err(_) => return file.read_exact_at(&mut buf[done..], position),
            Ok(length) => done += length,
        }
    }
    Ok(())
}
