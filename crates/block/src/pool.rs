//! Threads for the requests that wait for the network.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::ExportId;

/// Each holds at most one request's bytes.
const THREADS: usize = 128;
/// So that an export whose source has stalled leaves threads for the others.
const THREADS_PER_EXPORT: usize = 16;

pub type Job = Box<dyn FnOnce() + Send>;

/// Starts threads as they are needed. The kernel's limits on outstanding requests bound the queue.
#[derive(Default)]
pub struct Pool(Mutex<State>);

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
}

impl Pool {
    pub fn run(self: &Arc<Self>, export: ExportId, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock();
        state.waiting.push_back((export, Box::new(job)));
        if state.threads == THREADS || !state.has_room(export) {
            return;
        }
        state.threads += 1;
        drop(state);
        let pool = self.clone();
        if std::thread::Builder::new().name("remote".into()).spawn(move || pool.work()).is_err() {
            // Holding up the caller is better than never answering.
            self.work();
        }
    }

    fn work(&self) {
        let mut state = self.0.lock();
        while let Some(index) = state.waiting.iter().position(|(export, _)| state.has_room(*export))
            && let Some((export, job)) = state.waiting.remove(index)
        {
            *state.running.entry(export).or_default() += 1;
            drop(state);
            job();
            state = self.0.lock();
            state.running.entry(export).and_modify(|running| *running -= 1);
            state.running.retain(|_, running| *running > 0);
        }
        state.threads -= 1;
    }
}
