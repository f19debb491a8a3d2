//! Writing a sealed layer in one pass.

use std::fs::File;
use std::io::{self, BufWriter, IoSlice, Seek, Write};
use std::ops::Range;
use std::sync::Arc;

use uuid::Uuid;

use crate::error::invalid_input;
use crate::extent::{Extent, place};
use crate::lsmt::{self, DATA_FILE, HEADER, HEADER_SIZE, Header, MAX_SIZE, SEALED};
use crate::stack::recorded_size;
use crate::{Layer, PAGE, SECTOR, Stack};

/// Writes of this length or more skip the buffer.
const BUFFER: usize = 1 << 20;

static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];

/// Makes a layer from sector-aligned ranges given in ascending order. Ranges left out show the layers below.
pub struct LayerWriter {
    out: BufWriter<File>,
    id: Uuid,
    size: u64,
    extents: Vec<Extent>,
    /// Where the data ends in the file.
    end: u64,
    /// Set once the file has fallen out of step with the index.
    failed: bool,
}

impl LayerWriter {
    /// Starts a layer for a disk of `size` bytes, replacing what `file` holds. A size of 0 leaves the size to the
    /// layers below.
    pub fn create(mut file: File, id: Uuid, size: u64) -> io::Result<Self> {
        if size > MAX_SIZE {
            return Err(invalid_input(format!("a disk of {size} bytes is more than a layer can address")));
        }
        // Truncating even an empty file makes ext4 write it out when it is closed.
        if file.metadata()?.len() != 0 {
            file.set_len(0)?;
        }
        file.rewind()?;
        let mut out = BufWriter::with_capacity(BUFFER, file);
        out.write_all(&Header { flags: HEADER | DATA_FILE | SEALED, size, id, ..Header::default() }.encode())?;
        Ok(Self { out, id, size, extents: Vec::new(), end: HEADER_SIZE, failed: false })
    }

    /// Stores `data` as the bytes at `offset`.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.check(offset..offset.saturating_add(data.len() as u64))?;
        let mut slices = self.map_data(offset, data);
        self.send(&mut slices)
    }

    /// Makes `range` read as zeros, hiding the layers below, without storing data.
    pub fn write_zeros(&mut self, range: Range<u64>) -> io::Result<()> {
        self.check(range.clone())?;
        self.map(range, None);
        Ok(())
    }

    /// Like [`write`](Self::write), but pages that are all zeros become zeroed entries.
    pub fn write_sparse(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.check(offset..offset.saturating_add(data.len() as u64))?;
        let (head, rest) = data.split_at(data.len().min((offset.wrapping_neg() % PAGE) as usize));
        let pages = head.chunks(ZEROS.len()).chain(rest.chunks(ZEROS.len()));
        let mut pages = pages.map(|page| (page.len(), page == &ZEROS[..page.len()])).peekable();
        let mut slices = Vec::new();
        let mut start = 0;
        while let Some((length, zeroed)) = pages.next() {
            let mut end = start + length;
            while let Some((length, _)) = pages.next_if(|page| page.1 == zeroed) {
                end += length;
            }
            if zeroed {
                self.map(offset + start as u64..offset + end as u64, None);
            } else {
                let run = self.map_data(offset + start as u64, &data[start..end]);
                slices.extend(run.into_iter().filter(|slice| !slice.is_empty()));
            }
            start = end;
        }
        self.send(&mut slices)
    }

    /// Writes the index and trailer, and returns the file without syncing it.
    pub fn finish(mut self) -> io::Result<File> {
        self.check_intact()?;
        lsmt::write_ending(&mut self.out, self.extents.iter(), self.end, self.id, self.size)?;
        self.out.into_inner().map_err(io::IntoInnerError::into_error)
    }

    /// The end of the last sector that may be written.
    fn limit(&self) -> u64 {
        if self.size == 0 { MAX_SIZE } else { self.size.next_multiple_of(SECTOR) }
    }

    fn check_intact(&self) -> io::Result<()> {
        if self.failed { Err(io::Error::other("an earlier write to this layer failed")) } else { Ok(()) }
    }

    fn check(&self, range: Range<u64>) -> io::Result<()> {
        self.check_intact()?;
        let problem = if range.start > range.end || range.end > self.limit() {
            "are outside the disk"
        } else if !range.start.is_multiple_of(SECTOR) || !range.end.is_multiple_of(SECTOR) {
            "are not whole sectors"
        } else if self.extents.last().is_some_and(|last| last.end() > range.start) {
            "do not follow the previous write"
        } else {
            return Ok(());
        };
        Err(invalid_input(format!("bytes {range:?} of the layer {problem}")))
    }

    fn map(&mut self, range: Range<u64>, position: Option<u64>) {
        for extent in Extent::covering(range, position) {
            if let Some(last) = self.extents.last_mut()
                && let Some(joined) = last.join(&extent)
            {
                *last = joined;
            } else {
                self.extents.push(extent);
            }
        }
    }

    /// Indexes `data`, and returns the padding and data that must go out next.
    fn map_data<'a>(&mut self, offset: u64, data: &'a [u8]) -> [IoSlice<'a>; 2] {
        let range = offset..offset + data.len() as u64;
        let position = place(&range, self.end);
        let padding = &ZEROS[..(position - self.end) as usize];
        self.map(range, Some(position));
        self.end = position + data.len() as u64;
        [IoSlice::new(padding), IoSlice::new(data)]
    }

    fn send(&mut self, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        self.failed = true;
        // Drops leading empty slices, so that writing nothing below can only mean failure.
        IoSlice::advance_slices(&mut slices, 0);
        while !slices.is_empty() {
            match self.out.write_vectored(slices) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut slices, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.failed = false;
        Ok(())
    }
}

/// Writes one layer equal to `layers` stacked, bottom first. Zeroed entries are kept, as other layers may lie below.
pub fn merge(layers: &[Arc<Layer>], mut writer: LayerWriter) -> io::Result<File> {
    const PIECE: u64 = 1 << 20;
    let size = recorded_size(layers);
    if size > writer.limit() {
        return Err(invalid_input(format!("layers of {size} bytes do not fit one of {} bytes", writer.size)));
    }
    let stack = Stack::with_size(layers.to_vec(), writer.limit())?;
    let mut zeroed = stack.ranges(true).peekable();
    let mut buffer = vec![0; PIECE as usize];
    for range in stack.data_ranges() {
        while let Some(zeros) = zeroed.next_if(|zeros| zeros.start < range.start) {
            writer.write_zeros(zeros)?;
        }
        for offset in range.clone().step_by(PIECE as usize) {
            let piece = &mut buffer[..(range.end - offset).min(PIECE) as usize];
            stack.read_at(piece, offset)?;
            writer.write(offset, piece)?;
        }
    }
    zeroed.try_for_each(|zeros| writer.write_zeros(zeros))?;
    writer.finish()
}
