//! ZFile: any byte stream, compressed in independent blocks so that it can be read at any offset.

mod header;
mod reader;
mod writer;

use std::fmt;
use std::sync::Arc;

pub(crate) use header::has_magic;
pub(crate) use reader::Reader;
pub use writer::compress;

use crate::source::read_head;
use crate::{Error, ReadAt};

/// The most blocks in one file: 256 GiB at the default block size, for a table of 512 MiB in memory.
pub const MAX_BLOCKS: u64 = 1 << 26;

/// How blocks are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// The faster to read.
    Lz4,
    /// The smaller.
    Zstd,
}

impl fmt::Display for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        })
    }
}

/// How a file is compressed. The default is what registries usually hold: LZ4, 4 KiB blocks, checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// How each block is compressed.
    pub codec: Codec,
    /// Uncompressed bytes in a block: a power of two from 4096 to 32768, or to 65536 in files that others wrote.
    pub block_size: u32,
    /// Whether each block ends with a checksum.
    pub checksums: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { codec: Codec::Lz4, block_size: 4096, checksums: true }
    }
}

/// Opens the ZFile in `source`, and gives its uncompressed bytes.
pub fn open(source: Arc<dyn ReadAt>) -> Result<Arc<dyn ReadAt>, Error> {
    let head = read_head(&*source)?;
    Ok(Arc::new(Reader::open(source, &head)?))
}
