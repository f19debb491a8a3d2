//! A ZFile's header and trailer, and its checksums.

use super::{Codec, Options};
use crate::Error;
use crate::error::damaged;
use crate::source::field;

pub const HEADER_SIZE: usize = 512;

pub const HEADER: u64 = 1;
pub const DATA_FILE: u64 = 1 << 1;
pub const SEALED: u64 = 1 << 2;
/// The header holds final values, so the trailer is not needed.
pub const REWRITTEN: u64 = 1 << 3;
/// The header or trailer has checksums of itself and of the table.
pub const CHECKED: u64 = 1 << 4;

const MAGIC: &[u8; 24] = b"ZFile\x00\x01\x00tuji.yyf@Alibaba";
const USED_LENGTH: u32 = 96;

/// A header or trailer.
pub struct Header {
    pub flags: u64,
    pub table_position: u64,
    pub blocks: u64,
    pub size: u64,
    pub table_checksum: u32,
    pub dictionary_length: u32,
    pub options: Options,
}

impl Header {
    /// Reads the header or trailer that `bytes` start with.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let block = bytes.get(..HEADER_SIZE).filter(|block| has_magic(block));
        let block = block.ok_or_else(|| damaged("it is cut short, or its ZFile header or trailer is missing"))?;
        let flags = u64::from_le_bytes(field(block, 32));
        if flags & CHECKED != 0 && own_checksum(block) != u32::from_le_bytes(field(block, 28)) {
            return Err(damaged("its ZFile header or trailer fails its checksum"));
        }
        let codec = match block[76] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(Error::Unsupported(format!("compression method {other} is neither lz4 nor zstd"))),
        };
        let block_size = u32::from_le_bytes(field(block, 72));
        if !block_size.is_power_of_two() || !(4096..=65536).contains(&block_size) {
            return Err(Error::Unsupported(format!("it is compressed in blocks of {block_size} bytes")));
        }
        Ok(Self {
            flags,
            table_position: u64::from_le_bytes(field(block, 40)),
            blocks: u64::from_le_bytes(field(block, 48)),
            size: u64::from_le_bytes(field(block, 56)),
            table_checksum: u32::from_le_bytes(field(block, 64)),
            dictionary_length: u32::from_le_bytes(field(block, 84)),
            options: Options { codec, block_size, checksums: block[88] != 0 },
        })
    }

    pub fn encode(&self) -> [u8; HEADER_SIZE] {
        let mut block = [0; HEADER_SIZE];
        block[..24].copy_from_slice(MAGIC);
        block[24..28].copy_from_slice(&USED_LENGTH.to_le_bytes());
        block[32..40].copy_from_slice(&self.flags.to_le_bytes());
        block[40..48].copy_from_slice(&self.table_position.to_le_bytes());
        block[48..56].copy_from_slice(&self.blocks.to_le_bytes());
        block[56..64].copy_from_slice(&self.size.to_le_bytes());
        block[64..68].copy_from_slice(&self.table_checksum.to_le_bytes());
        block[72..76].copy_from_slice(&self.options.block_size.to_le_bytes());
        block[76] = match self.options.codec {
            Codec::Lz4 => 1,
            Codec::Zstd => 2,
        };
        block[84..88].copy_from_slice(&self.dictionary_length.to_le_bytes());
        block[88] = self.options.checksums.into();
        let checksum = own_checksum(&block);
        block[28..32].copy_from_slice(&checksum.to_le_bytes());
        block
    }
}

pub fn has_magic(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

/// CRC-32C without the usual inversions, so a result is also the seed for the bytes that follow.
pub fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// The bytes that follow a compressed block.
pub fn block_checksum(compressed: &[u8]) -> [u8; 4] {
    checksum(100_007, compressed).to_le_bytes()
}

fn own_checksum(block: &[u8]) -> u32 {
    [&block[..28], &[0; 4], &block[32..]].into_iter().fold(0, checksum)
}
