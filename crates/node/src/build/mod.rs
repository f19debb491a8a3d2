//! Template builds.
//!
//! A build is a job in the catalog and, while it runs, a task here. Each `stage` of its `plan` turns steps into
//! `action`s, which run in a `guest` unless the cache has the disk that they would make. The last disk is booted afresh
//! and, after its `startup`, saved with its memory.

mod accounts;
mod action;
mod copy;
mod guest;
mod log;
mod pattern;
mod plan;
mod rewrite;
mod stage;
pub mod startup;
mod uploads;

use std::{
    num::{NonZeroU16, NonZeroU32},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use aenv_api::{
    build::{Level, NewBuild, Plan, Reason, Status},
    template::DEFAULT_TAG,
};
use aenv_catalog::{Job, Snapshot};
use aenv_store::{Manifest, manifest::Startup};
use aenv_vm::Shape;
use futures::FutureExt;
use jiff::Timestamp;
use tokio::sync::Semaphore;
use uuid::Uuid;

pub use self::uploads::{LARGEST_UPLOAD, Uploads};
use self::{log::Log, stage::Stages};
use crate::{
    Error, ErrorKind, Node, Result, names,
    pool::{Pool, Stock},
    pull::{DEFAULT_CPUS, DEFAULT_MEMORY_MIB},
    services::Services,
    snapshot::Pinned,
};

/// How long cached steps, uploads and builds without a tag are kept once nothing uses them.
const RETENTION: Duration = Duration::from_secs(24 * 3600);
/// How long a client has between announcing a build and starting it.
const START_WITHIN: Duration = Duration::from_secs(2 * 3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// How many builds may be running or queued, for each that may run.
const QUEUE_FACTOR: usize = 32;
const MOST_TAGS: usize = 100;
const INTERRUPTED: &str = "the server stopped during the build; build it again, and finished steps come from the cache";

/// The operator's bounds on builds.
#[derive(Debug, Clone, Copy)]
pub struct BuildLimits {
    concurrency: usize,
    timeout: Duration,
}

impl BuildLimits {
    /// Takes how many builds run at once, and for how many seconds each.
    pub fn new(concurrency: Option<NonZeroU16>, timeout: Option<NonZeroU32>) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            concurrency: concurrency.map_or((cpus / 2).max(2), |count| count.get().into()),
            timeout: Duration::from_secs(timeout.map_or(3600, |seconds| seconds.get().into())),
        }
    }
}

impl Default for BuildLimits {
    fn default() -> Self {
        Self::new(None, None)
    }
}

/// What a node's builds share.
pub struct Builds {
    services: Arc<Services>,
    limits: BuildLimits,
    turns: Semaphore,
    uploads: Uploads,
}

impl Builds {
    /// Ends the builds that an earlier server left unfinished, and starts clearing away what has expired.
    pub async fn open(services: Arc<Services>, limits: BuildLimits) -> Arc<Self> {
        let shared = services.tenure.secret().map(|secret| (services.store.clone(), secret));
        let uploads = Uploads::open(services.home.root().join("uploads"), shared);
        if let Err(error) = services.catalog.fail_jobs(None, &Reason { message: INTERRUPTED.into(), step: None }).await
        {
            tracing::error!("cannot end the unfinished builds: {error}");
        }
        let builds = Arc::new(Self { turns: Semaphore::new(limits.concurrency), services, limits, uploads });
        let shared = builds.clone();
        tokio::spawn(builds.services.closing.clone().run_until_cancelled_owned(async move {
            loop {
                if let Err(error) = shared.services.jobs.track_future(shared.sweep()).await {
                    tracing::warn!("cannot remove what old builds left: {error}");
                }
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        }));
        builds
    }

    async fn sweep(&self) -> Result<()> {
        let (catalog, now) = (&self.services.catalog, Timestamp::now());
        self.uploads.expire(RETENTION).await?;
        if catalog.is_shared() && !catalog.is_my_turn("builds", SWEEP_INTERVAL).await? {
            return Ok(());
        }
        catalog.fail_waiting_jobs(now - START_WITHIN, "its client never started it; build it again").await?;
        self.services.release(catalog.expire_jobs(now - RETENTION).await?);
        self.services.release(catalog.expire_steps(now - RETENTION).await?);
        self.uploads.expire_shared().await
    }

    /// Takes a job to a final status, whatever happens.
    async fn run(&self, job: Job, plan: Plan, startup: Option<Startup>) {
        let (services, log) = (&self.services, Log::new(job.id));
        let made = async {
            if self.turns.available_permits() == 0 {
                log.say(Level::Info, "Waiting for other builds to finish");
            }
            let _turn = self.turns.acquire().await;
            let timeout = self.limits.timeout;
            tokio::time::timeout(timeout, self.make(&job, &plan, startup, &log)).await.map_err(|_| {
                let seconds = timeout.as_secs();
                Error::invalid(format!("the build ran past its {seconds} s; shorten it, or raise AENV_BUILD_TIMEOUT"))
            })?
        };
        let made = services.closing.run_until_cancelled(AssertUnwindSafe(made).catch_unwind());
        let result = match log.store_during(&services.catalog, made).await {
            // It was deleted.
            None => return,
            Some(None) => Err(Error::new(ErrorKind::Unavailable, INTERRUPTED)),
            Some(Some(Err(_))) => Err(Error::new(ErrorKind::Internal, "the server has a fault; see its log")),
            Some(Some(Ok(made))) => made,
        };
        let published = async {
            let made = result?;
            // Clients stop reading once the status is final, so the log must be whole by then.
            log.say(Level::Info, "Done");
            log.store(&services.catalog).await?;
            let snapshot = Snapshot { id: job.id, manifest: made.manifest.clone() };
            if let Some(released) = services.catalog.finish_job(&snapshot).await? {
                services.release(released);
                if let Ok((_, snapshot)) = services.find_build(&job.id.to_string()).await {
                    services.note_warm(job.id.to_string());
                    Pool::stock(services, Stock::Loaded(snapshot));
                }
            }
            Result::<()>::Ok(())
        };
        let Err(error) = published.await else { return };
        let reason = log.fail(&error.message);
        let _ = log.store(&services.catalog).await;
        while let Err(error) = services.catalog.fail_jobs(Some(job.id), &reason).await {
            tracing::error!(build = %job.id, "cannot record its failure: {error}");
            if services.closing.run_until_cancelled(tokio::time::sleep(Duration::from_secs(5))).await.is_none() {
                return;
            }
        }
    }

    async fn make(&self, job: &Job, plan: &Plan, startup: Option<Startup>, log: &Log) -> Result<Pinned> {
        let shape = Shape { cpus: job.cpus, memory_mib: job.memory_mib };
        let last = Stages::new(self, plan, shape, log).build().await?;
        log.begin("finalize", "Starting the template");
        let startup = match (startup, last.startup) {
            (Some(own), Some(base)) => Some(Startup { command: own.command.or(base.command), ..own }),
            (own, base) => own.or(base),
        };
        let manifest = Manifest { defaults: last.defaults, image: last.image, startup, ..last.disk.manifest.clone() };
        startup::make_template(&self.services, manifest, &|line| log.output(line)).await
    }
}

impl Node {
    pub fn uploads(&self) -> &Uploads {
        &self.builds.uploads
    }

    /// Gives a build its ID, and returns it with its template's name.
    pub async fn announce_build(&self, request: NewBuild) -> Result<(Job, String)> {
        let given = request.name.or(request.alias).ok_or_else(|| Error::invalid("the build has no name; give one"))?;
        let (name, tag) = names::template(&given)?;
        let mut tags = request.tags;
        if given.contains(':') || tags.is_empty() {
            tags.push(tag);
        }
        let tags = checked_tags(tags)?;
        let (cpus, memory_mib) = (request.cpu_count, request.memory_mb);
        let shape = names::shape(cpus.unwrap_or(DEFAULT_CPUS), memory_mib.unwrap_or(DEFAULT_MEMORY_MIB))?;
        let most = self.builds.limits.concurrency.saturating_mul(QUEUE_FACTOR);
        if self.catalog().started_jobs().await? >= most {
            let message = format!("the maximum number of concurrent builds ({most}) is reached; wait for one to end");
            return Err(Error::new(ErrorKind::TooMany, message));
        }
        Ok((self.catalog().put_job(&name, tags, shape.cpus, shape.memory_mib).await?, name))
    }

    /// Starts a build, which goes on in the background. One whose plan is refused has failed.
    pub async fn start_build(&self, job: Job, plan: Plan) -> Result<()> {
        let builds = self.builds.clone();
        let start = async move {
            let services = builds.services.clone();
            if job.status != Status::Waiting || !services.catalog.start_job(job.id).await? {
                let message = format!("build {} has been started or has ended; ask for a new one", job.id);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let startup = startup::checked(plan.start_cmd.clone(), plan.ready_cmd.clone(), plan.probe.clone());
            match plan::check(&plan).and(startup) {
                Ok(startup) => drop(services.jobs.spawn(async move { builds.run(job, plan, startup).await })),
                Err(error) => {
                    let reason = Reason { message: error.message.clone(), step: None };
                    services.catalog.fail_jobs(Some(job.id), &reason).await?;
                    return Err(error);
                }
            }
            Ok(())
        };
        self.services.jobs.spawn(start).await?
    }

    /// Points `tags` at the finished build that `target` names, and returns that build's ID.
    pub async fn tag_build(&self, target: &str, tags: Vec<String>) -> Result<(Uuid, Vec<String>)> {
        let (tags, (build, _)) = (checked_tags(tags)?, self.services.find_build(target).await?);
        let unnamed = || Error::invalid(format!("'{target}' belongs to no template, so it cannot have tags"));
        self.services.release(self.catalog().put_tags(build.snapshot.id, &tags).await?.ok_or_else(unnamed)?);
        Ok((build.snapshot.id, tags))
    }

    pub async fn remove_tags(&self, template_id: &str, tags: Vec<String>) -> Result<()> {
        self.services.release(self.catalog().delete_tags(template_id, &checked_tags(tags)?).await?);
        Ok(())
    }
}

fn checked_tags(mut tags: Vec<String>) -> Result<Vec<String>> {
    tags.sort();
    tags.dedup();
    if !(1..=MOST_TAGS).contains(&tags.len()) {
        return Err(Error::invalid(format!("give from 1 to {MOST_TAGS} tags, such as '{DEFAULT_TAG}'")));
    }
    tags.iter().try_for_each(|tag| names::template(&format!("name:{tag}")).map(drop))?;
    Ok(tags)
}
