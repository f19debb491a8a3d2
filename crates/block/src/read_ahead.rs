//! Tells the kernel's read-ahead in a memory file from the reads that someone waits for.
//!
//! Both arrive as the same request. But the kernel ignores a failed read-ahead, and asks again for just the folio that
//! is touched. A folio is one page, unless an earlier read-ahead made it larger. So a read of several pages can safely
//! be refused, provided that it is not a part of one that was refused before.

use std::{collections::HashSet, ops::Range};

use aenv_overlaybd::PAGE;
use parking_lot::Mutex;

#[derive(Default)]
pub struct ReadAhead {
    refused_pages: Mutex<HashSet<u64>>,
}

impl ReadAhead {
    /// Says whether a read of `range` is a read-ahead. If so, the caller must refuse it.
    pub fn try_refuse(&self, range: Range<u64>) -> bool {
        if range.end - range.start <= PAGE {
            return false;
        }
        let mut refused = self.refused_pages.lock();
        let known = refused.len();
        refused.extend(range.start / PAGE..range.end.div_ceil(PAGE));
        refused.len() > known
    }
}
