//! The states of one sandbox, and the moves between them. Only its own task calls these, one at a time.

pub mod log;
mod moving;
pub mod options;
mod restraint;

use std::{sync::Arc, time::Duration};

use aenv_api::{observation::Ending, sandbox::DEFAULT_TIMEOUT};
use aenv_catalog::{Build, Event, OnTimeout, Options, Sandbox as Record, State};
use jiff::Timestamp;
use tokio::sync::watch;

use crate::{
    Create, Entrance, Error, ErrorKind, Phases, Result,
    capture::Then,
    metrics::{Meter, Series},
    names,
    origin::Origin,
    pool::{Pool, Stock},
    run::{Run, Supply},
    services::Services,
    snapshot::Pinned,
};

const DEFAULT: Duration = Duration::from_secs(DEFAULT_TIMEOUT);
/// How long a sandbox runs on after it could not be stopped at its deadline.
const RETRY: Duration = Duration::from_secs(30);

/// How long a pause waits for a busy agent.
const ENDING_STREAMS: Duration = Duration::from_secs(3);

/// A request to have a sandbox running.
pub struct Connect {
    pub timeout: Duration,
    /// False boots a paused sandbox from its disk.
    pub memory: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Replaces the sandbox's own, if it is resumed.
    pub on_timeout: Option<OnTimeout>,
    /// False refuses a sandbox that is running already.
    pub accept_running: bool,
}

pub struct Sandbox {
    services: Arc<Services>,
    /// As the catalog has it.
    record: Record,
    /// Present exactly while the record says that it runs.
    run: Option<Run>,
    /// Lets traffic bypass the queue. Empty while the guest may be about to stop.
    open_link: watch::Sender<Option<Entrance>>,
    series: Series,
}

pub fn new_record(origin: &Origin, request: &Create, node: &str) -> Record {
    let now = Timestamp::now();
    Record {
        id: aenv_api::id::short(),
        state: not_started(),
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

pub fn child_record(parent: &Record) -> Record {
    let mut child = Record {
        id: aenv_api::id::short(),
        access_token: aenv_api::id::access_token(),
        state: not_started(),
        options: Options { idempotency: None, parent: Some(parent.id.clone()), ..options::issue(&parent.options) },
        history: Vec::new(),
        started_at: Timestamp::now(),
        ..parent.clone()
    };
    child.note(format!("it was forked from sandbox {}", parent.id));
    child
}

fn not_started() -> State {
    State::Ended { ending: Ending::StartFailed, cause: "it did not start".to_owned(), last: None }
}

impl Sandbox {
    pub fn new(
        services: Arc<Services>,
        record: Record,
        run: Option<Run>,
        open_link: watch::Sender<Option<Entrance>>,
    ) -> Self {
        Self { services, record, run, open_link, series: Series::default() }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn is_running(&self) -> bool {
        self.run.is_some()
    }

    pub fn entrance(&self) -> Option<Entrance> {
        self.open_link.borrow().clone()
    }

    /// Lets traffic in, and samples the guest for as long as it does.
    fn open(&self) {
        let Some(run) = &self.run else { return };
        let (link, record) = (run.link.clone(), Arc::new(self.record.clone()));
        let meter = Meter::start(link.clone(), record.clone(), run.machine.vm.process().id(), self.series.clone());
        self.open_link.send_replace(Some(Entrance {
            link,
            record,
            meter: Arc::new(meter),
            restraint: run.restraint.clone(),
        }));
    }

    /// Waits until a running guest ends or reaches its deadline. Returns the cause of an end.
    pub async fn next_event(&self) -> Option<String> {
        let Some(run) = &self.run else { return std::future::pending().await };
        let left = self.record.end_at.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        let cause = tokio::time::timeout(left, run.machine.vm.ended()).await.ok()?;
        Some(run.explain(cause).await)
    }

    /// Acts on what [`Self::next_event`] returned.
    pub async fn handle(&mut self, event: Option<String>) {
        let result = match (event, self.record.on_timeout) {
            (Some(cause), _) => return self.fail(log::ending(&cause), cause).await,
            (None, OnTimeout::Kill) => self.end(Ending::Timeout, "it reached its timeout".to_owned()).await,
            (None, OnTimeout::Pause { memory }) => self.pause(memory, Phases::start()).await,
        };
        if let Err(error) = result {
            tracing::error!("cannot stop at the deadline: {error}");
            self.record.end_at = Timestamp::now() + RETRY;
        }
    }

    /// Leaves the guest running, for the next server.
    pub fn abandon(self) {
        std::mem::forget(self.run);
    }

    /// Greets a guest that was taken over from an earlier server. One that is too busy to answer still has all it needs.
    pub async fn rejoin(&mut self) {
        let Some(run) = &mut self.run else { return };
        let enforced = async { run.machine.slot()?.enforce(options::policy(&self.record.options)?).await };
        if let Err(error) = enforced.await {
            return self.fail(Ending::Failed, format!("its network policy could not be kept: {error:#}")).await;
        }
        if let Err(error) = run.greet(Some(&self.record)).await {
            tracing::warn!("{error:#}");
        }
        self.open();
    }

    /// Runs from `snapshot` as `record`, in place of any present run. If that fails, nothing has changed.
    pub async fn enter(
        &mut self,
        mut record: Record,
        snapshot: Arc<Pinned>,
        supply: Supply,
        timeout: Option<Duration>,
        phases: &Phases,
    ) -> Result<Record> {
        let policy = options::policy(&record.options)?;
        let mut run = Run::start_under(&self.services, snapshot.clone(), supply, &policy, phases).await?;
        record.note(match record.state {
            State::Ended { last: None, .. } => "it started".to_owned(),
            State::Ended { ref cause, .. } => {
                format!("it was restored from snapshot {} after it ended: {cause}", snapshot.id)
            }
            State::Paused { .. } if record.is_moving => format!("it arrived on node {}", self.services.catalog.node()),
            State::Paused { .. } if supply == Supply::Blank => "it was resumed".to_owned(),
            _ => format!("it was rolled back to snapshot {}", snapshot.id),
        });
        record.state = State::Running { machine: run.machine.lease.name.clone(), origin: snapshot.id };
        record.is_moving = false;
        let manifest = &snapshot.manifest;
        (record.cpus, record.memory_mib, record.disk_size) =
            (manifest.cpus, manifest.memory_mib, manifest.disk.room.unwrap_or(manifest.disk.size));
        if let Some(timeout) = timeout {
            record.started_at = Timestamp::now();
            record.end_at = record.started_at + timeout;
        }
        if matches!(self.record.state, State::Ended { last: None, .. }) {
            // A new sandbox has nothing to lose, so the catalog syncs while the guest wakes.
            let (stored, greeted) = tokio::join!(self.store(&record, Some(&snapshot)), run.greet(Some(&record)));
            stored?;
            if let Err(error) = greeted {
                let cause = format!("it did not start: {error:#}");
                self.change(self.record.ended(Ending::StartFailed, cause), None).await?;
                return Err(error.into());
            }
        } else {
            run.greet(Some(&record)).await?;
            self.store(&record, Some(&snapshot)).await?;
        }
        phases.mark("agent");
        match supply {
            Supply::Pooled if manifest.memory.is_some() => Pool::started(&self.services, &snapshot),
            Supply::Blank => {
                run.tidy();
                Pool::stock(&self.services, Stock::Blank(snapshot.shape()));
            }
            _ => {}
        }
        tracing::info!(snapshot = %snapshot.id, "running");
        self.run = Some(run);
        self.record = record.clone();
        self.open();
        Ok(record)
    }

    pub async fn connect(&mut self, request: Connect, phases: Phases) -> Result<(Record, bool)> {
        let (cpus, memory_mib) =
            (request.cpus.unwrap_or(self.record.cpus), request.memory_mib.unwrap_or(self.record.memory_mib));
        let resized = (cpus, memory_mib) != (self.record.cpus, self.record.memory_mib);
        let Some(mut snapshot) = self.paused_as().await? else {
            if !request.accept_running {
                return Err(Error::new(ErrorKind::Conflict, format!("sandbox {} is already running", self.record.id)));
            }
            if resized {
                return Err(Error::invalid("a running sandbox cannot be resized; pause it with `memory: false` first"));
            }
            self.extend(request.timeout).await?;
            return Ok((self.record.clone(), false));
        };
        phases.mark("catalog");
        if resized && request.memory && snapshot.manifest.memory.is_some() {
            return Err(Error::resize(snapshot.shape()));
        }
        if resized || !request.memory {
            let shape = names::shape(cpus, memory_mib)?;
            let flushed = match snapshot.clone().flushed(&self.services).await {
                // Its disk is all that can be had, and is what was asked for.
                Err(error) if error.is::<aenv_vm::Unloadable>() => {
                    self.record.note(format!("files that it had only cached are lost: {error:#}"));
                    snapshot
                }
                flushed => flushed?,
            };
            snapshot = Arc::new(flushed.disk_only(shape));
        }
        let record = Record { on_timeout: request.on_timeout.unwrap_or(self.record.on_timeout), ..self.record.clone() };
        Ok((self.enter(record, snapshot, Supply::Blank, Some(request.timeout), &phases).await?, true))
    }

    /// The entrance for traffic that found none open. Nothing would be listening in a guest that booted afresh.
    pub async fn wake(&mut self) -> Result<Entrance> {
        if self.run.is_none() && self.record.auto_resume && self.record.paused_with_memory {
            let (cpus, memory_mib, on_timeout) = (None, None, None);
            let request =
                Connect { timeout: DEFAULT, memory: true, cpus, memory_mib, on_timeout, accept_running: true };
            self.connect(request, Phases::start()).await?;
        }
        let paused = || Error::no_sandbox(&self.record.id, Some("it is paused; resume it first"));
        self.entrance().ok_or_else(|| paused().with_code("sandbox_paused"))
    }

    /// Like [`Self::set_timeout`], but never brings the deadline forward.
    pub async fn extend(&mut self, timeout: Duration) -> Result<()> {
        if Timestamp::now() + timeout > self.record.end_at { self.set_timeout(timeout).await } else { Ok(()) }
    }

    pub async fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        if self.run.is_none() {
            let message = format!("sandbox {} is paused, and has no timeout until it is resumed", self.record.id);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.change(Record { end_at: Timestamp::now() + timeout, ..self.record.clone() }, None).await
    }

    pub async fn pause(&mut self, memory: bool, phases: Phases) -> Result<()> {
        self.suspend(memory, false, phases).await
    }

    async fn suspend(&mut self, memory: bool, is_moving: bool, phases: Phases) -> Result<()> {
        let Some(run) = &mut self.run else {
            return Err(Error::new(ErrorKind::Conflict, format!("sandbox {} is already paused", self.record.id)));
        };
        run.check_capture()?;
        // A guest is not frozen for a pause that could not be recorded.
        self.services.catalog.require_lease().await?;
        self.open_link.send_replace(None);
        // A greeting makes the agent end its streams and keep their output. Otherwise it would write more to them on
        // waking, and that would reach nobody.
        if memory && run.link.has_open_replies() {
            let _ = run.unpark().await;
            let _ = tokio::time::timeout(ENDING_STREAMS, run.greet(Some(&self.record))).await;
        }
        let shape = run.origin.shape();
        let paused = match run.capture(memory, Then::Stop, &phases).await {
            Ok(snapshot) => {
                let state = State::Paused { snapshot: snapshot.id };
                let end_at = if is_moving { self.record.end_at } else { Timestamp::now() };
                let mut record = Record { state, end_at, is_moving, paused_with_memory: memory, ..self.record.clone() };
                record.note(match (is_moving, memory) {
                    (true, _) => "it was paused, to leave a node that was being drained",
                    (false, true) => "it was paused",
                    (false, false) => "it was paused without its memory",
                });
                self.change(record, Some(&snapshot)).await
            }
            Err(error) => Err(error.into()),
        };
        if let Err(error) = paused {
            return Err(self.carry_on(memory, "pause", error).await);
        }
        phases.mark("catalog");
        tracing::info!("paused");
        self.run = None;
        if memory && !is_moving {
            Pool::stock(&self.services, Stock::Blank(shape));
        }
        Ok(())
    }

    /// The sandbox as it is now, which it stays.
    pub async fn snapshot(&mut self, memory: bool, phases: &Phases) -> Result<Arc<Pinned>> {
        match (self.paused_as().await?, &mut self.run) {
            (Some(snapshot), _) if memory => Ok(snapshot),
            (Some(snapshot), _) => {
                let disk = snapshot.flushed(&self.services).await?;
                Ok(Arc::new(disk.disk_only(disk.shape())))
            }
            (None, Some(run)) => {
                // A guest that waits for the full disk could not be told to carry on.
                run.check_capture()?;
                match run.capture(memory, Then::Continue, phases).await {
                    Ok(snapshot) => Ok(Arc::new(snapshot)),
                    Err(error) => Err(self.carry_on(memory, "snapshot", error.into()).await),
                }
            }
            (None, None) => Err(Error::no_sandbox(&self.record.id, None)),
        }
    }

    pub async fn publish(&mut self, name: Option<(String, String)>, memory: bool, phases: Phases) -> Result<Build> {
        let mut snapshot = self.snapshot(memory, &phases).await?;
        if self.run.is_none() {
            // Each snapshot of a paused sandbox is named and deleted by itself.
            snapshot = Arc::new(Pinned::create(&self.services.pins, snapshot.manifest.clone())?);
        }
        let name = name.as_ref().map(|(name, tag)| (name.as_str(), tag.as_str()));
        let mut record = self.record.clone();
        if let State::Running { origin, .. } = &mut record.state {
            *origin = snapshot.id;
        }
        let (build, released) = self.services.catalog.put_build(&snapshot, name, Some(&record)).await?;
        self.record = record;
        self.services.release(released);
        phases.mark("catalog");
        Ok(build)
    }

    pub async fn rollback(&mut self, snapshot: Arc<Pinned>, phases: Phases) -> Result<Record> {
        // The two guests never run together, so nothing outside hears from both.
        self.open_link.send_replace(None);
        let stopped = match &mut self.run {
            Some(run) => run.machine.vm.pause().await.map(|()| None),
            None => Ok(Some(DEFAULT)),
        };
        let entered = match stopped {
            Ok(timeout) => self.enter(self.record.clone(), snapshot, Supply::Pooled, timeout, &phases).await,
            Err(error) => Err(error.into()),
        };
        match entered {
            Err(error) if self.run.is_some() => Err(self.carry_on(true, "rollback", error).await),
            entered => entered,
        }
    }

    /// Starts a sandbox that has failed from its last snapshot.
    pub async fn restore(&mut self, timeout: Duration, phases: Phases) -> Result<Record> {
        let snapshot = match self.record.state {
            State::Ended { last: Some(last), .. } => self.services.find_snapshot(last).await?,
            State::Ended { .. } => return Err(Error::ended(&self.record)),
            _ => {
                let message =
                    format!("sandbox {} has not failed; use `aenv resume` or `aenv rollback`", self.record.id);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        };
        self.enter(self.record.clone(), snapshot, Supply::Fresh, Some(timeout), &phases).await
    }

    /// One that has ended already says why, and gives up its last snapshot.
    pub async fn delete(&mut self) -> Result<()> {
        let State::Ended { ending, cause, last } = self.record.state.clone() else {
            return self.end(Ending::Deleted, "it was deleted".to_owned()).await;
        };
        if last.is_some() {
            self.change(Record { state: State::Ended { ending, cause, last: None }, ..self.record.clone() }, None)
                .await?;
        }
        Err(Error::ended(&self.record))
    }

    /// Ends the sandbox for good, in whatever state it is. Nothing of its snapshot is read.
    pub async fn end(&mut self, ending: Ending, cause: String) -> Result<()> {
        let mut record = self.record.ended(ending, cause);
        if !ending.is_intended() {
            record.history.push(Event { time: record.end_at, text: self.console(), is_console: true });
        }
        self.change(record, None).await?;
        tracing::info!(code = ending.code(), "ended");
        *self.services.endings.lock().entry(ending.code()).or_default() += 1;
        self.open_link.send_replace(None);
        self.run = None;
        Ok(())
    }

    /// Ends a sandbox whose guest is gone, even if that cannot be recorded.
    pub async fn fail(&mut self, ending: Ending, cause: String) {
        tracing::warn!("failed: {cause}");
        if let Err(error) = self.end(ending, cause.clone()).await {
            tracing::error!("cannot record its end: {error}");
            self.open_link.send_replace(None);
            (self.run, self.record) = (None, self.record.ended(ending, cause));
        }
    }

    /// After a failed operation, the guest runs again or the sandbox has ended. It is never left frozen.
    async fn carry_on(&mut self, memory: bool, operation: &str, error: Error) -> Error {
        let Some(run) = &mut self.run else { return error };
        let outcome = match run.thaw(memory).await {
            Ok(()) => {
                self.open();
                "is still running"
            }
            Err(cause) => {
                self.fail(Ending::Failed, format!("it could not go on after a failed {operation}: {cause:#}")).await;
                "has ended"
            }
        };
        Error::new(error.kind, format!("the {operation} failed, and sandbox {} {outcome}: {error}", self.record.id))
            .with_code(error.code)
    }

    async fn paused_as(&self) -> Result<Option<Arc<Pinned>>> {
        let State::Paused { snapshot } = self.record.state else { return Ok(None) };
        Ok(Some(self.services.find_snapshot(snapshot).await?))
    }

    async fn change(&mut self, record: Record, snapshot: Option<&Pinned>) -> Result<()> {
        self.store(&record, snapshot).await?;
        self.record = record;
        Ok(())
    }

    async fn store(&self, record: &Record, snapshot: Option<&Pinned>) -> Result<()> {
        let released = self.services.catalog.put_sandbox(record, snapshot.map(|pinned| &**pinned)).await?;
        self.services.release(released);
        Ok(())
    }
}
