//! What the attempts at one upload of an archive share.
//!
//! Attempts take turns, since one that was cut off is still removing its partial file when the next arrives. Each
//! passes on which directories the upload has made, which the next would otherwise take for the sandbox's own and
//! leave as they are.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use aenv_archive::Directories;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::error::Result;
use crate::repeat::{Digest, Repeatable, id_in_use};
use crate::server::{Call, Connection};

const KEPT_UPLOADS: usize = 1024;
/// How much memory the lists of directories may take in all.
const KEPT_DIRECTORIES: usize = 8 << 20;

/// How far an upload has come.
#[derive(Default)]
pub struct Progress {
    pub is_complete: bool,
    pub made_destination: bool,
    pub directories: Directories,
}

struct Upload {
    id: Digest,
    query: Digest,
    /// That of the latest attempt.
    connection: Weak<Connection>,
    progress: Arc<Mutex<Progress>>,
}

/// The latest uploads that had an ID, oldest first.
#[derive(Default)]
pub struct Uploads(RefCell<VecDeque<Upload>>);

impl Uploads {
    /// Ends any earlier attempt at the upload that `call` makes, and gives what that left.
    pub async fn take_turn(&self, call: &Call) -> Result<OwnedMutexGuard<Progress>> {
        let progress = match Repeatable::of(call)? {
            Some(repeatable) => self.find_or_add(call, repeatable)?,
            None => Arc::default(),
        };
        Ok(progress.lock_owned().await)
    }

    fn find_or_add(&self, call: &Call, repeatable: Repeatable) -> Result<Arc<Mutex<Progress>>> {
        let mut uploads = self.0.borrow_mut();
        let query = Digest::of(call.head.uri.query().unwrap_or_default().as_bytes());
        let connection = Rc::downgrade(&call.connection);
        if let Some(upload) = uploads.iter_mut().find(|upload| upload.id == repeatable.id) {
            if upload.query != query {
                return Err(id_in_use());
            }
            let earlier = std::mem::replace(&mut upload.connection, connection);
            // The earlier attempt may not have learnt that its client is gone, and would wait for more for ever.
            if upload.progress.try_lock().is_err() && !earlier.ptr_eq(&upload.connection) {
                call.agent.connections.drop_one(&earlier);
            }
            return Ok(upload.progress.clone());
        }
        call.agent.reservations.admit(repeatable)?;
        call.agent.reservations.remove(repeatable.id);

        let weight = |upload: &Upload| upload.progress.try_lock().map_or(0, |progress| progress.directories.weight());
        while uploads.len() >= KEPT_UPLOADS || uploads.iter().map(weight).sum::<usize>() > KEPT_DIRECTORIES {
            uploads.pop_front();
        }
        let progress = Arc::<Mutex<Progress>>::default();
        uploads.push_back(Upload { id: repeatable.id, query, connection, progress: progress.clone() });
        Ok(progress)
    }
}
