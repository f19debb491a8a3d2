//! The tar archive of one member in which registries keep a layer.

use std::io::{self, Write};
use std::sync::Arc;

use tar::{EntryType, Header, PaxExtensions};

use crate::error::damaged;
use crate::source::{read_pieces, within};
use crate::{Error, ReadAt};

const BLOCK: usize = 512;

/// Writes `payload` to `out` in the PAX form of the wrapper. Equal payloads give equal bytes.
pub fn wrap(payload: &dyn ReadAt, mut out: impl Write) -> io::Result<()> {
    let size = payload.size();
    // A record's length counts its own digits, of which there are two for any size but one of a single digit.
    let record = format!(" size={size}\n");
    let record = format!("{}{record}", record.len() + if size < 10 { 1 } else { 2 });
    let zeros = [0; 3 * BLOCK];
    out.write_all(header("overlaybd.pax", EntryType::XHeader, record.len() as u64)?.as_bytes())?;
    out.write_all(record.as_bytes())?;
    out.write_all(&zeros[..BLOCK - record.len()])?;
    out.write_all(header("overlaybd.commit", EntryType::Regular, 0)?.as_bytes())?;
    read_pieces(payload, 0..size, |piece| out.write_all(piece))?;
    out.write_all(&zeros[..(size.wrapping_neg() % BLOCK as u64) as usize + 2 * BLOCK])?;
    out.flush()
}

fn header(name: &str, kind: EntryType, size: u64) -> io::Result<Header> {
    let mut header = Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    Ok(header)
}

/// The payload of `source`, which starts with `head`, if it is wrapped.
pub(crate) fn unwrap(source: &Arc<dyn ReadAt>, head: &[u8]) -> Result<Option<Arc<dyn ReadAt>>, Error> {
    let Some(header) = head.get(..BLOCK).map(Header::from_byte_slice).filter(|header| is_ustar(header)) else {
        return Ok(None);
    };
    let size = header.entry_size().ok();
    let (start, size) = match header.entry_type() {
        EntryType::Regular => (BLOCK as u64, size),
        EntryType::XHeader => (3 * BLOCK as u64, size.and_then(|length| pax_size(head, length))),
        _ => return Err(Error::NotALayer),
    };
    let size = size.ok_or_else(|| damaged("its tar wrapper does not give the length of the contents"))?;
    if start.checked_add(size).is_none_or(|end| end > source.size()) {
        return Err(damaged("its tar wrapper is cut short"));
    }
    Ok(Some(Arc::new(Payload { source: source.clone(), start, size })))
}

fn is_ustar(header: &Header) -> bool {
    let bytes = header.as_bytes();
    let mut checked = header.clone();
    checked.set_cksum();
    bytes[257..262] == *b"ustar" && bytes[263..265] == *b"00" && header.cksum().ok() == checked.cksum().ok()
}

/// The size given by the PAX records of `length` bytes in the second block of `head`.
fn pax_size(head: &[u8], length: u64) -> Option<u64> {
    let records = head.get(BLOCK..2 * BLOCK)?.get(..length as usize)?;
    PaxExtensions::new(records).flatten().find(|record| record.key_bytes() == b"size")?.value().ok()?.parse().ok()
}

struct Payload {
    source: Arc<dyn ReadAt>,
    start: u64,
    size: u64,
}

impl ReadAt for Payload {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        within(self.size, offset, buf.len())?;
        self.source.read_exact_at(buf, self.start + offset)
    }
}
