//! The lifecycle of sandboxes on one host.
//!
//! - A `Machine` is a hypervisor process with its network slot and files; the `Pool` makes them ahead.
//! - A `Run` is a guest running on a machine, with the `Chain`s of layers that it captures snapshots onto.
//! - A `Sandbox` is the task that owns a catalog record and, while it runs, a `Run`. It takes requests from a queue.
//! - [`Node`] routes requests to those tasks.
//!
//! Each of them releases what it holds when it is dropped.

mod access;
mod agent;
mod blobs;
mod build;
mod capture;
mod chain;
mod cluster;
mod collector;
mod convert;
mod density;
mod error;
mod home;
mod link;
mod machine;
mod metrics;
mod names;
mod origin;
mod pages;
mod phases;
mod pool;
mod publisher;
mod pull;
mod push;
mod recovery;
mod restraint;
mod run;
mod sandbox;
mod services;
mod snapshot;
mod storage;
mod tasks;
mod trace;
mod turns;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use aenv_api::template::{NewTemplate, PullEvent};
use aenv_catalog::{Build, Catalog, OnTimeout, Options, Reference, Sandbox as Record};
use futures::future::join_all;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

pub use crate::{
    access::Entrance,
    build::{BuildLimits, LARGEST_UPLOAD, Uploads},
    cluster::{Membership, Room},
    density::Limits,
    error::{Error, ErrorKind, Result},
    home::Home,
    link::{Link, UntilCut},
    origin::{Cold, Source as Origin},
    phases::Phases,
    pull::Source,
    sandbox::Connect,
    services::{Config, MODULES_SIZE},
    turns::Turns,
};
use crate::{density::Ticket, run::Supply, services::Services, tasks::Tasks};

/// A request for a new sandbox.
pub struct Create {
    pub source: Origin,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub timeout: Duration,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
    pub options: Options,
}

/// Every operation, once begun, runs to its end even if its caller goes away.
#[derive(Clone)]
pub struct Node {
    services: Arc<Services>,
    tasks: Tasks,
    builds: Arc<build::Builds>,
    /// Has a token for each pull, and each create that has no sandbox yet.
    accepted: TaskTracker,
}

impl Node {
    /// Opens a home, and takes over the sandboxes that an earlier server left running in it.
    pub async fn open(home: Home, config: Config) -> anyhow::Result<Self> {
        let (build_limits, stopping) = (config.build_limits, config.stopping);
        let (services, candidates) = Services::open(home, config).await?;
        let tasks = Tasks::new(services.clone());
        for (record, run) in recovery::recover(&services).await? {
            tasks.adopt(record, run);
        }
        tokio::spawn(collector::run(services.clone(), candidates));
        tokio::spawn(pool::expire(services.clone()));
        tokio::spawn(machine::end_those_without_disks(services.clone()));
        if !stopping {
            tokio::spawn(publisher::run(services.clone()));
            tokio::spawn(storage::collect_periodically(services.clone()));
        }
        let builds = build::Builds::open(services.clone(), build_limits).await;
        let node = Self { services, tasks, builds, accepted: TaskTracker::new() };
        tokio::spawn(node.clone().expire_paused());
        node.take_part(stopping);
        if !stopping {
            tokio::spawn(density::govern(node.clone()));
        }
        Ok(node)
    }

    /// Finishes the requests under way. Running sandboxes carry on, for the next server to take over; if there are
    /// none, nothing is left on the host. Returns how many there are.
    pub async fn close(self) -> anyhow::Result<usize> {
        self.services.closing.cancel();
        let left_running = self.tasks.finished().await;
        self.services.close(left_running == 0).await?;
        Ok(left_running)
    }

    pub fn catalog(&self) -> &Catalog {
        &self.services.catalog
    }

    pub fn home(&self) -> &Home {
        &self.services.home
    }

    pub fn running(&self) -> Vec<String> {
        self.tasks.running()
    }

    /// How many sandboxes have ended here since the server started, by the code of the cause.
    pub fn endings(&self) -> BTreeMap<&'static str, u64> {
        self.services.endings.lock().clone()
    }

    pub fn queued_starts(&self) -> usize {
        self.services.admission.queued()
    }

    /// Makes a template of an image, reporting progress to `events`.
    pub async fn pull(&self, source: Source, template: NewTemplate, events: mpsc::Sender<PullEvent>) -> Result<Build> {
        let services = self.services.clone();
        self.services
            .detach(self.accepted.track_future(async move { pull::pull(&services, source, template, events).await }))
            .await
    }

    /// Deletes a template or a snapshot. Sandboxes that came from it are unaffected.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        let (services, name) = (self.services.clone(), name.to_owned());
        let delete = async move {
            let released = services.catalog.delete_builds(Reference::parse(&name)).await?;
            let found = !released.builds.is_empty();
            services.release(released);
            found.then_some(()).ok_or_else(|| Error::no_template(&name))
        };
        self.services.jobs.spawn(delete).await?
    }

    /// Deletes the snapshots that have a name, or the one with an ID. A template of the same name keeps its own builds.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        let services = self.services.clone();
        let name = name.to_owned();
        let delete = async move {
            let released = services.catalog.delete_snapshots(Reference::parse(&name)).await?;
            let found = !released.builds.is_empty();
            services.release(released);
            if found {
                return Ok(());
            }
            let advice = "see `aenv snapshot list`, or use `aenv template delete` for a template";
            Err(Error::new(ErrorKind::NotFound, format!("snapshot '{name}' was not found; {advice}")))
        };
        self.services.jobs.spawn(delete).await?
    }

    pub async fn create(&self, request: Create, phases: Phases) -> Result<Record> {
        let _accepted = self.accepted.token();
        names::check_environment(&request.env)?;
        names::check_metadata(&request.metadata)?;
        sandbox::options::check(&request.options)?;
        let origin = origin::resolve(&self.services, &request).await?;
        phases.mark("catalog");
        let ticket = self.services.admit().await?;
        phases.mark("queue");
        let (record, snapshot) = (sandbox::new_record(&origin, &request, self.catalog().node()), origin.snapshot);
        self.tasks.start(record, snapshot, Supply::Pooled, request.timeout, phases, ticket).await
    }

    /// Resumes a sandbox if it is paused, and says whether it was.
    pub async fn connect(&self, id: &str, request: Connect, phases: Phases) -> Result<(Record, bool)> {
        let ticket = self.admit_if_paused(id, |_| true).await?;
        let connected = self.tasks.ask(id, |sandbox| Box::pin(sandbox.connect(request, phases))).await;
        ticket.filter(|_| matches!(connected, Ok((_, true)))).into_iter().for_each(Ticket::spend);
        connected
    }

    pub async fn set_timeout(&self, id: &str, timeout: Duration) -> Result<()> {
        self.tasks.ask(id, move |sandbox| Box::pin(sandbox.set_timeout(timeout))).await
    }

    /// Saves a sandbox and stops it. Success means that its data is safe on this host's disk.
    pub async fn pause(&self, id: &str, memory: bool, phases: Phases) -> Result<()> {
        self.tasks.ask(id, move |sandbox| Box::pin(sandbox.pause(memory, phases))).await
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.tasks.insist(id, |sandbox| Box::pin(sandbox.delete())).await
    }

    /// Starts a sandbox that has failed from its last snapshot, under the same ID and token.
    pub async fn restore(&self, id: &str, timeout: Duration, phases: Phases) -> Result<Record> {
        let ticket = self.services.admit().await?;
        self.tasks
            .insist(id, move |sandbox| Box::pin(sandbox.restore(timeout, phases)))
            .await
            .inspect(|_| ticket.spend())
    }

    /// Saves a sandbox for others to start from, and leaves it as it is.
    pub async fn snapshot(&self, id: &str, name: Option<&str>, memory: bool, phases: Phases) -> Result<Build> {
        let name = name.map(names::template).transpose()?;
        self.tasks.ask(id, move |sandbox| Box::pin(sandbox.publish(name, memory, phases))).await
    }

    /// Starts `count` copies of a sandbox as it is now. Each succeeds or fails by itself.
    ///
    /// Given `kept`, at most that many start here, and only if there is room now. The others are left moving.
    pub async fn fork(
        &self,
        id: &str,
        count: u32,
        kept: Option<u32>,
        timeout: Duration,
        phases: Phases,
    ) -> Result<Vec<Result<Record>>> {
        let (node, shown) = (self.clone(), phases.clone());
        let children = self.tasks.ask(id, move |sandbox| {
            Box::pin(async move {
                let (parent, snapshot) = (sandbox.record().clone(), sandbox.snapshot(true, &phases).await?);
                let start = |index| {
                    let (node, record, snapshot) = (node.clone(), sandbox::child_record(&parent), snapshot.clone());
                    tokio::spawn(async move {
                        let ticket = match kept {
                            Some(kept) => (index < kept).then(|| node.services.admission.try_admit()).flatten(),
                            None => Some(node.services.admit().await?),
                        };
                        let Some(ticket) = ticket else { return node.offer(record, &snapshot, timeout).await };
                        node.tasks.start(record, snapshot, Supply::Fresh, timeout, Phases::start(), ticket).await
                    })
                };
                Ok((0..count).map(start).collect::<Vec<_>>())
            })
        });
        let children = join_all(children.await?).await;
        shown.mark("children");
        Ok(children.into_iter().map(|child| child?).collect())
    }

    /// Puts a sandbox back to a snapshot, under the same ID and token. If that fails, it stays as it was.
    pub async fn rollback(&self, id: &str, snapshot: &str, phases: Phases) -> Result<Record> {
        let (_, snapshot) = self.services.find_build(snapshot).await?;
        let _ticket = self.admit_if_paused(id, |_| true).await?;
        self.tasks.ask(id, |sandbox| Box::pin(sandbox.rollback(snapshot, phases))).await
    }

    /// The way into a sandbox. Waits for a change of state under way, and wakes one that resumes on traffic.
    pub async fn link(&self, id: &str) -> Result<Link> {
        let entrance = self.entrance(id, |_| true).await?;
        entrance.map(|entrance| entrance.link).ok_or_else(|| Error::no_sandbox(id, None))
    }
}
