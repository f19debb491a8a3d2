//! The baseline: the hypervisor alone, restoring the same snapshot from flat files.
//!
//! It has no server, catalog, block server, root of its own or greeting to the agent. Its network namespace and tap are
//! made before the clock starts, and its files are in the page cache.

use std::{
    fs::File,
    io::Write,
    os::{fd::AsFd, unix::fs::FileExt},
    path::PathBuf,
    sync::Arc,
    time::SystemTime,
};

use aenv_api::link::{AGENT_PORT, GUEST_ADDRESS};
use aenv_catalog::{Catalog, Reference};
use aenv_client::Agent;
use aenv_net::Namespace;
use aenv_node::Home;
use aenv_overlaybd::{Layer, Stack};
use aenv_store::{LocalBlobs, Manifest, manifest::BlobRef};
use aenv_vm::{Launch, Shape, Vm};
use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{
    testbed::{Testbed, shell},
    timing::Timing,
};

pub struct Bare<'a> {
    bed: &'a Testbed,
    directory: tempfile::TempDir,
    manifest: Manifest,
    devices: Vec<u8>,
    /// When the disk was last as the snapshot has it.
    disk_modified: SystemTime,
}

/// A running guest. While it exists, this thread is in its network namespace.
pub struct Guest {
    vm: Vm,
    pub agent: Agent,
    directory: PathBuf,
    home_network: File,
}

impl<'a> Bare<'a> {
    /// Flattens a template or a snapshot.
    pub async fn of(bed: &'a Testbed, name: &str) -> Result<Self> {
        let catalog = Catalog::open(&Home::catalog_file(bed.home())).await?;
        let manifest = catalog.build(Reference::parse(name)).await?.context("the template is gone")?.snapshot.manifest;
        catalog.close().await;
        let memory = manifest.memory.clone().context("the template has no memory")?;
        let (directory, devices) =
            (tempfile::tempdir_in(bed.home())?, fs_err::read(blobs(bed)?.path(memory.devices.id))?);
        let mut bare = Self { bed, directory, manifest, devices, disk_modified: SystemTime::UNIX_EPOCH };
        bare.flatten(&memory.layers, "memory")?;
        bare.flatten(&[memory.modules], "modules")?;
        bare.disk_modified = bare.flatten(&bare.manifest.disk, "disk")?;
        Ok(bare)
    }

    fn flatten(&self, layers: &[BlobRef], name: &str) -> Result<SystemTime> {
        let blobs = blobs(self.bed)?;
        let open = |layer: &BlobRef| Layer::open_file(&blobs.path(layer.id)).map(Arc::new);
        let stack = Stack::new(layers.iter().map(open).collect::<Result<_, _>>()?)?;
        let file = fs_err::File::create(self.directory.path().join(name))?.into_file();
        file.set_len(stack.size())?;
        let mut buffer = vec![0; 1 << 20];
        for range in stack.data_ranges() {
            for offset in range.clone().step_by(1 << 20) {
                let piece = &mut buffer[..(range.end - offset).min(1 << 20) as usize];
                stack.read_at(piece, offset)?;
                file.write_all_at(piece, offset)?;
            }
        }
        file.sync_all()?;
        Ok(file.metadata()?.modified()?)
    }

    /// Starts the process, restores the snapshot and runs a first command.
    pub async fn start(&mut self) -> Result<(Guest, Timing)> {
        let file = |name| self.directory.path().join(name);
        if fs_err::metadata(file("disk"))?.modified()? != self.disk_modified {
            self.disk_modified = self.flatten(&self.manifest.disk, "disk")?;
        }
        let tracks_changes = self.bed.hypervisor.engine().tracks_changes();
        let (network, directory) = (Namespace::with_tap().await?, file("machine"));
        let _ = (std::fs::remove_dir_all(&directory), std::fs::remove_file(file("changes")));
        fs_err::File::create(file("changes"))?;
        self.bed.settle().await?;
        let launch = Launch {
            directory: directory.clone(),
            own_root: false,
            shape: Shape { cpus: self.manifest.cpus, memory_mib: self.manifest.memory_mib },
            network: network.as_fd().try_clone_to_owned()?,
            disk: file("disk"),
            modules: file("modules"),
            memory: file("memory"),
            changes: tracks_changes.then(|| file("changes")),
            boot: None,
        };
        let agent = Agent::new(&format!("http://{GUEST_ADDRESS}:{AGENT_PORT}"), None)?;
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
        let devices = self.vm.save().await?;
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

fn blobs(bed: &Testbed) -> std::io::Result<LocalBlobs> {
    LocalBlobs::open(&bed.home().join("local"))
}
