//! A build's log, which reaches the catalog in batches, or else goes straight to a client.

use std::{collections::VecDeque, time::Duration};

use aenv_api::{
    build::{Level, LogEntry, Reason, Status},
    compose::ComposeEvent,
};
use aenv_catalog::Catalog;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use uuid::Uuid;

const INTERVAL: Duration = Duration::from_millis(250);
/// How much of its commands' output a log keeps.
const MOST_LINES: usize = 20_000;
const MOST_BYTES: usize = 4 << 20;
/// How many of a step's last lines the reason for its failure repeats.
const TAIL: usize = 10;

pub struct Log {
    job: Uuid,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stored: usize,
    pending: Vec<LogEntry>,
    /// The lines and bytes of output so far.
    output: (usize, usize),
    /// The current step as clients number it, and its title.
    step: Option<(String, String)>,
    tail: VecDeque<String>,
    /// Gets the lines of a build that is no job, each after the text that is with it.
    listener: Option<(mpsc::Sender<ComposeEvent>, String)>,
}

impl State {
    fn push(&mut self, level: Level, message: &str) {
        if let Some((listener, prefix)) = &self.listener {
            // A client that is slow or gone misses some lines, and holds nothing up.
            let _ = listener.try_send(ComposeEvent::Log { message: format!("{prefix}{message}") });
            return;
        }
        let step = self.step.as_ref().map_or("base", |(step, _)| step).to_owned();
        self.pending.push(LogEntry { timestamp: Timestamp::now(), level, message: message.to_owned(), step });
    }

    fn headline(&self, cause: &str) -> String {
        self.step.as_ref().map_or(cause.to_owned(), |(_, title)| format!("{title}: {cause}"))
    }

    fn is_full(&self) -> bool {
        self.output.0 >= MOST_LINES || self.output.1 >= MOST_BYTES
    }
}

impl Log {
    pub fn new(job: Uuid) -> Self {
        Self { job, state: Mutex::default() }
    }

    /// One that is never stored. Services are built side by side, so their lines begin with their names.
    pub fn live(listener: mpsc::Sender<ComposeEvent>, service: Option<&str>) -> Self {
        let prefix = service.map(|service| format!("{service}: ")).unwrap_or_default();
        Self { job: Uuid::nil(), state: Mutex::new(State { listener: Some((listener, prefix)), ..State::default() }) }
    }

    pub fn begin(&self, step: &str, title: &str) {
        let mut state = self.state.lock();
        state.step = Some((step.to_owned(), title.to_owned()));
        state.tail.clear();
        state.push(Level::Info, title);
    }

    pub fn say(&self, level: Level, message: &str) {
        self.state.lock().push(level, message);
    }

    /// Adds a line that a command wrote.
    pub fn output(&self, line: &str) {
        let mut state = self.state.lock();
        if state.tail.len() == TAIL {
            state.tail.pop_front();
        }
        state.tail.push_back(line.to_owned());
        if !state.is_full() {
            state.output = (state.output.0 + 1, state.output.1 + line.len());
            state.push(Level::Info, line);
            if state.is_full() {
                state.push(Level::Warn, "The log is full, so further output of commands is left out");
            }
        }
    }

    /// A failure's cause, with the current step and the end of its output.
    pub fn blame(&self, cause: &str) -> String {
        let state = self.state.lock();
        let mut message = state.headline(cause);
        message.extend(state.tail.iter().flat_map(|line| ["\n  ", line]));
        message
    }

    /// Blames the current step, in the log too.
    pub fn fail(&self, cause: &str) -> Reason {
        let message = self.blame(cause);
        let mut state = self.state.lock();
        let headline = state.headline(cause);
        state.push(Level::Error, &headline.replace('\n', " "));
        Reason { message, step: state.step.clone().map(|(step, _)| step) }
    }

    /// Writes what is pending. After a failure it stays so.
    pub async fn store(&self, catalog: &Catalog) -> aenv_catalog::Result<()> {
        let (stored, pending) = {
            let state = self.state.lock();
            (state.stored, state.pending.clone())
        };
        if !pending.is_empty() {
            catalog.append_log(self.job, stored, &pending).await?;
            let mut state = self.state.lock();
            state.stored += pending.len();
            state.pending.drain(..pending.len());
        }
        Ok(())
    }

    /// Keeps the catalog up to date until `work` is done. Gives it up if the job is deleted or cancelled.
    pub async fn store_during<T>(&self, catalog: &Catalog, work: impl Future<Output = T>) -> Option<T> {
        let done = tokio_util::sync::CancellationToken::new();
        let work = async {
            let result = done.run_until_cancelled(work).await;
            done.cancel();
            result
        };
        // A write is never dropped half way, since it would be unknown whether it happened.
        let storing = async {
            while done.run_until_cancelled(tokio::time::sleep(INTERVAL)).await.is_some() {
                if let Err(error) = self.store(catalog).await {
                    tracing::warn!(build = %self.job, "cannot store its log: {error}");
                }
                let job = catalog.job(self.job).await;
                if job.is_ok_and(|job| job.is_none_or(|job| job.status == Status::Error)) {
                    done.cancel();
                }
            }
        };
        tokio::join!(work, storing).0
    }
}
