//! The memory files of the snapshots that were started last.
//!
//! The host caches a memory file's pages only while the file has an owner. So where one short guest follows another with
//! no machine of theirs in the pool, each would read all of its pages through the block server again.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_block::ExportId;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{launch::Machines, resources::Resources};
use crate::blobs::Pinned;

/// Counted from a snapshot's last start.
const KEPT_FOR: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct OpenMemory(Mutex<HashMap<ExportId, Kept>>);

struct Kept {
    /// Absent while the file is being opened.
    owner: Option<Resources>,
    /// A block server that takes over needs its layers to open the file again.
    snapshot: Arc<Pinned>,
    started_at: Instant,
}

impl OpenMemory {
    /// Notes a start on `file`. If that is news, [`Self::open`] should follow.
    pub fn note_start(&self, snapshot: &Arc<Pinned>, file: ExportId) -> bool {
        let mut files = self.0.lock();
        let earlier = files.remove(&file);
        let is_new = earlier.is_none();
        let owner = earlier.and_then(|kept| kept.owner);
        files.insert(file, Kept { owner, snapshot: snapshot.clone(), started_at: Instant::now() });
        is_new
    }

    /// A failure only makes the next start slower.
    pub async fn open(&self, machines: &Machines, snapshot: Arc<Pinned>, file: ExportId) {
        let owner = machines.own_memory(&snapshot).await.ok();
        if let Some(kept) = self.0.lock().get_mut(&file) {
            kept.owner = owner;
        }
    }

    pub fn close(&self, snapshot: Uuid) {
        self.0.lock().retain(|_, kept| kept.snapshot.id != snapshot);
    }

    pub fn close_unused(&self) {
        self.0.lock().retain(|_, kept| kept.started_at.elapsed() < KEPT_FOR);
    }

    pub fn close_all(&self) {
        self.0.lock().clear();
    }
}
