//! Changed pages that a hypervisor has written into a sparse file in memory.
//!
//! Writing there costs the frozen guest a system call for each run of pages, where the block server's sink costs a round
//! trip to another process. A tmpfs knows exactly which pages were written, zeros and swapped out ones included.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path};

use rustix::{
    fs::{Mode, OFlags, SeekFrom, seek},
    io::Errno,
};

use crate::{PAGE_SIZE, memory::in_batches, root};

pub struct Staged(File);

impl Staged {
    pub(crate) fn open(directory: &Path) -> io::Result<Self> {
        File::options().read(true).write(true).open(directory.join(root::STAGED)).map(Self)
    }

    /// Whether files in `directory` know their written pages exactly. A tmpfs that is made to use huge pages does not.
    pub fn works_in(directory: &Path) -> bool {
        let probe = || {
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(directory, flags, Mode::empty())?);
            file.set_len(8 << 20)?;
            file.write_all_at(&[0; 3 * PAGE_SIZE as usize], 4 << 20)?;
            file.write_all_at(&[0; PAGE_SIZE as usize], (6 << 20) + PAGE_SIZE)?;
            io::Result::Ok(Self(file).written(8 << 20)?.iter().map(|range| range.end - range.start).sum::<u64>())
        };
        probe().is_ok_and(|written| written == 4 * PAGE_SIZE)
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(self.0.metadata()?.len() == 0)
    }

    /// The written pages among the first `size` bytes.
    pub fn written(&self, size: u64) -> io::Result<Vec<Range<u64>>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        loop {
            match seek(&self.0, SeekFrom::Data(ranges.last().map_or(0, |range| range.end))) {
                Ok(start) if start < size => ranges.push(start..seek(&self.0, SeekFrom::Hole(start))?.min(size)),
                Ok(_) | Err(Errno::NXIO) => return Ok(ranges),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Passes the first `size` bytes' written pages to `consume`, as [`crate::Pages::read`] does.
    pub fn read(&self, size: u64, consume: impl FnMut(&[Range<u64>], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.read_ranges(&self.written(size)?, consume)
    }

    /// Like [`Self::read`], for some of the [written](Self::written) pages.
    pub fn read_ranges(
        &self,
        ranges: &[Range<u64>],
        consume: impl FnMut(&[Range<u64>], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let copy = |ranges: &[Range<u64>], mut buffer: &mut [u8]| {
            ranges.iter().try_for_each(|range| {
                let piece = buffer.split_off_mut(..(range.end - range.start) as usize).unwrap_or_default();
                self.0.read_exact_at(piece, range.start)
            })
        };
        in_batches(ranges, copy, consume)
    }

    /// Forgets the pages, once they are kept elsewhere.
    pub fn clear(&self) -> io::Result<()> {
        self.0.set_len(0)
    }
}
