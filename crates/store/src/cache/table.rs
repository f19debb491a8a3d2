//! Which slot holds what, and which goes next.
//!
//! The policy is S3-FIFO. New slots join a probation queue of a tenth of the cache, and reach the main queue only if
//! they are used again, so a scan churns probation alone. Slots that leave probation are remembered for a while, and
//! go straight to the main queue if they come back.

use std::collections::{HashMap, VecDeque};

/// A hash that names one slot's worth of one blob.
pub type Key = [u8; 16];

/// One bit for each page of a slot.
pub type Pages = u16;

/// A slot as it outlasts the process: its key, its pages, and whether it is hot.
pub type Record = [u8; size_of::<Key>() + size_of::<Pages>() + 1];

/// Uses of a slot count as one until this many other slots have been turned to: a scan reads each in several pieces.
const BURST: u32 = 32;
const MOST_USES: u8 = 3;

#[derive(Default)]
pub struct Slot {
    pub key: Key,
    pub present: Pages,
    /// The pages whose checksums this process has tested.
    pub verified: Pages,
    /// Threads that are reading or writing it, during which it cannot be evicted.
    pub holders: u32,
    /// The clock at the last use, or 0 before the first.
    used_at: u32,
    /// Uses after the first, less the times that it was spared.
    uses: u8,
    /// Whether it has earned a place in the main queue.
    hot: bool,
}

impl Slot {
    pub fn record(&self) -> Record {
        let mut record = Record::default();
        let [key @ .., low, high, hot] = &mut record;
        (*key, [*low, *high], *hot) = (self.key, self.present.to_le_bytes(), self.hot.into());
        record
    }

    /// Marks it hot if it has been used again, and says whether that is news.
    pub fn turns_hot(&mut self) -> bool {
        self.uses > 0 && !std::mem::replace(&mut self.hot, true)
    }
}

pub struct Table {
    pub slots: Vec<Slot>,
    pub pages: u64,
    capacity: usize,
    numbers: HashMap<Key, u32>,
    free: Vec<u32>,
    probation: VecDeque<u32>,
    main: VecDeque<u32>,
    /// Fingerprints of keys that left probation, each overwriting whichever had its place.
    departed: Vec<u32>,
    /// Advances whenever a use is of another slot than the one before.
    clock: u32,
}

impl Table {
    pub fn new(capacity: usize) -> Self {
        Self {
            slots: Vec::new(),
            pages: 0,
            capacity,
            numbers: HashMap::new(),
            free: Vec::new(),
            probation: VecDeque::new(),
            main: VecDeque::new(),
            departed: vec![0; capacity],
            clock: 1,
        }
    }

    /// Adds the next slot as an earlier process left it.
    pub fn restore(&mut self, record: Record) {
        let [key @ .., low, high, hot] = record;
        let (number, present, hot) = (self.slots.len() as u32, Pages::from_le_bytes([low, high]), hot != 0);
        self.slots.push(Slot { key, hot, ..Slot::default() });
        if present == 0 || self.numbers.contains_key(&key) {
            return self.free.push(number);
        }
        self.numbers.insert(key, number);
        if hot { &mut self.main } else { &mut self.probation }.push_back(number);
        self.set_present(number as usize, present);
    }

    pub fn find(&self, key: &Key) -> Option<usize> {
        self.numbers.get(key).map(|number| *number as usize)
    }

    pub fn set_present(&mut self, number: usize, present: Pages) {
        let slot = &mut self.slots[number];
        self.pages = self.pages + u64::from(present.count_ones()) - u64::from(slot.present.count_ones());
        slot.present = present;
        slot.verified &= present;
    }

    pub fn note_use(&mut self, number: usize) {
        let slot = &mut self.slots[number];
        let since = self.clock.wrapping_sub(slot.used_at);
        if slot.used_at != 0 && since > BURST.min(self.capacity as u32 / 8) {
            slot.uses = (slot.uses + 1).min(MOST_USES);
        }
        self.clock = self.clock.wrapping_add((since != 0).into()).max(1);
        slot.used_at = self.clock;
    }

    /// Gives `key` an empty slot, unless every slot is held. Without `grow`, it takes no more of the disk.
    pub fn allocate(&mut self, key: Key, grow: bool) -> Option<usize> {
        let number = if let Some(number) = self.free.pop() {
            number
        } else if grow && self.slots.len() < self.capacity {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        } else {
            self.evict()?
        };
        let (place, fingerprint) = self.fingerprint(&key);
        let hot = self.departed[place] == fingerprint;
        self.slots[number as usize] = Slot { key, hot, ..Slot::default() };
        self.numbers.insert(key, number);
        if hot { &mut self.main } else { &mut self.probation }.push_back(number);
        Some(number as usize)
    }

    fn evict(&mut self) -> Option<u32> {
        for _ in 0..self.slots.len() * (usize::from(MOST_USES) + 2) {
            let on_probation = self.probation.len() * 10 > self.slots.len() || self.main.is_empty();
            let number = if on_probation { &mut self.probation } else { &mut self.main }.pop_front()?;
            let slot = &mut self.slots[number as usize];
            if slot.uses > 0 || slot.holders > 0 {
                slot.uses = slot.uses.saturating_sub(1);
                self.main.push_back(number);
                continue;
            }
            let key = slot.key;
            if on_probation && slot.used_at != 0 {
                let (place, fingerprint) = self.fingerprint(&key);
                self.departed[place] = fingerprint;
            }
            self.numbers.remove(&key);
            self.set_present(number as usize, 0);
            return Some(number);
        }
        None
    }

    fn fingerprint(&self, key: &Key) -> (usize, u32) {
        let bits = u128::from_le_bytes(*key);
        (bits as usize % self.capacity, (bits >> 96) as u32 | 1)
    }
}
