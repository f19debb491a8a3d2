//! The baseline: the hypervisor alone, on the same snapshot as flat files.
//!
//! It has no server, catalog, block server or root of its own, and a restored guest gets no greeting. Its network
//! namespace and tap are made before the clock starts, and its files are in the page cache.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use aenv_api::{
    control::{self, Clock, Init},
    link::{AGENT_PORT, GUEST_ADDRESS},
};
use aenv_client::Agent;
use aenv_net::Namespace;
use aenv_store::Manifest;
use aenv_vm::{Boot, Drive, GuestFiles, Launch, Shape, Vm};
use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{
    counts::Meter,
    saved::SavedSnapshot,
    testbed::{Testbed, shell},
    timing::Timing,
};
use crate::server::AGENT;

pub struct Bare<'a> {
    bed: &'a Testbed,
    directory: tempfile::TempDir,
    manifest: Manifest,
    shape: Shape,
    devices: Vec<u8>,
    token: Option<String>,
}

/// A guest with its files and network in place, and no process yet.
pub struct Prepared {
    launch: Launch,
    link: Link,
}

pub struct Guest {
    vm: Vm,
    link: Link,
    directory: PathBuf,
}

/// The way to one guest's agent. All have the same address, each in a network namespace of its own.
struct Link {
    agent: Agent,
    network: Namespace,
    home_network: File,
}

impl<'a> Bare<'a> {
    /// Flattens a template, or a snapshot whose agent takes `token`.
    pub async fn of(bed: &'a Testbed, name: &str, token: Option<String>) -> Result<Self> {
        let snapshot = SavedSnapshot::find(bed, name).await?;
        let block = snapshot.reader(bed).await?;
        let manifest = snapshot.manifest;
        let memory = manifest.memory.as_ref().context("the template has no memory")?;
        let directory = tempfile::tempdir_in(bed.home())?;
        let shape = Shape { cpus: manifest.cpus, memory_mib: manifest.memory_mib };
        let files = [
            ("memory", memory.layers.as_slice(), shape.memory_bytes()),
            ("modules", &[memory.modules], aenv_node::MODULES_SIZE),
            ("original", &manifest.disk.layers, manifest.disk.size),
        ];
        for (name, layers, size) in files {
            block.flatten(layers.iter().map(|layer| layer.id).collect(), size, directory.path().join(name)).await?;
        }
        let devices = block.read(memory.devices.id).await?;
        Ok(Self { bed, directory, manifest, shape, devices, token })
    }

    /// Starts the process, restores the snapshot and runs a first command.
    pub async fn start(&self) -> Result<(Guest, Timing)> {
        let prepared = self.prepare(0).await?;
        self.settle().await?;
        let meter = Meter::start(self.bed).await?;
        let (guest, timing) = self.restore(prepared).await?;
        Ok((guest, timing.with(meter.stop().await?)))
    }

    /// Like [`Self::start`] for a guest that ends after its first command.
    pub async fn time_start(&self) -> Result<Timing> {
        let (guest, timing) = self.start().await?;
        guest.end().await;
        Ok(timing)
    }

    /// Starts `count` guests at once, and times them until the last has answered. They share one memory file.
    pub async fn time_starts(&self, count: usize) -> Result<Timing> {
        let mut prepared = Vec::new();
        for slot in 0..count {
            prepared.push(self.prepare(slot).await?);
        }
        self.settle().await?;
        let meter = Meter::start(self.bed).await?;
        let mut timing = Timing::start();
        let started = try_join_all(prepared.into_iter().map(|prepared| self.restore(prepared))).await?;
        timing.mark("all");
        let counts = meter.stop().await?;
        for (guest, _) in started {
            guest.end().await;
        }
        Ok(timing.with(counts))
    }

    /// Boots the snapshot's disk on anonymous memory, and runs a first command.
    pub async fn boot(&self) -> Result<Guest> {
        let Prepared { mut launch, link } = self.prepare(0).await?;
        let kernel = self.bed.settings.kernel.as_deref();
        let files = GuestFiles::prepare(&self.bed.home().join("guest"), kernel, AGENT, self.file("initramfs"))?;
        launch.boot = Some(Boot { files: Arc::new(files), arguments: self.manifest.boot_arguments.clone() });
        // QEMU maps this privately, which makes anonymous memory. Firecracker has that whenever it boots.
        launch.memory = PathBuf::from("/dev/zero");
        self.bed.settle().await?;

        let directory = launch.directory.clone();
        let guest = Guest { vm: self.bed.hypervisor.launch(launch).await?, link, directory };
        guest.vm.booted().await?;
        guest.link.greet(&self.manifest).await?;
        guest.shell("true").await?;
        Ok(guest)
    }

    /// Guests that run at the same time need different values of `slot`.
    pub async fn prepare(&self, slot: usize) -> Result<Prepared> {
        let disk = self.reset_disk(slot)?;
        let changes = self.file(&format!("changes{slot}"));
        fs_err::File::create(&changes)?;
        // The snapshot's guest has this device, and never reads it.
        let volumes = self.file("volumes");
        fs_err::File::create(&volumes)?.set_len(control::VOLUME_DISK_SIZE)?;
        let directory = self.file(&format!("machine{slot}"));
        if directory.exists() {
            fs_err::remove_dir_all(&directory)?;
        }
        let network = Namespace::with_tap().await?;
        let launch = Launch {
            directory,
            bounds: None,
            disk_rate: None,
            shape: self.shape,
            network: network.as_fd().try_clone_to_owned()?,
            user: network.user()?,
            disk,
            modules: self.file("modules"),
            drives: vec![Drive { path: volumes, read_only: false }],
            memory: self.file("memory"),
            changes: self.bed.hypervisor.engine().tracks_changes().then_some(changes),
            boot: None,
        };
        let agent = Agent::new(&agent_url(), self.token.as_deref())?;
        let home_network = fs_err::File::open("/proc/thread-self/ns/net")?.into_file();
        Ok(Prepared { launch, link: Link { agent, network, home_network } })
    }

    /// The timed part of [`Self::start`].
    pub async fn restore(&self, Prepared { launch, link }: Prepared) -> Result<(Guest, Timing)> {
        let directory = launch.directory.clone();
        let mut timing = Timing::start();
        let mut guest = Guest { vm: self.bed.hypervisor.launch(launch).await?, link, directory };
        timing.mark("launch");
        guest.vm.load(&self.devices).await?;
        timing.mark("load");
        guest.vm.resume().await?;
        timing.mark("resume");
        guest.shell("true").await?;
        timing.mark("command");
        Ok((guest, timing))
    }

    /// Copies the snapshot's disk for a slot, whose last guest may have written to it.
    pub fn reset_disk(&self, slot: usize) -> Result<PathBuf> {
        let original = self.file("original");
        let disk = self.file(&format!("disk{slot}"));
        let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
        if modified(&disk) != modified(&original) {
            // A clone of the file would not be in the page cache.
            let options = ["--sparse=always", "--reflink=never", "--preserve=timestamps"];
            let copy = std::process::Command::new("cp").args(options).args([&original, &disk]).status()?;
            ensure!(copy.success(), "cannot copy the disk");
        }
        Ok(disk)
    }

    /// Reads the memory file, which the host may have dropped from its cache, and waits until the host is idle.
    async fn settle(&self) -> Result<()> {
        let mut memory = fs_err::File::open(self.file("memory"))?.take(self.shape.memory_bytes());
        std::io::copy(&mut memory, &mut std::io::sink())?;
        self.bed.settle().await
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

impl Guest {
    pub async fn shell(&self, command: &str) -> Result<()> {
        self.link.inside(shell(&self.link.agent, command)).await
    }

    /// Stops the guest, saves its state, and writes and syncs its changed memory.
    pub async fn pause(&mut self, writes_itself: bool) -> Result<Timing> {
        let mut timing = Timing::start();
        self.vm.pause().await?;
        timing.mark("freeze");
        let devices = self.vm.save(false).await?;
        timing.mark("save");
        if !writes_itself {
            let mut file = fs_err::File::create(self.directory.join("saved"))?;
            file.write_all(&devices)?;
            self.vm.memory().written()?.read(|_, bytes| file.write_all(bytes))?;
            timing.mark("write");
            file.sync_all()?;
            timing.mark("sync");
        }
        Ok(timing)
    }

    pub async fn end(self) {
        self.vm.process().kill();
        self.vm.ended().await;
    }
}

impl Link {
    /// Runs `request` with this thread in the guest's namespace, where its sockets are then made. The thread leaves
    /// whenever the request waits, so that requests to other guests and to the server can run meanwhile.
    async fn inside<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let mut request = std::pin::pin!(request);
        std::future::poll_fn(|context| {
            move_into_link_name_space(self.network.as_fd(), Some(LinkNameSpaceType::Network))?;
            let progress = request.as_mut().poll(context);
            move_into_link_name_space(self.home_network.as_fd(), Some(LinkNameSpaceType::Network))?;
            progress
        })
        .await
    }

    /// A guest that has booted runs nothing from its disk before this.
    async fn greet(&self, manifest: &Manifest) -> Result<()> {
        let init = Init {
            clock: Clock { unix_nanos: SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos().try_into()? },
            entropy: aenv_api::id::random(),
            sandbox_id: String::new(),
            template_id: String::new(),
            access_token: None,
            defaults: manifest.process_defaults(),
            mtu: 1500,
            expose_localhost: true,
            drives: Vec::new(),
            room: manifest.disk.room,
        };
        let client = reqwest::Client::builder().no_proxy().build()?;
        let request = client.post(agent_url() + control::INIT_PATH).header(control::HEADER, control::VERSION);
        let response = self.inside(async { Ok(request.json(&init).send().await?) }).await?;
        ensure!(response.status().is_success(), "the guest refused its greeting: {}", response.text().await?);
        Ok(())
    }
}

fn agent_url() -> String {
    format!("http://{GUEST_ADDRESS}:{AGENT_PORT}")
}
