//! Where a layer's bytes come from.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use crate::error::invalid_input;
use crate::page_cache;

/// Bytes of a fixed length that any thread can read at any offset.
pub trait ReadAt: Send + Sync {
    /// The length in bytes.
    fn size(&self) -> u64;

    /// Fills `buf` from `offset`. Reading past the end is an error.
    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;
}

/// A local file that no longer changes.
#[derive(Debug)]
pub struct FileSource {
    file: File,
    size: u64,
}

impl FileSource {
    /// Opens the regular file at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Asked first because opening a named pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(invalid_input("not a regular file"));
        }
        Self::new(File::open(path)?)
    }

    /// Reads a file that is already open for reading.
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl ReadAt for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        page_cache::read_exact_at(&self.file, buf, offset)
    }
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let range = within(self.size(), offset, buf.len())?;
        buf.copy_from_slice(&self[range.start as usize..range.end as usize]);
        Ok(())
    }
}

/// The range of `length` bytes at `offset`, provided that it ends by `size`.
pub(crate) fn within(size: u64, offset: u64, length: usize) -> io::Result<Range<u64>> {
    match offset.checked_add(length as u64) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            format!("{length} bytes at offset {offset} reach past the end, which is at {size}"),
        )),
    }
}

/// The leading bytes of `source`: enough for any of the formats' headers, unless the source is shorter.
pub(crate) fn read_head(source: &dyn ReadAt) -> io::Result<Vec<u8>> {
    let mut head = vec![0; source.size().min(4096) as usize];
    source.read_exact_at(&mut head, 0)?;
    Ok(head)
}

/// Passes `range` to `visit` in pieces of 4 MiB, so that reads are few and memory is bounded.
pub(crate) fn read_pieces<E: From<io::Error>>(
    source: &dyn ReadAt,
    range: Range<u64>,
    mut visit: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    const PIECE: u64 = 4 << 20;
    let mut buffer = vec![0; range.end.saturating_sub(range.start).min(PIECE) as usize];
    for offset in range.clone().step_by(PIECE as usize) {
        let piece = &mut buffer[..(range.end - offset).min(PIECE) as usize];
        source.read_exact_at(piece, offset)?;
        visit(piece)?;
    }
    Ok(())
}

/// The `N` bytes at `offset` of a fixed-size header.
pub(crate) fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}
