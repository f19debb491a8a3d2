//! How many machines of one kind a burst of requests is likely to want.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Requests within this time of each other count as one burst.
const BURST: Duration = Duration::from_secs(2);
/// The largest burst counts half as much after each such time.
const HALF_LIFE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Demand {
    /// The requests of the present burst, oldest first.
    recent: VecDeque<Instant>,
    /// The largest burst, and when it was.
    peak: Option<(usize, Instant)>,
}

impl Demand {
    pub fn note(&mut self, now: Instant) {
        while self.recent.pop_front_if(|time| now - *time > BURST).is_some() {}
        self.recent.push_back(now);
        if self.recent.len() >= self.at(now) {
            self.peak = Some((self.recent.len(), now));
        }
    }

    pub fn at(&self, now: Instant) -> usize {
        let Some((count, time)) = self.peak else { return 0 };
        let halvings = (now - time).as_secs() / HALF_LIFE.as_secs();
        count.checked_shr(halvings.try_into().unwrap_or(u32::MAX)).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_largest_burst_and_then_fades() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut demand = Demand::default();
        assert_eq!(demand.at(start), 0);
        (0..40).for_each(|_| demand.note(start));
        // A trickle neither adds to a burst nor keeps it alive.
        (1..=30).for_each(|step| demand.note(after(3 * step)));
        let seen = [119, 120, 240, 720, 1_000_000].map(|seconds| demand.at(after(seconds)));
        assert_eq!(seen, [40, 20, 10, 0, 0]);

        (0..12).for_each(|_| demand.note(after(240)));
        assert_eq!(demand.at(after(359)), 12);
    }
}
