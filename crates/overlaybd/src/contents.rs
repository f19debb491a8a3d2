//! What a reader of remote layers needs to know of the formats' nesting.

use std::io;
use std::sync::Arc;

use crate::lsmt::{self, HEADER_SIZE, Header};
use crate::source::read_head;
use crate::{Error, ReadAt, wrapper, zfile};

/// The LSMT bytes of the layer in `source`, without any tar wrapper or compression.
pub fn contents(mut source: Arc<dyn ReadAt>) -> Result<Arc<dyn ReadAt>, Error> {
    if let Some(payload) = wrapper::unwrap(&source, &read_head(&*source)?)? {
        source = payload;
    }
    if zfile::has_magic(&read_head(&*source)?) {
        source = zfile::open(source)?;
    }
    if lsmt::has_magic(&read_head(&*source)?) { Ok(source) } else { Err(Error::NotALayer) }
}

/// Where the index starts, if `source` is the LSMT bytes of a sealed layer. Opening it reads from there to the end.
pub fn index_position(source: &dyn ReadAt) -> io::Result<Option<u64>> {
    let Some(position) = source.size().checked_sub(HEADER_SIZE) else { return Ok(None) };
    let mut trailer = [0; HEADER_SIZE as usize];
    source.read_exact_at(&mut trailer, position)?;
    Ok(Header::decode(&trailer).map(|trailer| trailer.index_position.min(position)))
}
