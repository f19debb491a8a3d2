//! The table of exports, and the records from which a new worker rebuilds it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Error, ErrorKind, ExportId, Kind, Paths,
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
    #[serde(default)]
    refuses_read_ahead: bool,
    /// The users that the owners' hypervisors run as. Only memory needs them, since nothing else is shared.
    #[serde(default)]
    users: BTreeMap<String, u32>,
    #[serde(default)]
    abandoned: BTreeSet<String>,
}

impl Record {
    fn new(kind: Kind, size: u64, layers: Option<Vec<Uuid>>) -> Self {
        Self {
            kind,
            size,
            owners: BTreeSet::new(),
            layers,
            sealing: None,
            forgotten: BTreeMap::new(),
            is_lost: false,
            refuses_read_ahead: false,
            users: BTreeMap::new(),
            abandoned: BTreeSet::new(),
        }
    }

    /// Only memory gains by being one file, whose cached pages its owners then share.
    fn can_be_shared(&self) -> bool {
        self.kind == Kind::Memory && self.layers.is_some() && !self.refuses_read_ahead && !self.is_lost
    }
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
        let export = self.export(id, &record, None);
        if let Some(layers) = &record.layers {
            let open = || {
                export.attach(self.blobs.resolve(layers, &record.forgotten)?)?;
                anyhow::Ok(export.prepare()?)
            };
            // Without an export, its owners' requests would fail at once, and the node would not hear of it.
            if let Err(error) = open() {
                tracing::error!("export {id} is lost: {error:#}");
                export.lose(Error::of(error));
            }
        }
        let mut records = self.records.lock();
        records.last_id = records.last_id.max(id);
        records.by_id.insert(id, record);
        self.served.write().insert(id, export);
        Ok(())
    }

    /// For a new mount: marks all exports as failed for their present owners.
    pub fn disown(&self) -> Result<()> {
        for export in self.all() {
            self.update(export.id, |record| record.is_lost = true)?;
            export.owners.doom(&mount_died());
        }
        Ok(())
    }

    pub fn is_dead_mount_in_use(&self) -> bool {
        self.records.lock().by_id.values().any(|record| record.is_lost && record.owners != record.abandoned)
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

    pub fn open(&self, owner: &str, kind: Kind, size: u64, layers: Option<Vec<Uuid>>) -> Result<ExportId> {
        self.open_like(owner, Record::new(kind, size, layers))
    }

    pub fn open_without_read_ahead(&self, owner: &str, size: u64, layers: Vec<Uuid>) -> Result<ExportId> {
        self.open_like(owner, Record { refuses_read_ahead: true, ..Record::new(Kind::Memory, size, Some(layers)) })
    }

    fn open_like(&self, owner: &str, wanted: Record) -> Result<ExportId> {
        let sources = wanted.layers.as_ref().map(|layers| self.blobs.resolve(layers, &BTreeMap::new())).transpose()?;
        let export = self.enter(owner, wanted, sources)?;
        prepare(std::slice::from_ref(&export)).inspect_err(|_| drop(self.release(owner, Some(export.id))))?;
        Ok(export.id)
    }

    /// Makes `owner` an owner of an export like `wanted`, which is a new one unless it can be shared.
    fn enter(&self, owner: &str, mut wanted: Record, sources: Option<Sources>) -> Result<Arc<Export>> {
        let mut records = self.records.lock();
        let fits = |id: ExportId, record: &Record| {
            let is_alike = record.can_be_shared() && record.size == wanted.size && record.layers == wanted.layers;
            is_alike && self.get(id).is_some_and(|export| !export.is_lost())
        };
        if wanted.can_be_shared()
            && let Some((&id, record)) = records.by_id.iter_mut().find(|(id, record)| fits(**id, record))
        {
            let export = self.expect(id)?;
            record.owners.insert(owner.to_owned());
            export.owners.add(owner);
            self.store(id, record)?;
            return Ok(export);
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
        let mut closed = Vec::new();
        let mut records = self.records.lock();
        for (&id, record) in records.by_id.iter_mut().filter(|(id, _)| only.is_none_or(|only| only == **id)) {
            if !record.owners.remove(owner) {
                continue;
            }
            record.users.remove(owner);
            record.abandoned.remove(owner);
            self.expect(id)?.owners.remove(owner);
            if record.owners.is_empty() {
                closed.push(id);
            } else if let Err(error) = self.store(id, record) {
                // Only a later worker would miss the change, and the next server releases what that one still lists.
                tracing::warn!("cannot record that {owner} has left export {id}: {error:#}");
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

    pub fn abandon(&self, owner: &str) -> Result<()> {
        let mut recorded = Ok(());
        for (&id, record) in &mut self.records.lock().by_id {
            if record.owners.contains(owner) && record.abandoned.insert(owner.to_owned()) {
                self.expect(id)?.owners.abandon(owner);
                recorded = recorded.and(self.store(id, record));
            }
        }
        recorded
    }

    /// Learns which user an owner's hypervisor runs as, from its opening of a `disk` that is the owner's alone.
    pub fn identify(&self, disk: ExportId, user: u32) -> Result<()> {
        let mut records = self.records.lock();
        // A worker of the first release shared read-only disks too.
        let private = records.by_id.get(&disk).filter(|record| record.owners.len() == 1);
        let Some(owner) = private.and_then(|record| record.owners.first().cloned()) else { return Ok(()) };
        for (&id, record) in &mut records.by_id {
            let is_its_memory = record.kind == Kind::Memory && record.owners.contains(&owner);
            if is_its_memory && record.users.insert(owner.clone(), user) != Some(user) {
                self.expect(id)?.owners.identify(&owner, user);
                self.store(id, record)?;
            }
        }
        Ok(())
    }

    pub fn owners(&self) -> BTreeSet<String> {
        self.records.lock().by_id.values().flat_map(|record| record.owners.iter().cloned()).collect()
    }

    pub fn have_remote_layers(&self) -> bool {
        let layers =
            Vec::from_iter(self.records.lock().by_id.values().flat_map(|record| record.layers.clone()).flatten());
        layers.into_iter().any(|layer| !self.blobs.local.path(layer).exists())
    }

    pub fn failure(&self, owner: &str) -> Option<Error> {
        let exports = self.all();
        let doom = exports.iter().find_map(|export| export.owners.doom_of(owner));
        doom.or_else(|| exports.iter().find_map(|export| export.owners.host_failure_of(owner)))
    }

    /// The owners whose hypervisors must be killed.
    pub fn doomed_owners(&self) -> BTreeSet<String> {
        self.all().iter().flat_map(|export| export.owners.doomed()).collect()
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
        let mut export = Export::new(id, record.kind, record.size, &self.paths.writable(), pool.clone(), sources);
        export.refuses_read_ahead = record.refuses_read_ahead;
        for owner in &record.owners {
            export.owners.add(owner);
        }
        for (owner, user) in &record.users {
            export.owners.identify(owner, *user);
        }
        for owner in &record.abandoned {
            export.owners.abandon(owner);
        }
        if record.is_lost {
            export.owners.doom(&mount_died());
        }
        Arc::new(export)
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

fn mount_died() -> Error {
    Error::new(ErrorKind::Unavailable, "both processes of the block server were killed")
}

/// Opens exports side by side. Only memory is waited for, since no guest can take a step without it.
fn prepare(exports: &[Arc<Export>]) -> Result<()> {
    exports.iter().try_for_each(Export::prepare)?;
    Ok(exports.iter().filter(|export| export.kind == Kind::Memory).try_for_each(|export| export.wait_until_open())?)
}
