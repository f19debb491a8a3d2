//! The two files of a writable layer.
//!
//! A kill at any point leaves them recoverable because of three rules: data is written before the journal entry that
//! maps it; a journal is started before its data file, under the same random UUID; and renaming the data file is the
//! one step that seals it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use uuid::Uuid;

use crate::error::invalid_input;
use crate::extent::{Extent, ExtentMap, place};
use crate::lsmt::{self, DATA_FILE, ENTRY_SIZE, HEADER, HEADER_SIZE, Header};
use crate::{Error, FileSource, ReadAt, SECTOR, journal};

pub(crate) struct Writable {
    pub data: Arc<File>,
    journal: File,
    /// Nothing from here on in the data file is mapped.
    data_end: u64,
    journal_end: u64,
}

impl Writable {
    /// Starts an empty layer, replacing any files at the two paths.
    pub fn create(data: &Path, journal: &Path, size: u64) -> io::Result<Self> {
        let id = Uuid::new_v4();
        let start = |path: &Path, flags, index_position| {
            let file = File::create_new(path)?;
            file.write_all_at(&Header { flags, index_position, size, id, ..Header::default() }.encode(), 0)?;
            Ok(file)
        };
        let clear = || remove_if_present(data).and_then(|()| remove_if_present(journal));
        clear()?;
        let files =
            start(journal, HEADER, HEADER_SIZE).and_then(|file| Ok((file, start(data, HEADER | DATA_FILE, 0)?)));
        let (journal, data) = files.inspect_err(|_: &io::Error| drop(clear()))?;
        Ok(Self { data: Arc::new(data), journal, data_end: HEADER_SIZE, journal_end: HEADER_SIZE })
    }

    /// Reopens a layer and rebuilds its index, or starts an empty one if nothing had been written.
    pub fn recover(data: &Path, journal: &Path, size: u64) -> Result<(Self, ExtentMap), Error> {
        let empty = || Ok((Self::create(data, journal, size)?, ExtentMap::default()));
        let data_source = match FileSource::open(data) {
            Ok(source) if source.size() >= HEADER_SIZE => source,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => return empty(),
        };
        let header = journal::data_header(&data_source)?;
        if header.size != size {
            return Err(invalid_input(format!("the writable layer is of {} bytes, not {size}", header.size)).into());
        }
        let journal_source = FileSource::open(journal)?;
        // Beside a data file that holds something, a foreign journal is damage, which replaying reports.
        if data_source.size() == HEADER_SIZE && !journal::belongs(&journal_source, &header)? {
            return empty();
        }
        let extents = journal::replay(&journal_source, &header, data_source.size())?;
        let open = |path| File::options().read(true).write(true).open(path);
        // Superseded journal entries must stay inside the data file too, so it is never cut back here.
        let data_end = data_source.size().next_multiple_of(SECTOR);
        let journal_end = journal_source.size() / ENTRY_SIZE * ENTRY_SIZE;
        Ok((Self { data: Arc::new(open(data)?), journal: open(journal)?, data_end, journal_end }, extents))
    }

    /// Adds the bytes of `range` to the data file, and returns their position.
    pub fn append(&mut self, range: &Range<u64>, bytes: &[u8]) -> io::Result<u64> {
        let position = place(range, self.data_end);
        self.data.write_all_at(bytes, position).inspect_err(|_| self.trim())?;
        self.data_end = position + bytes.len() as u64;
        Ok(position)
    }

    /// Adds one entry to the journal. One entry never straddles a page, so it is written whole or not at all.
    pub fn record(&mut self, extent: &Extent) -> io::Result<()> {
        self.journal.write_all_at(&lsmt::encode_entry(extent), self.journal_end)?;
        self.journal_end += ENTRY_SIZE;
        Ok(())
    }

    /// Returns the space of data that is no longer mapped, where the filesystem can.
    pub fn release(&self, extent: &Extent) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&*self.data, flags, extent.position, extent.length.into());
    }

    /// Appends the index and trailer to the data file, and moves it from `from` to `to`.
    pub fn seal(&mut self, extents: &ExtentMap, id: Uuid, size: u64, from: &Path, to: &Path) -> io::Result<()> {
        let seal = || {
            let mut out = BufWriter::with_capacity(64 << 10, &*self.data);
            out.seek(SeekFrom::Start(self.data_end))?;
            let length = lsmt::write_ending(&mut out, extents.iter(), self.data_end, id, size)?;
            if self.data.metadata()?.len() != length {
                self.data.set_len(length)?;
            }
            fs::rename(from, to)
        };
        seal().inspect_err(|_| self.trim())
    }

    /// Gives back the space that a failed step took. If this fails too, later steps overwrite what is left.
    fn trim(&self) {
        let _ = self.data.set_len(self.data_end);
    }
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
