//! One hypervisor process, with its network slot and its files.
//!
//! Every request to the hypervisor goes through this file, so that each can be cut short for a delete or a deadline.

use std::{fmt, path::PathBuf, sync::Arc};

use aenv_block::ExportId;
use aenv_net::{Namespace, Slot};
use aenv_store::{Manifest, manifest::Disk};
use aenv_vm::{DirtyPages, ExitReason, Process, Shape, Vm};
use futures::FutureExt;

use super::resources::Resources;
use crate::{
    blobs::Pinned,
    error::{Error, Result},
    hooks::Announcement,
    interrupt::{Interrupt, Wait},
};

/// One of a snapshot's disks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskName {
    Root,
    /// By its place among the manifest's drives.
    Drive(usize),
    /// By its window.
    Volume(usize),
}

impl DiskName {
    /// A manifest's disks, in the order in which the guest sees them.
    pub fn all_in(manifest: &Manifest) -> impl Iterator<Item = (Self, Disk)> {
        let drives = manifest.drives.iter().enumerate().map(|(index, drive)| (Self::Drive(index), drive.disk.clone()));
        let volumes = manifest.volumes().into_iter().enumerate();
        let volumes = volumes.map(|(window, volume)| (Self::Volume(window), volume.disk));
        std::iter::once((Self::Root, manifest.disk.clone())).chain(drives).chain(volumes)
    }

    pub fn is_volume(self) -> bool {
        matches!(self, Self::Volume(_))
    }
}

impl fmt::Display for DiskName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => formatter.write_str("the root disk"),
            Self::Drive(index) => write!(formatter, "drive {index}"),
            Self::Volume(window) => write!(formatter, "volume {window}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct DiskExport {
    pub id: ExportId,
    /// Its ublk device, or its file.
    pub path: PathBuf,
}

/// What the block server serves to one machine.
#[derive(Debug, Clone, PartialEq)]
pub struct Exports {
    pub root: DiskExport,
    pub drives: Vec<DiskExport>,
    pub modules: ExportId,
    pub memory: ExportId,
    /// Where an engine that tracks changes can write the changed pages.
    pub sink: Option<ExportId>,
    /// The frame whose windows show the volumes. A guest that an earlier release booted has no device for it.
    pub volume_disk: Option<ExportId>,
    /// By their windows.
    pub volumes: Vec<ExportId>,
}

impl Exports {
    pub fn disk(&self, name: DiskName) -> Option<ExportId> {
        match name {
            DiskName::Root => Some(self.root.id),
            DiskName::Drive(index) => self.drives.get(index).map(|drive| drive.id),
            DiskName::Volume(window) => self.volumes.get(window).copied(),
        }
    }
}

pub struct Machine {
    pub(super) vm: Vm,
    pub(super) network: Namespace,
    pub(super) slot_index: u32,
    pub(super) exports: Exports,
    /// Keeps the layers that its files show. A blank machine has none yet.
    pub(super) snapshot: Option<Arc<Pinned>>,
    /// Whether it has its snapshot's files, and has yet to load it.
    pub(super) awaits_load: bool,
    pub(super) resources: Resources,
    pub(super) interrupt: Interrupt,
}

impl Machine {
    /// For looking at the hypervisor. Requests to it are this type's own methods.
    pub fn vm(&self) -> &Vm {
        &self.vm
    }

    pub fn has_exited(&self) -> bool {
        self.vm.process().ended().now_or_never().is_some()
    }

    /// Waits until the hypervisor of a guest that has been set running ends, and says why it did.
    pub async fn exit_error(&self) -> Error {
        let exit = self.vm.exit().await;
        let error = match exit.reason {
            ExitReason::Killed => Error::internal(exit.to_string()),
            _ => Error::crashed(exit.to_string()),
        };
        self.resources.explain(error).await
    }

    /// Waits until a booting guest's agent listens.
    pub async fn booted(&self) -> Result<()> {
        match self.vm.booted().await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.resources.explain(error).await.context("the guest did not boot")),
        }
    }

    pub fn is_blank(&self) -> bool {
        self.snapshot.is_none()
    }

    pub fn network(&self) -> &Namespace {
        &self.network
    }

    pub fn slot(&mut self) -> Result<&mut Slot> {
        self.resources.slot()
    }

    pub fn slot_index(&self) -> u32 {
        self.slot_index
    }

    pub fn exports(&self) -> &Exports {
        &self.exports
    }

    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    pub async fn announce(&mut self, announcement: &Announcement) -> Result<()> {
        self.resources.announce(announcement).await.map(drop)
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.interrupt
    }

    /// From now on, requests to the hypervisor yield to this.
    pub fn set_interrupt(&mut self, interrupt: Interrupt) {
        self.interrupt = interrupt;
    }

    pub async fn pause(&mut self) -> Result<()> {
        let process = self.vm.process().clone();
        request(&self.interrupt, Wait::Hypervisor, &process, self.vm.pause()).await
    }

    pub async fn resume(&mut self) -> Result<()> {
        let process = self.vm.process().clone();
        request(&self.interrupt, Wait::Hypervisor, &process, self.vm.resume()).await
    }

    pub async fn set_balloon(&mut self, shape: Shape, mib: u32) -> Result<()> {
        let process = self.vm.process().clone();
        request(&self.interrupt, Wait::Hypervisor, &process, self.vm.set_balloon(shape, mib)).await
    }

    /// Returns the state of a paused guest's devices.
    pub async fn save(&mut self, dirty_pages: DirtyPages) -> Result<Vec<u8>> {
        let process = self.vm.process().clone();
        request(&self.interrupt, Wait::Transfer, &process, self.vm.save_with(dirty_pages)).await
    }

    /// See [`Vm::save_devices_alone`].
    pub async fn save_devices_alone(&mut self) -> Result<Option<Vec<u8>>> {
        let process = self.vm.process().clone();
        request(&self.interrupt, Wait::Transfer, &process, self.vm.save_devices_alone()).await
    }

    pub(super) async fn load(&mut self, devices: &[u8], shape: Shape) -> Result<()> {
        let process = self.vm.process().clone();
        request(&self.interrupt, Wait::Hypervisor, &process, self.vm.load(devices)).await?;
        self.vm.note_loaded_memory(shape);
        Ok(())
    }
}

async fn request<T>(
    interrupt: &Interrupt,
    wait: Wait,
    process: &Process,
    request: impl Future<Output = anyhow::Result<T>>,
) -> Result<T> {
    // The late answer to a request that was given up would be taken for that of the next one.
    Ok(interrupt.wait(wait, request).await.inspect_err(|_| process.kill())??)
}
