//! A snapshot whose blobs stay in place.

use std::{collections::HashMap, ops::Deref};

use aenv_catalog::Snapshot;
use aenv_store::{Manifest, Pin, Pins, manifest::BlobRef};
use aenv_vm::Shape;
use uuid::Uuid;

use crate::error::{Error, Result};

pub struct Pinned {
    snapshot: Snapshot,
    pins: HashMap<Uuid, Pin>,
}

impl Pinned {
    /// Does not make the blobs readable, so it is for those that are pinned already or that will not be read.
    pub fn new(pins: &Pins, snapshot: Snapshot) -> Result<Self> {
        let pins = snapshot.manifest.blobs().map(|blob| Ok((blob, pin(pins, blob)?))).collect::<Result<_>>()?;
        Ok(Self { snapshot, pins })
    }

    /// A snapshot with a new ID.
    pub fn create(pins: &Pins, manifest: Manifest) -> Result<Self> {
        Self::new(pins, Snapshot { id: aenv_api::id::uuid(), manifest })
    }

    pub fn pins(&self) -> impl Iterator<Item = &Pin> {
        self.pins.values()
    }

    /// The bytes that one of its blobs takes.
    pub fn size(&self, blob: &BlobRef) -> Option<u64> {
        self.pins.get(&blob.id)?.size()
    }

    pub fn shape(&self) -> Shape {
        Shape { cpus: self.manifest.cpus, memory_mib: self.manifest.memory_mib }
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

/// Pinning fails only for a blob that the collector is removing, which is as good as missing.
pub fn pin(pins: &Pins, blob: Uuid) -> Result<Pin> {
    pins.pin(blob).map_err(|error| Error::damaged(error.to_string()))
}

pub fn ids(blobs: &[BlobRef]) -> Vec<Uuid> {
    blobs.iter().map(|blob| blob.id).collect()
}

pub fn reference(pin: &Pin) -> BlobRef {
    BlobRef { id: pin.id() }
}
