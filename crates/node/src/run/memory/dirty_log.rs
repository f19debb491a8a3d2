//! Saving memory on Firecracker, which logs the pages that the guest changes and writes them out itself.
//!
//! It forgets the pages once it has written them, so they must never be discarded before they are in a layer. They go to
//! one of two places, each of which keeps them across a failure:
//!
//! - a file in memory, which is quick, and is copied into a layer after the guest has gone on;
//! - the block server's sink, which costs a round trip for each run of pages, but needs no spare memory.
//!
//! Either way it writes the pages that the guest has freed since, which only the copy from the file can leave out. So a
//! guest that stops at its first save, as in most pauses, is read from outside instead, as on QEMU. That leaves the log
//! as it is, so a later save repeats those pages.

use std::{io, ops::Range, os::fd::AsRawFd, sync::Arc};

use aenv_api::control::PageRecords;
use aenv_block::{Client, ExportId};
use aenv_overlaybd::LayerWriter;
use aenv_store::{LocalBlobs, Pin};
use aenv_vm::{DirtyPages, LoadedMemory, Staged};
use futures::future::BoxFuture;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::{
    page_scan::{save_all, without_free},
    saver::{MemoryLayers, MemorySaver, Saved, Then, start_writing_back},
};
use crate::{
    blobs::seal,
    capacity::{Admission, Ticket},
    error::{Context, Result},
    machine::Machine,
    phases::Phases,
};

pub struct DirtyLog {
    block: Arc<Client>,
    local: LocalBlobs,
    /// Says whether there is memory for the file. Absent if the file cannot be used here at all.
    staging: Option<Arc<Admission>>,
    sink: ExportId,
    size: u64,
    /// Whether this hypervisor has been asked for its dirty pages.
    has_dumped: bool,
    records: Option<PageRecords>,
}

/// The file of dirty pages, with any promise of memory for it.
struct DirtyPageFile {
    pages: Staged,
    /// Those that the guest still has a use for.
    wanted: Vec<Range<u64>>,
    _ticket: Option<Ticket>,
}

impl DirtyLog {
    pub fn new(
        block: Arc<Client>,
        local: LocalBlobs,
        staging: Option<Arc<Admission>>,
        sink: ExportId,
        size: u64,
    ) -> Self {
        Self { block, local, staging, sink, size, has_dumped: false, records: None }
    }

    /// Has the hypervisor write out the pages. Returns the devices' state, and the file if the pages went there.
    async fn dump(&mut self, machine: &mut Machine) -> Result<(Vec<u8>, Option<DirtyPageFile>)> {
        self.has_dumped = true;
        let pages = machine.vm().staged()?;
        // At worst, all of the guest's memory has changed.
        let ticket = self.staging.as_ref().and_then(|admission| admission.spare(self.size));
        // The file's layer lies above the sink's. So once a failure has left pages in the file, newer ones must go there
        // too, or the old ones would hide them.
        if ticket.is_none() && pages.is_empty()? {
            return Ok((machine.save(DirtyPages::Sink).await?, None));
        }
        let devices = machine.save(DirtyPages::File).await?;
        let guest = machine.vm().loaded_memory().zip(self.records);
        let size = self.size;
        let choose = move || {
            let written = pages.written(size)?;
            let wanted = match guest {
                Some((memory, records)) => memory.in_use(written, &records, size),
                None => written,
            };
            io::Result::Ok(DirtyPageFile { pages, wanted, _ticket: ticket })
        };
        Ok((devices, Some(spawn_blocking(choose).await??)))
    }

    async fn copy_now(&self, memory: LoadedMemory, layer: Pin) -> Result<Option<Pin>> {
        let local = self.local.clone();
        let size = self.size;
        let records = self.records;
        let copy = move || {
            let pages = without_free(memory.written()?, records, size);
            save_all(&pages, &local, layer.id(), size).map(|()| Some(layer))
        };
        spawn_blocking(copy).await?.context("cannot save the guest's memory")
    }

    fn copy_later(&self, file: DirtyPageFile, layer: Pin, then: Then) -> BoxFuture<'static, Result<Pin>> {
        let local = self.local.clone();
        let size = self.size;
        let copy = move || {
            copy_into_layer(&file, &local, layer.id(), size)?;
            // Freeing the pages takes a while, and those of a guest that ends go with it. Any that stay are only saved
            // again, so a failure here costs nothing but space.
            if then == Then::Continue {
                let _ = file.pages.clear();
            }
            Ok(layer)
        };
        Box::pin(async move { spawn_blocking(copy).await? })
    }
}

impl MemorySaver for DirtyLog {
    fn save<'a>(
        &'a mut self,
        machine: &'a mut Machine,
        layers: MemoryLayers,
        then: Then,
        seal_disks: BoxFuture<'a, ()>,
        phases: &'a Phases,
    ) -> BoxFuture<'a, Saved> {
        Box::pin(async move {
            // Firecracker finishes its disks' requests only as it saves, so they are sealed after that.
            if let Some(memory) = machine.vm().loaded_memory().filter(|_| then == Then::Stop && !self.has_dumped) {
                match machine.save_devices_alone().await {
                    Ok(Some(devices)) => {
                        let ((), frozen) = tokio::join!(seal_disks, self.copy_now(memory, layers.frozen));
                        return Saved { devices: Ok(devices), frozen, deferred: None };
                    }
                    // A dump needs nothing unusual of the hypervisor, and reports the failure if it lasts.
                    outcome => tracing::debug!("cannot save the devices alone: {:?}", outcome.err()),
                }
            }
            let (devices, file) = match self.dump(machine).await {
                Ok(dumped) => dumped,
                Err(error) => return Saved { devices: Err(error), frozen: Ok(None), deferred: None },
            };
            phases.mark("dump");
            // The sink is sealed even if this save did not use it, since one that failed may have.
            let ((), frozen) = tokio::join!(seal_disks, seal(&self.block, &self.local, self.sink, layers.frozen));
            let deferred = file.map(|file| self.copy_later(file, layers.deferred, then));
            Saved { devices: Ok(devices), frozen, deferred }
        })
    }

    fn set_page_records(&mut self, records: Option<PageRecords>) {
        self.records = records;
    }

    /// The new hypervisor has a log and a file of its own.
    fn restart(&mut self) {
        self.has_dumped = false;
    }

    fn close_layers(&self) -> BoxFuture<'_, Result<()>> {
        // The sink keeps open the layers that it has sealed, although nobody reads it.
        Box::pin(async { Ok(self.block.attach(vec![(self.sink, Vec::new())]).await?) })
    }
}

fn copy_into_layer(dirty: &DirtyPageFile, local: &LocalBlobs, layer: Uuid, size: u64) -> io::Result<()> {
    local.create(layer, |file| {
        let descriptor = file.as_raw_fd();
        let mut writer = LayerWriter::create(file, layer, size)?;
        dirty.pages.read_ranges(&dirty.wanted, |ranges, mut bytes| {
            for range in ranges {
                let run = bytes.split_off(..(range.end - range.start) as usize).unwrap_or_default();
                writer.write_sparse(range.start, run)?;
            }
            start_writing_back(descriptor);
            Ok(())
        })?;
        writer.finish().map(drop)
    })
}
