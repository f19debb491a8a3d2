//! Threads for the requests that wait for a disk or the network.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::ExportId;

/// Each holds at most one request's bytes.
const THREADS: usize = 128;
/// So that an export whose source has stalled leaves threads for the others.
const THREADS_PER_EXPORT: usize = 16;
/// Starting a thread costs about as much as a read of a fast disk, so one that has no work stays for this long.
const LINGER: Duration = Duration::from_secs(2);

pub type Job = Box<dyn FnOnce() + Send>;

/// Apart, so that no read of this host's disk queues behind a store that has stalled.
#[derive(Default)]
pub struct Pools {
    pub local: Arc<Pool>,
    pub remote: Arc<Pool>,
}

/// Starts threads as they are needed. The kernel's limits on outstanding requests bound the queue.
#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(ExportId, Job)>,
    running: HashMap<ExportId, usize>,
    threads: usize,
}

impl State {
    fn has_room(&self, export: ExportId) -> bool {
        self.running.get(&export).is_none_or(|running| *running < THREADS_PER_EXPORT)
    }

    fn start_next(&mut self) -> Option<(ExportId, Job)> {
        let index = self.waiting.iter().position(|(export, _)| self.has_room(*export))?;
        let (export, job) = self.waiting.remove(index)?;
        *self.running.entry(export).or_default() += 1;
        Some((export, job))
    }

    fn finish(&mut self, export: ExportId) {
        self.running.entry(export).and_modify(|running| *running -= 1);
        self.running.retain(|_, running| *running > 0);
    }
}

impl Pool {
    pub fn run(self: &Arc<Self>, export: ExportId, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.waiting.push_back((export, Box::new(job)));
        if !state.has_room(export) || self.has_work.notify_one() || state.threads == THREADS {
            return;
        }
        state.threads += 1;
        drop(state);
        let pool = self.clone();
        if std::thread::Builder::new().name("pool".into()).spawn(move || pool.work(LINGER)).is_err() {
            // Holding up the caller is better than never answering.
            self.work(Duration::ZERO);
        }
    }

    fn work(&self, linger: Duration) {
        let mut state = self.state.lock();
        let mut may_wait = true;
        loop {
            if let Some((export, job)) = state.start_next() {
                MutexGuard::unlocked(&mut state, job);
                state.finish(export);
                may_wait = true;
            } else if may_wait {
                may_wait = !self.has_work.wait_for(&mut state, linger).timed_out();
            } else {
                break;
            }
        }
        state.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn jobs_run_side_by_side_on_new_and_on_idle_threads() {
        let pool = Arc::new(Pool::default());
        for count in [4, 8, THREADS_PER_EXPORT] {
            let all_running = Arc::new(Barrier::new(count));
            let (sender, finished) = mpsc::channel();
            for _ in 0..count {
                let all_running = all_running.clone();
                let sender = sender.clone();
                pool.run(1, move || sender.send(all_running.wait()).unwrap());
            }
            for _ in 0..count {
                finished.recv_timeout(Duration::from_secs(60)).unwrap();
            }
        }
    }
}
