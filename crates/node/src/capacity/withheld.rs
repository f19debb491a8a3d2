//! What the node withholds from one guest to save memory.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Only the guest's own task changes this. Traffic and the governor read it.
#[derive(Default)]
pub struct Withheld {
    parking: Mutex<Parking>,
    balloon_mib: AtomicU32,
}

#[derive(Clone, Copy, Default)]
enum Parking {
    #[default]
    Never,
    Since(Instant),
    Until(Instant),
}

impl Withheld {
    /// Whether the guest's CPUs are stopped until there is memory for it.
    pub fn is_parked(&self) -> bool {
        matches!(*self.parking.lock(), Parking::Since(_))
    }

    /// Whether the guest has been parked at any moment from `time` on.
    pub fn was_parked_since(&self, time: Instant) -> bool {
        match *self.parking.lock() {
            Parking::Never => false,
            Parking::Since(_) => true,
            Parking::Until(end) => end >= time,
        }
    }

    pub fn note_parked(&self) {
        let mut parking = self.parking.lock();
        if !matches!(*parking, Parking::Since(_)) {
            *parking = Parking::Since(Instant::now());
        }
    }

    /// Returns how long the guest was parked.
    pub fn note_unparked(&self) -> Duration {
        let mut parking = self.parking.lock();
        let Parking::Since(start) = *parking else { return Duration::ZERO };
        *parking = Parking::Until(Instant::now());
        start.elapsed()
    }

    pub fn balloon_mib(&self) -> u32 {
        self.balloon_mib.load(Relaxed)
    }

    pub fn note_balloon(&self, mib: u32) {
        self.balloon_mib.store(mib, Relaxed);
    }
}
