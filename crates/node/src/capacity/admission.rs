//! Which starts may go ahead. The others wait in order of arrival, and are refused at a deadline.
//!
//! No guest starts without a [`Ticket`], since the function that starts one demands it.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::{
    gauge::{Level, Reading},
    limits::MIB,
};
use crate::error::{Error, ErrorKind, Result};

const LONGEST_QUEUE: usize = 1024;
/// How long after its start a guest is sure to be in a reading.
const SETTLING: Duration = Duration::from_secs(2);

pub struct Admission {
    ledger: Arc<Mutex<Ledger>>,
    /// What a guest takes in its first seconds.
    start_cost: u64,
    /// How long a client's start waits for room.
    patience: Duration,
    places: Semaphore,
    front: tokio::sync::Mutex<()>,
    measured: Notify,
}

struct Ledger {
    reading: Reading,
    /// Promised to work under way, and not to be seen in the reading yet.
    promised: u64,
    /// The part of that which is for guests that have started, with when each is due to show.
    settling: VecDeque<(Instant, u64)>,
}

/// Room that is promised until this is dropped.
pub struct Ticket {
    ledger: Arc<Mutex<Ledger>>,
    bytes: u64,
}

impl Admission {
    pub fn new(reading: Reading, start_cost: u64, patience: Duration) -> Self {
        let ledger = Arc::new(Mutex::new(Ledger { reading, promised: 0, settling: VecDeque::new() }));
        Self {
            ledger,
            start_cost,
            patience,
            places: Semaphore::new(LONGEST_QUEUE),
            front: Default::default(),
            measured: Notify::new(),
        }
    }

    pub fn reading(&self) -> Reading {
        self.ledger.lock().reading
    }

    pub fn queued(&self) -> usize {
        LONGEST_QUEUE - self.places.available_permits()
    }

    pub fn update(&self, reading: Reading) {
        let mut ledger = self.ledger.lock();
        ledger.reading = reading;
        while let Some((_, bytes)) = ledger.settling.pop_front_if(|(due, _)| *due <= Instant::now()) {
            ledger.promised -= bytes;
        }
        self.measured.notify_waiters();
    }

    /// Room for something optional, if that leaves plenty.
    pub fn spare(&self, bytes: u64) -> Option<Ticket> {
        self.take(bytes, Level::Ample)
    }

    /// Room for a machine that is made ahead.
    pub fn spare_start(&self) -> Option<Ticket> {
        self.spare(self.start_cost)
    }

    /// Room for a guest that takes the place of a running one. It never waits, since the other is about to free more.
    pub fn replacement(&self) -> Ticket {
        self.ledger.lock().promised += self.start_cost;
        Ticket { ledger: self.ledger.clone(), bytes: self.start_cost }
    }

    /// The bytes that starts could take without waiting.
    pub fn available(&self) -> u64 {
        let ledger = self.ledger.lock();
        let reading = ledger.reading;
        let available = reading.room.saturating_sub(reading.floor(Level::Tight) + reading.owed + ledger.promised);
        if reading.disk_free < reading.disk_reserve || self.queued() > 0 { 0 } else { available }
    }

    /// Room for a start, if there is some and nobody waits for it.
    pub fn try_admit(&self) -> Option<Ticket> {
        (self.queued() == 0).then(|| self.take_start()).flatten()
    }

    /// Waits for room for a client's start.
    pub async fn admit_in_time(&self) -> Result<Ticket> {
        self.admit(self.patience).await
    }

    /// Like [`Self::admit_in_time`], for a request that has `waited` for something else already.
    pub async fn admit_after(&self, waited: Duration) -> Result<Ticket> {
        self.admit(self.patience.saturating_sub(waited)).await
    }

    pub async fn admit(&self, patience: Duration) -> Result<Ticket> {
        if let Some(ticket) = self.try_admit() {
            return Ok(ticket);
        }
        let _place = self.places.try_acquire().map_err(|_| self.refusal())?;
        let wait = async {
            let _front = self.front.lock().await;
            loop {
                let measured = self.measured.notified();
                match self.take_start() {
                    Some(ticket) => return ticket,
                    None => measured.await,
                }
            }
        };
        tokio::time::timeout(patience, wait).await.map_err(|_| self.refusal())
    }

    fn take_start(&self) -> Option<Ticket> {
        let reading = self.reading();
        (reading.disk_free >= reading.disk_reserve).then(|| self.take(self.start_cost, Level::Tight)).flatten()
    }

    fn take(&self, bytes: u64, level: Level) -> Option<Ticket> {
        let mut ledger = self.ledger.lock();
        let spoken_for = ledger.reading.floor(level) + ledger.reading.owed + ledger.promised;
        if ledger.reading.room < spoken_for + bytes {
            return None;
        }
        ledger.promised += bytes;
        Some(Ticket { ledger: self.ledger.clone(), bytes })
    }

    pub fn refusal(&self) -> Error {
        let Reading { limit, room, disk_free, disk_reserve, .. } = self.reading();
        let (cause, remedy) = match disk_free < disk_reserve {
            true => (format!("its disk has only {} MiB free", disk_free / MIB), "free some of it"),
            false => (format!("{} of its {} MiB of memory are left", room / MIB, limit / MIB), "give it more"),
        };
        let message = format!("the node is full: {cause}; try again later, pause or delete sandboxes, or {remedy}");
        Error::new(ErrorKind::TooMany, message).with_code("node_full")
    }
}

impl Ticket {
    /// Keeps the promise until the guest that it was for shows in the readings.
    pub fn spend(mut self) {
        self.ledger.lock().settling.push_back((Instant::now() + SETTLING, std::mem::take(&mut self.bytes)));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.ledger.lock().promised -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn reading(room: u64, disk_free: u64) -> Reading {
        Reading { limit: 1000, room, owed: 2, unit: 10, disk_free, disk_reserve: 5 }
    }

    #[tokio::test]
    async fn promises_count_until_they_are_dropped_and_waiters_go_first() {
        let admission = Admission::new(reading(32 + 2 * 7, 5), 7, Duration::ZERO);
        let [first, second] = [(); 2].map(|()| admission.try_admit().unwrap());
        second.spend();
        let mut waiter = Box::pin(admission.admit(Duration::from_secs(3600)));
        assert!((&mut waiter).now_or_never().is_none());
        drop(first);
        assert!(admission.try_admit().is_none());
        admission.update(reading(32 + 2 * 7, 5));
        let _third = waiter.await.unwrap();
        let refusal = admission.admit(Duration::ZERO).await.err().unwrap();
        assert_eq!((refusal.kind, admission.queued()), (ErrorKind::TooMany, 0));
    }

    #[tokio::test]
    async fn a_full_disk_is_named() {
        let refusal = Admission::new(reading(1000, 4), 7, Duration::ZERO).admit_in_time().await.err().unwrap();
        assert!(refusal.message.contains("its disk"), "{refusal}");
    }
}
