//! Changed pages that a hypervisor has written into a sparse file in memory.
//!
//! Writing there costs the frozen guest a system call for each run of pages, where the block server's sink costs a round
//! trip to another process. A tmpfs knows exactly which pages were written, zeros and swapped out ones included.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::{memory::in_batches, root};

pub struct Staged(File);

impl Staged {
    pub(crate) fn open(directory: &Path) -> io::Result<Self> {
        File::options().read(true).write(true).open(directory.join(root::STAGED)).map(Self)
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(self.0.metadata()?.len() == 0)
    }

    /// Passes the first `size` bytes' written pages to `consume`, as [`crate::Pages::read`] does.
    pub fn read(&self, size: u64, consume: impl FnMut(&[Range<u64>], &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        loop {
            match seek(&self.0, SeekFrom::Data(ranges.last().map_or(0, |range| range.end))) {
                Ok(start) if start < size => ranges.push(start..seek(&self.0, SeekFrom::Hole(start))?.min(size)),
                Ok(_) | Err(Errno::NXIO) => break,
                Err(error) => return Err(error.into()),
            }
        }
        let copy = |ranges: &[Range<u64>], mut buffer: &mut [u8]| {
            ranges.iter().try_for_each(|range| {
                let piece = buffer.split_off_mut(..(range.end - range.start) as usize).unwrap_or_default();
                self.0.read_exact_at(piece, range.start)
            })
        };
        in_batches(&ranges, copy, consume)
    }

    /// Forgets the pages, once they are kept elsewhere.
    pub fn clear(&self) -> io::Result<()> {
        self.0.set_len(0)
    }
}
