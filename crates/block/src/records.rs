//! What a new worker needs to know of each export, with the indexes that spare a start from looking at all of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{ExportId, Kind, blobs::Place};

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

/// How many of a record's changes its file holds. It is locked while that file is written or removed.
pub type Stored = Arc<Mutex<u64>>;

pub struct Entry {
    pub record: Record,
    pub changes: u64,
    pub stored: Stored,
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

    pub fn entry(&self, id: ExportId) -> Option<&Entry> {
        self.by_id.get(&id)
    }

    pub fn get(&self, id: ExportId) -> Option<&Record> {
        self.entry(id).map(|entry| &entry.record)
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
        self.by_id.insert(id, Entry { record, changes: 1, stored: Stored::default() });
    }

    /// Changes anything of a record but its owners. Returns nothing if there is no such record.
    pub fn update<T>(&mut self, id: ExportId, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        let entry = self.by_id.get_mut(&id)?;
        if let Some(contents) = entry.record.shared_contents() {
            self.by_contents.remove(&(contents, id));
        }
        let outcome = change(&mut entry.record);
        entry.changes += 1;
        self.by_contents.extend(entry.record.shared_contents().map(|contents| (contents, id)));
        Some(outcome)
    }

    pub fn add_owner(&mut self, id: ExportId, owner: &str) {
        if self.update(id, |record| record.owners.insert(owner.to_owned())).is_some() {
            self.by_owner.entry(owner.to_owned()).or_default().insert(id);
        }
    }

    /// Removes the record too if that was its last owner, and then returns it.
    pub fn remove_owner(&mut self, id: ExportId, owner: &str) -> Option<Entry> {
        if let Some(exports) = self.by_owner.get_mut(owner) {
            exports.remove(&id);
            if exports.is_empty() {
                self.by_owner.remove(owner);
            }
        }
        let is_unowned = self.update(id, |record| {
            record.owners.remove(owner);
            record.users.remove(owner);
            record.abandoned.remove(owner);
            record.owners.is_empty()
        })?;
        if !is_unowned {
            return None;
        }
        let entry = self.by_id.remove(&id)?;
        if let Some(contents) = entry.record.shared_contents() {
            self.by_contents.remove(&(contents, id));
        }
        Some(entry)
    }
}
