//! A running guest: talking to its agent, freezing and thawing it, and learning of its end.
//!
//! A run knows how it has frozen its guest, so [`Run::thaw`] is right after any failure. Dropping a run kills the guest
//! and cuts every connection into it.

use std::{sync::Arc, time::Duration};

use aenv_api::{
    control::{self, Init, InitRequest, ProcessDefaults},
    observation::Ending,
};
use aenv_block::Client;
use aenv_catalog::Sandbox as Record;
use aenv_store::{
    Pin, Pins,
    manifest::{Drive, Guest, Host, Manifest, MountedVolume},
};
use aenv_vm::ExitReason;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};
use uuid::Uuid;

use super::{
    layers::{LayerIds, LayerStore, Layers},
    record::{Activity, RunRecord},
};
use crate::{
    blobs::Pinned,
    capacity::Withheld,
    error::Result,
    interrupt::{Interrupt, Wait},
    machine::{Link, Machine, Machines, agent, services},
};

/// What a guest booted with, and keeps through every snapshot of its memory.
pub(super) struct Booted {
    pub guest: Guest,
    pub modules: Uuid,
    /// Only its CPU matters.
    pub host: Host,
}

/// What all of a node's runs are put together from.
pub struct RunFactory {
    pub(super) machines: Arc<Machines>,
    pub(super) block: Arc<Client>,
    pub(super) pins: Pins,
    layers: Arc<LayerStore>,
    agent_timeout: Duration,
}

impl RunFactory {
    pub fn new(
        machines: Arc<Machines>,
        block: Arc<Client>,
        pins: Pins,
        layers: LayerStore,
        agent_timeout: Duration,
    ) -> Self {
        Self { machines, block, pins, layers: Arc::new(layers), agent_timeout }
    }

    /// Makes a run of a machine that has just booted `origin`, or has been restored from it.
    pub(super) fn start(
        self: &Arc<Self>,
        mut machine: Machine,
        origin: Arc<Pinned>,
        interrupt: &Interrupt,
    ) -> Result<Run> {
        machine.set_interrupt(interrupt.clone());
        let booted = match &origin.manifest.memory {
            Some(memory) => {
                Booted { guest: memory.guest.clone(), modules: memory.modules.id, host: memory.host.clone() }
            }
            None => {
                let (kernel, modules) = self.machines.kernel();
                let agent = env!("CARGO_PKG_VERSION").to_owned();
                let guest = Guest { kernel: kernel.to_owned(), agent, protocol: control::VERSION };
                Booted { guest, modules, host: self.machines.host_for_new_guests() }
            }
        };
        let layers = LayerIds::of(&origin.manifest);
        let run = self.assemble(machine, origin, booted, layers)?;
        run.write_record(Activity::None)?;
        Ok(run)
    }

    pub(super) fn assemble(
        self: &Arc<Self>,
        machine: Machine,
        origin: Arc<Pinned>,
        Booted { guest, modules, host }: Booted,
        layers: LayerIds,
    ) -> Result<Run> {
        let cut = CancellationToken::new();
        let withheld = Arc::new(Withheld::default());
        Ok(Run {
            factory: self.clone(),
            link: Link::new(machine.network().clone(), cut.clone(), withheld.clone(), self.agent_timeout),
            _cut: cut.drop_guard(),
            layers: self.layers.open(&origin.manifest, machine.exports(), layers)?,
            modules: self.pins.pin(modules)?,
            defaults: origin.manifest.process_defaults(),
            frozen: Frozen::No,
            are_volumes_frozen: false,
            thawing: None,
            lag: Duration::ZERO,
            withheld,
            machine,
            origin,
            guest,
            booted_on: host,
        })
    }
}

pub struct Run {
    pub(super) factory: Arc<RunFactory>,
    pub(super) machine: Machine,
    pub(super) link: Link,
    _cut: DropGuard,
    /// The snapshot that the present hypervisor started from, with the memory of its base if it had none of its own.
    pub(super) origin: Arc<Pinned>,
    pub(super) guest: Guest,
    pub(super) booted_on: Host,
    pub(super) modules: Pin,
    /// The origin's, with the sandbox's variables on top.
    pub(super) defaults: ProcessDefaults,
    pub(super) layers: Layers,
    pub(super) frozen: Frozen,
    /// They are frozen by themselves, and stay so through a capture that follows.
    pub(super) are_volumes_frozen: bool,
    /// After a freeze or a thaw of the filesystems that the agent did not confirm, asks it to thaw until it does.
    thawing: Option<AbortOnDropHandle<()>>,
    /// How long its CPUs have stood still since its clock was set.
    lag: Duration,
    pub(super) withheld: Arc<Withheld>,
}

/// What an operation has stopped, and must start again unless it ends the run. Parking is apart from this.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Frozen {
    No,
    Cpus,
    Filesystems,
}

/// Why a guest ended by itself.
pub struct Death {
    pub ending: Ending,
    pub cause: String,
}

impl Run {
    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Of the snapshot that it started from.
    pub fn manifest(&self) -> &Manifest {
        &self.origin.manifest
    }

    pub fn slot(&mut self) -> Result<&mut aenv_net::Slot> {
        self.machine.slot()
    }

    pub fn withheld(&self) -> &Arc<Withheld> {
        &self.withheld
    }

    /// Replaces what the next greeting gives the guest's commands.
    pub fn set_defaults(&mut self, defaults: ProcessDefaults) {
        self.defaults = defaults;
    }

    /// Leaves the guest running, with all that it has on the host, for the next server to take over.
    pub fn abandon(self) {
        std::mem::forget(self);
    }

    pub(super) fn write_record(&self, activity: Activity) -> Result<()> {
        let record = RunRecord {
            slot: self.machine.slot_index(),
            exports: self.machine.exports().clone(),
            origin: (**self.origin).clone(),
            guest: self.guest.clone(),
            booted_on: Some(self.booted_on.clone()),
            modules: self.modules.id(),
            layers: self.layers.ids(),
            activity,
            spoiled: self.layers.spoiled().map(str::to_owned),
        };
        record.write(&self.machine.resources().record_path())
    }

    /// Gives the guest the time, fresh randomness and the identity of `sandbox`, or none while a template is made.
    pub async fn greet(&mut self, sandbox: Option<&Record>) -> Result<()> {
        let request = self.greeting_for(sandbox);
        self.send_greeting(&request).await
    }

    /// Like [`Self::greet`], for a guest that builds a Dockerfile. The first `own_drives` are mounted inside its disk.
    pub async fn greet_for_dockerfile(&mut self, own_drives: usize) -> Result<()> {
        let mut request = self.greeting_for(None);
        request.build_drives = Some(own_drives as u32);
        self.send_greeting(&request).await
    }

    /// Starts the entrypoint or the Compose project of its snapshot, and waits until that is ready.
    pub async fn start_workload(&self, progress: impl Fn(&str)) -> Result<()> {
        let extension = self.origin.manifest.extension();
        let Some(workload) = &extension.workload else { return Ok(()) };
        self.while_alive(services::start(&self.link, workload, extension.startup_timeout, progress)).await
    }

    pub fn has_workload(&self) -> bool {
        self.origin.manifest.extension().workload.is_some()
    }

    /// Like [`Self::greet`], for a guest that takes the place of a later state of `sandbox`.
    pub async fn greet_after_rollback(&mut self, sandbox: &Record) -> Result<()> {
        let mut request = self.greeting_for(Some(sandbox));
        request.rolled_back = true;
        self.send_greeting(&request).await
    }

    async fn send_greeting(&mut self, request: &InitRequest) -> Result<()> {
        let reply = self.while_alive(agent::init(&self.link, request)).await?;
        self.layers.set_page_records(reply.page_records);
        Ok(())
    }

    fn greeting_for(&mut self, sandbox: Option<&Record>) -> InitRequest {
        let describe = |MountedVolume { mount_id, disk, paths, read_only, .. }| control::Volume {
            id: mount_id,
            size: disk.size,
            capacity: disk.room,
            paths,
            read_only,
        };
        let mut request = InitRequest::new(self.init_for(sandbox));
        request.volumes = self.origin.manifest.volumes().into_iter().map(describe).collect();
        request
    }

    fn init_for(&mut self, sandbox: Option<&Record>) -> Init {
        if let Some(sandbox) = sandbox {
            self.defaults.env.extend(sandbox.variables());
        }
        let booted = Some(&self.origin.manifest).filter(|manifest| manifest.memory.is_none());
        let drive = |(drive, index): (&Drive, u32)| control::Drive {
            index,
            mount_path: drive.mount_path.clone(),
            read_only: drive.read_only,
            sub_path: drive.sub_path.clone(),
            room: drive.disk.room,
        };
        Init {
            clock: agent::clock(),
            entropy: aenv_api::id::random(),
            sandbox_id: sandbox.map(|sandbox| sandbox.id.clone()).unwrap_or_default(),
            template_id: sandbox.map(|sandbox| sandbox.template_id.clone()).unwrap_or_default(),
            access_token: sandbox.map(|sandbox| sandbox.access_token.clone()),
            defaults: self.defaults.clone(),
            mtu: self.factory.machines.mtu(),
            expose_localhost: sandbox.is_none_or(|record| record.options.network.expose_localhost_ports != Some(false)),
            drives: booted.iter().flat_map(|manifest| &manifest.drives).zip(0..).map(drive).collect(),
            room: self.origin.manifest.disk.room,
        }
    }

    /// Makes a control call that has no arguments.
    pub async fn tell(&self, path: &str) -> Result<()> {
        self.while_alive(agent::tell(&self.link, path)).await
    }

    /// Waits for a call to the agent, but not once it is clear why no answer will come.
    pub async fn while_alive<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let answered = async {
            tokio::select! {
                biased;
                _ = self.exited() => Err(self.machine.exit_error().await),
                result = call => result,
                // The guest's memory comes from the block server, so it stands still while that does.
                error = self.factory.block.until_unavailable() => Err(error.into()),
            }
        };
        self.machine.interrupt().wait(Wait::Harmless, answered).await?
    }

    /// Returns once the hypervisor has ended. [`Self::death`] then says why.
    pub async fn exited(&self) {
        self.machine.vm().process().ended().await;
    }

    /// Waits until the hypervisor has ended.
    pub async fn death(&self) -> Death {
        let exit = self.machine.vm().exit().await;
        if let Some(fault) = self.machine.resources().fault().await {
            return Death { ending: Ending::HypervisorEnded, cause: format!("{fault} ({exit})") };
        }
        let ending = match exit.reason {
            ExitReason::OutOfMemory => Ending::OutOfMemory,
            ExitReason::Panic => Ending::GuestPanic,
            ExitReason::Shutdown => Ending::GuestShutdown,
            ExitReason::Crash | ExitReason::Killed => Ending::HypervisorEnded,
        };
        Death { ending, cause: exit.to_string() }
    }

    pub async fn freeze_cpus(&mut self) -> Result<()> {
        self.frozen = Frozen::Cpus;
        self.machine.pause().await
    }

    /// Has the guest write what it has only cached, and hold further writes back.
    pub(super) async fn freeze_filesystems(&mut self) -> Result<()> {
        self.freeze_through_agent(control::FREEZE_PATH).await
    }

    /// Makes one of the control calls that a thaw ends.
    pub(super) async fn freeze_through_agent(&mut self, path: &str) -> Result<()> {
        self.thawing = None;
        self.frozen = Frozen::Filesystems;
        let frozen = self.tell(path).await;
        if frozen.is_err() {
            self.thaw_in_background();
        }
        frozen
    }

    /// Undoes any freeze. Fails only if the guest's CPUs cannot run, since an agent that is silent may come back.
    pub async fn thaw(&mut self) -> Result<()> {
        if self.frozen == Frozen::Cpus {
            self.resume_cpus().await?;
            self.frozen = Frozen::No;
        }
        if std::mem::take(&mut self.are_volumes_frozen) || self.frozen == Frozen::Filesystems {
            match self.tell(control::THAW_PATH).await {
                Ok(()) => self.frozen = Frozen::No,
                Err(_) => self.thaw_in_background(),
            }
        }
        Ok(())
    }

    fn thaw_in_background(&mut self) {
        let link = self.link.clone();
        let task = tokio::spawn(async move {
            while agent::tell(&link, control::THAW_PATH).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        self.thawing = Some(AbortOnDropHandle::new(task));
        self.frozen = Frozen::No;
    }

    /// Starts the guest's CPUs, whether a capture or parking stopped them.
    pub(super) async fn resume_cpus(&mut self) -> Result<()> {
        self.machine.resume().await?;
        let parked_for = self.withheld.note_unparked();
        self.catch_up(parked_for);
        Ok(())
    }

    /// A guest's clock may stand still with its CPUs. Once that adds up, it is set again in the background.
    pub(super) fn catch_up(&mut self, stood_still: Duration) {
        self.lag += stood_still;
        if self.lag > agent::CLOCK_TOLERANCE {
            self.lag = Duration::ZERO;
            let link = self.link.clone();
            tokio::spawn(async move { agent::call(&link, control::CLOCK_PATH, &agent::clock()).await });
        }
    }
}
