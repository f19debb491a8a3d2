//! Mapped ranges of a virtual disk, and how a read walks over them.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Range;

use crate::{PAGE, SECTOR};

/// The longest extent we make: the most whole pages that fit an index entry's 14 bits of sectors.
const MAX_LENGTH: u64 = 16376 * SECTOR;

/// A range of the virtual disk that a layer covers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub start: u64,
    /// Where the data starts in the layer; meaningless when `zeroed`.
    pub position: u64,
    pub length: u32,
    /// Which layer holds the data, where extents of several are mixed.
    pub layer: u16,
    pub zeroed: bool,
}

impl Extent {
    /// Extents that cover `range` with the data at `position`, or with zeros.
    pub fn covering(range: Range<u64>, position: Option<u64>) -> impl Iterator<Item = Self> {
        range.clone().step_by(MAX_LENGTH as usize).map(move |start| Self {
            start,
            position: position.unwrap_or(0) + (start - range.start),
            length: (range.end - start).min(MAX_LENGTH) as u32,
            layer: 0,
            zeroed: position.is_none(),
        })
    }

    pub fn end(&self) -> u64 {
        self.start + u64::from(self.length)
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.end()
    }

    /// Where the data ends in the layer, if there is any.
    pub fn data_end(&self) -> Option<u64> {
        (!self.zeroed).then(|| self.position.saturating_add(self.length.into()))
    }

    /// The part inside `range`, if any.
    pub fn clip(&self, range: Range<u64>) -> Option<Self> {
        let (start, end) = (self.start.max(range.start), self.end().min(range.end));
        (start < end).then(|| Self {
            start,
            position: self.position + (start - self.start),
            length: (end - start) as u32,
            ..*self
        })
    }

    /// Whether `next` carries on where this ends, on the disk and in the layer.
    fn leads_to(&self, next: &Self) -> bool {
        self.end() == next.start
            && self.zeroed == next.zeroed
            && (self.zeroed || (self.layer == next.layer && self.data_end() == Some(next.position)))
    }

    /// This and `next` as one extent, if an index entry can say that.
    pub fn join(&self, next: &Self) -> Option<Self> {
        let length = self.length + next.length;
        (self.leads_to(next) && u64::from(length) <= MAX_LENGTH).then_some(Self { length, ..*self })
    }
}

/// Where data for `range` goes in a layer file that ends at `end`. Pages of the disk are kept on pages of the file,
/// so that reading one touches one page of cache, or one compressed block.
pub(crate) fn place(range: &Range<u64>, end: u64) -> u64 {
    if range.end - range.start < PAGE { end } else { end + range.start.wrapping_sub(end) % PAGE }
}

/// What a run of bytes reads as.
pub(crate) enum Content {
    Uncovered,
    Zeros,
    Data { layer: usize, position: u64 },
}

/// The length and content of the longest start of `range` that one read can serve. `extents` ascend from the first
/// that ends after `range.start`, and are left ready for the following run.
pub(crate) fn next_run<'a>(
    extents: &mut Peekable<impl Iterator<Item = &'a Extent>>,
    range: Range<u64>,
) -> (usize, Content) {
    let length_to = |end: u64| (end.min(range.end) - range.start) as usize;
    let Some(first) = extents.next_if(|extent| extent.start <= range.start) else {
        return (length_to(extents.peek().map_or(range.end, |extent| extent.start)), Content::Uncovered);
    };
    let mut last = first;
    while last.end() < range.end
        && let Some(next) = extents.next_if(|next| last.leads_to(next))
    {
        last = next;
    }
    let content = match first.zeroed {
        true => Content::Zeros,
        false => Content::Data { layer: first.layer.into(), position: first.position + (range.start - first.start) },
    };
    (length_to(last.end()), content)
}

/// Disjoint extents that can change. They are keyed by their ends, so one search finds the first that a read needs.
#[derive(Default)]
pub(crate) struct ExtentMap(BTreeMap<u64, Extent>);

impl ExtentMap {
    /// The extents that end after `offset`, ascending.
    pub fn after(&self, offset: u64) -> impl Iterator<Item = &Extent> {
        self.0.range(offset.saturating_add(1)..).map(|(_, extent)| extent)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Extent> {
        self.0.values()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `new` in place of whatever it overlaps.
    pub fn insert(&mut self, mut new: Extent) {
        loop {
            let overlapped = self.after(new.start).next().copied();
            let Some(old) = overlapped.filter(|old| old.start < new.end()) else { break };
            self.0.remove(&old.end());
            for rest in [old.clip(0..new.start), old.clip(new.end()..u64::MAX)].into_iter().flatten() {
                self.0.insert(rest.end(), rest);
            }
        }
        if let Some(joined) = self.0.get(&new.start).and_then(|previous| previous.join(&new)) {
            self.0.remove(&new.start);
            new = joined;
        }
        self.0.insert(new.end(), new);
    }
}
