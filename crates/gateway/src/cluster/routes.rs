//! Where sandboxes were last known to run. The node checks each use, so an entry that is wrong costs only a refusal.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Cluster, connection::Connection, view::Peer};
use crate::peer::RUNNING_PATH;

/// Twice this many are remembered.
const TURNOVER: usize = 500_000;
/// How often the nodes are asked what they run, at most.
const ROLL_CALL_APART: Duration = Duration::from_secs(5);

struct Route {
    /// It ends with the node's lease.
    connection: Weak<Connection>,
    generation: i64,
}

#[derive(Default)]
pub struct Routes {
    /// The recently used, and the others.
    tables: Mutex<[HashMap<Box<str>, Route>; 2]>,
    last_roll_call: tokio::sync::Mutex<Option<Instant>>,
}

impl Routes {
    /// The way to a sandbox's node, and its generation there.
    pub fn get(&self, id: &str) -> Option<(Arc<Connection>, i64)> {
        let [recent, older] = &mut *self.tables.lock();
        if let Some((id, route)) = older.remove_entry(id) {
            recent.entry(id).or_insert(route);
        }
        let route = recent.get(id)?;
        Some((route.connection.upgrade().filter(|connection| !connection.cut.is_cancelled())?, route.generation))
    }

    pub fn put(&self, id: &str, peer: &Peer, generation: i64) {
        let mut tables = self.tables.lock();
        let _oldest = (tables[0].len() >= TURNOVER).then(|| {
            tables.swap(0, 1);
            std::mem::take(&mut tables[0])
        });
        tables[0].insert(id.into(), Route { connection: Arc::downgrade(&peer.connection), generation });
        // Freeing the oldest takes a while.
        drop(tables);
    }

    pub fn forget(&self, id: &str) {
        self.tables.lock().iter_mut().for_each(|table| drop(table.remove(id)));
    }
}

impl Cluster {
    /// Learns the routes from the nodes, for when the catalog is away.
    pub(super) async fn call_roll(&self) {
        let mut last = self.routes.last_roll_call.lock().await;
        if last.is_some_and(|last| last.elapsed() < ROLL_CALL_APART) {
            return;
        }
        let peers = self.view().live.values().cloned().collect();
        for (peer, running) in self.ask_all::<Vec<(String, i64)>>(peers, RUNNING_PATH).await {
            for (id, generation) in running {
                if self.routes.get(&id).is_none_or(|(_, known)| known < generation) {
                    self.routes.put(&id, &peer, generation);
                }
            }
        }
        *last = Some(Instant::now());
    }
}
