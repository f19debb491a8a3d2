//! The bytes of an LSMT file: its header, trailer and index entries.

use std::io::{self, Write};
use std::ops::Range;

use uuid::Uuid;

use crate::error::damaged;
use crate::extent::Extent;
use crate::source::{field, read_pieces};
use crate::{Error, MAX_ENTRIES, ReadAt, SECTOR};

/// The length of a header or trailer, and so also where data starts.
pub(crate) const HEADER_SIZE: u64 = 4096;
pub(crate) const ENTRY_SIZE: u64 = 16;

pub(crate) const HEADER: u32 = 1;
pub(crate) const DATA_FILE: u32 = 1 << 1;
pub(crate) const SEALED: u32 = 1 << 2;

const MAGIC: &[u8; 24] = b"LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const USED_LENGTH: u32 = 390;

const START_BITS: u32 = 50;
const FILLER_SECTOR: u64 = (1 << START_BITS) - 1;
const ZEROED: u64 = 1 << 55;

/// The largest disk that entries can address.
pub(crate) const MAX_SIZE: u64 = FILLER_SECTOR * SECTOR;

/// A header or trailer.
#[derive(Default)]
pub(crate) struct Header {
    /// Only [`HEADER`], [`DATA_FILE`] and [`SEALED`]: other bits are dropped on reading.
    pub flags: u32,
    pub index_position: u64,
    pub entries: u64,
    pub size: u64,
    pub id: Uuid,
    pub parent: Uuid,
    pub is_newer: bool,
}

impl Header {
    /// Gives nothing unless `block` is complete and has the magic.
    pub fn decode(block: &[u8]) -> Option<Self> {
        let id = |offset| Uuid::try_parse_ascii(&field::<36>(block, offset)).unwrap_or_default();
        (block.len() as u64 == HEADER_SIZE && has_magic(block)).then(|| Self {
            flags: u32::from_le_bytes(field(block, 28)) & (HEADER | DATA_FILE | SEALED),
            index_position: u64::from_le_bytes(field(block, 32)),
            entries: u64::from_le_bytes(field(block, 40)),
            size: u64::from_le_bytes(field(block, 48)),
            id: id(56),
            parent: id(93),
            is_newer: block[132] > 1,
        })
    }

    pub fn encode(&self) -> [u8; HEADER_SIZE as usize] {
        let mut block = [0; HEADER_SIZE as usize];
        block[..24].copy_from_slice(MAGIC);
        block[24..28].copy_from_slice(&USED_LENGTH.to_le_bytes());
        block[28..32].copy_from_slice(&self.flags.to_le_bytes());
        block[32..40].copy_from_slice(&self.index_position.to_le_bytes());
        block[40..48].copy_from_slice(&self.entries.to_le_bytes());
        block[48..56].copy_from_slice(&self.size.to_le_bytes());
        self.id.hyphenated().encode_lower(&mut block[56..92]);
        self.parent.hyphenated().encode_lower(&mut block[93..129]);
        // Version and sub-version.
        block[132..134].fill(1);
        block
    }
}

pub(crate) fn has_magic(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

pub(crate) fn encode_entry(extent: &Extent) -> [u8; ENTRY_SIZE as usize] {
    let range = (extent.start / SECTOR) | ((u64::from(extent.length) / SECTOR) << START_BITS);
    // The C++ reader wants even a zeroed entry to point between the header and the index.
    let data = if extent.zeroed { ZEROED | (HEADER_SIZE / SECTOR) } else { extent.position / SECTOR };
    (u128::from(range) | (u128::from(data) << 64)).to_le_bytes()
}

/// Gives nothing for filler.
fn decode_entry(entry: &[u8; ENTRY_SIZE as usize]) -> Option<Extent> {
    let words = u128::from_le_bytes(*entry);
    let (range, data) = (words as u64, (words >> 64) as u64);
    let (sector, sectors, zeroed) = (range & FILLER_SECTOR, range >> START_BITS, data & ZEROED != 0);
    (sector != FILLER_SECTOR && sectors != 0).then(|| Extent {
        start: sector * SECTOR,
        position: if zeroed { 0 } else { (data & (ZEROED - 1)) * SECTOR },
        length: (sectors * SECTOR) as u32,
        layer: 0,
        zeroed,
    })
}

/// Passes each entry stored at `range` of `source` to `visit`, having checked that its data ends by `data_end`.
pub(crate) fn read_entries(
    source: &dyn ReadAt,
    range: Range<u64>,
    data_end: u64,
    mut visit: impl FnMut(Extent) -> Result<(), Error>,
) -> Result<(), Error> {
    read_pieces(source, range, |piece| {
        piece.as_chunks().0.iter().filter_map(decode_entry).try_for_each(|extent| {
            if extent.data_end().is_some_and(|end| extent.position < HEADER_SIZE || end > data_end) {
                return Err(damaged(format!("the index entry for offset {} points outside the data", extent.start)));
            }
            visit(extent)
        })
    })
}

pub(crate) fn check_entry_count(entries: u64) -> Result<(), Error> {
    if entries > MAX_ENTRIES {
        return Err(Error::Unsupported(format!("its index has {entries} entries, and the limit is {MAX_ENTRIES}")));
    }
    Ok(())
}

/// Writes what follows a layer's data, which ends at `index_position`, and returns the length of the whole layer.
pub(crate) fn write_ending<'a>(
    out: &mut impl Write,
    extents: impl ExactSizeIterator<Item = &'a Extent>,
    index_position: u64,
    id: Uuid,
    size: u64,
) -> io::Result<u64> {
    let real = extents.len() as u64;
    let entries = real.next_multiple_of(256);
    check_entry_count(entries)?;
    for extent in extents {
        out.write_all(&encode_entry(extent))?;
    }
    for _ in real..entries {
        out.write_all(&u128::from(FILLER_SECTOR).to_le_bytes())?;
    }
    let trailer = Header { flags: DATA_FILE | SEALED, index_position, entries, size, id, ..Header::default() };
    out.write_all(&trailer.encode())?;
    out.flush()?;
    Ok(index_position + entries * ENTRY_SIZE + HEADER_SIZE)
}
