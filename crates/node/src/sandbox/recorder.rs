//! Keeping a sandbox's record: its commands and kills from the agent, and its refusals and use from the host.
//!
//! The agent is asked only around traffic to it, so a guest that is left alone is never woken. What is read waits here
//! for a while, and a sandbox that lives for less than that costs the catalog one write.

use std::{sync::Arc, time::Duration};

use aenv_api::activity::{Activity, JOURNAL_PATH, Journal, MemoryKill};
use aenv_catalog::{Catalog, News};
use aenv_net::Observer;
use jiff::Timestamp;
use rustix::process::Pid;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{capacity::Withheld, error::Result, machine::Link, run::Run};

/// A burst of commands costs the guest one request in this time.
const READ_AFTER: Duration = Duration::from_secs(1);
/// How often the record is read while a client follows a command.
const DURING_COMMANDS: Duration = Duration::from_secs(60);
/// How long what has been read waits for more.
const STORE_AFTER: Duration = Duration::from_secs(10);
/// The longest that a stuck guest holds up its own pause or end.
const PATIENCE: Duration = Duration::from_secs(2);
/// A full journal in which every byte is escaped is shorter than this.
const LONGEST_JOURNAL: usize = 4 << 20;

pub struct Recorder {
    unstored: Arc<Unstored>,
    /// While the sandbox has a guest.
    present: Option<(Reader, AbortOnDropHandle<()>)>,
}

/// What the catalog does not have yet.
struct Unstored {
    catalog: Catalog,
    sandbox_id: String,
    /// One for each hypervisor, oldest first.
    news: Mutex<Vec<News>>,
}

/// Reads one hypervisor and its guest.
#[derive(Clone)]
pub struct Reader(Arc<Source>);

struct Source {
    unstored: Arc<Unstored>,
    link: Link,
    token: String,
    withheld: Arc<Withheld>,
    observer: Option<Observer>,
    machine: String,
    hypervisor: Pid,
    /// How far the journal has been read. It is locked during a reading.
    position: Mutex<u64>,
}

impl Recorder {
    pub fn new(catalog: Catalog, sandbox_id: String) -> Self {
        Self { unstored: Arc::new(Unstored { catalog, sandbox_id, news: Mutex::default() }), present: None }
    }

    /// Follows a run, in place of any other.
    pub fn attach(&mut self, run: &mut Run, token: &str) -> Reader {
        let reader = Reader(Arc::new(Source {
            unstored: self.unstored.clone(),
            link: run.link().clone(),
            token: token.to_owned(),
            withheld: run.withheld().clone(),
            observer: run.slot().ok().map(|slot| slot.observer()),
            machine: run.machine().resources().name().to_owned(),
            hypervisor: run.machine().vm().process().id(),
            position: Mutex::new(0),
        }));
        self.watch(reader.clone());
        reader
    }

    pub fn detach(&mut self) {
        self.present = None;
    }

    /// Reads all there is of a guest that is about to be stopped or replaced.
    pub async fn read_last(&mut self) {
        if let Some(source) = self.interrupt_watch() {
            let journal = source.ask_agent().await;
            source.note(journal, true).await;
        }
    }

    /// Like [`Self::read_last`], for a guest that is gone or must not be waited for.
    pub async fn read_host(&mut self) {
        if let Some(source) = self.interrupt_watch() {
            source.note(None, true).await;
        }
    }

    /// Reads the hypervisor's own counts, before a shrink replaces it.
    pub async fn read_counters(&mut self) {
        if let Some(source) = self.interrupt_watch() {
            source.note(None, false).await;
        }
    }

    /// A failure is only logged, since no record is worth failing a pause or a delete for.
    pub fn store(&self) -> impl Future<Output = ()> + Send + use<> {
        let unstored = self.unstored.clone();
        async move { unstored.store().await }
    }

    /// Starts the watch anew, so that nothing it was waiting for holds up the caller.
    fn interrupt_watch(&mut self) -> Option<Arc<Source>> {
        let (reader, _aborted) = self.present.take()?;
        self.watch(reader.clone());
        Some(reader.0)
    }

    fn watch(&mut self, reader: Reader) {
        let watch = tokio::spawn(reader.0.clone().watch());
        self.present = Some((reader, AbortOnDropHandle::new(watch)));
    }
}

impl Reader {
    /// The whole record, as of now if the guest answers.
    pub async fn activity(&self) -> Result<Activity> {
        let Source { unstored, .. } = &*self.0;
        self.0.note(self.0.ask_agent().await, false).await;
        let news = unstored.news.lock().await.clone();
        Ok(unstored.catalog.activity(&unstored.sandbox_id, news).await?)
    }
}

impl Source {
    async fn watch(self: Arc<Self>) {
        loop {
            if self.link.has_open_replies() {
                let _ = timeout(DURING_COMMANDS, self.link.stirred()).await;
            } else {
                self.link.stirred().await;
            }
            let store_at = Instant::now() + STORE_AFTER;
            loop {
                sleep(READ_AFTER).await;
                // Boxed, so that the task of an idle sandbox stays small.
                Box::pin(async { self.note(self.ask_agent().await, false).await }).await;
                if Instant::now() >= store_at || timeout_at(store_at, self.link.stirred()).await.is_err() {
                    break;
                }
            }
            Box::pin(self.unstored.store()).await;
        }
    }

    /// What the journal has gained. Of an agent that is too old to have one, that is the commands that were sent to it.
    async fn ask_agent(&self) -> Option<Journal> {
        if self.withheld.is_parked() {
            return None;
        }
        let ask = async {
            let after = *self.position.lock().await;
            let asked_at = Timestamp::now();
            let reply = self.link.fetch(&format!("{JOURNAL_PATH}?after={after}"), &self.token, LONGEST_JOURNAL).await?;
            if reply.status() == http::StatusCode::NOT_FOUND {
                let mut journal = Journal::default();
                journal.commands = self.link.take_unconfirmed();
                return Some(journal);
            }
            let journal: Journal = serde_json::from_slice(reply.body()).ok().filter(|_| reply.status().is_success())?;
            self.link.confirm(asked_at, &journal.commands);
            Some(journal)
        };
        timeout(PATIENCE, ask).await.ok()?
    }

    /// If this `is_last`, the commands that the agent never confirmed are noted as they were sent.
    async fn note(&self, journal: Option<Journal>, is_last: bool) {
        let mut lists = Activity::default();
        let mut news = News::default();
        news.hypervisor = format!("{} {}", self.machine, self.hypervisor.as_raw_nonzero());
        news.slot = self.machine.clone();
        let usage = &mut news.activity.usage;
        usage.cpu_ms = aenv_vm::Usage::of(self.hypervisor).cpu.as_millis() as u64;
        if let Some(observer) = &self.observer
            && let Ok(traffic) = observer.traffic().await
        {
            (usage.sent_bytes, usage.received_bytes) = (traffic.sent_bytes, traffic.received_bytes);
            lists.refusals = traffic.refusals;
        }
        let position = journal.as_ref().map_or(0, |journal| journal.position);
        if let Some(journal) = journal {
            usage.memory_bytes = Some(journal.memory_bytes).filter(|bytes| *bytes > 0);
            usage.disk_bytes = Some(journal.disk_bytes).filter(|bytes| *bytes > 0);
            lists.commands.extend(journal.commands.into_iter().map(|command| command.bounded()));
            let bounded = |kill: &MemoryKill| MemoryKill::new(kill.time, kill.pid, &kill.name, kill.bytes);
            lists.memory_kills.extend(journal.memory_kills.iter().map(bounded));
            lists.is_truncated = journal.is_truncated;
        }
        if is_last {
            lists.commands.extend(self.link.take_unconfirmed());
        }
        news.activity.merge_lists(lists);
        self.unstored.add(news).await;
        // Only now, since a reading can be cut short at any wait.
        let mut read = self.position.lock().await;
        *read = position.max(*read);
    }
}

impl Unstored {
    async fn add(&self, news: News) {
        let mut all = self.news.lock().await;
        let Some(last) = all.last_mut().filter(|last| last.hypervisor == news.hypervisor) else {
            return all.push(news);
        };
        let (usage, later) = (&mut last.activity.usage, news.activity.usage);
        // A hypervisor that has ended reads as zero.
        usage.cpu_ms = usage.cpu_ms.max(later.cpu_ms);
        usage.sent_bytes = usage.sent_bytes.max(later.sent_bytes);
        usage.received_bytes = usage.received_bytes.max(later.received_bytes);
        usage.memory_bytes = later.memory_bytes.or(usage.memory_bytes);
        usage.disk_bytes = later.disk_bytes.or(usage.disk_bytes);
        last.activity.merge_lists(news.activity);
    }

    async fn store(&self) {
        let mut news = self.news.lock().await;
        if news.is_empty() {
            return;
        }
        match self.catalog.add_activity(&self.sandbox_id, &news).await {
            Ok(()) => *news = Vec::new(),
            Err(error) => tracing::warn!(sandbox = self.sandbox_id, "cannot add to its record: {error}"),
        }
    }
}
