//! The baseline: the hypervisor alone, restoring the same snapshot from flat files.
//!
//! It has no server, catalog, block server, root of its own or greeting to the agent. Its network namespace and tap are
//! made before the clock starts, and its files are in the page cache.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    path::PathBuf,
    time::SystemTime,
};

use aenv_api::link::{AGENT_PORT, GUEST_ADDRESS};
use aenv_block::Paths;
use aenv_catalog::{Catalog, Database, Reference};
use aenv_client::Agent;
use aenv_net::Namespace;
use aenv_node::Home;
use aenv_vm::{Launch, Shape, Vm};
use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{
    testbed::{Testbed, shell},
    timing::Timing,
};

pub struct Bare<'a> {
    bed: &'a Testbed,
    directory: tempfile::TempDir,
    shape: Shape,
    devices: Vec<u8>,
    token: Option<String>,
    /// When the disk was last as the snapshot has it.
    disk_modified: Option<SystemTime>,
}

/// A running guest. While it exists, this thread is in its network namespace.
pub struct Guest {
    vm: Vm,
    pub agent: Agent,
    directory: PathBuf,
    home_network: File,
}

impl<'a> Bare<'a> {
    /// Flattens a template, or a snapshot whose agent takes `token`.
    pub async fn of(bed: &'a Testbed, name: &str, token: Option<String>) -> Result<Self> {
        let (manifest, block) = open(bed, name).await?;
        let (memory, directory) =
            (manifest.memory.as_ref().context("the template has no memory")?, tempfile::tempdir_in(bed.home())?);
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
        Ok(Self { bed, directory, shape, devices, token, disk_modified: None })
    }

    /// Starts the process, restores the snapshot and runs a first command.
    pub async fn start(&mut self) -> Result<(Guest, Timing)> {
        let file = |name| self.directory.path().join(name);
        let modified = || std::fs::metadata(file("disk")).and_then(|disk| disk.modified()).ok();
        if self.disk_modified.is_none() || self.disk_modified != modified() {
            let copy = std::process::Command::new("cp")
                .arg("--sparse=always")
                .args([file("original"), file("disk")])
                .status()?;
            ensure!(copy.success(), "cannot copy the disk");
            self.disk_modified = modified();
        }
        // The host may have dropped these from its cache since.
        std::io::copy(&mut fs_err::File::open(file("memory"))?.take(self.shape.memory_bytes()), &mut std::io::sink())?;
        let tracks_changes = self.bed.hypervisor.engine().tracks_changes();
        let (network, directory) = (Namespace::with_tap().await?, file("machine"));
        let _ = (std::fs::remove_dir_all(&directory), std::fs::remove_file(file("changes")));
        fs_err::File::create(file("changes"))?;
        self.bed.settle().await?;
        let launch = Launch {
            directory: directory.clone(),
            bounds: None,
            disk_rate: None,
            shape: self.shape,
            network: network.as_fd().try_clone_to_owned()?,
            user: network.user()?,
            disk: file("disk"),
            modules: file("modules"),
            drives: Vec::new(),
            memory: file("memory"),
            changes: tracks_changes.then(|| file("changes")),
            boot: None,
        };
        let agent = Agent::new(&format!("http://{GUEST_ADDRESS}:{AGENT_PORT}"), self.token.as_deref())?;
        let home_network = fs_err::File::open("/proc/thread-self/ns/net")?.into_file();

        let mut timing = Timing::start();
        let mut guest = Guest { vm: self.bed.hypervisor.launch(launch).await?, agent, directory, home_network };
        timing.mark("launch");
        guest.vm.load(&self.devices).await?;
        timing.mark("load");
        guest.vm.resume().await?;
        timing.mark("resume");
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
        shell(&guest.agent, "true").await?;
        timing.mark("command");
        Ok((guest, timing))
    }
}

impl Guest {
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

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = move_into_link_name_space(self.home_network.as_fd(), Some(LinkNameSpaceType::Network));
    }
}

/// A snapshot of the server's, and the means to read its blobs.
pub async fn open(bed: &Testbed, name: &str) -> Result<(aenv_store::Manifest, aenv_block::Client)> {
    bed.settle().await?;
    let catalog = Catalog::open(&Database::Sqlite(Home::catalog_file(bed.home()))).await?;
    let manifest = catalog.build(Reference::parse(name)).await?.context("the template is gone")?.snapshot.manifest;
    let locations = catalog.locations(&manifest.blobs().collect::<Vec<_>>()).await?;
    catalog.close().await;
    let paths = Paths { run: bed.home().join("run/block"), local: bed.home().join("local") };
    let block = aenv_block::Client::start(paths, tokio::process::Command::new("false")).await?;
    block.locate(locations.into_iter().map(|(blob, location)| (blob, location, None)).collect()).await?;

    Ok((manifest, block))
}
