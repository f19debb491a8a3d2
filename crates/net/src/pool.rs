//! Which slot indexes are in use.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::home::SLOTS;

/// The indexes that no `Slot` holds, each with whether it is known to be clean. Clean ones come first.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Mutex<VecDeque<(u32, bool)>>>);

/// An index that goes back to its pool when dropped.
#[derive(Debug)]
pub struct Lease {
    pub index: u32,
    /// The index has neither a link nor tracked connections.
    pub clean: bool,
    pool: Pool,
}

impl Pool {
    pub fn new(linked: &BTreeSet<u32>) -> Self {
        let mut free: Vec<_> = (0..SLOTS).map(|index| (index, !linked.contains(&index))).collect();
        free.sort_by_key(|&(_, clean)| !clean);
        Self(Arc::new(Mutex::new(free.into())))
    }

    pub fn next(&self) -> Option<Lease> {
        let (index, clean) = self.0.lock().pop_front()?;
        Some(Lease { index, clean, pool: self.clone() })
    }

    pub fn take(&self, index: u32) -> Option<Lease> {
        let mut free = self.0.lock();
        let position = free.iter().rposition(|&(candidate, _)| candidate == index)?;
        free.remove(position).map(|(_, clean)| Lease { index, clean, pool: self.clone() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut free = self.pool.0.lock();
        if self.clean { free.push_front((self.index, true)) } else { free.push_back((self.index, false)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexes_that_may_be_in_use_go_last_and_none_is_lost() {
        let pool = Pool::new(&BTreeSet::from([0]));
        pool.take(1).unwrap().clean = false;
        let leases: Vec<_> = std::iter::from_fn(|| pool.next()).collect();
        let seen: Vec<_> = leases.iter().map(|lease| (lease.index, lease.clean)).collect();
        let expected: Vec<_> = (2..SLOTS).map(|index| (index, true)).chain([(0, false), (1, false)]).collect();
        assert_eq!(seen, expected);
        assert!(pool.take(5).is_none());
    }
}
