//! A snapshot whose blobs stay in place.

use std::{collections::HashMap, io, ops::Deref};

use aenv_catalog::Snapshot;
use aenv_store::{Manifest, Pin, Pins, manifest::BlobRef};
use aenv_vm::Shape;
use uuid::Uuid;

pub struct Pinned {
    snapshot: Snapshot,
    pins: HashMap<Uuid, Pin>,
}

impl Pinned {
    pub fn new(pins: &Pins, snapshot: Snapshot) -> io::Result<Self> {
        let pins = snapshot.manifest.blobs().map(|blob| Ok((blob, pins.pin(blob)?))).collect::<io::Result<_>>()?;
        Ok(Self { snapshot, pins })
    }

    /// A snapshot with a new ID.
    pub fn create(pins: &Pins, manifest: Manifest) -> io::Result<Self> {
        Self::new(pins, Snapshot { id: aenv_api::id::uuid(), manifest })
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

pub fn ids(blobs: &[BlobRef]) -> Vec<Uuid> {
    blobs.iter().map(|blob| blob.id).collect()
}

pub fn reference(pin: &Pin) -> BlobRef {
    BlobRef { id: pin.id() }
}
