//! Which starts may go ahead. The others wait, each team's in order of arrival and the teams in turn, and are refused at a deadline.
//!
//! No guest starts without a [`Ticket`], since the function that starts one demands it.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::team::Team;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    fair_queue::FairQueue,
    gauge::{Level, Reading},
    limits::MIB,
};
use crate::error::{Error, ErrorKind, Result};

/// For each team.
const LONGEST_QUEUE: usize = 1024;
/// How long after its start a guest is sure to be in a reading.
const SETTLING: Duration = Duration::from_secs(2);

pub struct Admission {
    ledger: Arc<Mutex<Ledger>>,
    /// What a guest takes in its first seconds.
    start_cost: u64,
    /// How long a client's start waits for room.
    patience: Duration,
    /// How many starts wait, of each team and of none.
    waiting: Mutex<HashMap<Option<Team>, usize>>,
    front: FairQueue,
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
            waiting: Mutex::default(),
            front: FairQueue::new(1),
            measured: Notify::new(),
        }
    }

    pub fn reading(&self) -> Reading {
        self.ledger.lock().reading
    }

    pub fn queued(&self) -> usize {
        self.waiting.lock().values().sum()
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

    /// Waits for room for a client's start, for what is left of its patience once it has `waited` for something else.
    pub async fn admit_for(&self, team: &Team, waited: Duration) -> Result<Ticket> {
        self.queue(Some(team), self.patience.saturating_sub(waited)).await
    }

    /// Waits for room for a guest of the node's own, such as one that builds.
    pub async fn admit(&self, patience: Duration) -> Result<Ticket> {
        self.queue(None, patience).await
    }

    async fn queue(&self, team: Option<&Team>, patience: Duration) -> Result<Ticket> {
        if let Some(ticket) = self.try_admit() {
            return Ok(ticket);
        }
        let _place = Place::take(self, team.cloned()).ok_or_else(|| self.refusal())?;
        let wait = async {
            let _front = self.front.enter(team).await;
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

/// Counts one start as waiting.
struct Place<'a> {
    admission: &'a Admission,
    team: Option<Team>,
}

impl<'a> Place<'a> {
    fn take(admission: &'a Admission, team: Option<Team>) -> Option<Self> {
        let mut waiting = admission.waiting.lock();
        let count = waiting.entry(team.clone()).or_default();
        if *count == LONGEST_QUEUE {
            return None;
        }
        *count += 1;
        Some(Self { admission, team })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        *self.admission.waiting.lock().entry(self.team.take()).or_default() -= 1;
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
    async fn a_team_that_has_filled_its_queue_keeps_no_other_out() {
        let admission = Admission::new(reading(32, 5), 7, Duration::from_secs(3600));
        let [busy, quiet] = ["busy", "quiet"].map(|name| name.parse::<Team>().unwrap());
        let wait = |team| Box::pin(admission.admit_for(team, Duration::ZERO));
        let mut waiters = Vec::from_iter(std::iter::repeat_n(&busy, LONGEST_QUEUE).chain([&quiet]).map(wait));
        for waiter in &mut waiters {
            assert!(tokio::task::unconstrained(waiter).now_or_never().is_none());
        }
        assert_eq!(wait(&busy).await.err().unwrap().kind, ErrorKind::TooMany);

        // One of the busy team's starts is at the front and one is next in line. The quiet team's comes third.
        admission.update(reading(32 + 3 * 7, 5));
        let _ahead = [waiters.remove(0).await.unwrap(), waiters.remove(0).await.unwrap()];
        assert!(waiters.remove(0).now_or_never().is_none());
        waiters.pop().unwrap().await.unwrap();
    }

    #[tokio::test]
    async fn a_full_disk_is_named() {
        let refusal = Admission::new(reading(1000, 4), 7, Duration::ZERO).admit(Duration::ZERO).await.err().unwrap();
        assert!(refusal.message.contains("its disk"), "{refusal}");
    }
}
