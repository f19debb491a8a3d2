//! The table of exports, and the records from which a new worker rebuilds it.
//!
//! A record changes in memory, under the lock that all exports share. Its file is written afterwards, without that lock,
//! and before the request that changed it is answered.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Write},
    num::NonZeroU64,
    path::PathBuf,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use aenv_store::{Outlast, replace_file};
use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, RwLock};
use uuid::Uuid;

use crate::{
    Error, ErrorKind, ExportId, Kind, Paths,
    blobs::{Blobs, Sources, if_found},
    export::Export,
    pool::Pools,
    records::{FileChange, OwnerChange, Record, Records},
    windows::Windows,
};

pub struct Exports {
    paths: Paths,
    blobs: Arc<Blobs>,
    /// What FUSE requests consult. Never held during I/O.
    served: RwLock<HashMap<ExportId, Arc<Export>>>,
    /// Never held during I/O either, and taken before `served`.
    records: Mutex<Records>,
    /// Apart, so that page faults never queue behind disks.
    memory_pools: Arc<Pools>,
    disk_pools: Arc<Pools>,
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
            records: Mutex::new(Records::with_ids_after(last_id)),
            memory_pools: Arc::default(),
            disk_pools: Arc::default(),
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
        let mut record = Record::parse(record)?;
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
        self.records.lock().insert(id, record);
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
        self.records.lock().iter().any(|(_, record)| record.is_lost && record.owners != record.abandoned)
    }

    pub fn get(&self, id: ExportId) -> Option<Arc<Export>> {
        self.served.read().get(&id).cloned()
    }

    /// The export that serves an offset of the file `id`, and the offset in that export.
    pub fn at(&self, id: ExportId, offset: u64) -> Option<(Arc<Export>, u64)> {
        let file = self.get(id)?;
        let Some((disk, inner)) = file.windows.get().and_then(|windows| windows.find(offset)) else {
            return Some((file, offset));
        };
        let disk = self.get(disk)?;
        Some(if inner < disk.size { (disk, inner) } else { (file, offset) })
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

    /// A frame gets its disks once, so a repeated request is answered with those of the first.
    pub fn open_windows(
        &self,
        owner: &str,
        frame: ExportId,
        stride: NonZeroU64,
        disks: Vec<(u64, Vec<Uuid>)>,
    ) -> Result<Vec<ExportId>> {
        let frame = self.expect(frame)?;
        ensure!(frame.kind == Kind::ReadOnlyDisk && frame.is_blank(), "export {} cannot be a frame", frame.id);
        ensure!(disks.iter().all(|(size, _)| *size <= stride.get()), "a disk is larger than its window");
        let _turn = frame.sealing.lock();
        if let Some(windows) = frame.windows.get() {
            return Ok(windows.disks.clone());
        }
        let open = |(size, layers)| self.open(owner, Kind::Disk, size, Some(layers));
        let windows = Windows { stride, disks: disks.into_iter().map(open).collect::<Result<_>>()? };
        self.update(frame.id, |record| record.windows = Some(windows.clone()))?;
        Ok(frame.windows.get_or_init(|| windows).disks.clone())
    }

    fn open_like(&self, owner: &str, wanted: Record) -> Result<ExportId> {
        let sources = wanted.layers.as_ref().map(|layers| self.blobs.resolve(layers, &BTreeMap::new())).transpose()?;
        let export = self.enter(owner, wanted, sources);
        let opened = self.store(export.id).and_then(|()| prepare(std::slice::from_ref(&export)));
        opened.inspect_err(|_| drop(self.release(owner, Some(export.id))))?;
        Ok(export.id)
    }

    /// Makes `owner` an owner of an export like `wanted`, which is a new one unless it can be shared.
    fn enter(&self, owner: &str, mut wanted: Record, sources: Option<Sources>) -> Arc<Export> {
        let mut records = self.records.lock();
        let shared = records.like(&wanted).filter_map(|id| self.get(id)).find(|export| !export.is_lost());
        if let Some(export) = shared {
            records.change_owner(export.id, owner, OwnerChange::Added);
            export.owners.add(owner);
            return export;
        }
        let id = records.next_id();
        wanted.owners.insert(owner.to_owned());
        let export = self.export(id, &wanted, sources);
        self.served.write().insert(id, export.clone());
        records.insert(id, wanted);
        export
    }

    pub fn attach(&self, changes: Vec<(ExportId, Vec<Uuid>)>) -> Result<()> {
        let attach = |(id, layers): (ExportId, Vec<Uuid>)| {
            let export = self.expect(id)?;
            let forgotten = self.records.lock().get(id).map(|record| record.forgotten.clone());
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
    pub fn release(&self, owner: &str, only: Option<ExportId>) -> Result<Vec<Arc<Export>>> {
        let mut still_shared = Vec::new();
        let mut closed = Vec::new();
        let mut records = self.records.lock();
        for id in records.of_owner(owner).into_iter().filter(|id| only.is_none_or(|only| only == *id)) {
            let export = self.expect(id)?;
            export.owners.remove(owner);
            records.change_owner(id, owner, OwnerChange::Removed);
            match records.remove_if_unowned(id) {
                Some(file_lock) => {
                    self.served.write().remove(&id);
                    closed.push((export, file_lock));
                }
                None => still_shared.push(id),
            }
        }
        drop(records);
        for id in still_shared {
            if let Err(error) = self.store(id) {
                // Only a later worker would miss the change, and the next server releases what that one still lists.
                tracing::warn!("cannot record that {owner} has left export {id}: {error:#}");
            }
        }
        for (export, file_lock) in &closed {
            // A write that is under way would bring the file back.
            let _turn = file_lock.lock();
            if_found(fs_err::remove_file(self.record_path(export.id)))?;
            export.close();
        }
        Ok(closed.into_iter().map(|(export, _)| export).collect())
    }

    pub fn abandon(&self, owner: &str) -> Result<()> {
        let mut records = self.records.lock();
        let ids = records.of_owner(owner);
        for &id in &ids {
            records.change_owner(id, owner, OwnerChange::Abandoned);
            self.expect(id)?.owners.abandon(owner);
        }
        drop(records);
        self.store_all(ids)
    }

    /// Learns which user an owner's hypervisor runs as, from its opening of a `disk` that is the owner's alone.
    pub fn identify(&self, disk: ExportId, user: u32) -> Result<()> {
        let mut records = self.records.lock();
        // A worker of the first release shared read-only disks too.
        let private = records.get(disk).filter(|record| record.owners.len() == 1);
        let Some(owner) = private.and_then(|record| record.owners.first().cloned()) else { return Ok(()) };
        let is_news = |record: &Record| record.kind == Kind::Memory && record.users.get(&owner) != Some(&user);
        let mut ids = records.of_owner(&owner);
        ids.retain(|id| records.get(*id).is_some_and(is_news));
        for &id in &ids {
            records.change_owner(id, &owner, OwnerChange::Identified(user));
            self.expect(id)?.owners.identify(&owner, user);
        }
        drop(records);
        self.store_all(ids)
    }

    pub fn owners(&self) -> BTreeSet<String> {
        self.records.lock().owners()
    }

    pub fn have_remote_layers(&self) -> bool {
        let layers = Vec::from_iter(self.records.lock().iter().flat_map(|(_, record)| record.layers.clone()).flatten());
        layers.into_iter().any(|layer| !self.blobs.local.path(layer).exists())
    }

    pub fn failure(&self, owner: &str) -> Option<Error> {
        let ids = self.records.lock().of_owner(owner);
        let exports = Vec::from_iter(ids.into_iter().filter_map(|id| self.get(id)));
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
            let uses_it = |record: &Record| record.layers.as_ref().is_some_and(|layers| layers.contains(&blob));
            let mut records = self.records.lock();
            let ids = Vec::from_iter(records.iter().filter(|(_, record)| uses_it(record)).map(|(id, _)| id));
            for &id in &ids {
                records.update(id, |record| record.forgotten.insert(blob, place.clone()));
            }
            drop(records);
            self.store_all(ids)?;
            self.blobs.forget(blob)?;
        }
        Ok(())
    }

    fn export(&self, id: ExportId, record: &Record, sources: Option<Sources>) -> Arc<Export> {
        let pools = if record.kind == Kind::Memory { &self.memory_pools } else { &self.disk_pools };
        let mut export = Export::new(id, record.kind, record.size, &self.paths.writable(), pools.clone(), sources);
        export.refuses_read_ahead = record.refuses_read_ahead;
        if let Some(windows) = &record.windows {
            export.windows = windows.clone().into();
        }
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
        self.records.lock().update(id, change).with_context(|| format!("export {id} was closed"))?;
        self.store(id)
    }

    /// Returns once a record's file holds all changes so far, or the export is closed. The owners of shared memory that
    /// wait here together are served by one write.
    fn store(&self, id: ExportId) -> Result<()> {
        let Some(file_lock) = self.records.lock().file_lock(id) else { return Ok(()) };
        let _turn = file_lock.lock();
        let change = self.records.lock().take_file_change(id);
        let path = self.record_path(id);
        let written = change.map_err(io::Error::from).and_then(|change| match change {
            Some(FileChange::Append(bytes)) => fs_err::OpenOptions::new().append(true).open(path)?.write_all(&bytes),
            Some(FileChange::Replace(bytes)) => replace_file(&path, bytes, Outlast::Process),
            None => Ok(()),
        });
        Ok(written.inspect_err(|_| self.records.lock().distrust_file(id))?)
    }

    /// Goes on after a failure, and returns the first.
    fn store_all(&self, ids: Vec<ExportId>) -> Result<()> {
        let outcomes = Vec::from_iter(ids.into_iter().map(|id| self.store(id)));
        outcomes.into_iter().collect()
    }

    fn record_path(&self, id: ExportId) -> PathBuf {
        self.paths.records().join(id.to_string())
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
