use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

const SIZE: u64 = 3 * GROUP_BYTES;
const RECORDS: PageRecords = PageRecords {
    low_bytes: 2 * GROUP_BYTES,
    high_bytes: GROUP_BYTES,
    top_table: PAGE_SIZE,
    has_five_levels: false,
    address: 0xffff_ea00_0000_0000,
    record_size: 64,
    type_offset: 48,
    order_offset: 40,
    references_offset: 52,
    head_offset: 8,
    free_type: 0xf000_0000,
};
/// The records of the low memory are in a huge page, and those of the high memory in small ones, in reverse order.
const LOW_RECORDS: u64 = 2 << 20;
const HIGH_RECORDS: u64 = 2 * GROUP_BYTES;

/// A memory file. Pages are numbered by their place in it.
struct Guest {
    bytes: Vec<u8>,
    records: PageRecords,
    last_table: u64,
}

impl Guest {
    fn new(has_five_levels: bool) -> Self {
        let records = PageRecords { has_five_levels, ..RECORDS };
        let mut guest = Self { bytes: vec![0; SIZE as usize], records, last_table: records.top_table };
        guest.map(records.address, LOW_RECORDS | 1 << 7, 1);
        for page in 0..16 {
            let address = records.address + HIGH_MEMORY / PAGE_SIZE * 64 + page * PAGE_SIZE;
            guest.map(address, HIGH_MEMORY + (15 - page) * PAGE_SIZE, 0);
        }
        guest
    }

    fn map(&mut self, address: u64, entry: u64, leaf_level: u64) {
        let slot = |table: u64, level: u64| table + (address >> (12 + 9 * level) & 511) * 8;
        let mut table = self.records.top_table;
        for level in (leaf_level + 1..4 + u64::from(self.records.has_five_levels)).rev() {
            let slot = slot(table, level);
            table = u64::from_le_bytes(*self.bytes[slot as usize..].first_chunk().unwrap()) & !1;
            if table == 0 {
                self.last_table += PAGE_SIZE;
                table = self.last_table;
                self.write(slot, &(table | 1).to_le_bytes());
            }
        }
        self.write(slot(table, leaf_level), &(entry | 1 << 63 | 1).to_le_bytes());
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        self.bytes[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn set(&mut self, page: u64, field: u16, bytes: &[u8]) {
        let record = match page.checked_sub(2 * GROUP_PAGES) {
            None => LOW_RECORDS + page * 64,
            Some(high) => HIGH_RECORDS + (15 - high / 64) * PAGE_SIZE + high % 64 * 64,
        };
        self.write(record + u64::from(field), bytes);
    }

    fn free(&mut self, page: u64, order: u64) {
        self.set(page, RECORDS.type_offset, &RECORDS.free_type.to_le_bytes());
        self.set(page, RECORDS.order_offset, &order.to_le_bytes());
    }

    fn in_use(&self, ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
        leave_out(ranges, &self.records, SIZE, |offset, buffer| {
            buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
            Some(())
        })
    }

    fn finds_nothing_free(&self) -> bool {
        let everything = 0..SIZE;
        self.in_use(vec![everything.clone()]) == [everything]
    }
}

fn pages(ranges: &[Range<u64>]) -> Vec<u64> {
    ranges.iter().flat_map(|range| range.start / PAGE_SIZE..range.end / PAGE_SIZE).collect()
}

#[test]
fn a_block_that_is_in_any_doubt_is_kept() {
    let doubts: [fn(&mut Guest); 9] = [
        |guest| guest.set(1024 + 7, 0, &[UNREAD; 64]),
        |guest| guest.write(RECORDS.top_table, &[UNREAD; PAGE_SIZE as usize]),
        |guest| guest.set(1024 + 7, RECORDS.references_offset, &[1]),
        |guest| guest.set(1024 + 7, RECORDS.head_offset, &[0x41]),
        |guest| guest.free(1024, 11),
        |guest| guest.free(1024, u64::MAX),
        |guest| guest.records.low_bytes -= PAGE_SIZE,
        |guest| guest.records.references_offset = 62,
        |guest| guest.records.top_table = SIZE,
    ];
    for (number, doubt) in doubts.into_iter().enumerate() {
        let mut guest = Guest::new(false);
        guest.free(1024, 3);
        assert!(!guest.finds_nothing_free());
        doubt(&mut guest);
        assert!(guest.finds_nothing_free(), "doubt {number}");
    }
    let mut misaligned = Guest::new(false);
    misaligned.free(1028, 3);
    assert!(misaligned.finds_nothing_free());
}

#[test]
fn a_few_scattered_pages_cost_no_reads() {
    let ranges: Vec<_> = (0..SIZE).step_by(32 * PAGE_SIZE as usize).map(|start| start..start + PAGE_SIZE).collect();
    assert_eq!(leave_out(ranges.clone(), &RECORDS, SIZE, |_, _| panic!("it read the guest")), ranges);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn exactly_the_free_pages_are_left_out(
        has_five_levels: bool,
        blocks in vec((0..=LARGEST_ORDER, any::<bool>()), 0..200),
        runs in vec((0..40_u64, 20..300_u64), 160),
    ) {
        let mut guest = Guest::new(has_five_levels);
        let mut free = BTreeSet::new();
        let mut next = 0_u64;
        for (order, is_free) in blocks {
            let order = order.min(next.trailing_zeros().into());
            let block = next..next + (1 << order);
            if block.end > 3 * GROUP_PAGES {
                break;
            }
            next = block.end;
            if is_free {
                guest.free(block.start, order);
                free.extend(block);
            } else {
                guest.set(block.start, RECORDS.references_offset, &[1]);
            }
        }
        let mut end = 0;
        let run = |(gap, length)| {
            let start = end + gap * PAGE_SIZE;
            end = start + length * PAGE_SIZE;
            start..end.min(SIZE)
        };
        let written: Vec<_> = runs.into_iter().map(run).filter(|range| !range.is_empty()).collect();

        let mut expected = pages(&written);
        expected.retain(|page| !free.contains(page));
        prop_assert_eq!(pages(&guest.in_use(written)), expected);
    }

    /// [`Guest::in_use`] panics at a read beyond the file.
    #[test]
    fn a_guest_that_lies_can_only_lose_its_own_pages(
        low_groups in 0..=3_u64,
        top_table in prop_oneof![Just(PAGE_SIZE), 0..SIZE, any::<u64>()],
        address in prop_oneof![Just(RECORDS.address), u64::MAX - GROUP_BYTES.., any::<u64>()],
        record_size in prop_oneof![Just(64), 0..300_u16],
        offsets in [0..70_u16, 0..70, 0..70, 0..70],
        free_type in 0..2_u32,
        entry in prop_oneof![Just(0), (0..SIZE).prop_map(|entry| entry | 1), any::<u64>()],
        table in 1..6_u64,
    ) {
        let mut guest = Guest::new(false);
        guest.write(table * PAGE_SIZE, &entry.to_le_bytes().repeat(512));
        let [type_offset, order_offset, references_offset, head_offset] = offsets;
        guest.records = PageRecords {
            low_bytes: low_groups * GROUP_BYTES,
            high_bytes: SIZE - low_groups * GROUP_BYTES,
            top_table,
            has_five_levels: false,
            address,
            record_size,
            type_offset,
            order_offset,
            references_offset,
            head_offset,
            free_type,
        };
        let written = PAGE_SIZE..SIZE - PAGE_SIZE;
        let kept = guest.in_use(vec![written.clone()]);
        prop_assert!(kept.iter().all(|range| written.start <= range.start && range.end <= written.end));
        prop_assert!(pages(&kept).is_sorted_by(|before, after| before < after));
    }
}
