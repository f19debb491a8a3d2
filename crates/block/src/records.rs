//! What a new worker needs to know of each export, with the indexes that spare a start from looking at all of them.
//!
//! A record's file is the record in JSON, followed by any changes to its owners since. Memory may have a thousand
//! owners, and each start adds one, so writing the whole record every time would hold up the others.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{ExportId, Kind, blobs::Place, windows::Windows};

/// A file is replaced once it has more changes than owners, but not for fewer than this.
const FEW_CHANGES: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub kind: Kind,
    pub size: u64,
    pub owners: BTreeSet<String>,
    pub layers: Option<Vec<Uuid>>,
    /// The layer that a disk was last asked to seal. It is on top of `layers` if its file exists.
    pub sealing: Option<Uuid>,
    /// Where those of the layers are that have been forgotten since.
    #[serde(default)]
    pub forgotten: BTreeMap<Uuid, Place>,
    /// Whether it was a file of a mount that has died, which its owners still have.
    #[serde(default)]
    pub is_lost: bool,
    #[serde(default)]
    pub refuses_read_ahead: bool,
    /// The users that the owners' hypervisors run as. Only memory needs them, since nothing else is shared.
    #[serde(default)]
    pub users: BTreeMap<String, u32>,
    #[serde(default)]
    pub abandoned: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub windows: Option<Windows>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnerChange {
    Added,
    /// Its hypervisor runs as this user.
    Identified(u32),
    Abandoned,
    Removed,
}

impl Record {
    pub fn new(kind: Kind, size: u64, layers: Option<Vec<Uuid>>) -> Self {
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
            windows: None,
        }
    }

    /// Reads a record's file. A last change that is cut short was never acknowledged, and is left out.
    pub fn parse(file: &[u8]) -> serde_json::Result<Self> {
        let mut values = serde_json::Deserializer::from_slice(file);
        let mut record = Self::deserialize(&mut values)?;
        for (owner, change) in values.into_iter::<(String, OwnerChange)>().map_while(Result::ok) {
            record.apply(&owner, &change);
        }
        Ok(record)
    }

    fn apply(&mut self, owner: &str, change: &OwnerChange) {
        match change {
            OwnerChange::Added => drop(self.owners.insert(owner.to_owned())),
            OwnerChange::Identified(user) => drop(self.users.insert(owner.to_owned(), *user)),
            OwnerChange::Abandoned => drop(self.abandoned.insert(owner.to_owned())),
            OwnerChange::Removed => {
                self.owners.remove(owner);
                self.users.remove(owner);
                self.abandoned.remove(owner);
            }
        }
    }

    /// Only memory gains by being one file, whose cached pages its owners then share.
    fn shared_contents(&self) -> Option<Contents> {
        let can_be_shared = self.kind == Kind::Memory && !self.refuses_read_ahead && !self.is_lost;
        Some((self.size, self.layers.as_ref().filter(|_| can_be_shared)?.clone()))
    }
}

/// A size, and layers.
type Contents = (u64, Vec<Uuid>);

/// Held while a record's file is written or removed.
pub type FileLock = Arc<Mutex<()>>;

/// What brings a record's file up to date.
pub enum FileChange {
    Append(Vec<u8>),
    Replace(Vec<u8>),
}

struct Entry {
    record: Record,
    /// The changes that the file lacks. Absent if it must be replaced.
    unwritten: Option<Vec<(String, OwnerChange)>>,
    /// How many changes follow the record in the file.
    appended: usize,
    file_lock: FileLock,
}

/// Touches no file.
pub struct Records {
    by_id: HashMap<ExportId, Entry>,
    by_owner: HashMap<String, BTreeSet<ExportId>>,
    by_contents: BTreeSet<(Contents, ExportId)>,
    last_id: ExportId,
}

impl Records {
    pub fn with_ids_after(last_id: ExportId) -> Self {
        Self { by_id: HashMap::new(), by_owner: HashMap::new(), by_contents: BTreeSet::new(), last_id }
    }

    pub fn next_id(&self) -> ExportId {
        self.last_id + 1
    }

    pub fn get(&self, id: ExportId) -> Option<&Record> {
        self.by_id.get(&id).map(|entry| &entry.record)
    }

    pub fn file_lock(&self, id: ExportId) -> Option<FileLock> {
        self.by_id.get(&id).map(|entry| entry.file_lock.clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = (ExportId, &Record)> {
        self.by_id.iter().map(|(id, entry)| (*id, &entry.record))
    }

    pub fn owners(&self) -> BTreeSet<String> {
        self.by_owner.keys().cloned().collect()
    }

    pub fn of_owner(&self, owner: &str) -> Vec<ExportId> {
        self.by_owner.get(owner).into_iter().flatten().copied().collect()
    }

    /// The exports that can be shared in place of a new one like `wanted`, oldest first.
    pub fn like(&self, wanted: &Record) -> impl Iterator<Item = ExportId> {
        let range = wanted.shared_contents().map(|contents| (contents.clone(), 0)..=(contents, ExportId::MAX));
        range.into_iter().flat_map(|range| self.by_contents.range(range)).map(|(_, id)| *id)
    }

    pub fn insert(&mut self, id: ExportId, record: Record) {
        self.last_id = self.last_id.max(id);
        for owner in &record.owners {
            self.by_owner.entry(owner.clone()).or_default().insert(id);
        }
        self.by_contents.extend(record.shared_contents().map(|contents| (contents, id)));
        self.by_id.insert(id, Entry { record, unwritten: None, appended: 0, file_lock: FileLock::default() });
    }

    /// Changes anything of a record but its owners. Returns nothing if there is no such record.
    pub fn update<T>(&mut self, id: ExportId, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        let entry = self.by_id.get_mut(&id)?;
        if let Some(contents) = entry.record.shared_contents() {
            self.by_contents.remove(&(contents, id));
        }
        let outcome = change(&mut entry.record);
        entry.unwritten = None;
        self.by_contents.extend(entry.record.shared_contents().map(|contents| (contents, id)));
        Some(outcome)
    }

    pub fn change_owner(&mut self, id: ExportId, owner: &str, change: OwnerChange) {
        let Some(entry) = self.by_id.get_mut(&id) else { return };
        entry.record.apply(owner, &change);
        let exports = self.by_owner.entry(owner.to_owned()).or_default();
        if entry.record.owners.contains(owner) {
            exports.insert(id);
        } else {
            exports.remove(&id);
        }
        if exports.is_empty() {
            self.by_owner.remove(owner);
        }
        if let Some(unwritten) = &mut entry.unwritten {
            unwritten.push((owner.to_owned(), change));
        }
    }

    /// Removes a record if it has no owner, and then returns its file's lock.
    pub fn remove_if_unowned(&mut self, id: ExportId) -> Option<FileLock> {
        self.get(id).filter(|record| record.owners.is_empty())?;
        let entry = self.by_id.remove(&id)?;
        if let Some(contents) = entry.record.shared_contents() {
            self.by_contents.remove(&(contents, id));
        }
        Some(entry.file_lock)
    }

    /// Call it with the file's lock held. If the change cannot be made, call [`distrust_file`](Self::distrust_file).
    pub fn take_file_change(&mut self, id: ExportId) -> serde_json::Result<Option<FileChange>> {
        let Some(entry) = self.by_id.get_mut(&id) else { return Ok(None) };
        let most = FEW_CHANGES.max(entry.record.owners.len());
        match entry.unwritten.replace(Vec::new()) {
            Some(changes) if changes.is_empty() => Ok(None),
            Some(changes) if entry.appended + changes.len() <= most => {
                entry.appended += changes.len();
                let mut bytes = Vec::new();
                changes.iter().try_for_each(|change| serde_json::to_writer(&mut bytes, change))?;
                Ok(Some(FileChange::Append(bytes)))
            }
            _ => {
                entry.appended = 0;
                Ok(Some(FileChange::Replace(serde_json::to_vec(&entry.record)?)))
            }
        }
    }

    /// Makes the next change of a record's file replace it.
    pub fn distrust_file(&mut self, id: ExportId) {
        if let Some(entry) = self.by_id.get_mut(&id) {
            entry.unwritten = None;
        }
    }
}
