//! Reads tar headers with their GNU and PAX extensions.
//!
//! The `tar` crate decodes single headers here, but its archive reader is not used: that splits PAX records at line
//! feeds, which capabilities and ACLs contain, knows no PAX sparse files, and buffers extensions of any size.

use std::io::{self, Read};

use rustix::fs::{FileType, Timespec};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

const BLOCK: u64 = 512;
const MAX_EXTENSION_SIZE: u64 = 1 << 20;
const MAX_EXTENTS: usize = 1 << 20;
const MAX_PATH: usize = 4095;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Judges by the first four bytes, since media types are often wrong.
    pub fn sniff(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        }
    }
}

pub struct Entry {
    /// As [`clean`] leaves it.
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// How many bytes of data follow, before their [`padding`].
    pub stored: u64,
}

pub enum Kind {
    /// The data fills `extents`, each an offset and a length; the rest of the file is holes.
    File {
        size: u64,
        extents: Vec<(u64, u64)>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Special {
        file_type: FileType,
        device: u64,
    },
}

/// What extension headers say about the entry after them.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    mtime: Option<Timespec>,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    sparse_path: Option<Vec<u8>>,
    sparse_size: Option<u64>,
    /// Offsets and lengths in turn.
    sparse_map: Vec<u64>,
    sparse_map_in_data: bool,
}

/// Drops `.`, `..` and spare slashes as if the path began at the root, which itself becomes empty.
pub fn clean(path: &[u8]) -> Vec<u8> {
    let mut parts = Vec::new();
    for part in path.split(|byte| *byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join(&b'/')
}

pub fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK
}

/// Reads up to the next entry's data. The caller must pass that data and its padding before calling again.
pub fn next_entry(input: &mut impl Read) -> io::Result<Option<Entry>> {
    let mut extensions = Extensions::default();
    let mut budget = MAX_EXTENSION_SIZE;
    while let Some(header) = read_header(input)? {
        let kind = header.entry_type();
        if !matches!(kind.as_byte(), b'L' | b'K' | b'x' | b'g') {
            return read_entry(input, &header, extensions).map(Some);
        }
        let size = header.entry_size()?;
        budget = budget.checked_sub(size.max(BLOCK)).ok_or_else(|| malformed("an extended header is too large"))?;
        let mut data = vec![0; (size + padding(size)) as usize];
        input.read_exact(&mut data)?;
        data.truncate(size as usize);
        let text = || data.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
        match kind {
            EntryType::GNULongName => extensions.path = text(),
            EntryType::GNULongLink => extensions.link = text(),
            EntryType::XHeader => extensions.read_pax(&data)?,
            // Container runtimes ignore global headers.
            _ => {}
        }
    }
    Ok(None)
}

fn read_header(input: &mut impl Read) -> io::Result<Option<Header>> {
    let mut header = Header::new_old();
    let bytes = header.as_mut_bytes();
    let count = input.read(bytes)?;
    if count > 0 {
        input.read_exact(&mut bytes[count..])?;
    }
    if count == 0 || *bytes == [0; BLOCK as usize] {
        return Ok(None);
    }
    let sum = bytes[..148].iter().chain(b"        ").chain(&bytes[156..]).map(|byte| u32::from(*byte)).sum();
    if header.cksum().ok() != Some(sum) {
        return Err(malformed("a tar header is not valid"));
    }
    Ok(Some(header))
}

fn read_entry(input: &mut impl Read, header: &Header, mut extensions: Extensions) -> io::Result<Entry> {
    let path = extensions.sparse_path.take().or(extensions.path.take()).unwrap_or_else(|| header.path_bytes().into());
    let link = extensions.link.take().or_else(|| header.link_name_bytes().map(Vec::from)).unwrap_or_default();
    if path.len().max(link.len()) > MAX_PATH {
        return Err(malformed("a path is longer than 4095 bytes"));
    }
    let old = header.as_old();
    let special = |file_type| {
        // The device numbers have the same place in every header format.
        let number = |at| narrow(field(&header.as_bytes()[at..at + 8])?);
        io::Result::Ok(Kind::Special { file_type, device: rustix::fs::makedev(number(329)?, number(337)?) })
    };
    let mut stored = 0;
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Directory,
        EntryType::Regular if old.linkflag == [0] && path.ends_with(b"/") => Kind::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            stored = extensions.size.map_or_else(|| narrow(field(&old.size)?), Ok)?;
            read_layout(input, header, &mut extensions, &mut stored)?
        }
        EntryType::Symlink => Kind::Symlink(link),
        EntryType::Link => Kind::HardLink(clean(&link)),
        EntryType::Char => special(FileType::CharacterDevice)?,
        EntryType::Block => special(FileType::BlockDevice)?,
        EntryType::Fifo => Kind::Special { file_type: FileType::Fifo, device: 0 },
        other => return Err(malformed(&format!("tar entry type {:?} is unknown", char::from(other.as_byte())))),
    };
    let owner = |extended: Option<u64>, bytes| match extended.map_or_else(|| narrow(field(bytes)?), narrow)? {
        u32::MAX => Err(malformed("an owner is out of range")),
        id => Ok(id),
    };
    let mtime = match extensions.mtime {
        Some(mtime) => mtime,
        None => Timespec { tv_sec: narrow(field(&old.mtime)?)?, tv_nsec: 0 },
    };
    let mode = (field(&old.mode)? & 0o7777) as u32;
    let (uid, gid) = (owner(extensions.uid, &old.uid)?, owner(extensions.gid, &old.gid)?);
    Ok(Entry { path: clean(&path), kind, mode, uid, gid, mtime, xattrs: extensions.xattrs, stored })
}

/// Finds where a file's data belongs, in the old GNU sparse format or any of the three PAX ones.
fn read_layout(
    input: &mut impl Read,
    header: &Header,
    extensions: &mut Extensions,
    stored: &mut u64,
) -> io::Result<Kind> {
    let map = &mut extensions.sparse_map;
    if let Some(gnu) = header.as_gnu().filter(|_| header.entry_type().is_gnu_sparse()) {
        extensions.sparse_size = Some(gnu.real_size()?);
        let mut add = |slots: &[GnuSparseHeader]| {
            let mut used = slots.iter().filter(|slot| !slot.is_empty());
            used.try_for_each(|slot| push(map, slot.offset()?).and(push(map, slot.length()?)))
        };
        add(&gnu.sparse)?;
        let mut more = gnu.is_extended();
        while more {
            let mut next = GnuExtSparseHeader::new();
            input.read_exact(next.as_mut_bytes())?;
            add(next.sparse())?;
            more = next.is_extended();
        }
    } else if extensions.sparse_map_in_data {
        // A count of extents, then their numbers, each on a line, padded to a whole block.
        let (mut count, mut line, mut block) = (None, Vec::new(), [0; BLOCK as usize]);
        while count != Some(map.len() as u64) {
            *stored = stored.checked_sub(BLOCK).ok_or_else(|| malformed("a sparse map has no end"))?;
            input.read_exact(&mut block)?;
            for byte in block {
                match (byte, count) {
                    _ if count == Some(map.len() as u64) => break,
                    (b'\n', None) => count = Some(decimal(&std::mem::take(&mut line))?.saturating_mul(2)),
                    (b'\n', Some(_)) => push(map, decimal(&std::mem::take(&mut line))?)?,
                    _ if line.len() < 20 => line.push(byte),
                    _ => return Err(malformed("a sparse map is not valid")),
                }
            }
        }
    }
    let Some(size) = extensions.sparse_size else {
        return Ok(Kind::File { size: *stored, extents: vec![(0, *stored)] });
    };
    let extents: Vec<_> = map.as_chunks().0.iter().map(|&[offset, length]| (offset, length)).collect();
    let end = extents.iter().try_fold(0, |end, &(offset, length)| offset.checked_add(length).filter(|_| offset >= end));
    if end.is_none_or(|end| end > size) || extents.iter().map(|extent| extent.1).sum::<u64>() != *stored {
        return Err(malformed("a sparse map does not fit its file"));
    }
    Ok(Kind::File { size, extents })
}

fn push(map: &mut Vec<u64>, number: u64) -> io::Result<()> {
    map.push(number);
    if map.len() > 2 * MAX_EXTENTS { Err(malformed("a sparse file has too many holes")) } else { Ok(()) }
}

impl Extensions {
    /// Each record is `LENGTH KEY=VALUE\n`, where the length covers the whole record.
    fn read_pax(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (key, value) = pax_record(&mut data).ok_or_else(|| malformed("a PAX record is not valid"))?;
            if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                self.xattrs.push((name.to_vec(), value.to_vec()));
            }
            match key {
                _ if value.is_empty() => {}
                b"path" => self.path = Some(value.to_vec()),
                b"linkpath" => self.link = Some(value.to_vec()),
                b"size" => self.size = Some(decimal(value)?),
                b"uid" => self.uid = Some(decimal(value)?),
                b"gid" => self.gid = Some(decimal(value)?),
                b"mtime" => self.mtime = Some(time(value).ok_or_else(|| malformed("a time is not valid"))?),
                b"GNU.sparse.name" => self.sparse_path = Some(value.to_vec()),
                b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value)?),
                b"GNU.sparse.major" => self.sparse_map_in_data = value == b"1",
                b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                    for number in value.split(|byte| *byte == b',') {
                        push(&mut self.sparse_map, decimal(number)?)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn pax_record<'a>(data: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = data.iter().position(|byte| *byte == b' ')?;
    let record = data.split_off(..usize::try_from(decimal(&data[..space]).ok()?).ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..]))
}

fn time(value: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(value).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let (tv_sec, tv_nsec) = (seconds.parse::<i64>().ok()?, format!("{fraction:0<9.9}").parse::<u32>().ok()?.into());
    if text.starts_with('-') && tv_nsec > 0 {
        return Some(Timespec { tv_sec: tv_sec.checked_sub(1)?, tv_nsec: 1_000_000_000 - tv_nsec });
    }
    Some(Timespec { tv_sec, tv_nsec })
}

/// A header's number: blank for zero, octal, or after a set top bit, big-endian two's complement.
fn field(bytes: &[u8]) -> io::Result<i128> {
    if let [first @ 0x80..=0xff, rest @ ..] = bytes {
        let top = i128::from((first << 1).cast_signed() >> 1);
        return Ok(rest.iter().fold(top, |value, byte| value << 8 | i128::from(*byte)));
    }
    let digits = bytes.split(|byte| matches!(byte, 0 | b' ')).find(|digits| !digits.is_empty()).unwrap_or(b"0");
    let number = str::from_utf8(digits).ok().and_then(|digits| i128::from_str_radix(digits, 8).ok());
    number.ok_or_else(|| malformed("a number in a tar header is not valid"))
}

fn decimal(bytes: &[u8]) -> io::Result<u64> {
    let number = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| malformed("a number in an extended header is not valid"))
}

fn narrow<T: TryFrom<N>, N>(number: N) -> io::Result<T> {
    T::try_from(number).map_err(|_| malformed("a number in a tar header is out of range"))
}

fn malformed(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn archive(value: &[u8], mtime: u64, uid: u32) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        let sparse = [("GNU.sparse.size", &b"9"[..]), ("GNU.sparse.map", b"1,2,7,2")];
        builder.append_pax_extensions(sparse.into_iter().chain([("SCHILY.xattr.user.a", value)])).unwrap();
        let mut header = Header::new_gnu();
        header.set_size(4);
        header.set_mtime(mtime);
        header.set_uid(uid.into());
        builder.append_data(&mut header, "n".repeat(200), &b"data"[..]).unwrap();
        builder.into_inner().unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn reads_what_another_writer_wrote(value: Vec<u8>, mtime in 0..1_u64 << 40, uid in 0..u32::MAX) {
            let entry = next_entry(&mut &archive(&value, mtime, uid)[..]).unwrap().unwrap();
            prop_assert_eq!((entry.path.len(), entry.uid, entry.mtime.tv_sec.cast_unsigned()), (200, uid, mtime));
            prop_assert_eq!(entry.xattrs, [(b"user.a".to_vec(), value)]);
        }

        #[test]
        fn damage_gives_an_error_or_a_consistent_entry(at in 512..590_usize, byte in 10..62_u8) {
            let mut bytes = archive(b"value", 0, 0);
            bytes[at] = byte;
            if let Ok(Some(Entry { kind: Kind::File { size, extents }, stored, .. })) = next_entry(&mut &bytes[..]) {
                prop_assert!(extents.iter().all(|(offset, length)| offset + length <= size));
                prop_assert_eq!(extents.iter().map(|extent| extent.1).sum::<u64>(), stored);
            }
        }
    }
}
