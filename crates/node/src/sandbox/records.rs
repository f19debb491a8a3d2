//! Sandboxes' records, and the requests that change nothing else.
//!
//! The catalog is always written first, and the sandbox takes the new record on only afterwards. So a write that fails
//! changes nothing.

use std::{sync::Arc, time::Duration};

use aenv_api::observation::Ending;
use aenv_catalog::{Annotations, Catalog, Options, Sandbox as Record, State};
use futures::future::OptionFuture;
use jiff::Timestamp;

use super::{options, state::Sandbox};
use crate::{
    blobs::{Blobs, Pinned},
    error::{Error, Result},
    volume::{give_up_writing, was_taken},
};

/// The state in a new sandbox's record. The catalog has none for a sandbox that has yet to start, and this one is true
/// if it never does.
pub fn unstarted() -> State {
    State::Ended { ending: Ending::StartFailed, cause: "it did not start".to_owned(), last: None }
}

pub fn child_record(parent: &Record) -> Record {
    let mut child = Record {
        id: aenv_api::id::short(),
        access_token: aenv_api::id::access_token(),
        state: unstarted(),
        options: Options { idempotency: None, parent: Some(parent.id.clone()), ..options::issue(&parent.options) },
        history: Vec::new(),
        started_at: Timestamp::now(),
        ..parent.clone()
    };
    give_up_writing(&mut child);
    child.annotate(|annotations| *annotations = Annotations::default());
    child.note(format!("it was forked from sandbox {}", parent.id));
    child
}

#[derive(Clone)]
pub struct Records {
    catalog: Catalog,
    blobs: Arc<Blobs>,
}

impl Records {
    pub fn new(catalog: Catalog, blobs: Arc<Blobs>) -> Self {
        Self { catalog, blobs }
    }

    pub(super) fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub(super) fn node(&self) -> &str {
        self.catalog.node()
    }

    pub fn is_ours(&self, record: &Record) -> bool {
        record.node.as_deref() == Some(self.node())
    }

    pub(super) async fn load(&self, id: &str) -> Result<Record> {
        self.catalog.sandbox(id).await?.ok_or_else(|| Error::no_sandbox(id, None))
    }

    pub(super) async fn running_here(&self) -> Result<Vec<Record>> {
        Ok(self.catalog.running_here().await?)
    }

    /// Fails if a write is bound to, because the node has lost its lease.
    pub(super) async fn check(&self) -> Result<()> {
        Ok(self.catalog.require_lease().await?)
    }

    /// Writes a record, and the snapshot that it names if that may be new.
    pub(super) async fn store(&self, record: &Record, snapshot: Option<&Pinned>) -> Result<()> {
        let released = self.catalog.put_sandbox(record, snapshot.map(|pinned| &**pinned)).await;
        self.blobs
            .release(released.map_err(|error| error.taken_volume().map(was_taken).unwrap_or_else(|| error.into()))?);
        Ok(())
    }

    pub(super) async fn commit(&self, sandbox: &mut Sandbox, record: Record, snapshot: Option<&Pinned>) -> Result<()> {
        // What a guest has done is stored as it stops, since the task that holds it is about to end.
        let is_stopping = sandbox.has_guest() && !matches!(record.state, State::Running { .. });
        let activity = OptionFuture::from(is_stopping.then(|| Box::pin(sandbox.recorder().store())));
        let (stored, _) = tokio::join!(self.store(&record, snapshot), activity);
        stored?;
        sandbox.set_record(record);
        Ok(())
    }

    /// Adds a snapshot of the sandbox to a checkpoint, together with its record.
    pub(super) async fn add_to_checkpoint(&self, checkpoint: &str, snapshot: &Pinned, record: &Record) -> Result<()> {
        let released = self.catalog.add_to_checkpoint(checkpoint, snapshot, record).await?;
        self.blobs.release(released.ok_or_else(|| Error::unavailable("its checkpoint has been given up; try again"))?);
        Ok(())
    }

    /// Records a new sandbox as moving, for any node to start.
    pub async fn offer(&self, record: Record, snapshot: &Pinned, timeout: Duration) -> Result<Record> {
        let state = State::Paused { snapshot: snapshot.id };
        let started_at = Timestamp::now();
        let mut record = Record { state, started_at, is_moving: true, node: None, ..record };
        record.set_deadline(started_at + timeout);
        self.store(&record, Some(snapshot)).await?;
        Ok(record)
    }

    pub(super) async fn set_timeout(&self, sandbox: &mut Sandbox, timeout: Duration) -> Result<()> {
        let mut record = sandbox.draft();
        record.set_deadline(Timestamp::now() + timeout);
        self.commit(sandbox, record, None).await
    }

    /// Like [`Self::set_timeout`], but never brings the deadline forward.
    pub(super) async fn extend(&self, sandbox: &mut Sandbox, timeout: Duration) -> Result<()> {
        if Timestamp::now() + timeout <= sandbox.record().end_at {
            return Ok(());
        }
        self.set_timeout(sandbox, timeout).await
    }

    pub(super) async fn set_retention(&self, sandbox: &mut Sandbox, seconds: Option<u64>) -> Result<()> {
        let mut record = sandbox.draft();
        record.options.paused_retention = seconds;
        options::check(&record.options)?;
        self.commit(sandbox, record, None).await
    }
}
