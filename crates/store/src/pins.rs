//! Keeps blobs that are in use from being removed.
//!
//! A blob is garbage when it has no [`Pin`] and the catalog does not refer to it. The catalog gains a reference only
//! while its writer holds a pin, so the collector dooms an unpinned blob first, asks the catalog second, and removes
//! the blob only if nobody pinned it in between.

use std::{collections::HashMap, io, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::LocalBlobs;

#[derive(Clone)]
pub struct Pins(Arc<Table>);

struct Table {
    blobs: LocalBlobs,
    states: Mutex<HashMap<Uuid, State>>,
    candidates: mpsc::UnboundedSender<Uuid>,
}

#[derive(PartialEq)]
enum State {
    /// By how many, and its size if it has been [located](Pin::set_located).
    Pinned(usize, Option<u64>),
    Doomed,
    Removing,
}

impl Pins {
    /// Also returns the blobs that may have become garbage, for one collector to work through.
    pub fn new(blobs: LocalBlobs) -> (Self, mpsc::UnboundedReceiver<Uuid>) {
        let (candidates, receiver) = mpsc::unbounded_channel();
        (Self(Arc::new(Table { blobs, states: Mutex::default(), candidates })), receiver)
    }

    pub fn blobs(&self) -> &LocalBlobs {
        &self.0.blobs
    }

    /// Pins the name of a blob that is yet to be written.
    pub fn reserve(&self) -> Pin {
        let id = Uuid::new_v4();
        self.0.states.lock().insert(id, State::Pinned(1, None));
        Pin { id, table: self.0.clone() }
    }

    /// Keeps a blob wherever it is now. [`Pin::size`] tells whether that is here.
    pub fn pin(&self, id: Uuid) -> io::Result<Pin> {
        let mut states = self.0.states.lock();
        match states.get_mut(&id) {
            Some(State::Pinned(count, _)) => *count += 1,
            Some(State::Removing) => return Err(io::Error::new(io::ErrorKind::NotFound, format!("blob {id} is gone"))),
            Some(State::Doomed) | None => {
                states.insert(id, State::Pinned(1, None));
            }
        }
        Ok(Pin { id, table: self.0.clone() })
    }

    /// Tells the collector that the catalog may no longer refer to a blob.
    pub fn suspect(&self, id: Uuid) {
        let _ = self.0.candidates.send(id);
    }

    /// Starts the removal of a blob, unless it is pinned.
    pub fn doom(&self, id: Uuid) -> Option<Doomed> {
        let mut states = self.0.states.lock();
        (!states.contains_key(&id)).then(|| {
            states.insert(id, State::Doomed);
            Doomed { id, table: self.0.clone() }
        })
    }
}

/// Keeps a blob in place while it exists.
pub struct Pin {
    id: Uuid,
    table: Arc<Table>,
}

impl Pin {
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// The bytes that the blob takes, if it has a local file or has been located.
    pub fn size(&self) -> Option<u64> {
        if let Some(State::Pinned(_, Some(size))) = self.table.states.lock().get(&self.id) {
            return Some(*size);
        }
        std::fs::metadata(self.table.blobs.path(self.id)).ok().map(|file| file.len())
    }

    /// Notes, for as long as the blob stays pinned, that its readers know where else it is.
    pub fn set_located(&self, size: u64) {
        if let Some(State::Pinned(_, located)) = self.table.states.lock().get_mut(&self.id) {
            *located = Some(size);
        }
    }
}

impl Clone for Pin {
    fn clone(&self) -> Self {
        if let Some(State::Pinned(count, _)) = self.table.states.lock().get_mut(&self.id) {
            *count += 1;
        }
        Self { id: self.id, table: self.table.clone() }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut states = self.table.states.lock();
        if let Some(State::Pinned(count, _)) = states.get_mut(&self.id) {
            *count -= 1;
            if *count == 0 {
                states.remove(&self.id);
                let _ = self.table.candidates.send(self.id);
            }
        }
    }
}

/// A blob that had no pin. Dropping this spares it.
pub struct Doomed {
    id: Uuid,
    table: Arc<Table>,
}

impl Doomed {
    /// Whether nobody has pinned it since.
    pub fn is_unpinned(&self) -> bool {
        matches!(self.table.states.lock().get(&self.id), Some(State::Doomed | State::Removing))
    }

    /// Refuses all pins while the blob's records are removed. Returns false if one came first.
    pub fn condemn(&mut self) -> bool {
        let mut states = self.table.states.lock();
        states
            .get_mut(&self.id)
            .filter(|state| **state == State::Doomed)
            .map(|state| *state = State::Removing)
            .is_some()
    }

    /// Removes the local file, unless the blob has been pinned since.
    pub fn remove_file(self) -> io::Result<()> {
        let path = self.table.blobs.path(self.id);
        let partial = path.with_extension("partial");
        let states = self.table.states.lock();
        if !matches!(states.get(&self.id), Some(State::Doomed | State::Removing)) || !path.exists() {
            return Ok(());
        }
        // Freeing a large file takes too long to do under the lock.
        fs_err::rename(&path, &partial)?;
        drop(states);
        fs_err::remove_file(partial)
    }
}

impl Drop for Doomed {
    fn drop(&mut self) {
        let mut states = self.table.states.lock();
        if matches!(states.get(&self.id), Some(State::Doomed | State::Removing)) {
            states.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_goes_only_if_nobody_pinned_it_since_it_was_doomed() {
        let directory = tempfile::tempdir().unwrap();
        let (pins, mut candidates) = Pins::new(LocalBlobs::open(directory.path()).unwrap());
        let pin = pins.reserve();
        let id = pin.id();
        pins.blobs().create(id, |_| Ok(())).unwrap();

        let copy = pin.clone();
        drop(pin);
        assert!(pins.doom(id).is_none());
        assert!(candidates.try_recv().is_err());
        drop(copy);
        assert_eq!(candidates.try_recv(), Ok(id));

        // A writer pins the blob, refers to it and leaves while the collector is asking the catalog.
        let mut doomed = pins.doom(id).unwrap();
        drop(pins.pin(id).unwrap());
        assert!(!doomed.condemn());
        doomed.remove_file().unwrap();
        assert_eq!(pins.pin(id).unwrap().size(), Some(0));

        let mut doomed = pins.doom(id).unwrap();
        assert!(doomed.condemn());
        assert!(pins.pin(id).is_err());
        doomed.remove_file().unwrap();
        assert_eq!(pins.pin(id).unwrap().size(), None);
    }
}
