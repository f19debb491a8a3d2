//! Builds as jobs in the catalog: announced by a client, started, run a few at a time, and taken to a final status.

use std::{
    num::{NonZeroU16, NonZeroU32},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use aenv_api::{
    build::{BuildPlan, Level, NewBuild, Reason, Status},
    team::Team,
};
use aenv_catalog::{Catalog, Job, Snapshot};
use aenv_store::manifest::Startup;
use aenv_vm::Shape;
use futures::{FutureExt, future::BoxFuture};

use super::{builder::Builder, log::Log, plan, uploads::Uploads};
use crate::{
    background::Background,
    blobs::Pinned,
    capacity::FairQueue,
    error::{Error, ErrorKind, Result},
    names::{self, DEFAULT_SHAPE},
    template::{
        startup,
        templates::{Templates, checked_tags},
    },
};

/// How many builds of a team may be running or queued, for each that may run.
const QUEUE_FACTOR: usize = 32;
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

pub struct Builds {
    catalog: Catalog,
    builder: Builder,
    templates: Arc<Templates>,
    background: Background,
    limits: BuildLimits,
    turns: FairQueue,
}

impl Builds {
    /// Ends the builds that an earlier server left unfinished.
    pub async fn open(
        catalog: Catalog,
        builder: Builder,
        templates: Arc<Templates>,
        background: Background,
        limits: BuildLimits,
    ) -> Self {
        if let Err(error) = catalog.fail_jobs(None, &Reason { message: INTERRUPTED.into(), step: None }).await {
            tracing::error!("cannot end the unfinished builds: {error}");
        }
        Self { catalog, builder, templates, background, limits, turns: FairQueue::new(limits.concurrency) }
    }

    pub fn builder(&self, team: &Team) -> Builder {
        self.builder.of(team)
    }

    pub fn uploads(&self) -> &Uploads {
        self.builder.uploads()
    }

    /// Gives a build its ID, and returns it with its template's name.
    pub async fn announce(&self, team: &Team, request: NewBuild) -> Result<(Job, String)> {
        let catalog = self.catalog.of(team);
        let given = request.name.or(request.alias).ok_or_else(|| Error::invalid("the build has no name; give one"))?;
        let (name, tag) = names::template(&given)?;
        let mut tags = request.tags;
        if given.contains(':') || tags.is_empty() {
            tags.push(tag);
        }
        let tags = checked_tags(tags)?;
        let shape = names::shape_or(request.cpu_count, request.memory_mb, DEFAULT_SHAPE)?;
        let most = self.limits.concurrency.saturating_mul(QUEUE_FACTOR);
        if catalog.started_jobs().await? >= most {
            let message = format!("the maximum number of concurrent builds ({most}) is reached; wait for one to end");
            return Err(Error::new(ErrorKind::TooMany, message));
        }
        Ok((catalog.put_job(&name, tags, shape.cpus, shape.memory_mib).await?, name))
    }

    /// Starts a build, which goes on in the background. One whose plan is refused has failed.
    pub async fn start(self: Arc<Self>, team: Team, job: Job, plan: BuildPlan) -> Result<()> {
        if job.status != Status::Waiting || !self.catalog.start_job(job.id).await? {
            return Err(Error::conflict(format!("build {} has been started or has ended; ask for a new one", job.id)));
        }
        let startup = startup::checked(plan.start_cmd.clone(), plan.ready_cmd.clone(), plan.probe.clone());
        match plan::check(&plan).and(startup) {
            Ok(startup) => {
                self.background.clone().spawn(async move { self.run(&team, job, plan, startup).await });
                Ok(())
            }
            Err(error) => {
                self.catalog.fail_jobs(Some(job.id), &Reason { message: error.message.clone(), step: None }).await?;
                Err(error)
            }
        }
    }

    /// Takes a job to a final status, whatever happens.
    async fn run(&self, team: &Team, job: Job, plan: BuildPlan, startup: Option<Startup>) {
        let log = Log::new(job.id);
        let making = self
            .background
            .unless_closing(AssertUnwindSafe(self.make(team, &job, &plan, startup, &log)).catch_unwind());
        let result = match log.store_during(&self.catalog, making).await {
            // It was deleted or cancelled.
            None => return,
            Some(Err(_closing)) => Err(Error::unavailable(INTERRUPTED)),
            Some(Ok(Err(_panic))) => Err(Error::internal("the server has a fault; see its log")),
            Some(Ok(Ok(Err(error)))) => Err(error),
            Some(Ok(Ok(Ok(made)))) => self.publish(team, &job, &made, &log).await,
        };
        let Err(error) = result else { return };
        let reason = log.fail(&error.message);
        let _ = log.store(&self.catalog).await;
        while let Err(error) = self.catalog.fail_jobs(Some(job.id), &reason).await {
            tracing::error!(build = %job.id, "cannot record its failure: {error}");
            if self.background.unless_closing(tokio::time::sleep(Duration::from_secs(5))).await.is_err() {
                return;
            }
        }
    }

    async fn make(
        &self,
        team: &Team,
        job: &Job,
        plan: &BuildPlan,
        startup: Option<Startup>,
        log: &Log,
    ) -> Result<Pinned> {
        let shape = Shape { cpus: job.cpus, memory_mib: job.memory_mib };
        self.within_limits(team, log, Box::pin(self.builder(team).build(plan, shape, startup, log))).await
    }

    /// Waits for a build's turn, and then gives it the time that a build may take.
    pub(super) async fn within_limits<T>(&self, team: &Team, log: &Log, build: BoxFuture<'_, Result<T>>) -> Result<T> {
        if self.turns.is_full() {
            log.say(Level::Info, "Waiting for other builds to finish");
        }
        let _turn = self.turns.enter(Some(team)).await;
        let timeout = self.limits.timeout;
        tokio::time::timeout(timeout, build).await.map_err(|_| {
            let seconds = timeout.as_secs();
            Error::invalid(format!("the build ran past its {seconds} s; shorten it, or raise AENV_BUILD_TIMEOUT"))
        })?
    }

    async fn publish(&self, team: &Team, job: &Job, made: &Pinned, log: &Log) -> Result<()> {
        // Clients stop reading once the status is final, so the log must be whole by then.
        log.say(Level::Info, "Done");
        log.store(&self.catalog).await?;
        let snapshot = Snapshot { id: job.id, manifest: made.manifest.clone() };
        let Some(released) = self.catalog.finish_job(&snapshot).await? else { return Ok(()) };
        self.templates.release(released);
        if let Ok((_, template)) = self.templates.find(team, &job.id.to_string()).await {
            self.templates.warm_up(template);
        }
        Ok(())
    }
}
