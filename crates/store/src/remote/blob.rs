//! A remote blob's original bytes.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use aenv_overlaybd::{ReadAt, zfile};

use super::raw::{Mode, Raw};
use crate::{Error, Location};

/// How often bytes that fail a checksum are fetched again before the blob itself counts as damaged.
const REFETCHES: usize = 3;
/// Short enough for a ZFile to ask for it in one read.
const LOCATED_PIECE: u64 = 512 << 10;

/// An open blob, which reads as the file that was uploaded, or as the LSMT bytes of a registry's layer.
pub struct RemoteBlob {
    contents: Arc<dyn ReadAt>,
    /// Absent for a file that is read directly.
    raw: Option<Arc<Raw>>,
    name: String,
}

impl RemoteBlob {
    pub(super) fn open(
        location: &Location,
        place: String,
        stored: Arc<dyn ReadAt>,
        raw: Option<Arc<Raw>>,
    ) -> io::Result<Arc<Self>> {
        let name = format!("the blob {} in {place}", location.digest());
        let contents = repairing(&name, raw.is_some(), || {
            let contents = match location {
                Location::Stored { size: 0, .. } => Ok(stored.clone()),
                Location::Stored { .. } => zfile::open(stored.clone()),
                Location::Registry { .. } => aenv_overlaybd::contents(stored.clone()),
            };
            // A header without a checksum may also be damaged into one that seems unsupported.
            contents.map_err(|error| match error {
                aenv_overlaybd::Error::Io(error) => error,
                error => io::Error::new(ErrorKind::InvalidData, error),
            })
        })?;
        Ok(Arc::new(Self { contents, raw, name }))
    }

    /// Starts fetching `ranges` of the original bytes, which are in the order of need, and returns at once.
    pub fn prefetch(&self, ranges: impl IntoIterator<Item = Range<u64>>) {
        let Some(raw) = &self.raw else { return };
        let mut buffer = vec![0; LOCATED_PIECE as usize];
        let mut stored = Vec::new();
        for range in ranges {
            let end = range.end.min(self.size());
            for offset in (range.start..end).step_by(LOCATED_PIECE as usize) {
                Mode::Locate.during(|| {
                    let piece = &mut buffer[..(end - offset).min(LOCATED_PIECE) as usize];
                    if let (Err(_), Mode::Located(start, end)) =
                        (self.contents.read_exact_at(piece, offset), Mode::current())
                    {
                        stored.push(start..end);
                    }
                });
            }
        }
        raw.prefetch(stored);
    }
}

impl ReadAt for RemoteBlob {
    fn size(&self) -> u64 {
        self.contents.size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        repairing(&self.name, self.raw.is_some(), || self.contents.read_exact_at(buf, offset))
    }
}

impl std::fmt::Debug for RemoteBlob {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// Runs `read`, and runs it again past the cache if it finds damage, which may be the cache's or one reply's.
fn repairing<T>(name: &str, cached: bool, mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut result = read();
    let mut refetches = if cached { REFETCHES } else { 0 };
    while let Err(error) = &result
        && error.kind() == ErrorKind::InvalidData
    {
        if refetches == 0 {
            let step = "restore it, or pull or build again what refers to it";
            return Err(Error::Damaged(format!("{name} is unusable: {error}; {step}")).into());
        }
        if Mode::current() == Mode::CachedOnly {
            return Err(ErrorKind::WouldBlock.into());
        }
        refetches -= 1;
        result = Mode::Refetch.during(&mut read);
    }
    result
}
