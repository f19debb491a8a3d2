//! Starting guests. Every guest on the node starts here, and none without a ticket from admission.
//!
//! A guest's network policy is in force before any program of its snapshot runs.

use std::{sync::Arc, time::Duration};

use aenv_api::{control, team::Team};
use aenv_catalog::Snapshot;
use aenv_net::Policy;
use aenv_store::manifest::MountedVolume;
use aenv_vm::Shape;
use uuid::Uuid;

use super::{
    base::{Bases, fits_base, on_base},
    capture::Contents,
    guest::{Run, RunFactory},
    memory::Then,
};
use crate::{
    blobs::Pinned,
    capacity::{Admission, Ticket},
    error::{Error, ErrorKind, Result},
    hooks::{self, Announcement},
    interrupt::{Interrupt, Wait},
    machine::{Machine, Paging, Pool, Stock, has_usual_disks},
    names,
    phases::Phases,
};

/// How long a build waits for room.
const BUILD_PATIENCE: Duration = Duration::from_secs(600);

/// How a snapshot is used, which decides where in the pool its machine may come from. Those without memory all share
/// their base's machines.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Supply {
    /// It may be started again and again, so it can have a shelf of its own.
    Repeated,
    /// It is a paused sandbox's, and no other guest shares it.
    Sole,
    /// Other guests may share it now, as a fork's children do, but none is expected later.
    Shared,
    /// It needs a new machine that maps only the pages that its guest touches.
    Traced,
}

/// How to start a sandbox's guest.
pub struct Launch<'a> {
    pub origin: Arc<Pinned>,
    /// If the origin has memory, these must begin with its own. The caller keeps the others' layers pinned and located.
    pub volumes: Vec<MountedVolume>,
    pub supply: Supply,
    pub policy: Policy,
    pub announcement: Option<Announcement>,
    pub interrupt: &'a Interrupt,
    pub phases: &'a Phases,
}

/// What a guest starts from.
struct Source {
    snapshot: Arc<Pinned>,
    supply: Supply,
    /// All that it is to have, those of the snapshot included.
    volumes: Vec<MountedVolume>,
    /// What the custom extension is told before any of its programs run.
    announcement: Option<Announcement>,
}

impl Source {
    fn new(snapshot: Arc<Pinned>, supply: Supply) -> Self {
        Self { volumes: snapshot.manifest.volumes(), snapshot, supply, announcement: None }
    }

    async fn announce(&self, machine: &mut Machine, phases: &Phases) -> Result<()> {
        if let Some(announcement) = &self.announcement {
            machine.announce(announcement).await?;
            phases.mark("hook");
        }
        Ok(())
    }
}

/// What a guest may reach.
enum Network {
    Under(Policy),
    None,
}

/// One attempt to bring a saved guest to life.
struct Restore<'a> {
    saved: &'a Arc<Pinned>,
    /// If `saved` is a base, the snapshot that has its memory and the disk to give it.
    root: Option<&'a Arc<Pinned>>,
    source: &'a Source,
    network: &'a Network,
    phases: &'a Phases,
}

/// The outcome of asking a saved guest for the files that it had only cached.
pub enum Flushed {
    /// The disks of this snapshot hold every file.
    Whole(Arc<Pinned>),
    /// The guest cannot give them, for this reason. Its disks hold what it had synced.
    Impossible(Error),
}

pub struct Runner {
    factory: Arc<RunFactory>,
    bases: Arc<Bases>,
    pool: Arc<Pool>,
    admission: Arc<Admission>,
}

impl Runner {
    pub fn new(factory: Arc<RunFactory>, bases: Bases, pool: Arc<Pool>, admission: Arc<Admission>) -> Self {
        Self { factory, bases: Arc::new(bases), pool, admission }
    }

    /// Makes the base for disks of this size, unless there is one. It waits for its own ticket.
    pub async fn prepare(&self, shape: Shape) -> Result<()> {
        if self.bases.find(shape).is_none() {
            let _ticket = self.admission.admit(BUILD_PATIENCE).await?;
            self.bases.get(shape, &Phases::start()).await?;
        }
        Ok(())
    }

    /// Has the pool get ready for the first starts of a snapshot.
    pub fn expect(&self, snapshot: Arc<Pinned>) {
        let saved = match snapshot.manifest.memory {
            Some(_) => Some(snapshot),
            None => self.bases.find(snapshot.shape()).filter(|_| fits_base(&snapshot.manifest)),
        };
        if let Some(saved) = saved {
            self.pool.stock(Stock::Loaded(saved));
        }
    }

    /// Must follow a first greeting that has failed. A base that loads may still be unable to run, which would fail every
    /// start of its size.
    pub fn note_failed_greeting(&self, run: &Run, error: &Error) {
        if (error.blames_saved_memory() || error.is_damage())
            && let Some(base) = self.bases.suspect(&run.origin.manifest)
        {
            tracing::warn!("a guest did not wake, so the base snapshot of its size is made again: {error}");
            self.pool.discard(base.id);
        }
    }

    /// Gives up any machine that waits for a paused sandbox which has gone on in some other way.
    pub fn cancel_reservation(&self, snapshot: Uuid) {
        self.pool.discard(snapshot);
    }

    /// Replaces the machines that starts have taken. It is left until a guest has woken, which it would slow down.
    pub fn restock(&self) {
        self.pool.refill();
    }

    /// Returns once the guest's CPUs run or, if it boots, once its agent listens. [`Run::greet`] must follow.
    pub async fn start(&self, launch: Launch<'_>, ticket: Ticket) -> Result<Run> {
        let Launch { origin, volumes, supply, policy, announcement, interrupt, phases } = launch;
        let source = Source { snapshot: origin, supply, volumes, announcement };
        let run = self.launch(source, Network::Under(policy), interrupt, phases, &ticket).await?;
        ticket.spend();
        Ok(run)
    }

    /// Starts and greets a guest that has no network, and only holds a volume for the calls on its files.
    pub async fn start_for_volume(&self, team: &Team, root: Arc<Pinned>, volume: MountedVolume) -> Result<Run> {
        let ticket = self.admission.admit_for(team, Duration::ZERO).await?;
        let source = Source { snapshot: root, supply: Supply::Shared, volumes: vec![volume], announcement: None };
        let mut run = self.launch(source, Network::None, &Interrupt::default(), &Phases::start(), &ticket).await?;
        ticket.spend();
        run.greet(None).await.inspect_err(|error| self.note_failed_greeting(&run, error))?;
        self.restock();
        Ok(run)
    }

    /// Like [`Self::start`], for a guest that belongs to no sandbox. It waits for its own ticket.
    pub async fn start_for_build(&self, origin: Arc<Pinned>, supply: Supply) -> Result<Run> {
        let ticket = self.admission.admit(BUILD_PATIENCE).await?;
        let phases = &Phases::start();
        let volumes = origin.manifest.volumes();
        let policy = Policy::for_build();
        let interrupt = &Interrupt::default();
        self.start(Launch { origin, volumes, supply, policy, announcement: None, interrupt, phases }, ticket).await
    }

    /// Whether a snapshot has memory that can be restored here. Only then can [`Self::flush`] add anything to its disks.
    pub fn can_restore_memory(&self, snapshot: &Pinned) -> bool {
        self.factory.machines.can_restore_memory(&snapshot.manifest)
    }

    /// Wakes a copy of a saved guest to write the files that it had only cached. Its programs run for that moment, so it
    /// has no network. The copy is gone on return, and the ticket can serve another guest.
    pub async fn flush(&self, snapshot: Arc<Pinned>, interrupt: &Interrupt, ticket: &Ticket) -> Result<Flushed> {
        if !self.can_restore_memory(&snapshot) {
            return Ok(Flushed::Whole(snapshot));
        }
        let phases = Phases::start();
        let frozen = async {
            let source = Source::new(snapshot, Supply::Sole);
            let mut run = self.launch(source, Network::None, interrupt, &phases, ticket).await?;
            run.freeze_filesystems().await?;
            Result::<_>::Ok(run)
        };
        let mut run = match frozen.await {
            // Files are given up only for a fault in the snapshot itself, never for one that a second attempt may not meet.
            Err(error) if error.blames_saved_memory() || error.is_damage() => return Ok(Flushed::Impossible(error)),
            run => run?,
        };
        Ok(Flushed::Whole(Arc::new(run.capture(Contents::Disks, Then::Stop, &phases).await?)))
    }

    async fn launch(
        &self,
        source: Source,
        network: Network,
        interrupt: &Interrupt,
        phases: &Phases,
        _: &Ticket,
    ) -> Result<Run> {
        let started = async {
            tokio::select! {
                biased;
                started = self.machine(&source, &network, phases) => started,
                // A machine from the pool may ask nothing of the block server, and would only hang on a page fault.
                error = self.factory.block.until_unavailable() => Err(error.into()),
            }
        };
        // Unboxed, this is nested too deeply for the compiler.
        let (machine, mut origin) = interrupt.wait(Wait::Harmless, Box::pin(started)).await??;
        if source.volumes != origin.manifest.volumes() {
            let mut manifest = origin.manifest.clone();
            manifest.set_volumes(source.volumes);
            origin = Arc::new(Pinned::new(&self.factory.pins, Snapshot { id: origin.id, manifest })?);
        }
        self.factory.start(machine, origin, interrupt)
    }

    /// Returns a running machine, and the snapshot that it has started from.
    async fn machine(&self, source: &Source, network: &Network, phases: &Phases) -> Result<(Machine, Arc<Pinned>)> {
        let origin = source.snapshot.clone();
        let supply = source.supply;
        if let Some(announcement) = source.announcement.as_ref().filter(|announcement| announcement.is_fresh) {
            return self.boot_fresh(source, announcement, network, phases).await;
        }
        if fits_base(&origin.manifest) {
            return self.start_on_base(source, network, phases).await;
        }
        let Some(memory) = &origin.manifest.memory else {
            let mut machine = self.factory.machines.of(&origin, Paging::Shared, phases).await?;
            self.finish_boot(&mut machine, source, network, phases).await?;
            source.announce(&mut machine, phases).await?;
            return Ok((machine, origin));
        };
        if let Some(obstacle) = self.factory.machines.obstacle(&origin.manifest) {
            return Err(Error::invalid(format!(
                "the snapshot's memory cannot be restored here: {obstacle}. Pull a template again; a paused sandbox can \
                 boot from its disk, by connecting with `memory: false`"
            )));
        }
        if memory.guest.protocol > control::VERSION {
            return Err(Error::internal("the snapshot has a newer agent; upgrade aenv"));
        }
        let restore = Restore { saved: &origin, root: None, source, network, phases };
        let paging = if supply == Supply::Traced { Paging::Exact } else { Paging::Shared };
        let machine = self.restore(&restore, self.take_pooled(&origin, supply), paging).await?;
        if supply == Supply::Repeated {
            self.pool.keep_memory(&origin, machine.exports().memory);
        }
        Ok((machine, origin))
    }

    fn take_pooled(&self, snapshot: &Arc<Pinned>, supply: Supply) -> Option<Machine> {
        let blank = || has_usual_disks(&snapshot.manifest).then(|| Stock::Blank(snapshot.shape()));
        match supply {
            Supply::Repeated => self.pool.take_if_repeated(snapshot).or_else(|| self.borrow_blank(snapshot)),
            Supply::Sole => self.pool.take_reserved(snapshot).or_else(|| self.pool.take(blank()?)),
            Supply::Shared if self.blanks_share_memory() => self.pool.take(blank()?),
            Supply::Shared | Supply::Traced => None,
        }
    }

    /// For a snapshot whose own shelf is empty.
    fn borrow_blank(&self, snapshot: &Pinned) -> Option<Machine> {
        let fits = self.blanks_share_memory() && has_usual_disks(&snapshot.manifest);
        fits.then(|| self.pool.borrow(&Stock::Blank(snapshot.shape())))?
    }

    /// Otherwise each guest on a blank machine has its own copy of its snapshot's pages in the host's cache.
    fn blanks_share_memory(&self) -> bool {
        self.factory.machines.engine().opens_memory_at_load()
    }

    async fn start_on_base(
        &self,
        source: &Source,
        network: &Network,
        phases: &Phases,
    ) -> Result<(Machine, Arc<Pinned>)> {
        let disk = &source.snapshot;
        let mut may_replace_base = true;
        loop {
            let base = self.bases.get(disk.shape(), phases).await?;
            let origin = Arc::new(on_base(&self.factory, disk, &base)?);
            let pooled = self.pool.take(Stock::Loaded(base.clone())).or_else(|| self.borrow_blank(&base));
            let restore = Restore { saved: &base, root: Some(&origin), source, network, phases };
            let error = match self.restore(&restore, pooled, Paging::Shared).await {
                Ok(machine) => {
                    self.pool.keep_memory(&base, machine.exports().memory);
                    return Ok((machine, origin));
                }
                Err(error) => error,
            };
            // A bad base would fail every start of its size. Loading it alone tells that from a bad disk.
            let has_other_cause = error.kind == ErrorKind::Unavailable || hooks::is_refusal(&error);
            let is_suspect = std::mem::take(&mut may_replace_base) && !has_other_cause;
            if !is_suspect || self.factory.machines.of(&base, Paging::Shared, &Phases::start()).await.is_ok() {
                return Err(error);
            }
            tracing::warn!("the base snapshot of its size cannot be loaded, and is made again: {error}");
            self.bases.forget(&base);
            self.pool.discard(base.id);
        }
    }

    /// A cold start that the custom extension is told of. It really boots, since the extension may add to the kernel's
    /// arguments, and must have the guest's network before it answers.
    async fn boot_fresh(
        &self,
        source: &Source,
        announcement: &Announcement,
        network: &Network,
        phases: &Phases,
    ) -> Result<(Machine, Arc<Pinned>)> {
        let machines = &self.factory.machines;
        let mut resources = machines.reserve_slot().await?;
        let added = resources.announce(announcement).await?;
        phases.mark("hook");
        let mut manifest = source.snapshot.manifest.clone();
        manifest.boot_arguments = format!("{} {added}", manifest.boot_arguments).trim().to_owned();
        names::check_boot_arguments(&manifest.boot_arguments)
            .map_err(|error| error.advise("that includes those which the custom extension adds, so give fewer"))?;
        let origin = Arc::new(Pinned::new(&self.factory.pins, Snapshot { id: source.snapshot.id, manifest })?);
        let mut machine = machines.within(resources, &origin, Paging::Shared, phases).await?;
        self.finish_boot(&mut machine, source, network, phases).await?;
        Ok((machine, origin))
    }

    async fn finish_boot(
        &self,
        machine: &mut Machine,
        source: &Source,
        network: &Network,
        phases: &Phases,
    ) -> Result<()> {
        if !source.volumes.is_empty() {
            self.factory.machines.attach_volumes(machine, &source.volumes).await?;
        }
        // A booting guest runs nothing from its disk until it is greeted.
        network.impose_on(machine).await?;
        machine.booted().await?;
        phases.mark("boot");
        Ok(())
    }

    async fn restore(&self, restore: &Restore<'_>, pooled: Option<Machine>, paging: Paging) -> Result<Machine> {
        if let Some(machine) = pooled {
            match self.wake(machine, restore).await {
                // It may have died while it waited. A new machine would meet an outage just the same.
                Err(error) if error.kind == ErrorKind::Internal => {
                    tracing::warn!("a machine from the pool failed: {error}")
                }
                woken => return woken,
            }
        }
        self.wake(self.factory.machines.of(restore.saved, paging, restore.phases).await?, restore).await
    }

    async fn wake(&self, mut machine: Machine, restore: &Restore<'_>) -> Result<Machine> {
        let Restore { saved, root, source, network, phases } = *restore;
        let machines = &self.factory.machines;
        let was_blank = machine.is_blank();
        if was_blank {
            machine = machines.attach(machine, saved, phases).await?;
        }
        machines.finish(&mut machine, saved).await?;
        phases.mark("load");
        if let Some(root) = root {
            machines.attach_root(&mut machine, root).await?;
            phases.mark("disk");
        }
        if !source.volumes.is_empty() {
            machines.attach_volumes(&mut machine, &source.volumes).await?;
            phases.mark("volumes");
        }
        network.impose_on(&mut machine).await?;
        source.announce(&mut machine, phases).await?;
        match machine.resume().await {
            Ok(()) => {}
            Err(error) if error.kind == ErrorKind::Internal && machine.has_exited() => {
                return Err(machine.exit_error().await);
            }
            Err(error) => return Err(machine.resources().explain(error).await),
        }
        phases.mark("resume");
        // On a busy host, reading ahead any sooner would hold the load up.
        if was_blank {
            machines.prefetch(saved, machine.exports().memory);
        }
        Ok(machine)
    }
}

impl Network {
    async fn impose_on(&self, machine: &mut Machine) -> Result<()> {
        let slot = machine.slot()?;
        match self {
            Self::Under(policy) => Ok(slot.enforce(policy.clone()).await?),
            Self::None => Ok(slot.isolate().await?),
        }
    }
}
