//! Work that no request waits for: jobs, which end by themselves, and loops, which last as long as the node.
//!
//! Closing the node waits for the jobs. A loop that panics is started again, and until then the node is not ready.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::error::{Error, Result};

/// Long enough that a loop which dies again at once is down whenever anyone looks, and does not flood the log.
const RESTART_AFTER: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 5000 });

#[derive(Clone, Default)]
pub struct Background {
    jobs: TaskTracker,
    closing: CancellationToken,
    dead_loops: Arc<Mutex<BTreeSet<&'static str>>>,
}

impl Background {
    /// Starts a job that runs to its end.
    pub fn spawn<T: Send + 'static>(&self, job: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.jobs.spawn(job)
    }

    /// Starts a job that is given up if the node closes.
    pub fn spawn_until_closing<T: Send + 'static>(
        &self,
        job: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        self.jobs.spawn(self.closing.clone().run_until_cancelled_owned(job))
    }

    /// Runs work that goes on if its caller leaves, and is given up if the node closes.
    pub async fn detach<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.spawn_until_closing(work).await?.ok_or_else(Error::closing)?
    }

    /// Counts one round of a loop as a job.
    pub async fn track<T>(&self, round: impl Future<Output = T>) -> T {
        self.jobs.track_future(round).await
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// Runs a loop until the node closes.
    pub fn supervise<F>(&self, name: &'static str, start: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let closing = self.closing.clone();
        self.supervise_to_its_end(name, move || closing.clone().run_until_cancelled_owned(start()));
    }

    /// Runs a loop that is still needed while the node closes, and that its owner tells when to end.
    pub fn supervise_to_its_end<F>(&self, name: &'static str, start: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let dead_loops = self.dead_loops.clone();
        tokio::spawn(async move {
            loop {
                let running = tokio::spawn(start());
                match running.await {
                    Err(failure) if failure.is_panic() => {
                        tracing::error!("the {name} loop died, and will be started again: {failure}");
                    }
                    _ => return,
                }
                dead_loops.lock().insert(name);
                tokio::time::sleep(RESTART_AFTER).await;
                dead_loops.lock().remove(name);
            }
        });
    }

    /// Fails while a loop is dead.
    pub fn check(&self) -> Result<()> {
        match self.dead_loops.lock().first() {
            Some(name) => Err(Error::unavailable(format!("the {name} loop has died; see the server's log"))),
            None => Ok(()),
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    /// Returns once the node has begun to close.
    pub async fn closing(&self) {
        self.closing.cancelled().await;
    }

    /// Waits for `work`, and fails instead if the node closes first.
    pub async fn unless_closing<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.closing.run_until_cancelled(work).await.ok_or_else(Error::closing)
    }

    pub fn start_closing(&self) {
        self.closing.cancel();
    }

    pub async fn wait_for_jobs(&self) {
        self.jobs.close();
        self.jobs.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn a_loop_that_panics_shows_until_it_has_been_started_again() {
        let background = Background::default();
        let starts = Arc::new(AtomicU32::new(0));
        let counted = starts.clone();
        background.supervise("gauge", move || {
            let is_first = counted.fetch_add(1, Relaxed) == 0;
            async move {
                assert!(!is_first, "the first run fails");
                std::future::pending().await
            }
        });
        while background.check().is_ok() {
            tokio::task::yield_now().await;
        }
        assert!(background.check().unwrap_err().message.contains("the gauge loop"));
        while starts.load(Relaxed) < 2 {
            tokio::task::yield_now().await;
        }
        assert!(background.check().is_ok());

        background.start_closing();
        tokio::time::sleep(RESTART_AFTER * 2).await;
        assert!(background.check().is_ok());
        assert_eq!(starts.load(Relaxed), 2);
    }
}
