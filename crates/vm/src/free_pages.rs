//! Finding the pages that a frozen guest's kernel holds free, from its own records, as `makedumpfile` does.
//!
//! Linux keeps free pages in aligned blocks whose length is a power of two, and marks the record of each block's first page.
//! It takes the mark off before any use of the block. So at whatever instruction the guest was frozen, it will never read
//! what a marked block holds, and a snapshot may have anything there.
//!
//! The guest is not trusted. Wrong records can only spoil its own memory, and whatever is in doubt counts as in use.

use std::ops::Range;

use aenv_api::control::{HIGH_MEMORY, PageRecords};

use crate::PAGE_SIZE;

/// The longest block has two to the power of this pages, and no block crosses a multiple of that.
const LARGEST_ORDER: u64 = 10;
const GROUP_PAGES: u64 = 1 << LARGEST_ORDER;
const GROUP_BYTES: u64 = GROUP_PAGES * PAGE_SIZE;
/// A group's records take 64 KiB, so they are read only if that might save several times as much.
const WORTH_A_LOOK: u64 = 256 << 10;
const LARGEST_RECORD: u16 = 256;

/// A record that consists of this byte is of a page in use, and such a page table leads beyond any memory.
pub(crate) const UNREAD: u8 = 0xff;

/// Returns `ranges` without the free pages. They are ascending offsets of whole pages in a memory file of `size` bytes.
///
/// `read` fills a buffer from an offset in that file, and may give [`UNREAD`] for what it cannot read cheaply.
pub(crate) fn leave_out(
    ranges: Vec<Range<u64>>,
    records: &PageRecords,
    size: u64,
    read: impl Fn(u64, &mut [u8]) -> Option<()>,
) -> Vec<Range<u64>> {
    let Some(mut kernel) = Kernel::new(records, size, read) else { return ranges };
    let blocks = crowded_groups(&ranges).filter_map(|group| kernel.free_blocks(group)).flatten();
    let free: Vec<_> = blocks.collect();
    subtract(ranges, &free)
}

/// The offsets of the groups in which `ranges` have enough pages.
fn crowded_groups(ranges: &[Range<u64>]) -> impl Iterator<Item = u64> {
    let mut groups: Vec<(u64, u64)> = Vec::new();
    for range in ranges {
        let first = range.start - range.start % GROUP_BYTES;
        for group in (first..range.end).step_by(GROUP_BYTES as usize) {
            let bytes = range.end.min(group + GROUP_BYTES) - range.start.max(group);
            match groups.last_mut() {
                Some((last, total)) if *last == group => *total += bytes,
                _ => groups.push((group, bytes)),
            }
        }
    }
    groups.into_iter().filter(|(_, bytes)| *bytes >= WORTH_A_LOOK).map(|(group, _)| group)
}

/// Both lists ascend.
fn subtract(ranges: Vec<Range<u64>>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::with_capacity(ranges.len());
    for mut range in ranges {
        let first = holes.partition_point(|hole| hole.end <= range.start);
        for hole in holes[first..].iter().take_while(|hole| hole.start < range.end) {
            left.push(range.start..hole.start);
            range.start = hole.end;
        }
        left.push(range);
    }
    left.retain(|range| !range.is_empty());
    left
}

/// Reads a guest's memory by its kernel's addresses.
struct Kernel<'a, R> {
    records: &'a PageRecords,
    read: R,
    /// The latest result of [`Self::translate`], which usually serves many groups.
    mapped: Mapped,
}

/// Virtual addresses that lie side by side in physical memory.
#[derive(Clone, Default)]
struct Mapped {
    addresses: Range<u64>,
    physical: u64,
}

impl<'a, R: Fn(u64, &mut [u8]) -> Option<()>> Kernel<'a, R> {
    fn new(records: &'a PageRecords, size: u64, read: R) -> Option<Self> {
        // The file holds the two parts of the memory end to end. If their sum is not its size, it is laid out otherwise.
        let fills_file = records.low_bytes.checked_add(records.high_bytes) == Some(size);
        let keeps_groups_whole = records.high_bytes == 0 || records.low_bytes.is_multiple_of(GROUP_BYTES);
        let is_sound = fills_file && keeps_groups_whole && (1..=LARGEST_RECORD).contains(&records.record_size);
        is_sound.then_some(Self { records, read, mapped: Mapped::default() })
    }

    /// The free blocks of the group at an offset in the file, as offsets too.
    fn free_blocks(&mut self, group: u64) -> Option<Vec<Range<u64>>> {
        let physical = group.checked_sub(self.records.low_bytes).map_or(group, |above| HIGH_MEMORY + above);
        let record_size = u64::from(self.records.record_size);
        let mut bytes = vec![0; (GROUP_PAGES * record_size) as usize];
        self.read_virtual(self.records.address.checked_add(physical / PAGE_SIZE * record_size)?, &mut bytes)?;
        let pages: Vec<_> = bytes.chunks(record_size as usize).collect();

        let mut blocks = Vec::new();
        let mut index = 0;
        while index < pages.len() {
            let length = self.free_block_at(&pages, index);
            let offset = |index: usize| group + index as u64 * PAGE_SIZE;
            blocks.extend(length.map(|length| offset(index)..offset(index + length)));
            index += length.unwrap_or(1);
        }
        Some(blocks)
    }

    /// How many pages the free block has that begins at `index` of a group's records.
    fn free_block_at(&self, pages: &[&[u8]], index: usize) -> Option<usize> {
        let first = pages[index];
        if u32::from_le_bytes(field(first, self.records.type_offset)?) != self.records.free_type {
            return None;
        }
        let order = u64::from_le_bytes(field(first, self.records.order_offset)?);
        let length = (order <= LARGEST_ORDER).then(|| 1 << order).filter(|length| index.is_multiple_of(*length))?;
        // The mark and the order are two writes, between which the guest may have been frozen. So no page may be in use.
        pages[index..index + length].iter().all(|page| self.is_unreferenced(page)).then_some(length)
    }

    /// The later pages of a compound page have no count of their own, and point to the first with the lowest bit set.
    fn is_unreferenced(&self, page: &[u8]) -> bool {
        let is_tail = field(page, self.records.head_offset).is_none_or(|[lowest]| lowest & 1 != 0);
        !is_tail && field(page, self.records.references_offset) == Some([0; 4])
    }

    fn read_virtual(&mut self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            if !self.mapped.addresses.contains(&address) {
                self.mapped = self.translate(address)?;
            }
            let Mapped { addresses, physical } = &self.mapped;
            let length = (addresses.end - address).min(buffer.len() as u64);
            self.read_physical(physical + (address - addresses.start), buffer.split_off_mut(..length as usize)?)?;
            address += length;
        }
        Some(())
    }

    /// Walks the page tables of x86-64.
    fn translate(&self, address: u64) -> Option<Mapped> {
        const PRESENT: u64 = 1;
        const HUGE: u64 = 1 << 7;
        const FRAME: u64 = 0x000f_ffff_ffff_f000;
        let levels = if self.records.has_five_levels { 5 } else { 4 };
        let mut table = self.records.top_table;
        for level in (0..levels).rev() {
            let span = PAGE_SIZE << (9 * level);
            let mut entry = [0; 8];
            self.read_physical(table.checked_add(address / span % 512 * 8)?, &mut entry)?;
            let entry = Some(u64::from_le_bytes(entry)).filter(|entry| entry & PRESENT != 0)?;
            if level == 0 || entry & HUGE != 0 {
                let start = address - address % span;
                return Some(Mapped {
                    addresses: start..start.checked_add(span)?,
                    physical: entry & FRAME & !(span - 1),
                });
            }
            table = entry & FRAME;
        }
        None
    }

    fn read_physical(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let PageRecords { low_bytes, high_bytes, .. } = *self.records;
        let end = address.checked_add(buffer.len() as u64)?;
        if end <= low_bytes {
            return (self.read)(address, buffer);
        }
        let above = address.checked_sub(HIGH_MEMORY).filter(|_| end - HIGH_MEMORY <= high_bytes)?;
        (self.read)(low_bytes + above, buffer)
    }
}

fn field<const N: usize>(record: &[u8], offset: u16) -> Option<[u8; N]> {
    record.get(usize::from(offset)..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests;
