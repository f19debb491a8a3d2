//! What clients can do with sandboxes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use aenv_api::{
    agent::HEALTH_PATH, compose::ComposeProject, network::NetworkUpdate, observation::Metric, volume::VolumeMount,
};
use aenv_catalog::{Amount, Build, OnTimeout, Options, Sandbox as Record, Started};
use futures::future::join_all;
use jiff::Timestamp;

use super::parts::{Making, Node};
use crate::{
    blobs::Pinned,
    capacity::Ticket,
    egress::Admitted,
    error::{Error, Result},
    hooks::{ExtensionParams, extension_params, set_extension_params},
    machine::Link,
    names,
    phases::Phases,
    rollout::require_rollout,
    run::Contents,
    sandbox::{Answer, Connect, Entrance, Kin, NewGuest, Request, child_record, log, options, unstarted},
    template::{Origin, Resolved},
    volume::Mounter,
};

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

/// What has been added to [`Create`] since the first release.
#[derive(Default)]
#[non_exhaustive]
pub struct CreateOptions {
    /// The default is [`crate::Tuning::run_entrypoint`].
    pub run_entrypoint: Option<bool>,
    /// Takes the place of the request's source.
    pub project: Option<ComposeProject>,
    pub volume_mounts: Vec<VolumeMount>,
    /// If there are none, the sandbox inherits those of its snapshot.
    pub extension_params: ExtensionParams,
}

impl Node {
    /// The sandboxes that run, and any that are changing state.
    pub fn running(&self) -> Vec<String> {
        self.0.sandboxes.with_tasks()
    }

    /// How many sandboxes have ended here since the server started, by the code of the cause.
    pub fn endings(&self) -> BTreeMap<&'static str, u64> {
        self.0.ender.counts()
    }

    pub fn queued_starts(&self) -> usize {
        self.0.admission.queued()
    }

    pub async fn create(&self, request: Create, phases: Phases) -> Result<Record> {
        self.create_with(request, CreateOptions::default(), phases).await
    }

    /// [`crate::notice`] finds in the record what its client should be told.
    pub async fn create_with(&self, request: Create, further: CreateOptions, phases: Phases) -> Result<Record> {
        self.0.statistics.count_create(Box::pin(self.create_uncounted(request, further, phases))).await
    }

    /// Whether a sandbox whose request does not say is paused at its deadline.
    pub fn pauses_on_timeout(&self) -> bool {
        self.0.pauses_on_timeout
    }

    async fn create_uncounted(&self, request: Create, further: CreateOptions, phases: Phases) -> Result<Record> {
        let _working = self.0.member.note_work();
        names::check_environment(&request.env)?;
        names::check_metadata(&request.metadata)?;
        options::check(&request.options)?;
        self.admit_extension_params(&further.extension_params).await?;
        let egress = request.options.network.egress.clone();
        let network =
            self.admit_network(NetworkUpdate { egress, allow_internet_access: request.options.internet }).await?;
        let team = self.team();
        self.check_storage().await?;
        let mounts = Mounter::resolve(self.catalog(), &further.volume_mounts).await?;
        let Making { origins, projects, .. } = &self.0.making;
        let Create { source, cpus, memory_mib, .. } = &request;
        let origin = match further.project {
            Some(project) => projects.resolve(&team, project, *cpus, *memory_mib).await?,
            None => origins.resolve(&team, source, *cpus, *memory_mib, further.run_entrypoint).await?,
        };
        let mut record = new_record(&origin, &request, self.catalog().node());
        record.set_team(&team);
        record.annotate(|annotations| annotations.started_from = origin.sandbox_snapshot);
        record.set_mounts(&mounts);
        network.apply_to(&mut record);
        let given = Some(further.extension_params).filter(|params| !params.is_empty());
        set_extension_params(&mut record, &given.unwrap_or(origin.extension_params));
        phases.mark("catalog");
        let ticket = self.admit(&record, &origin.snapshot).await?;
        phases.mark("queue");
        if let Some(notice) = &origin.notice {
            log::warn(&mut record, notice);
        }
        let kin = if matches!(request.source, Origin::Cold(_)) { Kin::Cold } else { Kin::Template };
        let guest = NewGuest { snapshot: origin.snapshot, kin, timeout: request.timeout, phases, ticket };
        let record = self.0.sandboxes.start(record, guest).await?;
        if let Some(started) = origin.started {
            self.0.making.starts.add(started, 1);
        }
        Ok(record)
    }

    async fn admit_network(&self, update: NetworkUpdate) -> Result<Admitted> {
        let admitted = self.0.base.egress.admit(update).await?;
        if !admitted.echo().is_empty() {
            require_rollout(self.catalog()).await?;
        }
        Ok(admitted)
    }

    async fn admit_extension_params(&self, params: &ExtensionParams) -> Result<()> {
        self.0.base.hooks.check(params)?;
        if params.is_empty() { Ok(()) } else { require_rollout(self.catalog()).await }
    }

    /// Passes a patch to the custom extension, and returns the parameters that a running sandbox then has.
    pub async fn patch_extension_params(&self, id: &str, patch: ExtensionParams) -> Result<ExtensionParams> {
        self.0.base.hooks.check(&patch)?;
        // The extension may make parameters of an empty patch too.
        require_rollout(self.catalog()).await?;
        extension_params(&self.ask(id, Request::PatchExtensionParams(patch)).await?.record)
    }

    /// Resumes a sandbox if it is paused, and says whether it was.
    pub async fn connect(&self, id: &str, request: Connect, phases: Phases) -> Result<(Record, bool)> {
        let answer = self.ask(id, Request::Connect(request, phases)).await?;
        let was_paused = answer.has_started_guest();
        Ok((answer.into_record(), was_paused))
    }

    /// Saves a sandbox and stops it. Success means that its data is safe on this host's disk.
    pub async fn pause(&self, id: &str, memory: bool, phases: Phases) -> Result<()> {
        self.tell(id, Request::Pause(Contents::with_memory(memory), phases)).await
    }

    /// Goes ahead of the sandbox's other requests, and cuts short one that is stuck.
    pub async fn delete(&self, id: &str) -> Result<()> {
        self.tell(id, Request::Delete).await
    }

    /// Starts a sandbox that has failed from its last snapshot, under the same ID and token.
    pub async fn restore(&self, id: &str, timeout: Duration, phases: Phases) -> Result<Record> {
        Ok(self.ask(id, Request::Restore(timeout, phases)).await?.into_record())
    }

    /// Saves a sandbox for others to start from, and leaves it as it is.
    pub async fn snapshot(&self, id: &str, name: Option<&str>, memory: bool, phases: Phases) -> Result<Build> {
        let name = name.map(names::template).transpose()?;
        self.check_storage().await?;
        self.ask(id, Request::Publish { name, contents: Contents::with_memory(memory), phases }).await?.into_build()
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
        self.check_storage().await?;
        let node = self.clone();
        let id = id.to_owned();
        let working = self.0.member.note_work();
        let fork = async move {
            let _working = working;
            let parent = node.ask(&id, Request::Capture(phases.clone())).await?;
            let snapshot = parent.snapshot()?;
            let start = |index| {
                let is_kept = kept.map(|kept| index < kept);
                node.start_child(child_record(&parent.record), snapshot.clone(), is_kept, timeout)
            };
            let children = join_all((0..count).map(start)).await;
            phases.mark("children");
            Ok(children)
        };
        self.0.base.background.spawn(fork).await?
    }

    /// Only in a cluster may a child be one that `is_kept` or not.
    async fn start_child(
        &self,
        record: Record,
        snapshot: Arc<Pinned>,
        is_kept: Option<bool>,
        timeout: Duration,
    ) -> Result<Record> {
        let ticket = match is_kept {
            None => Some(self.admit(&record, &snapshot).await?),
            Some(true) => self.0.admission.try_admit(),
            Some(false) => None,
        };
        let Some(ticket) = ticket else {
            let (team, id) = (record.team(), record.id.clone());
            let offer = self.0.records.offer(record, &snapshot, timeout);
            return self.0.base.quotas.within(&team, &id, amount(&snapshot), offer).await;
        };
        self.0
            .sandboxes
            .start(record, NewGuest { snapshot, kin: Kin::Fork, timeout, phases: Phases::start(), ticket })
            .await
    }

    /// Puts a sandbox back to a snapshot, under the same ID and token. If that fails, it stays as it was.
    pub async fn rollback(&self, id: &str, snapshot: &str, phases: Phases) -> Result<Record> {
        let (build, mut snapshot) = self.0.making.templates.require(&self.team(), snapshot).await?;
        if build.sandbox_id.is_none() && self.runs_entrypoint(id).await? {
            snapshot = self.0.making.origins.with_any_entrypoint(snapshot)?;
        }
        let record = self.ask(id, Request::Rollback(snapshot, phases)).await?.into_record();
        // It is no start, but it is a use, and must keep the snapshot from expiring.
        let source = build.template.map_or(build.snapshot.id.to_string(), |(template_id, _)| template_id);
        self.0.making.starts.add(Started::Source(source), 0);
        Ok(record)
    }

    pub async fn set_timeout(&self, id: &str, timeout: Duration) -> Result<()> {
        self.tell(id, Request::SetTimeout(timeout)).await
    }

    /// Moves a running sandbox's deadline to `duration` from now, unless it is later already.
    pub async fn refresh(&self, id: &str, duration: Duration) -> Result<()> {
        self.tell(id, Request::Extend(duration)).await
    }

    /// Replaces the egress policy of a running or a paused sandbox.
    pub async fn set_network(&self, id: &str, update: NetworkUpdate) -> Result<()> {
        let admitted = self.admit_network(update).await?;
        self.tell(id, Request::SetNetwork(Box::new(admitted))).await
    }

    pub async fn set_retention(&self, id: &str, seconds: Option<u64>) -> Result<()> {
        self.tell(id, Request::SetRetention(seconds)).await
    }

    /// The way into a sandbox. Waits for a change of state under way, and wakes one that resumes on traffic.
    pub async fn link(&self, id: &str) -> Result<Link> {
        let entrance = self.entrance(id, |_| true).await?;
        entrance.map(|entrance| entrance.link).ok_or_else(|| Error::no_sandbox(id, None))
    }

    /// The way into a sandbox, or none if `admits` refuses its record. Waits for a change of state under way. A sandbox
    /// that resumes on traffic is woken, but only by traffic that it admits.
    pub async fn entrance(
        &self,
        id: &str,
        admits: impl Fn(&Record) -> bool + Send + Sync + 'static,
    ) -> Result<Option<Entrance>> {
        if let Some(entrance) = self.0.sandboxes.entrance(id) {
            return Ok(admits(&entrance.record).then_some(entrance));
        }
        let mut answer = self.ask(id, Request::Look).await?;
        if !admits(&answer.record) {
            return Ok(None);
        }
        if answer.entrance.is_none() {
            answer = self.ask(id, Request::Wake).await?;
        }
        // Only the closing of the node leaves a guest without an entrance.
        answer.entrance.map(Some).ok_or_else(Error::closing)
    }

    /// Like [`Self::entrance`], but gives none for a paused sandbox.
    pub(super) async fn entrance_if_running(&self, id: &str) -> Result<Option<Entrance>> {
        match self.0.sandboxes.entrance(id) {
            None => Ok(self.ask(id, Request::Look).await?.entrance),
            open => Ok(open),
        }
    }

    /// Fails if the sandbox runs and its agent does not answer.
    pub async fn check_health(&self, id: &str) -> Result<()> {
        let entrance = self.entrance_if_running(id).await?.filter(|entrance| !entrance.is_parked());
        let Some(Entrance { link, record, .. }) = entrance else { return Ok(()) };
        if link.ask_agent(HEALTH_PATH, &record.access_token).await.is_some() || link.cut().is_cancelled() {
            return Ok(());
        }
        Err(Error::unresponsive(format!(
            "the agent of sandbox {id} does not answer; try again, or leave out requireHealthyGuest"
        )))
    }

    /// The samples since the sandbox last started or resumed, oldest first.
    pub async fn metrics(&self, id: &str) -> Result<Vec<Metric>> {
        let Some(entrance) = self.entrance_if_running(id).await? else { return Ok(Vec::new()) };
        Ok(entrance.meter.samples().await)
    }

    /// Waits for room for a new sandbox.
    async fn admit(&self, record: &Record, snapshot: &Pinned) -> Result<Ticket> {
        if let Some(ticket) = self.0.admission.try_admit() {
            return Ok(ticket);
        }
        let team = record.team();
        self.0.base.quotas.check(&team, &record.id, amount(snapshot)).await?;
        self.0.base.background.unless_closing(self.0.admission.admit_for(&team, Duration::ZERO)).await?
    }

    pub(super) async fn ask(&self, id: &str, request: Request) -> Result<Answer> {
        self.0.sandboxes.ask(id, request).await
    }

    async fn tell(&self, id: &str, request: Request) -> Result<()> {
        self.ask(id, request).await.map(drop)
    }
}

fn amount(snapshot: &Pinned) -> Amount {
    Amount::of_one(snapshot.manifest.cpus, snapshot.manifest.memory_mib)
}

fn new_record(origin: &Resolved, request: &Create, node: &str) -> Record {
    let now = Timestamp::now();
    Record {
        id: aenv_api::id::short(),
        state: unstarted(),
        template_id: origin.template_id.clone(),
        alias: origin.alias.clone(),
        access_token: aenv_api::id::access_token(),
        cpus: 0,
        memory_mib: 0,
        disk_size: 0,
        metadata: request.metadata.clone(),
        env: request.env.clone(),
        on_timeout: request.on_timeout,
        auto_resume: request.auto_resume,
        started_at: now,
        end_at: now,
        options: options::issue(&request.options),
        paused_with_memory: true,
        history: Vec::new(),
        is_moving: false,
        node: Some(node.to_owned()),
        generation: 0,
    }
}
