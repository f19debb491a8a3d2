//! Reading the two files of an unsealed layer: the data, and a journal of index entries in which later ones win.

use crate::error::damaged;
use crate::extent::ExtentMap;
use crate::lsmt::{self, DATA_FILE, HEADER, HEADER_SIZE, Header};
use crate::source::read_head;
use crate::{Error, ReadAt};

pub(crate) fn data_header(data: &dyn ReadAt) -> Result<Header, Error> {
    let header = Header::decode(&read_head(data)?).ok_or(Error::NotALayer)?;
    if header.flags != HEADER | DATA_FILE {
        return Err(damaged("its header is not that of a writable data file"));
    }
    Ok(header)
}

/// Whether `journal` was started for the data file that has `header`.
pub(crate) fn belongs(journal: &dyn ReadAt, header: &Header) -> Result<bool, Error> {
    Ok(Header::decode(&read_head(journal)?).is_some_and(|own| own.flags == HEADER && own.id == header.id))
}

/// The index of the data file that has `header` and is `data_size` bytes long. A torn last entry is left out.
pub(crate) fn replay(journal: &dyn ReadAt, header: &Header, data_size: u64) -> Result<ExtentMap, Error> {
    if !belongs(journal, header)? {
        return Err(damaged("the journal does not belong to the data file"));
    }
    let mut extents = ExtentMap::default();
    lsmt::read_entries(journal, HEADER_SIZE..journal.size(), data_size, |extent| {
        extents.insert(extent);
        lsmt::check_entry_count(extents.iter().len() as u64)
    })?;
    Ok(extents)
}
