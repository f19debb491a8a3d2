//! The table of exports, and the records from which a new worker rebuilds it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak},
    time::{SystemTime, UNIX_EPOCH},
};

use aenv_overlaybd::Layer;
use aenv_store::LocalBlobs;
use anyhow::{Context, Result};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{ExportId, Kind, Paths, export::Export};

pub struct Exports {
    paths: Paths,
    blobs: LocalBlobs,
    /// What FUSE requests consult. Never held during I/O.
    served: RwLock<HashMap<ExportId, Arc<Export>>>,
    records: Mutex<Records>,
    open_layers: Mutex<HashMap<Uuid, Weak<Layer>>>,
}

struct Records {
    by_id: HashMap<ExportId, Record>,
    last_id: ExportId,
}

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    kind: Kind,
    size: u64,
    owners: BTreeSet<String>,
    layers: Option<Vec<Uuid>>,
    /// The layer that a disk was last asked to seal. It is on top of `layers` if its file exists.
    sealing: Option<Uuid>,
}

impl Exports {
    /// Reopens the recorded exports, and removes the writable layers of any others.
    pub fn recover(paths: Paths) -> Result<Self> {
        fs_err::create_dir_all(paths.records())?;
        fs_err::create_dir_all(paths.writable())?;
        // The kernel may still know IDs that have no record any more, so new ones start from the clock.
        let last_id = SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros().try_into()?;
        let exports = Self {
            blobs: LocalBlobs::open(&paths.local)?,
            paths,
            served: RwLock::default(),
            records: Mutex::new(Records { by_id: HashMap::new(), last_id }),
            open_layers: Mutex::default(),
        };
        for entry in fs_err::read_dir(exports.paths.records())? {
            let entry = entry?;
            let Some(id) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            if let Err(error) = exports.reopen(id, &fs_err::read(entry.path())?) {
                tracing::error!("export {id} is lost: {error:#}");
                fs_err::remove_file(entry.path())?;
            }
        }
        for entry in fs_err::read_dir(exports.paths.writable())? {
            let path = entry?.path();
            if path.file_stem().and_then(|stem| exports.get(stem.to_str()?.parse().ok()?)).is_none() {
                fs_err::remove_file(path)?;
            }
        }
        Ok(exports)
    }

    fn reopen(&self, id: ExportId, record: &[u8]) -> Result<()> {
        let mut record: Record = serde_json::from_slice(record)?;
        let sealed = record.sealing.take().filter(|blob| self.blobs.path(*blob).exists());
        record.layers.iter_mut().for_each(|layers| layers.extend(sealed));
        let export = self.blank(id, &record);
        if let Some(layers) = &record.layers {
            export.attach(self.layers(layers)?)?;
        }
        let mut records = self.records.lock();
        records.last_id = records.last_id.max(id);
        records.by_id.insert(id, record);
        self.served.write().insert(id, export);
        Ok(())
    }

    pub fn get(&self, id: ExportId) -> Option<Arc<Export>> {
        self.served.read().get(&id).cloned()
    }

    pub fn open(&self, owner: String, kind: Kind, size: u64, layers: Option<Vec<Uuid>>) -> Result<ExportId> {
        let opened = layers.as_deref().map(|layers| self.layers(layers)).transpose()?;
        let mut records = self.records.lock();
        let shared = |record: &Record| record.kind == kind && record.size == size && record.layers == layers;
        if matches!(kind, Kind::Memory | Kind::ReadOnlyDisk)
            && layers.is_some()
            && let Some((&id, record)) = records.by_id.iter_mut().find(|(_, record)| shared(record))
        {
            record.owners.insert(owner);
            return self.store(id, record).map(|()| id);
        }
        records.last_id += 1;
        let id = records.last_id;
        let record = Record { kind, size, owners: [owner].into(), layers, sealing: None };
        let export = self.blank(id, &record);
        // A shared export is attached under the lock, so that nobody finds it blank or makes a second one.
        let records = match kind {
            Kind::Memory | Kind::ReadOnlyDisk => Some(records),
            Kind::Disk | Kind::Sink => {
                drop(records);
                None
            }
        };
        if let Some(opened) = opened {
            export.attach(opened)?;
        }
        self.store(id, &record)?;
        self.served.write().insert(id, export);
        records.unwrap_or_else(|| self.records.lock()).by_id.insert(id, record);
        Ok(id)
    }

    pub fn attach(&self, id: ExportId, layers: Vec<Uuid>) -> Result<()> {
        self.expect(id)?.attach(self.layers(&layers)?)?;
        self.update(id, |record| record.layers = Some(layers))
    }

    pub fn seal(&self, id: ExportId, blob: Uuid) -> Result<bool> {
        let (export, path) = (self.expect(id)?, self.blobs.path(blob));
        if path.exists() {
            return Ok(true);
        }
        if export.kind == Kind::Sink {
            return Ok(export.seal(blob, &path)?);
        }
        self.update(id, |record| record.sealing = Some(blob))?;
        let sealed = export.seal(blob, &path)?;
        self.update(id, |record| {
            record.sealing = None;
            record.layers.iter_mut().for_each(|layers| layers.extend(sealed.then_some(blob)));
        })?;
        Ok(sealed)
    }

    /// Returns the exports that this closed.
    pub fn release(&self, owner: &str) -> Result<Vec<ExportId>> {
        let mut closed = Vec::new();
        let mut records = self.records.lock();
        for (&id, record) in &mut records.by_id {
            match record.owners.remove(owner) {
                true if record.owners.is_empty() => closed.push(id),
                true => self.store(id, record)?,
                false => {}
            }
        }
        records.by_id.retain(|_, record| !record.owners.is_empty());
        drop(records);
        for &id in &closed {
            let export = self.served.write().remove(&id);
            fs_err::remove_file(self.paths.records().join(id.to_string()))?;
            for file in export.iter().flat_map(|export| export.writable_files()) {
                let _ = std::fs::remove_file(file);
            }
        }
        self.open_layers.lock().retain(|_, layer| layer.strong_count() > 0);
        Ok(closed)
    }

    pub fn owners(&self) -> BTreeSet<String> {
        self.records.lock().by_id.values().flat_map(|record| record.owners.iter().cloned()).collect()
    }

    fn blank(&self, id: ExportId, record: &Record) -> Arc<Export> {
        Arc::new(Export::blank(record.kind, record.size, self.paths.writable().join(id.to_string())))
    }

    fn expect(&self, id: ExportId) -> Result<Arc<Export>> {
        self.get(id).with_context(|| format!("the block server has no export {id}"))
    }

    fn layers(&self, ids: &[Uuid]) -> Result<Vec<Arc<Layer>>> {
        let open = |id: &Uuid| {
            if let Some(layer) = self.open_layers.lock().get(id).and_then(Weak::upgrade) {
                return Ok(layer);
            }
            let layer = Arc::new(Layer::open_file(&self.blobs.path(*id)).with_context(|| format!("layer {id}"))?);
            self.open_layers.lock().insert(*id, Arc::downgrade(&layer));
            Ok(layer)
        };
        ids.iter().map(open).collect()
    }

    fn update(&self, id: ExportId, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut records = self.records.lock();
        let record = records.by_id.get_mut(&id).with_context(|| format!("export {id} was closed"))?;
        change(record);
        self.store(id, record)
    }

    fn store(&self, id: ExportId, record: &Record) -> Result<()> {
        let path = self.paths.records().join(id.to_string());
        let partial = path.with_extension("partial");
        fs_err::write(&partial, serde_json::to_vec(record)?)?;
        Ok(fs_err::rename(partial, path)?)
    }
}
