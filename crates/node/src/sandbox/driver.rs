//! The body of a sandbox's task: it chooses what happens next, and has one of the roles carry that out.
//!
//! One thing happens at a time. In order of precedence: a delete, the deadline, the end or the adoption of the guest, a
//! request from the queue, and the closing of the node.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::observation::Ending;
use aenv_catalog::{OnTimeout, Sandbox as Record};
use jiff::Timestamp;

use super::{
    adoption::Found,
    ender::{Ender, with_loss},
    handover::Handover,
    lifecycle::{self, Event, Move, Phase, Refusal},
    queue::{Deadline, Queue, Waiting},
    reclaimer::Reclaimer,
    records::Records,
    request::{Answer, Product, Request},
    saver::{Saver, Suspension},
    starter::Starter,
    state::Sandbox,
    volume_saver::VolumeSaver,
};
use crate::{
    background::Background,
    error::{Error, ErrorKind, Result},
    interrupt::Urgency,
    phases::Phases,
    run::{Adopted, Contents, Death},
    volume::is_writer,
};

/// How long a sandbox runs on after it could not be stopped at its deadline.
const RETRY: Duration = Duration::from_secs(30);
/// How often the requests that wait for an adoption are checked for having waited too long.
const ADOPTION_TICK: Duration = Duration::from_millis(500);
/// How long a server that stops waits to add to a sandbox's record.
const STORE_WITHIN: Duration = Duration::from_secs(2);

/// What all of a node's drivers work with.
pub struct Roles {
    pub records: Records,
    pub ender: Arc<Ender>,
    pub starter: Arc<Starter>,
    pub saver: Saver,
    pub reclaimer: Reclaimer,
    pub handover: Handover,
    pub volumes: VolumeSaver,
    pub background: Background,
    /// How long a request waits for its sandbox's guest to be adopted.
    pub adoption_patience: Duration,
    /// How long a deadline waits for requests that came in time to avert it.
    pub reprieve: Duration,
}

pub struct Driver {
    roles: Arc<Roles>,
    queue: Arc<Queue>,
    sandbox: Sandbox,
    postponed: Option<Postponed>,
    began: Instant,
    volumes: VolumeSaver,
}

/// A deadline that could not be met, and when that is tried again.
struct Postponed {
    deadline: Timestamp,
    until: Timestamp,
}

/// What [`Driver::step`] chose.
enum Step {
    Serve(Waiting),
    Apply(Request),
    LookAgain,
    Close,
}

impl Driver {
    pub fn new(roles: Arc<Roles>, queue: Arc<Queue>, sandbox: Sandbox) -> Self {
        Self { volumes: roles.volumes.clone(), roles, queue, sandbox, postponed: None, began: Instant::now() }
    }

    pub fn record(&self) -> &Record {
        self.sandbox.record()
    }

    /// Drives the sandbox for as long as it has a guest. If the node closes first, the guest is left running for the next
    /// server, and nothing is returned.
    pub async fn drive_guest(mut self) -> Option<Self> {
        while self.sandbox.has_guest() {
            // The boxes keep the task of an idle sandbox small.
            match self.step().await {
                Step::Serve(waiting) => Box::pin(self.serve(waiting)).await,
                Step::Apply(Request::Deadline) => Box::pin(self.meet_deadline()).await,
                Step::Apply(request) => {
                    if let Err(error) = Box::pin(self.under_deadline(request, Timestamp::now())).await {
                        tracing::warn!("{error}");
                    }
                }
                Step::LookAgain => {}
                Step::Close => {
                    if let Ok(run) = self.sandbox.run() {
                        let _ = run.unpark().await;
                    }
                    // The next server reads the guest's journal again, but not what only this one knows.
                    let recorder = self.sandbox.recorder();
                    Box::pin(recorder.read_counters()).await;
                    let _ = tokio::time::timeout(STORE_WITHIN, Box::pin(recorder.store())).await;
                    self.sandbox.abandon();
                    return None;
                }
            }
        }
        Some(self)
    }

    async fn step(&mut self) -> Step {
        let deadline = self.deadline();
        let holds_end_back = self.holds_end_back();
        if !holds_end_back && let Some(waiting) = self.queue.pop_urgent(deadline) {
            return Step::Serve(waiting);
        }
        if deadline.is_some_and(Deadline::has_passed) {
            return Step::Apply(Request::Deadline);
        }
        let phase = self.sandbox.phase();
        let record = self.sandbox.record().clone();
        let patience = self.roles.adoption_patience;
        let can_serve = |waiting: &Waiting| {
            let must_wait = lifecycle::next(phase, waiting.request.event(&record)) == Move::Wait
                || holds_end_back && matches!(waiting.request, Request::Delete);
            !must_wait || waiting.arrived_at + patience <= Timestamp::now()
        };
        tokio::select! {
            biased;
            news = self.sandbox.news() => match news {
                Found::Guest(adopted) => Step::Apply(Request::Adopt(adopted)),
                Found::Lost(death) => Step::Apply(Request::Lose(death)),
                Found::LeftRunning => Step::Close,
            },
            _ = Deadline::passed(deadline) => Step::LookAgain,
            waiting = self.queue.next(can_serve) => Step::Serve(waiting),
            () = tokio::time::sleep(ADOPTION_TICK), if phase == Phase::Adopting => Step::LookAgain,
            // An adoption sees the closing itself, and must first let go of its guest.
            () = self.roles.background.closing(), if phase == Phase::Running => Step::Close,
        }
    }

    /// Whether a delete or the deadline must wait for the adoption, since only the guest can save its volumes.
    fn holds_end_back(&self) -> bool {
        self.sandbox.phase() == Phase::Adopting
            && self.began.elapsed() < self.roles.adoption_patience
            && is_writer(self.record())
    }

    /// The deadline of a sandbox that has a guest, unless it must wait for the guest to be adopted.
    fn deadline(&self) -> Option<Deadline> {
        let record = self.sandbox.record();
        let can_be_met = matches!(self.next(&Request::Deadline), Move::To(_));
        if !self.sandbox.has_guest() || !can_be_met || self.holds_end_back() {
            return None;
        }
        let postponed = self.postponed.as_ref().filter(|postponed| postponed.deadline == record.end_at);
        let urgency = match record.on_timeout {
            OnTimeout::Kill => Urgency::Timeout,
            OnTimeout::Pause { .. } => Urgency::Pause,
        };
        Some(Deadline { time: postponed.map_or(record.end_at, |postponed| postponed.until), urgency })
    }

    async fn meet_deadline(&mut self) {
        let Err(error) = self.apply(Request::Deadline, Timestamp::now()).await else { return };
        if error.kind == ErrorKind::Internal && self.sandbox.has_guest() {
            tracing::error!("cannot stop at the deadline, and will try again: {error}");
        } else {
            tracing::warn!("cannot stop at the deadline: {error}");
        }
        self.postponed = Some(Postponed { deadline: self.record().end_at, until: Timestamp::now() + RETRY });
    }

    pub async fn serve(&mut self, Waiting { request, arrived_at, reply }: Waiting) {
        let result = self.under_deadline(request, arrived_at).await;
        let _ = reply.send(result.map(|product| Answer {
            record: self.sandbox.record().clone(),
            entrance: self.sandbox.entrance(),
            has_guest: self.sandbox.has_guest(),
            product,
        }));
    }

    /// Handles a request, whose long waits are cut short if the deadline passes meanwhile.
    async fn under_deadline(&mut self, request: Request, asked_at: Timestamp) -> Result<Product> {
        let queue = self.queue.clone();
        let deadline = self.deadline();
        let may_avert = deadline.is_some_and(|deadline| deadline.may_be_averted_by(&request, asked_at));
        let reprieve = self.roles.reprieve;
        let result = tokio::select! {
            biased;
            result = self.handle(request, asked_at) => result,
            never = queue.press_at(deadline, may_avert, reprieve) => match never {},
        };
        queue.stop_pressing();
        result
    }

    /// Applies a request, with whatever must come before and after it in a cluster.
    async fn handle(&mut self, request: Request, asked_at: Timestamp) -> Result<Product> {
        let roles = self.roles.clone();
        let is_departure = matches!(request, Request::Depart);
        if let Event::Node(_) = request.event(self.record()) {
            let result = self.apply(request, asked_at).await;
            let is_wanted = !roles.background.is_closing() && self.sandbox.interrupt().urgency() != Urgency::Delete;
            if is_departure
                && result.is_err()
                && is_wanted
                && let Some(_permit) = roles.handover.permit_return().await
            {
                self.arrive(Timestamp::now()).await?;
            }
            return result;
        }
        let was_ours = roles.records.is_ours(self.record());
        roles.handover.claim(&mut self.sandbox).await?;
        let result = async {
            if self.next(&request) == Move::ArriveFirst {
                self.arrive(asked_at).await?;
            }
            self.apply(request, asked_at).await
        };
        let result = result.await;
        if (!was_ours || result.is_err())
            && let Err(error) = roles.handover.let_go_if_unfit(&mut self.sandbox, result.as_ref().err()).await
        {
            tracing::warn!("cannot leave it to other nodes: {error}");
        }
        result
    }

    /// Ends the journey of a sandbox that is moving.
    async fn arrive(&mut self, asked_at: Timestamp) -> Result<()> {
        let is_overdue = self.sandbox.phase() == Phase::Moving && self.record().end_at <= Timestamp::now();
        self.apply(if is_overdue { Request::Deadline } else { Request::Arrive }, asked_at).await.map(drop)
    }

    fn next(&self, request: &Request) -> Move {
        lifecycle::next(self.sandbox.phase(), request.event(self.record()))
    }

    /// Makes one move, if it is legal.
    async fn apply(&mut self, request: Request, asked_at: Timestamp) -> Result<Product> {
        let from = self.sandbox.phase();
        let event = request.event(self.record());
        let target = match lifecycle::next(from, event) {
            Move::To(phase) => Some(phase),
            Move::Stay => Some(from),
            Move::FollowCatalog => None,
            Move::Nothing => return Ok(Product::None),
            Move::Refuse(refusal) => return Err(refuse(refusal, self.record())),
            Move::Wait | Move::ArriveFirst => {
                let id = self.sandbox.id();
                let message =
                    format!("the hypervisor of sandbox {id} has not answered since the server started; try again");
                return Err(Error::unresponsive(message));
            }
        };
        let had_guest = self.sandbox.has_guest();
        let performed = Box::pin(self.perform(request, asked_at)).await;
        if performed.is_err() {
            Box::pin(self.volumes.after_failure(&mut self.sandbox)).await;
        }
        let product = performed?;
        let phase = self.sandbox.phase();
        tracing::debug!("{event:?}: from {from:?} to {phase:?}");
        if target.is_some_and(|target| target != phase) {
            tracing::error!("{event:?} took the sandbox from {from:?} to {phase:?}, which is not a legal move");
        }
        Ok(if !had_guest && self.sandbox.has_guest() { Product::Guest } else { product })
    }

    async fn perform(&mut self, request: Request, asked_at: Timestamp) -> Result<Product> {
        let Roles { records, ender, starter, saver, reclaimer, handover, .. } = &*self.roles;
        let sandbox = &mut self.sandbox;
        let volumes = &mut self.volumes;
        let loss = volumes.before(sandbox, &request).await?;
        match request {
            Request::Start(guest) => starter.create(sandbox, guest).await?,
            Request::Connect(connect, _) if sandbox.has_guest() => starter.rejoin(sandbox, &connect).await?,
            Request::Connect(connect, phases) => starter.resume(sandbox, &connect, asked_at, &phases).await?,
            Request::Wake => starter.wake(sandbox, asked_at).await?,
            Request::Restore(timeout, phases) => starter.restore(sandbox, timeout, asked_at, &phases).await?,
            Request::Rollback(snapshot, phases) => starter.roll_back(sandbox, snapshot, asked_at, &phases).await?,
            Request::Recall(recall, phases) => starter.recall(sandbox, *recall, asked_at, &phases).await?,
            Request::Arrive => starter.arrive(sandbox, asked_at).await?,
            Request::Adopt(Adopted::Running(run)) => starter.adopt(sandbox, run).await?,
            Request::Adopt(Adopted::Saved(snapshot)) => reclaimer.move_to_new_machine(sandbox, snapshot).await?,
            Request::Reclaim(reclaim) => reclaimer.reclaim(sandbox, reclaim).await?,

            Request::Pause(contents, phases) => {
                saver.suspend(sandbox, volumes, Suspension::Pause(contents), &phases).await?
            }
            Request::Capture(phases) => {
                return Ok(Product::Snapshot(saver.snapshot(sandbox, Contents::Everything, asked_at, &phases).await?));
            }
            Request::Checkpoint(checkpoint, phases) => {
                let snapshot = saver.snapshot(sandbox, Contents::Everything, asked_at, &phases).await?;
                saver.add_to_checkpoint(sandbox, &snapshot, &checkpoint).await?;
            }
            Request::Publish { name, contents, phases } => {
                let snapshot = saver.snapshot(sandbox, contents, asked_at, &phases).await?;
                let build = saver.publish(sandbox, snapshot, name).await?;
                phases.mark("catalog");
                return Ok(Product::Build(Box::new(build)));
            }

            Request::SaveVolumes => volumes.save_whole(sandbox).await?,

            Request::Delete => ender.delete(sandbox, loss).await?,
            Request::Lose(Death { ending, cause }) => {
                ender.fail(sandbox, Death { ending, cause: with_loss(&cause, loss.as_deref()) }).await;
            }
            Request::Expire => {
                let cause = with_loss("it stayed paused for longer than its retention", loss.as_deref());
                ender.end(sandbox, Ending::Expired, &cause).await?;
            }
            Request::Deadline => match sandbox.record().on_timeout {
                OnTimeout::Kill => ender.time_out(sandbox, loss).await?,
                OnTimeout::Pause { .. } if !sandbox.has_guest() => handover.stay_paused(sandbox).await?,
                OnTimeout::Pause { memory } => {
                    saver.pause_at_deadline(sandbox, volumes, Contents::with_memory(memory)).await?
                }
            },

            Request::SetTimeout(timeout) => records.set_timeout(sandbox, timeout).await?,
            Request::Extend(timeout) => records.extend(sandbox, timeout).await?,
            Request::SetNetwork(admitted) => starter.set_network(sandbox, *admitted).await?,
            Request::PatchExtensionParams(patch) => starter.patch_extension_params(sandbox, patch).await?,
            Request::SetRetention(seconds) => records.set_retention(sandbox, seconds).await?,

            Request::Depart => {
                if sandbox.has_guest() {
                    saver.suspend(sandbox, volumes, Suspension::Departure, &Phases::start()).await?;
                }
                handover.send_off(sandbox).await?;
            }
            Request::LetGo => handover.let_go(sandbox).await?,
            Request::Reconcile => handover.reconcile(sandbox).await?,

            Request::Console => return Ok(Product::Console(sandbox.console())),
            Request::Look | Request::Peek => {}
        }
        Ok(Product::None)
    }
}

fn refuse(refusal: Refusal, record: &Record) -> Error {
    let id = &record.id;
    match refusal {
        Refusal::AlreadyRunning => Error::conflict(format!("sandbox {id} is already running")),
        Refusal::AlreadyPaused => Error::conflict(format!("sandbox {id} is already paused")),
        Refusal::NoTimeout => {
            Error::conflict(format!("sandbox {id} is paused, and has no timeout until it is resumed"))
        }
        Refusal::NotResumed => Error::no_sandbox(id, Some("it is paused; resume it first")).with_code("sandbox_paused"),
        Refusal::NotFailed => {
            Error::conflict(format!("sandbox {id} has not failed; use `aenv resume` or `aenv rollback`"))
        }
        Refusal::Ended => Error::ended(record),
        Refusal::Elsewhere => Error::moved(id),
    }
}
