//! The table of exports, and the records from which a new worker rebuilds it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering},
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    ExportId, Kind, Paths,
    blobs::{Blobs, Place, Sources},
    export::Export,
    pool::Pool,
    write_record,
};

pub struct Exports {
    paths: Paths,
    blobs: Arc<Blobs>,
    /// What FUSE requests consult. Never held during I/O.
    served: RwLock<HashMap<ExportId, Arc<Export>>>,
    records: Mutex<Records>,
    /// Apart, so that page faults never queue behind disks.
    memory_pool: Arc<Pool>,
    disk_pool: Arc<Pool>,
    started: Instant,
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
    /// Where those of the layers are that have been forgotten since.
    #[serde(default)]
    forgotten: BTreeMap<Uuid, Place>,
    /// Whether it was a file of a mount that has died, which its owners still have.
    #[serde(default)]
    is_lost: bool,
    /// When owners joined a shared export, whose earlier failures are not theirs.
    #[serde(skip)]
    joined: HashMap<String, Instant>,
}

impl Exports {
    /// Reopens the recorded exports, and removes the writable layers of any others.
    pub fn recover(paths: Paths, blobs: Arc<Blobs>) -> Result<Self> {
        fs_err::create_dir_all(paths.records())?;
        fs_err::create_dir_all(paths.writable())?;
        // The kernel may still know IDs that have no record any more, so new ones start from the clock.
        let last_id = SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros().try_into()?;
        let exports = Self {
            blobs,
            paths,
            served: RwLock::default(),
            records: Mutex::new(Records { by_id: HashMap::new(), last_id }),
            memory_pool: Arc::default(),
            disk_pool: Arc::default(),
            started: Instant::now(),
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
        let sealed = record.sealing.take().filter(|blob| self.blobs.local.path(*blob).exists());
        record.layers.iter_mut().for_each(|layers| layers.extend(sealed));
        let sources = record.layers.as_ref().map(|layers| self.blobs.resolve(layers, &record.forgotten)).transpose()?;
        let export = self.export(id, &record, sources);
        export.prepare()?;
        let mut records = self.records.lock();
        records.last_id = records.last_id.max(id);
        records.by_id.insert(id, record);
        self.served.write().insert(id, export);
        Ok(())
    }

    /// For a new mount: marks all exports as failed for their present owners.
    pub fn disown(&self) -> Result<()> {
        self.all().iter().try_for_each(|export| self.update(export.id, |record| record.is_lost = true))
    }

    pub fn get(&self, id: ExportId) -> Option<Arc<Export>> {
        self.served.read().get(&id).cloned()
    }

    pub fn expect(&self, id: ExportId) -> Result<Arc<Export>> {
        self.get(id).with_context(|| format!("the block server has no export {id}"))
    }

    pub fn all(&self) -> Vec<Arc<Export>> {
        self.served.read().values().cloned().collect()
    }

    pub fn open(&self, owner: String, kind: Kind, size: u64, layers: Option<Vec<Uuid>>) -> Result<ExportId> {
        let sources = layers.as_ref().map(|layers| self.blobs.resolve(layers, &BTreeMap::new())).transpose()?;
        let (owners, forgotten, joined) = Default::default();
        let export = self.enter(
            &owner,
            Record { kind, size, owners, layers, sealing: None, forgotten, is_lost: false, joined },
            sources,
        )?;
        prepare(std::slice::from_ref(&export)).inspect_err(|_| drop(self.release(&owner, Some(export.id))))?;
        Ok(export.id)
    }

    /// Makes `owner` an owner of an export like `wanted`, which is a new one unless it can be shared.
    fn enter(&self, owner: &str, mut wanted: Record, sources: Option<Sources>) -> Result<Arc<Export>> {
        let mut records = self.records.lock();
        let same =
            |record: &Record| (record.kind, record.size, &record.layers) == (wanted.kind, wanted.size, &wanted.layers);
        if matches!(wanted.kind, Kind::Memory | Kind::ReadOnlyDisk)
            && wanted.layers.is_some()
            && let Some((&id, record)) = records.by_id.iter_mut().find(|(_, record)| same(record) && !record.is_lost)
        {
            record.owners.insert(owner.to_owned());
            record.joined.insert(owner.to_owned(), Instant::now());
            self.store(id, record)?;
            return self.expect(id);
        }
        records.last_id += 1;
        let id = records.last_id;
        wanted.owners.insert(owner.to_owned());
        self.store(id, &wanted)?;
        let export = self.export(id, &wanted, sources);
        self.served.write().insert(id, export.clone());
        records.by_id.insert(id, wanted);
        Ok(export)
    }

    pub fn attach(&self, changes: Vec<(ExportId, Vec<Uuid>)>) -> Result<()> {
        let attach = |(id, layers): (ExportId, Vec<Uuid>)| {
            let export = self.expect(id)?;
            let forgotten = self.records.lock().by_id.get(&id).map(|record| record.forgotten.clone());
            export.attach(self.blobs.resolve(&layers, &forgotten.unwrap_or_default())?)?;
            self.update(id, |record| {
                record.forgotten.retain(|layer, _| layers.contains(layer));
                record.layers = Some(layers);
            })?;
            Ok(export)
        };
        prepare(&changes.into_iter().map(attach).collect::<Result<Vec<_>>>()?)
    }

    pub fn seal(&self, id: ExportId, blob: Uuid) -> Result<bool> {
        let (export, path) = (self.expect(id)?, self.blobs.local.path(blob));
        // A repeated request must see the outcome of one that is still under way.
        let _turn = export.sealing.lock();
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

    /// Takes `owner` off all its exports, or off `only` one. Returns the exports that this closed.
    pub fn release(&self, owner: &str, only: Option<ExportId>) -> Result<Vec<ExportId>> {
        if only.is_none() {
            self.abandon(owner);
        }
        let mut closed = Vec::new();
        let mut records = self.records.lock();
        for (&id, record) in records.by_id.iter_mut().filter(|(id, _)| only.is_none_or(|only| only == **id)) {
            record.joined.remove(owner);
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
        self.blobs.sweep();
        Ok(closed)
    }

    pub fn abandon(&self, owner: &str) {
        let records = self.records.lock();
        let owned = records.by_id.iter().filter(|(_, record)| record.owners.contains(owner));
        owned.filter_map(|(id, _)| self.get(*id)).for_each(|export| export.is_abandoned.store(true, Ordering::Relaxed));
    }

    pub fn owners(&self) -> BTreeSet<String> {
        self.records.lock().by_id.values().flat_map(|record| record.owners.iter().cloned()).collect()
    }

    pub fn have_remote_layers(&self) -> bool {
        let layers =
            Vec::from_iter(self.records.lock().by_id.values().flat_map(|record| record.layers.clone()).flatten());
        layers.into_iter().any(|layer| !self.blobs.local.path(layer).exists())
    }

    pub fn failure(&self, owner: &str) -> Option<String> {
        let records = self.records.lock();
        let mut owned = records.by_id.iter().filter(|(_, record)| record.owners.contains(owner));
        if owned.clone().any(|(_, record)| record.is_lost) {
            return Some("both processes of the block server were killed".to_owned());
        }
        owned.find_map(|(id, record)| self.get(*id)?.failure_since(*record.joined.get(owner).unwrap_or(&self.started)))
    }

    /// The owners of disks on which a read has failed for good.
    pub fn owners_of_failed_disks(&self) -> BTreeSet<String> {
        let records = self.records.lock();
        let mut failed = BTreeSet::new();
        for (id, record) in &records.by_id {
            // A read-only one is shared, and an owner that joined later has not met the failure.
            let disk = self.get(*id).filter(|_| matches!(record.kind, Kind::Disk | Kind::ReadOnlyDisk));
            let has_failed = |owner: &&String| {
                let joined = *record.joined.get(*owner).unwrap_or(&self.started);
                record.is_lost || disk.as_ref().is_some_and(|disk| disk.failure_since(joined).is_some())
            };
            failed.extend(record.owners.iter().filter(has_failed).cloned());
        }
        failed
    }

    /// Drops the blobs' locations, once the exports that use them have their own copies.
    pub fn forget(&self, blobs: &[Uuid]) -> Result<()> {
        for &blob in blobs {
            let Some(place) = self.blobs.place(blob)? else { continue };
            for (&id, record) in &mut self.records.lock().by_id {
                if record.layers.as_ref().is_some_and(|layers| layers.contains(&blob)) {
                    record.forgotten.insert(blob, place.clone());
                    self.store(id, record)?;
                }
            }
            self.blobs.forget(blob)?;
        }
        Ok(())
    }

    fn export(&self, id: ExportId, record: &Record, sources: Option<Sources>) -> Arc<Export> {
        let pool = if record.kind == Kind::Memory { &self.memory_pool } else { &self.disk_pool };
        Arc::new(Export::new(id, record.kind, record.size, &self.paths.writable(), pool.clone(), sources))
    }

    fn update(&self, id: ExportId, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut records = self.records.lock();
        let record = records.by_id.get_mut(&id).with_context(|| format!("export {id} was closed"))?;
        change(record);
        self.store(id, record)
    }

    fn store(&self, id: ExportId, record: &Record) -> Result<()> {
        Ok(write_record(&self.paths.records().join(id.to_string()), record)?)
    }
}

/// Opens exports side by side. Only memory is waited for, since a read of it that fails kills the guest unexplained.
fn prepare(exports: &[Arc<Export>]) -> Result<()> {
    exports.iter().try_for_each(Export::prepare)?;
    Ok(exports.iter().filter(|export| export.kind == Kind::Memory).try_for_each(|export| export.wait_until_open())?)
}
