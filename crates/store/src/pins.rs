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
    Pinned(usize),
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
        self.0.states.lock().insert(id, State::Pinned(1));
        Pin { id, table: self.0.clone() }
    }

    /// Pins a blob, or fails with `NotFound` if it is gone.
    pub fn pin(&self, id: Uuid) -> io::Result<Pin> {
        let mut states = self.0.states.lock();
        match states.get_mut(&id) {
            Some(State::Pinned(count)) => *count += 1,
            Some(State::Removing) => return Err(io::Error::new(io::ErrorKind::NotFound, format!("blob {id} is gone"))),
            Some(State::Doomed) | None => {
                fs_err::metadata(self.0.blobs.path(id))?;
                states.insert(id, State::Pinned(1));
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
}

impl Clone for Pin {
    fn clone(&self) -> Self {
        if let Some(State::Pinned(count)) = self.table.states.lock().get_mut(&self.id) {
            *count += 1;
        }
        Self { id: self.id, table: self.table.clone() }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut states = self.table.states.lock();
        if let Some(State::Pinned(count)) = states.get_mut(&self.id) {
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
    /// Removes the blob, unless it was pinned after it was doomed.
    pub fn remove(self) -> io::Result<()> {
        match self.table.states.lock().get_mut(&self.id) {
            Some(state @ State::Doomed) => *state = State::Removing,
            _ => return Ok(()),
        }
        match fs_err::remove_file(self.table.blobs.path(self.id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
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
        let doomed = pins.doom(id).unwrap();
        drop(pins.pin(id).unwrap());
        doomed.remove().unwrap();
        assert!(pins.blobs().path(id).exists());

        pins.doom(id).unwrap().remove().unwrap();
        assert_eq!(pins.pin(id).err().map(|error| error.kind()), Some(io::ErrorKind::NotFound));
    }
}
