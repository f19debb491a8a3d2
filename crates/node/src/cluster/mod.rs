//! A node's part in a cluster: what it reports, and which work it accepts.
//!
//! - `drain` empties the node.
//! - `reconciliation` keeps its guests and the catalog in agreement.
//!
//! A single server has a [`Member`] too, whose loops never run.

mod drain;
mod reconciliation;

use std::{collections::HashSet, sync::Arc, time::Duration};

use aenv_api::{
    node::{NodeInfo, NodeStatus},
    storage::Storage,
};
use aenv_catalog::{Catalog, State};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    background::Background,
    blobs::{Blobs, Publisher},
    capacity::Admission,
    cluster_lease::ClusterLease,
    error::{Error, ErrorKind, Result},
    machine::Pool,
    sandbox::{Request, Sandboxes},
};

/// How long a full node waits for a paused sandbox's upload, before it queues for room itself.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// How soon a request that may start a guest needs room for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Room {
    /// If there is none now, another node is asked.
    Now,
    /// The request waits in this node's queue.
    Soon,
}

pub struct Member {
    catalog: Catalog,
    lease: ClusterLease,
    sandboxes: Sandboxes,
    blobs: Arc<Blobs>,
    publisher: Arc<Publisher>,
    pool: Arc<Pool>,
    admission: Arc<Admission>,
    background: Background,
    /// Has a token for each pull, and for each create or fork whose sandboxes have no task yet.
    accepted: TaskTracker,
    /// The sandboxes that are being sent away.
    departing: Mutex<HashSet<String>>,
}

impl Member {
    #[expect(clippy::too_many_arguments, reason = "a node's report has a figure from each")]
    pub fn new(
        catalog: Catalog,
        lease: ClusterLease,
        sandboxes: Sandboxes,
        blobs: Arc<Blobs>,
        publisher: Arc<Publisher>,
        pool: Arc<Pool>,
        admission: Arc<Admission>,
        background: Background,
    ) -> Self {
        Self {
            catalog,
            lease,
            sandboxes,
            blobs,
            publisher,
            pool,
            admission,
            background,
            accepted: TaskTracker::new(),
            departing: Mutex::default(),
        }
    }

    /// The node does not count as drained while the result lives.
    pub fn note_work(&self) -> TaskTrackerToken {
        self.accepted.token()
    }

    pub async fn info(&self) -> Result<NodeInfo> {
        // Work passes from each of these counts to a later one, so reading them in this order misses none.
        let accepted = self.accepted.len();
        let running_sandboxes = self.sandboxes.with_tasks().len();
        let running_builds = self.catalog.started_jobs().await?;
        let unstored_snapshots = self.catalog.unstored_count().await?;
        let status = match self.lease.is_draining() {
            false => NodeStatus::Ready,
            true if accepted + running_sandboxes + running_builds + unstored_snapshots == 0 => NodeStatus::Drained,
            true => NodeStatus::Draining,
        };
        let entrances = self.sandboxes.entrances();
        Ok(NodeInfo {
            status,
            running_sandboxes,
            running_builds,
            unstored_snapshots,
            pooled_machines: self.pool.len(),
            background_jobs: self.background.job_count(),
            limit_bytes: self.admission.reading().limit,
            available_bytes: self.admission.available(),
            configured_bytes: entrances.values().map(|entrance| u64::from(entrance.record.memory_mib) << 20).sum(),
            ..self.lease.identity()
        })
    }

    pub fn reachable(&self) -> Vec<(String, i64)> {
        self.sandboxes.entrances().into_iter().map(|(id, entrance)| (id, entrance.record.generation)).collect()
    }

    pub fn check_membership(&self) -> Result<()> {
        self.check_staying()?;
        if self.lease.has_joined() { Ok(()) } else { Err(Error::unavailable("the node has yet to join its cluster")) }
    }

    fn check_staying(&self) -> Result<()> {
        if self.lease.is_draining() || self.background.is_closing() {
            return Err(Error::new(ErrorKind::Misdirected, "the node is being drained"));
        }
        Ok(())
    }

    pub fn accept(&self, room: Room) -> Result<()> {
        self.check_staying()?;
        if !self.catalog.has_lease() {
            return Err(Error::new(ErrorKind::Misdirected, aenv_catalog::Error::NoLease.to_string()));
        }
        let has_room = room == Room::Soon || self.admission.try_admit().is_some();
        if has_room { Ok(()) } else { Err(self.admission.refusal()) }
    }

    pub async fn accept_for(&self, id: &str, generation: i64, as_running: bool, room: Option<Room>) -> Result<()> {
        let has_task = self.sandboxes.has_task(id);
        match self.sandboxes.entrance(id) {
            Some(entrance) if entrance.record.generation == generation => return Ok(()),
            None if !as_running || has_task => {}
            _ => return Err(Error::moved(id)),
        }
        if self.lease.is_draining() && has_task {
            let answer = self.sandboxes.ask(id, Request::Peek).await?;
            // It may be on its way out, and a body that is streamed cannot follow it afterwards.
            let has_left = answer.record.is_moving && answer.record.node.as_deref() != Some(self.catalog.node());
            // A gateway that takes it for running asks for no room, so its request would start it here.
            if has_left || as_running && !answer.has_guest {
                return Err(Error::moved(id));
            }
        }
        let Some(Err(refusal)) = room.map(|room| self.accept(room)) else { return Ok(()) };
        // No other node could start it before its snapshot is in the store.
        let own = self.catalog.sandbox(id).await?.filter(|record| record.node.as_deref() == Some(self.catalog.node()));
        if let Some(State::Paused { snapshot }) = own.map(|record| record.state)
            && self.publisher.status(snapshot, HAND_OVER_WITHIN).await?.storage == Storage::Local
        {
            return Ok(());
        }
        if self.sandboxes.ask(id, Request::LetGo).await?.has_guest { Ok(()) } else { Err(refusal) }
    }

    pub async fn keep_reporting(self: Arc<Self>) {
        let mut status = self.lease.watch();
        loop {
            if let Ok(info) = self.info().await {
                self.lease.report(info);
            }
            // Other nodes' changes make work for this one's publisher too.
            self.blobs.note_catalog_change();
            let _ = timeout(self.lease.interval(), status.changed()).await;
        }
    }
}
