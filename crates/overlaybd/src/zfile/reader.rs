//! Reading a ZFile at any offset.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use zstd::bulk::Decompressor;

use super::header::{self, CHECKED, DATA_FILE, HEADER, HEADER_SIZE, Header, REWRITTEN, SEALED};
use super::{Codec, MAX_BLOCKS, Options};
use crate::error::damaged;
use crate::source::{read_pieces, within};
use crate::{Error, ReadAt};

/// The most uncompressed bytes whose blocks are fetched in one read.
const BATCH: usize = 1 << 20;

/// What a thread keeps between reads, so that a read neither allocates nor locks.
#[derive(Default)]
struct Scratch {
    stored: Vec<u8>,
    /// A block of which only a part is wanted.
    block: Vec<u8>,
    zstd: Decompressor<'static>,
}

thread_local! {
    static SCRATCH: Cell<Option<Scratch>> = const { Cell::new(None) };
}

pub struct Reader {
    source: Arc<dyn ReadAt>,
    options: Options,
    size: u64,
    /// Where each block starts, and then where the last one ends.
    positions: Vec<u64>,
}

impl Reader {
    /// Opens `source`, which starts with `head`.
    pub fn open(source: Arc<dyn ReadAt>, head: &[u8]) -> Result<Self, Error> {
        let mut header = Header::decode(head)?;
        if header.flags & HEADER == 0 {
            return Err(damaged("it starts with a ZFile trailer"));
        }
        if header.flags & REWRITTEN == 0 {
            let mut trailer = [0; HEADER_SIZE];
            source.read_exact_at(&mut trailer, source.size() - HEADER_SIZE as u64)?;
            header = Header::decode(&trailer)?;
            if header.flags & (HEADER | DATA_FILE | SEALED) != DATA_FILE | SEALED {
                return Err(damaged("its compression was never finished"));
            }
        }
        let positions = read_table(&*source, &header)?;
        Ok(Self { source, options: header.options, size: header.size, positions })
    }

    pub fn options(&self) -> Options {
        self.options
    }

    fn read(&self, scratch: &mut Scratch, mut buf: &mut [u8], range: Range<u64>) -> io::Result<()> {
        let block_size = self.options.block_size as usize;
        let blocks = range.start as usize / block_size..(range.end as usize).div_ceil(block_size);
        let mut skip = range.start as usize % block_size;
        for first in blocks.clone().step_by(BATCH / block_size) {
            let batch = first..blocks.end.min(first + BATCH / block_size);
            let base = self.positions[first];
            let relative = |block: usize| (self.positions[block] - base) as usize;
            let fetched = at_least(&mut scratch.stored, relative(batch.end));
            self.source.read_exact_at(fetched, base)?;
            for block in batch {
                let stored = &fetched[relative(block)..relative(block + 1)];
                let length = block_size.min(self.size as usize - block * block_size);
                let (wanted, rest) = buf.split_at_mut(buf.len().min(length - skip));
                if wanted.len() == length {
                    self.decode(&mut scratch.zstd, block, stored, wanted)?;
                } else {
                    let whole = at_least(&mut scratch.block, length);
                    self.decode(&mut scratch.zstd, block, stored, whole)?;
                    wanted.copy_from_slice(&whole[skip..skip + wanted.len()]);
                }
                (buf, skip) = (rest, 0);
            }
        }
        Ok(())
    }

    fn decode(&self, zstd: &mut Decompressor, block: usize, mut stored: &[u8], out: &mut [u8]) -> Result<(), Error> {
        if self.options.checksums {
            stored = match stored.split_last_chunk() {
                Some((compressed, checksum)) if *checksum == header::block_checksum(compressed) => compressed,
                _ => return Err(damaged(format!("compressed block {block} fails its checksum"))),
            };
        }
        let length = match self.options.codec {
            Codec::Lz4 => lz4::block::decompress_to_buffer(stored, Some(out.len() as i32), out).ok(),
            Codec::Zstd => zstd.decompress_to_buffer(stored, out).ok(),
        };
        if length != Some(out.len()) {
            return Err(damaged(format!("compressed block {block} does not decode")));
        }
        Ok(())
    }
}

impl ReadAt for Reader {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let range = within(self.size, offset, buf.len())?;
        if range.is_empty() {
            return Ok(());
        }
        // Taken rather than borrowed, because the source may be a ZFile too.
        let mut scratch = SCRATCH.take().unwrap_or_default();
        let result = self.read(&mut scratch, buf, range);
        SCRATCH.set(Some(scratch));
        result
    }
}

/// The first `length` bytes of `buffer`, which grows if it must.
fn at_least(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}

fn read_table(source: &dyn ReadAt, header: &Header) -> Result<Vec<u64>, Error> {
    let block_size = header.options.block_size;
    let table = header.table_position..header.table_position.saturating_add(header.blocks.saturating_mul(4));
    if table.end > source.size() {
        return Err(damaged("it is cut short before the end of its table of compressed blocks"));
    }
    if header.blocks != header.size.div_ceil(block_size.into()) {
        return Err(damaged(format!("{} compressed blocks cannot hold {} bytes", header.blocks, header.size)));
    }
    if header.blocks > MAX_BLOCKS {
        return Err(Error::Unsupported(format!("it has {} blocks, and the limit is {MAX_BLOCKS}", header.blocks)));
    }
    let mut position = HEADER_SIZE as u64 + u64::from(header.dictionary_length);
    let mut positions = vec![position];
    let mut checksum = 0;
    read_pieces(source, table.clone(), |piece| {
        checksum = header::checksum(checksum, piece);
        for length in piece.as_chunks().0.iter().copied().map(u32::from_le_bytes) {
            position += u64::from(length);
            // Neither codec comes near doubling a block, and this bounds the memory that a read needs.
            if length == 0 || length > 2 * block_size || position > table.start {
                return Err(damaged(format!("compressed block {} has an impossible length", positions.len() - 1)));
            }
            positions.push(position);
        }
        Ok(())
    })?;
    if header.flags & CHECKED != 0 && checksum != header.table_checksum {
        return Err(damaged("its table of compressed blocks fails its checksum"));
    }
    positions.shrink_to_fit();
    Ok(positions)
}
