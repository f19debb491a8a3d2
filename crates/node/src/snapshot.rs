//! A snapshot whose blobs stay in place.

use std::{
    collections::HashMap,
    io,
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_catalog::{Options, Snapshot};
use aenv_store::{Manifest, Pin, Pins, manifest::BlobRef};
use aenv_vm::Shape;
use uuid::Uuid;

use crate::{
    Error, ErrorKind, Phases, Result,
    capture::Then,
    run::{Run, Supply},
    sandbox::options::policy,
    services::Services,
};

const UPLOAD_WITHIN: Duration = Duration::from_secs(120);

pub struct Pinned {
    snapshot: Snapshot,
    pins: HashMap<Uuid, Pin>,
}

impl Pinned {
    /// Pins a snapshot from the catalog, and makes all its blobs readable. Waits for any that another node is uploading.
    pub async fn locate(services: &Services, snapshot: Snapshot) -> Result<Arc<Self>> {
        let (pinned, deadline) = (Self::new(&services.pins, snapshot)?, Instant::now() + UPLOAD_WITHIN);
        let mut pause = Duration::from_millis(20);
        while let Err(error) = services.locate(pinned.pins.values()).await {
            let holder = services.catalog.holder(pinned.id).await?.filter(|(node, _)| node != services.catalog.node());
            let cause = match holder {
                // Its upload may have ended just now.
                None if services.catalog.is_shared() && services.locate(pinned.pins.values()).await.is_ok() => break,
                None => return Err(error.into()),
                Some((node, false)) => format!("is only on node {node}, which is lost; bring that node back"),
                Some((node, true)) if Instant::now() > deadline => {
                    format!("is still on its way from node {node}; try again")
                }
                Some(_) => {
                    services.closing.run_until_cancelled(tokio::time::sleep(pause)).await.ok_or_else(Error::closing)?;
                    pause = (pause * 2).min(Duration::from_millis(500));
                    continue;
                }
            };
            let message = format!("snapshot {} {cause}", pinned.id);
            return Err(Error::new(ErrorKind::Unavailable, message).with_code("snapshot_not_stored"));
        }
        Ok(Arc::new(pinned))
    }

    /// The bytes that one of its blobs takes.
    pub fn size(&self, blob: &BlobRef) -> Option<u64> {
        self.pins.get(&blob.id)?.size()
    }

    /// Enough for blobs that are pinned already, or that will not be read.
    pub fn new(pins: &Pins, snapshot: Snapshot) -> io::Result<Self> {
        let pins = snapshot.manifest.blobs().map(|blob| Ok((blob, pins.pin(blob)?))).collect::<io::Result<_>>()?;
        Ok(Self { snapshot, pins })
    }

    /// A snapshot with a new ID.
    pub fn create(pins: &Pins, manifest: Manifest) -> io::Result<Self> {
        Self::new(pins, Snapshot { id: aenv_api::id::uuid(), manifest })
    }

    /// Makes those of its blobs durable that are on this host's disk.
    pub async fn sync(&self, services: &Services) -> io::Result<()> {
        let blobs = services.pins.blobs();
        crate::blobs::sync(blobs, self.manifest.blobs().filter(|blob| blobs.path(*blob).exists()).collect::<Vec<_>>())
            .await
    }

    pub fn shape(&self) -> Shape {
        Shape { cpus: self.manifest.cpus, memory_mib: self.manifest.memory_mib }
    }

    /// A snapshot whose disks hold all of this one's files. Some may be only in the saved guest's cache, so that guest is
    /// woken to write them, where it can be.
    pub async fn flushed(self: Arc<Self>, services: &Arc<Services>) -> anyhow::Result<Arc<Self>> {
        if self.manifest.memory.as_ref().is_none_or(|memory| services.hypervisor.obstacle(&memory.host).is_some()) {
            return Ok(self);
        }
        // Its programs run for that moment, and must not act on the outside.
        let (offline, phases) = (policy(&Options { internet: Some(false), ..Options::default() })?, Phases::start());
        let mut run = Run::start_under(services, self, Supply::Blank, &offline, &phases).await?;
        Ok(Arc::new(run.capture(false, Then::Stop, &phases).await?))
    }

    /// A snapshot that boots this one's disk.
    pub fn disk_only(&self, Shape { cpus, memory_mib }: Shape) -> Self {
        let manifest = Manifest { cpus, memory_mib, memory: None, ..self.manifest.clone() };
        let pins = manifest.blobs().filter_map(|blob| Some((blob, self.pins.get(&blob)?.clone()))).collect();
        Self { snapshot: Snapshot { id: aenv_api::id::uuid(), manifest }, pins }
    }
}

impl Deref for Pinned {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}

pub fn ids(blobs: &[BlobRef]) -> Vec<Uuid> {
    blobs.iter().map(|blob| blob.id).collect()
}

pub fn reference(pin: &Pin) -> BlobRef {
    BlobRef { id: pin.id() }
}
