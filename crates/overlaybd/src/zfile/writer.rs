//! Writing a ZFile as a stream.

use std::io::{self, BufWriter, Write};

use zstd::bulk::Compressor;

use super::header::{self, CHECKED, DATA_FILE, HEADER, HEADER_SIZE, Header, SEALED};
use super::{Codec, MAX_BLOCKS, Options};
use crate::ReadAt;
use crate::error::invalid_input;
use crate::source::read_pieces;

const ZSTD_LEVEL: i32 = 3;

/// Compresses `source` to `out` without seeking, and returns the number of bytes written. Equal input gives equal
/// output. Empty input is refused, as other readers refuse the result.
pub fn compress(source: &dyn ReadAt, out: impl Write, options: Options) -> io::Result<u64> {
    let (size, block_size) = (source.size(), options.block_size as usize);
    // Other readers keep positions within 64 KiB of input in 16 bits. Up to 32 KiB, even blocks that grow fit that.
    if !block_size.is_power_of_two() || !(4096..=32768).contains(&block_size) {
        return Err(invalid_input(format!("the block size must be 4, 8, 16 or 32 KiB, not {block_size} bytes")));
    }
    let blocks = size.div_ceil(block_size as u64);
    if !(1..=MAX_BLOCKS).contains(&blocks) {
        return Err(invalid_input(format!("a ZFile holds 1 to {MAX_BLOCKS} blocks, and this needs {blocks}")));
    }
    let flags = HEADER | DATA_FILE | CHECKED;
    let first =
        Header { flags, table_position: 0, blocks: 0, size: 0, table_checksum: 0, dictionary_length: 0, options };
    let mut out = BufWriter::with_capacity(256 << 10, out);
    out.write_all(&first.encode())?;

    let mut zstd = Compressor::new(ZSTD_LEVEL)?;
    let mut stored = vec![0; 2 * block_size];
    let mut table = Vec::new();
    let mut table_position = HEADER_SIZE as u64;
    read_pieces(source, 0..size, |piece| {
        piece.chunks(block_size).try_for_each(|block| {
            let mut length = match options.codec {
                Codec::Lz4 => lz4::block::compress_to_buffer(block, None, false, &mut stored)?,
                Codec::Zstd => zstd.compress_to_buffer(block, &mut stored[..])?,
            };
            if options.checksums {
                let checksum = header::block_checksum(&stored[..length]);
                stored[length..][..checksum.len()].copy_from_slice(&checksum);
                length += checksum.len();
            }
            table.extend((length as u32).to_le_bytes());
            table_position += length as u64;
            out.write_all(&stored[..length])
        })
    })?;

    let (flags, table_checksum) = (DATA_FILE | SEALED | CHECKED, header::checksum(0, &table));
    out.write_all(&table)?;
    out.write_all(&Header { flags, table_position, blocks, size, table_checksum, ..first }.encode())?;
    out.flush()?;
    Ok(table_position + (table.len() + HEADER_SIZE) as u64)
}
