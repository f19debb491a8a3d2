//! Immutable layers read as one disk.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io, iter};

use crate::extent::{Content, next_run};
use crate::index::{self, Index};
use crate::{Error, Layer, MAX_LAYERS};

/// Layers under one merged index, so that a read costs the same however many there are.
pub struct Stack {
    layers: Vec<Arc<Layer>>,
    index: Index,
    size: u64,
}

impl Stack {
    /// Stacks `layers`, bottom first. The size is that of the highest layer that records one.
    pub fn new(layers: Vec<Arc<Layer>>) -> Result<Self, Error> {
        let size = recorded_size(&layers);
        Self::with_size(layers, size)
    }

    /// Stacks `layers` as they would show under a layer of `size` bytes.
    pub(crate) fn with_size(layers: Vec<Arc<Layer>>, size: u64) -> Result<Self, Error> {
        if layers.len() > MAX_LAYERS {
            return Err(Error::TooManyLayers);
        }
        let extents = index::visible(&layers, 0).into_iter().filter_map(|extent| extent.clip(0..size)).collect();
        Ok(Self { layers, index: Index::new(extents), size })
    }

    /// The size of the disk.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The layers, bottom first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// Fills `buf` from `offset`, at any alignment. Bytes that no layer covers, or past the end, are zeros.
    pub fn read_at(&self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        // All bytes past the end are alike, and this keeps the sums below from overflowing.
        offset = offset.min(self.size);
        let mut extents = self.index.after(offset).iter().peekable();
        while !buf.is_empty() {
            let (length, content) = next_run(&mut extents, offset..offset + buf.len() as u64);
            let (run, rest) = buf.split_at_mut(length);
            match content {
                Content::Data { layer, position } => self.layers[layer].source().read_exact_at(run, position)?,
                Content::Zeros | Content::Uncovered => run.fill(0),
            }
            (buf, offset) = (rest, offset + length as u64);
        }
        Ok(())
    }

    /// The ranges that hold data, ascending and with neighbours joined. All other bytes are zeros.
    pub fn data_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges(false)
    }

    /// The ranges that hold data, or the ones that are zeroed.
    pub(crate) fn ranges(&self, zeroed: bool) -> impl Iterator<Item = Range<u64>> {
        let mut extents = self.index.after(0).iter().filter(move |extent| extent.zeroed == zeroed).peekable();
        iter::from_fn(move || {
            let mut range = extents.next()?.range();
            while let Some(next) = extents.next_if(|next| next.start == range.end) {
                range.end = next.end();
            }
            Some(range)
        })
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Stack").field("size", &self.size).field("layers", &self.layers).finish()
    }
}

/// The size that the highest layer with one records, or 0.
pub(crate) fn recorded_size(layers: &[Arc<Layer>]) -> u64 {
    layers.iter().rev().map(|layer| layer.info().virtual_size).find(|&size| size != 0).unwrap_or(0)
}
