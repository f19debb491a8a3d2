//! One immutable layer.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use uuid::Uuid;

use crate::error::damaged;
use crate::extent::Extent;
use crate::lsmt::{self, DATA_FILE, ENTRY_SIZE, HEADER, HEADER_SIZE, Header, MAX_SIZE, SEALED};
use crate::source::read_head;
use crate::{Error, FileSource, ReadAt, journal, wrapper, zfile};

/// An open layer, with its index in memory. Read it through a [`Stack`](crate::Stack).
pub struct Layer {
    /// The LSMT bytes, unwrapped and decompressed.
    source: Arc<dyn ReadAt>,
    extents: Vec<Extent>,
    info: LayerInfo,
}

/// What a layer says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LayerInfo {
    /// The layer's own UUID, if it records one.
    pub id: Option<Uuid>,
    /// The UUID of the layer that it was written over, if it records one.
    pub parent: Option<Uuid>,
    /// The size of the disk; 0 leaves that to the layers below.
    pub virtual_size: u64,
    /// The size of the layer as stored.
    pub file_size: u64,
    /// Index entries, without filler.
    pub entries: u64,
    /// Bytes of the disk for which it holds data.
    pub data_bytes: u64,
    /// Bytes of the disk that it makes read as zeros.
    pub zeroed_bytes: u64,
    /// Whether it is wrapped in a tar archive.
    pub tar: bool,
    /// How it is compressed, if it is.
    pub compression: Option<zfile::Options>,
}

impl Layer {
    /// Opens a sealed layer, which may be compressed, wrapped in tar, or both.
    pub fn open(mut source: Arc<dyn ReadAt>) -> Result<Self, Error> {
        let mut info = LayerInfo { file_size: source.size(), ..LayerInfo::default() };
        let mut head = read_head(&*source)?;
        if let Some(payload) = wrapper::unwrap(&source, &head)? {
            info.tar = true;
            source = payload;
            head = read_head(&*source)?;
        }
        if zfile::has_magic(&head) {
            let reader = zfile::Reader::open(source, &head)?;
            info.compression = Some(reader.options());
            source = Arc::new(reader);
            head = read_head(&*source)?;
        }
        let trailer = read_trailer(&*source, &head)?;
        let extents = read_index(&*source, &trailer)?;
        Self::new(source, extents, &trailer, info)
    }

    /// Opens the sealed layer at `path`.
    pub fn open_file(path: &Path) -> Result<Self, Error> {
        Self::open(Arc::new(FileSource::open(path)?))
    }

    /// Opens an unsealed layer that nothing is writing to, and changes neither of its files.
    pub fn open_unsealed(data: &Path, journal: &Path) -> Result<Self, Error> {
        let data = FileSource::open(data)?;
        let header = journal::data_header(&data)?;
        let extents = journal::replay(&FileSource::open(journal)?, &header, data.size())?;
        let info = LayerInfo { file_size: data.size(), ..LayerInfo::default() };
        Self::new(Arc::new(data), extents.iter().copied().collect(), &header, info)
    }

    fn new(source: Arc<dyn ReadAt>, extents: Vec<Extent>, header: &Header, info: LayerInfo) -> Result<Self, Error> {
        if header.size > MAX_SIZE {
            return Err(damaged(format!("a disk of {} bytes is more than the format can address", header.size)));
        }
        let bytes = |zeroed| extents.iter().filter(|e| e.zeroed == zeroed).map(|e| u64::from(e.length)).sum();
        let info = LayerInfo {
            id: (!header.id.is_nil()).then_some(header.id),
            parent: (!header.parent.is_nil()).then_some(header.parent),
            virtual_size: header.size,
            entries: extents.len() as u64,
            data_bytes: bytes(false),
            zeroed_bytes: bytes(true),
            ..info
        };
        Ok(Self { source, extents, info })
    }

    /// Describes the layer.
    pub fn info(&self) -> &LayerInfo {
        &self.info
    }

    /// Bytes of the disk for which this layer holds data.
    pub fn data_bytes(&self) -> u64 {
        self.info.data_bytes
    }

    pub(crate) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    pub(crate) fn source(&self) -> &dyn ReadAt {
        &*self.source
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.fmt(formatter)
    }
}

fn read_trailer(source: &dyn ReadAt, head: &[u8]) -> Result<Header, Error> {
    if !lsmt::has_magic(head) {
        return Err(Error::NotALayer);
    }
    let no_trailer = || damaged("it has no trailer, so it was cut short or never sealed");
    let header = Header::decode(head).filter(|_| source.size() >= 2 * HEADER_SIZE).ok_or_else(no_trailer)?;
    if header.is_newer {
        return Err(Error::Unsupported("it is of a version of the format above 1; upgrade aenv".to_owned()));
    }
    if header.flags & !SEALED != HEADER | DATA_FILE {
        return Err(damaged("its header is not that of a data file"));
    }
    let mut block = [0; HEADER_SIZE as usize];
    source.read_exact_at(&mut block, source.size() - HEADER_SIZE)?;
    Header::decode(&block).filter(|trailer| trailer.flags == DATA_FILE | SEALED).ok_or_else(no_trailer)
}

fn read_index(source: &dyn ReadAt, trailer: &Header) -> Result<Vec<Extent>, Error> {
    let start = trailer.index_position;
    let end = start.saturating_add(trailer.entries.saturating_mul(ENTRY_SIZE));
    if end > source.size() - HEADER_SIZE || (start < HEADER_SIZE && end > start) {
        return Err(damaged("its index is not between its header and its trailer"));
    }
    lsmt::check_entry_count(trailer.entries)?;
    let mut extents: Vec<Extent> = Vec::new();
    lsmt::read_entries(source, start..end, start, |extent| {
        if extents.last().is_some_and(|previous| previous.end() > extent.start) {
            return Err(damaged(format!("the index entry for offset {} is out of order", extent.start)));
        }
        extents.push(extent);
        Ok(())
    })?;
    extents.shrink_to_fit();
    Ok(extents)
}
