//! Which disks are started often enough to earn memory of their own.

use std::collections::HashMap;

use parking_lot::Mutex;
use twox_hash::XxHash3_128;

/// Most images are started a few times and never again, so the counts are halved whenever there are this many.
const REMEMBERED: usize = 16_384;

pub struct Popularity {
    threshold: u32,
    starts: Mutex<HashMap<u128, u32>>,
}

impl Popularity {
    pub fn new(threshold: u32) -> Self {
        Self { threshold, starts: Mutex::default() }
    }

    /// Counts a start, and says whether it reaches the threshold. The count then begins again, so a reward that could not
    /// be given is tried again only after as many starts.
    pub fn count(&self, key: &str) -> bool {
        let key = XxHash3_128::oneshot(key.as_bytes());
        let mut starts = self.starts.lock();
        while starts.len() >= REMEMBERED {
            starts.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
        }
        let count = starts.remove(&key).unwrap_or(0) + 1;
        if count < self.threshold {
            starts.insert(key, count);
        }
        count >= self.threshold
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_much_used_disk_stands_out_of_a_stream_of_others() {
        let popularity = Popularity::new(8);
        let mut rewards = 0;
        for number in 0..3 * REMEMBERED {
            assert!(!popularity.count(&format!("once {number}")));
            if number % 1024 == 0 && popularity.count("often") {
                rewards += 1;
            }
        }
        assert!((4..=6).contains(&rewards), "{rewards}");
        assert!(popularity.starts.lock().len() <= REMEMBERED);
    }
}
