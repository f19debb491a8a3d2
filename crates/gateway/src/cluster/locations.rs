//! Where sandboxes were last known to run. The node checks each use, so an entry that is wrong costs only a refusal.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Instant,
};

use parking_lot::Mutex;

use super::{connection::Connection, view::Peer};

/// Twice this many are remembered.
const TURNOVER: usize = 500_000;

struct Location {
    /// It ends with the node's lease.
    connection: Weak<Connection>,
    generation: i64,
}

#[derive(Default)]
pub struct Locations {
    /// The recently used, and the others.
    tables: Mutex<[HashMap<Box<str>, Location>; 2]>,
    pub last_roll_call: tokio::sync::Mutex<Option<Instant>>,
}

impl Locations {
    /// The way to a sandbox's node, and its generation there.
    pub fn get(&self, id: &str) -> Option<(Arc<Connection>, i64)> {
        let [recent, older] = &mut *self.tables.lock();
        if let Some((id, location)) = older.remove_entry(id) {
            recent.entry(id).or_insert(location);
        }
        let location = recent.get(id)?;
        Some((location.connection.upgrade().filter(|connection| !connection.cut.is_cancelled())?, location.generation))
    }

    pub fn put(&self, id: &str, peer: &Peer, generation: i64) {
        let mut tables = self.tables.lock();
        let _oldest = (tables[0].len() >= TURNOVER).then(|| {
            tables.swap(0, 1);
            std::mem::take(&mut tables[0])
        });
        tables[0].insert(id.into(), Location { connection: Arc::downgrade(&peer.connection), generation });
        // Freeing the oldest takes a while.
        drop(tables);
    }

    pub fn forget(&self, id: &str) {
        for table in self.tables.lock().iter_mut() {
            table.remove(id);
        }
    }
}
