//! Tells a block server that is slow from one that has stopped.
//!
//! A request may rightly take long, on a loaded host or behind a slow store. So the block server counts as stopped only
//! when it has answered nobody, not even a probe, for [`PROBES_UNTIL_SILENT`] probes in a row. Counting probes rather
//! than seconds keeps a pause of the whole host, or of this process, from counting as silence.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
pub const PROBES_UNTIL_SILENT: u32 = 10;

#[derive(Default)]
pub struct Liveness {
    /// Held by the one waiter that probes for all.
    probing: tokio::sync::Mutex<()>,
    answers: AtomicU64,
    /// Since the last answer.
    missed_probes: AtomicU32,
}

impl Liveness {
    pub fn note_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
        self.missed_probes.store(0, Relaxed);
    }

    pub fn is_in_doubt(&self) -> bool {
        self.missed_probes.load(Relaxed) > 0
    }

    /// Returns once the block server counts as stopped. `probe` makes a request, whose answer must be noted.
    pub async fn until_silent<F: Future>(&self, probe: impl Fn() -> F) {
        // Most requests are answered before this, and cause no probe.
        sleep(PROBE_INTERVAL).await;
        loop {
            match self.probing.try_lock() {
                Ok(_probing) => self.probe_once(probe()).await,
                Err(_) => sleep(PROBE_INTERVAL).await,
            }
            if self.missed_probes.load(Relaxed) >= PROBES_UNTIL_SILENT {
                return;
            }
        }
    }

    async fn probe_once(&self, probe: impl Future) {
        let answers = self.answers.load(Relaxed);
        let end = Instant::now() + PROBE_INTERVAL;
        let _ = timeout_at(end, probe).await;
        sleep_until(end).await;
        if self.answers.load(Relaxed) == answers {
            self.missed_probes.fetch_add(1, Relaxed);
        }
    }
}
