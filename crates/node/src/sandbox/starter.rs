//! Giving a sandbox a guest: for a create, a fork, a resume, a restore, a rollback, a recall, an arrival or an adoption.
//!
//! A start that fails leaves the sandbox as it was. Its ticket is taken here, in the sandbox's own task, so it lasts as
//! long as the start does, whatever the client does meanwhile.

use std::{sync::Arc, time::Duration};

use aenv_api::{observation::Ending, sandbox::DEFAULT_TIMEOUT};
use aenv_catalog::{Amount, Options, Sandbox as Record, State};
use jiff::Timestamp;

use super::{
    ender::Ender,
    lifecycle::Phase,
    log, options,
    records::Records,
    request::{Connect, Kin, NewGuest, Recall},
    state::Sandbox,
};
use crate::{
    background::Background,
    blobs::{Blobs, Pinned},
    capacity::{Admission, Ticket},
    egress::{Admitted, EgressProxy, Trust},
    error::{Error, ErrorKind, Result},
    hooks::{ExtensionParams, Hooks, set_extension_params},
    interrupt::Wait,
    machine::services::is_failure_of_a_service,
    names,
    phases::Phases,
    quota::Quotas,
    run::{Death, Flushed, Launch, Run, Runner, Supply},
    volume::{Mounter, Plan, is_writer},
};

const DEFAULT: Duration = Duration::from_secs(DEFAULT_TIMEOUT);
const BOOT_FROM_DISK: &str =
    "its files can still be had by booting its disk: `aenv resume --disk-only`, or `memory: false`";

/// Why a guest starts.
#[derive(Clone, Copy, PartialEq)]
enum Reason {
    New(Kin),
    Resume,
    Restore,
    Rollback,
    Recall,
    Arrival,
}

impl Reason {
    fn supply(self) -> Supply {
        match self {
            Self::New(Kin::Template | Kin::Cold) | Self::Rollback => Supply::Repeated,
            Self::Resume => Supply::Sole,
            Self::New(Kin::Fork) | Self::Restore | Self::Recall | Self::Arrival => Supply::Shared,
        }
    }
}

struct Start<'a> {
    reason: Reason,
    /// The sandbox's record, with any changes that the start brings.
    record: Record,
    snapshot: Arc<Pinned>,
    /// Without one, the sandbox keeps its deadline.
    timeout: Option<Duration>,
    ticket: Ticket,
    phases: &'a Phases,
}

pub struct Starter {
    records: Records,
    ender: Arc<Ender>,
    blobs: Arc<Blobs>,
    runner: Arc<Runner>,
    admission: Arc<Admission>,
    quotas: Arc<Quotas>,
    mounter: Arc<Mounter>,
    egress: Arc<EgressProxy>,
    hooks: Arc<Hooks>,
    background: Background,
}

impl Starter {
    #[expect(clippy::too_many_arguments, reason = "a start takes something from each")]
    pub fn new(
        records: Records,
        ender: Arc<Ender>,
        blobs: Arc<Blobs>,
        runner: Arc<Runner>,
        admission: Arc<Admission>,
        quotas: Arc<Quotas>,
        mounter: Arc<Mounter>,
        egress: Arc<EgressProxy>,
        hooks: Arc<Hooks>,
        background: Background,
    ) -> Self {
        Self { records, ender, blobs, runner, admission, quotas, mounter, egress, hooks, background }
    }

    /// Waits for room, for what is left of the patience of a request that came at `asked_at`.
    pub(super) async fn admit(&self, sandbox: &Sandbox, asked_at: Timestamp) -> Result<Ticket> {
        let waited = Timestamp::now().duration_since(asked_at).try_into().unwrap_or_default();
        let team = sandbox.record().team();
        let admitted = self.background.unless_closing(self.admission.admit_for(&team, waited));
        sandbox.interrupt().wait(Wait::Harmless, admitted).await??
    }

    /// The snapshot of a sandbox that has no guest. Another node may still be uploading it, which is waited for.
    pub(super) async fn find_saved(&self, sandbox: &Sandbox) -> Result<Arc<Pinned>> {
        let found = self.blobs.find_snapshot(sandbox.saved_as()?);
        sandbox.interrupt().wait(Wait::Harmless, found).await?
    }

    pub(super) async fn create(&self, sandbox: &mut Sandbox, guest: NewGuest) -> Result<()> {
        let NewGuest { snapshot, kin, timeout, phases, ticket } = guest;
        let record = sandbox.draft();
        let start =
            Start { reason: Reason::New(kin), record, snapshot, timeout: Some(timeout), ticket, phases: &phases };
        self.start(sandbox, start).await
    }

    /// Answers a connect to a sandbox that runs already.
    pub(super) async fn rejoin(&self, sandbox: &mut Sandbox, request: &Connect) -> Result<()> {
        if is_resize(sandbox.record(), request) {
            return Err(Error::invalid("a running sandbox cannot be resized; pause it with `memory: false` first"));
        }
        if let Some(on_timeout) = request.on_timeout.filter(|wanted| *wanted != sandbox.record().on_timeout) {
            let record = Record { on_timeout, ..sandbox.draft() };
            self.records.commit(sandbox, record, None).await?;
        }
        self.records.extend(sandbox, request.timeout).await
    }

    pub(super) async fn resume(
        &self,
        sandbox: &mut Sandbox,
        request: &Connect,
        asked_at: Timestamp,
        phases: &Phases,
    ) -> Result<()> {
        let mut record = sandbox.draft();
        let mut snapshot = self.find_saved(sandbox).await?;
        phases.mark("catalog");
        let is_resize = is_resize(&record, request);
        if is_resize && request.memory && snapshot.manifest.memory.is_some() {
            return Err(Error::resize(snapshot.shape()));
        }
        let boots = is_resize || !request.memory;
        let shape = boots.then(|| names::shape_or(request.cpus, request.memory_mib, snapshot.shape())).transpose()?;
        let ticket = self.admit(sandbox, asked_at).await?;
        if let Some(shape) = shape {
            match self.runner.flush(snapshot.clone(), sandbox.interrupt(), &ticket).await? {
                Flushed::Whole(whole) => snapshot = whole,
                // Its disk is all that can be had, and is what was asked for.
                Flushed::Impossible(cause) => record.note(format!("files that it had only cached are lost: {cause}")),
            }
            snapshot = Arc::new(snapshot.disk_only(shape));
        }
        record.on_timeout = request.on_timeout.unwrap_or(record.on_timeout);
        let has_memory = snapshot.manifest.memory.is_some();
        let start = Start { reason: Reason::Resume, record, snapshot, timeout: Some(request.timeout), ticket, phases };
        self.start(sandbox, start).await.map_err(|error| match has_memory && error.blames_saved_memory() {
            true => error.advise(BOOT_FROM_DISK),
            false => error,
        })
    }

    /// Resumes a sandbox for the traffic that has come for it.
    pub(super) async fn wake(&self, sandbox: &mut Sandbox, asked_at: Timestamp) -> Result<()> {
        let request = Connect {
            timeout: DEFAULT,
            memory: true,
            cpus: None,
            memory_mib: None,
            on_timeout: None,
            accept_running: true,
        };
        self.resume(sandbox, &request, asked_at, &Phases::start()).await
    }

    /// Starts a sandbox that has failed from its last snapshot.
    pub(super) async fn restore(
        &self,
        sandbox: &mut Sandbox,
        timeout: Duration,
        asked_at: Timestamp,
        phases: &Phases,
    ) -> Result<()> {
        let snapshot = self.find_saved(sandbox).await?;
        let ticket = self.admit(sandbox, asked_at).await?;
        let record = sandbox.draft();
        self.start(sandbox, Start { reason: Reason::Restore, record, snapshot, timeout: Some(timeout), ticket, phases })
            .await
    }

    /// Starts a sandbox that is moving, with the deadline that it had.
    pub(super) async fn arrive(&self, sandbox: &mut Sandbox, asked_at: Timestamp) -> Result<()> {
        let snapshot = self.find_saved(sandbox).await?;
        let ticket = self.admit(sandbox, asked_at).await?;
        let record = sandbox.draft();
        let phases = &Phases::start();
        self.start(sandbox, Start { reason: Reason::Arrival, record, snapshot, timeout: None, ticket, phases }).await
    }

    pub(super) async fn roll_back(
        &self,
        sandbox: &mut Sandbox,
        snapshot: Arc<Pinned>,
        asked_at: Timestamp,
        phases: &Phases,
    ) -> Result<()> {
        let mut record = sandbox.draft();
        record.annotate(|annotations| annotations.rolled_back_to = Some(snapshot.id));
        let timeout = (sandbox.phase() == Phase::Paused).then_some(DEFAULT);
        let ticket = self.room_to_go_back(sandbox, asked_at).await?;
        self.go_back(sandbox, Start { reason: Reason::Rollback, record, snapshot, timeout, ticket, phases }).await
    }

    /// Puts a sandbox back to its state in a checkpoint, with the settings that it had then.
    pub(super) async fn recall(
        &self,
        sandbox: &mut Sandbox,
        Recall { record: saved, snapshot, timeout }: Recall,
        asked_at: Timestamp,
        phases: &Phases,
    ) -> Result<()> {
        let Record { state, history, node, generation, options: Options { idempotency, .. }, .. } = sandbox.draft();
        let options = Options { idempotency, ..saved.options.clone() };
        let mut record = Record { options, history, node, generation, ..saved };
        if !record.is_paused() {
            let ticket = self.room_to_go_back(sandbox, asked_at).await?;
            let start = Start { reason: Reason::Recall, record, snapshot, timeout: Some(timeout), ticket, phases };
            return self.go_back(sandbox, start).await;
        }
        record.stop_clock(Timestamp::now());
        record.note("it was restored from a checkpoint, in which it was paused");
        sandbox.recorder().read_last().await;
        self.records.commit(sandbox, record, Some(&snapshot)).await?;
        if let State::Paused { snapshot } = state {
            self.runner.cancel_reservation(snapshot);
        }
        Ok(())
    }

    /// A guest that replaces another takes its room.
    async fn room_to_go_back(&self, sandbox: &Sandbox, asked_at: Timestamp) -> Result<Ticket> {
        if sandbox.has_guest() { Ok(self.admission.replacement()) } else { self.admit(sandbox, asked_at).await }
    }

    /// Starts an earlier state of a sandbox, in place of any guest that it has.
    async fn go_back(&self, sandbox: &mut Sandbox, start: Start<'_>) -> Result<()> {
        if !sandbox.has_guest() {
            return self.start(sandbox, start).await;
        }
        // The two guests never run together, so nothing outside hears from both.
        sandbox.close_entrance();
        sandbox.recorder().read_last().await;
        let mut result = sandbox.run()?.freeze_cpus().await;
        if result.is_ok() {
            result = self.start(sandbox, start).await;
        }
        match result {
            Ok(()) => Ok(()),
            Err(error) => Err(self.ender.carry_on(sandbox, "rollback", error).await),
        }
    }

    /// Starts a sandbox that was paused only because its hypervisor was lost. It keeps its deadline, and its room.
    pub(super) async fn replace_machine(&self, sandbox: &mut Sandbox, snapshot: Arc<Pinned>) -> Result<()> {
        let record = sandbox.draft();
        let ticket = self.admission.replacement();
        let phases = &Phases::start();
        self.launch(sandbox, Start { reason: Reason::Resume, record, snapshot, timeout: None, ticket, phases }).await
    }

    /// Takes on a guest of an earlier server's. One that is too busy to answer its greeting still has all that it needs.
    pub(super) async fn adopt(&self, sandbox: &mut Sandbox, run: Box<Run>) -> Result<()> {
        let record = sandbox.record().clone();
        sandbox.set_guest(sandbox.draft(), run);
        let Ok(enforced) = self.background.unless_closing(self.keep_network(sandbox)).await else { return Ok(()) };
        if let Err(error) = enforced
            && !sandbox.interrupt().is_ending()
        {
            let cause = format!("its network policy could not be kept: {error}");
            self.ender.fail(sandbox, Death { ending: Ending::Failed, cause }).await;
            return Err(error);
        }
        if let Ok(Err(error)) = self.background.unless_closing(sandbox.run()?.greet(Some(&record))).await {
            tracing::warn!("{error}");
        }
        sandbox.open_entrance();
        Ok(())
    }

    /// The earlier server's rules are still in force, so a passing failure can be waited out.
    async fn keep_network(&self, sandbox: &mut Sandbox) -> Result<()> {
        let record = sandbox.record().clone();
        loop {
            let run = sandbox.run()?;
            let kept = async {
                run.slot()?.enforce(options::policy(&record.options)?).await?;
                self.egress.take_on(run, &record).await.map(drop)
            };
            match kept.await {
                Err(error) if error.kind == ErrorKind::Unavailable && !sandbox.interrupt().is_ending() => {}
                kept => return kept,
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Replaces the egress policy, the header rules and the SOCKS server, or changes nothing.
    pub(super) async fn set_network(&self, sandbox: &mut Sandbox, admitted: Admitted) -> Result<()> {
        let previous = sandbox.draft();
        let mut record = sandbox.draft();
        admitted.apply_to(&mut record);
        record.note("its network policy was replaced");
        if sandbox.phase() != Phase::Running {
            return self.records.commit(sandbox, record, None).await;
        }
        let trust = self.egress.trust_for(&record).await?;
        let had_rules = self.egress.trust_for(&previous).await?.is_some();
        if let Some(trust) = trust.as_ref().filter(|_| !had_rules) {
            wake_and_trust(sandbox.run()?, trust).await?;
        }
        // The record goes first, since it is what the next server would enforce.
        self.records.commit(sandbox, record, None).await?;
        if let Err(error) = self.change_network(sandbox).await {
            self.records.commit(sandbox, previous, None).await?;
            // What failed may fail again, and the first error is the one to report.
            let _ = self.change_network(sandbox).await;
            return Err(error);
        }
        // A resume may have failed to add the authority. This comes last and only warns, since a guest that has rules
        // must not be able to delay or fail a tighter policy.
        if let Some(trust) = trust.filter(|_| had_rules)
            && let Err(error) = wake_and_trust(sandbox.run()?, &trust).await
        {
            let mut record = sandbox.draft();
            log::warn(&mut record, &error.message);
            self.records.commit(sandbox, record, None).await?;
        }
        Ok(())
    }

    async fn change_network(&self, sandbox: &mut Sandbox) -> Result<()> {
        let record = sandbox.record().clone();
        let run = sandbox.run()?;
        run.slot()?.change_policy(options::policy(&record.options)?).await?;
        self.egress.attach(run, &record).await
    }

    /// Keeps the parameters that the custom extension makes of a client's patch.
    pub(super) async fn patch_extension_params(&self, sandbox: &mut Sandbox, patch: ExtensionParams) -> Result<()> {
        let id = sandbox.id();
        if sandbox.phase() != Phase::Running {
            return Err(Error::conflict(format!("sandbox {id} is paused; resume it, and then send the patch again")));
        }
        let params = sandbox.interrupt().wait(Wait::Harmless, self.hooks.patch(id, patch)).await??;
        let mut record = sandbox.draft();
        set_extension_params(&mut record, &params);
        self.records.commit(sandbox, record, None).await
    }

    /// Takes room in the team's quota first, unless the sandbox has enough already.
    async fn start(&self, sandbox: &mut Sandbox, start: Start<'_>) -> Result<()> {
        let (cpus, memory_mib) = (start.snapshot.manifest.cpus, start.snapshot.manifest.memory_mib);
        let record = sandbox.record();
        let has_room = record.is_active() && cpus <= record.cpus && memory_mib <= record.memory_mib;
        let (team, id) = (record.team(), record.id.clone());
        let launch = Box::pin(self.launch(sandbox, start));
        if has_room {
            launch.await
        } else {
            self.quotas.within(&team, &id, Amount::of_one(cpus, memory_mib), launch).await
        }
    }

    async fn launch(&self, sandbox: &mut Sandbox, start: Start<'_>) -> Result<()> {
        let Start { reason, mut record, snapshot, timeout, ticket, phases } = start;
        let plan =
            sandbox.interrupt().wait(Wait::Harmless, Box::pin(self.mounter.plan(&mut record, snapshot))).await??;
        let Plan { snapshot, volumes, warnings, pins: _pins } = plan;
        for warning in warnings {
            log::warn(&mut record, &warning);
        }
        let is_fresh = reason == Reason::New(Kin::Cold) && snapshot.manifest.memory.is_none();
        let launch = Launch {
            origin: snapshot.clone(),
            volumes,
            supply: reason.supply(),
            policy: options::policy(&record.options)?,
            announcement: self.hooks.announcement(&record, is_fresh)?,
            interrupt: sandbox.interrupt(),
            phases,
        };
        let mut run = Box::new(self.runner.start(launch, ticket).await?);
        let trust = self.egress.take_on(&mut run, &record).await?;

        record.note(self.history(reason, &record, &snapshot));
        // This comes before its time begins to count, and before the catalog knows of a new sandbox.
        let extension = snapshot.manifest.extension();
        let starts_workload =
            extension.workload.is_some() && (snapshot.manifest.memory.is_none() || extension.is_workload_pending);
        if starts_workload {
            self.start_workload(&mut run, &mut record, trust.as_ref(), reason).await?;
            phases.mark("services");
        }
        record.state = State::Running { machine: run.machine().resources().name().to_owned(), origin: snapshot.id };
        record.is_moving = false;
        record.cpus = snapshot.manifest.cpus;
        record.memory_mib = snapshot.manifest.memory_mib;
        record.disk_size = snapshot.manifest.disk.room.unwrap_or(snapshot.manifest.disk.size);
        if let Some(timeout) = timeout {
            record.started_at = Timestamp::now();
            record.set_deadline(record.started_at + timeout);
        }
        let greeted = match reason {
            // A child has its parent's files, and so the authority.
            Reason::New(Kin::Fork) => self.greet_while_storing(sandbox, &mut run, &record, None, &snapshot).await,
            Reason::New(_) => self.greet_while_storing(sandbox, &mut run, &record, trust.as_ref(), &snapshot).await,
            Reason::Restore | Reason::Rollback | Reason::Recall => run.greet_after_rollback(&record).await,
            Reason::Resume if extension.is_rolled_back => run.greet_after_rollback(&record).await,
            Reason::Resume | Reason::Arrival => run.greet(Some(&record)).await,
        };
        greeted.inspect_err(|error| self.runner.note_failed_greeting(&run, error))?;
        if !matches!(reason, Reason::New(_)) {
            install_trust(&run, &mut record, trust.as_ref(), reason).await?;
            self.records.store(&record, Some(&snapshot)).await?;
        }
        phases.mark("agent");

        if reason == Reason::Resume {
            run.start_merges();
        } else if is_writer(&record) {
            run.start_volume_merges();
        }
        if let State::Paused { snapshot } = sandbox.record().state {
            self.runner.cancel_reservation(snapshot);
        }
        self.runner.restock();
        tracing::info!(snapshot = %snapshot.id, "running");
        sandbox.set_guest(record, run);
        sandbox.open_entrance();
        Ok(())
    }

    /// A sandbox that is not new goes on even if its services fail, since there is no other way to its files.
    async fn start_workload(
        &self,
        run: &mut Run,
        record: &mut Record,
        trust: Option<&Trust>,
        reason: Reason,
    ) -> Result<()> {
        let greeted = run.greet(Some(record)).await;
        greeted.inspect_err(|error| self.runner.note_failed_greeting(run, error))?;
        install_trust(run, record, trust, reason).await?;
        let start = async {
            match trust {
                Some(trust) => trust.start_workload(run).await,
                None => run.start_workload(|_| {}).await,
            }
        };
        match self.background.unless_closing(start).await? {
            Err(error) if is_failure_of_a_service(&error) && !matches!(reason, Reason::New(_)) => {
                log::warn(record, &error.message);
                Ok(())
            }
            started => started,
        }
    }

    /// A new sandbox has no earlier record to lose, so the catalog can sync while its guest wakes.
    async fn greet_while_storing(
        &self,
        sandbox: &mut Sandbox,
        run: &mut Run,
        record: &Record,
        trust: Option<&Trust>,
        snapshot: &Pinned,
    ) -> Result<()> {
        let greet = async {
            run.greet(Some(record)).await?;
            match trust {
                Some(trust) => trust.install(run).await,
                None => Ok(()),
            }
        };
        let (stored, greeted) = tokio::join!(self.records.store(record, Some(snapshot)), greet);
        stored?;
        if let Err(error) = &greeted {
            let failed = sandbox.record().ended(Ending::StartFailed, format!("it did not start: {error}"));
            self.records.commit(sandbox, failed, None).await?;
        }
        greeted
    }

    fn history(&self, reason: Reason, record: &Record, snapshot: &Pinned) -> String {
        match (reason, &record.state) {
            (Reason::New(_), _) => "it started".to_owned(),
            (Reason::Resume, _) => "it was resumed".to_owned(),
            (Reason::Restore, State::Ended { cause, .. }) => {
                format!("it was restored from snapshot {} after it ended: {cause}", snapshot.id)
            }
            (Reason::Restore | Reason::Rollback, _) => format!("it was rolled back to snapshot {}", snapshot.id),
            (Reason::Recall, _) => "it was restored from a checkpoint".to_owned(),
            (Reason::Arrival, _) => format!("it arrived on node {}", self.records.node()),
        }
    }
}

fn is_resize(record: &Record, request: &Connect) -> bool {
    request.cpus.is_some_and(|cpus| cpus != record.cpus)
        || request.memory_mib.is_some_and(|mib| mib != record.memory_mib)
}

async fn wake_and_trust(run: &mut Run, trust: &Trust) -> Result<()> {
    run.unpark().await?;
    trust.install(run).await
}

/// A sandbox that is not new goes on even if its files cannot be written, since there is no other way to them.
async fn install_trust(run: &Run, record: &mut Record, trust: Option<&Trust>, reason: Reason) -> Result<()> {
    let Some(trust) = trust else { return Ok(()) };
    // The guest's death, and damage, have codes.
    let blames_files =
        |error: &Error| matches!(error.kind, ErrorKind::Invalid | ErrorKind::Internal) && error.code.is_none();
    match trust.install(run).await {
        Err(error) if blames_files(&error) && !matches!(reason, Reason::New(_)) => {
            log::warn(record, &error.message);
            Ok(())
        }
        installed => installed,
    }
}
