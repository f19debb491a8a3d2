//! A node's part in a cluster: its `tenure`, which work it accepts, and its `upkeep`.

mod tenure;
mod upkeep;

use std::{sync::Arc, time::Duration};

use aenv_api::{
    node::{NodeInfo, NodeStatus},
    storage::Storage,
};
use aenv_catalog::{Sandbox as Record, State};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::tenure::{Membership, Tenure};
use crate::{Error, ErrorKind, Node, Result, services::Services, snapshot::Pinned};

/// How long a full node waits for a paused sandbox's upload, before it queues for room itself.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(10);

/// That a request may start a guest, and when room is wanted for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Room {
    /// Another node is asked otherwise.
    Now,
    /// The request waits in this node's queue.
    Soon,
}

impl Node {
    pub async fn info(&self) -> Result<NodeInfo> {
        // In the order in which work passes from one count to the next.
        let (accepted, services, running) = (self.accepted.len(), &self.services, self.tasks.entrances());
        let (running_sandboxes, running_builds) = (self.running().len(), self.catalog().started_jobs().await?);
        let unstored_snapshots = self.catalog().unstored_count().await?;
        Ok(NodeInfo {
            status: match services.tenure.is_draining() {
                false => NodeStatus::Ready,
                true if accepted + running_sandboxes + running_builds + unstored_snapshots == 0 => NodeStatus::Drained,
                true => NodeStatus::Draining,
            },
            running_sandboxes,
            running_builds,
            unstored_snapshots,
            pooled_machines: services.pool.len(),
            background_jobs: services.jobs.len(),
            limit_bytes: services.admission.reading().limit,
            available_bytes: services.admission.available(),
            configured_bytes: running.values().map(|entrance| u64::from(entrance.record.memory_mib) << 20).sum(),
            ..services.tenure.identity()
        })
    }

    /// What a cluster's processes prove themselves with.
    pub fn secret(&self) -> Option<&str> {
        self.services.tenure.secret()
    }

    /// The ID and generation of each sandbox that traffic can reach here.
    pub fn reachable(&self) -> Vec<(String, i64)> {
        self.tasks.entrances().into_iter().map(|(id, entrance)| (id, entrance.record.generation)).collect()
    }

    /// Fails if new work should go to another node.
    pub fn accept(&self, room: Room) -> Result<()> {
        let services = &self.services;
        if services.tenure.is_draining() || services.closing.is_cancelled() {
            return Err(Error::new(ErrorKind::Misdirected, "the node is being drained"));
        }
        if !services.catalog.has_lease() {
            return Err(Error::new(ErrorKind::Misdirected, aenv_catalog::Error::NoLease.to_string()));
        }
        let has_room = room == Room::Soon || services.admission.try_admit().is_some();
        if has_room { Ok(()) } else { Err(services.admission.refusal()) }
    }

    /// Fails if a request about a sandbox should go to another node, which may then claim it.
    ///
    /// The gateway knows it in `generation` and, if `as_running`, has not looked at the catalog since it ran here.
    pub async fn accept_for(&self, id: &str, generation: i64, as_running: bool, room: Option<Room>) -> Result<()> {
        match self.tasks.entrance(id) {
            Some(entrance) if entrance.record.generation == generation => return Ok(()),
            None if !as_running || self.tasks.has(id) => {}
            _ => return Err(Error::moved(id)),
        }
        // It may be on its way out, and a body that is streamed cannot follow it afterwards.
        if self.services.tenure.is_draining() && self.tasks.has(id) {
            let has_left = self.tasks.visit(id, |it| Box::pin(async { Ok(it.record().is_moving && !it.is_ours()) }));
            if has_left.await? {
                return Err(Error::moved(id));
            }
        }
        let Some(Err(refusal)) = room.map(|room| self.accept(room)) else { return Ok(()) };
        let own =
            self.catalog().sandbox(id).await?.filter(|record| record.node.as_deref() == Some(self.catalog().node()));
        if let Some(State::Paused { snapshot }) = own.map(|record| record.state)
            && self.storage(snapshot, HAND_OVER_WITHIN).await?.storage == Storage::Local
        {
            return Ok(());
        }
        if self.tasks.visit(id, |sandbox| Box::pin(sandbox.let_go())).await? { Err(refusal) } else { Ok(()) }
    }

    /// Starts a sandbox here if it is moving.
    pub async fn receive(&self, id: &str) -> Result<()> {
        match self.tasks.entrance(id) {
            Some(_) => Ok(()),
            None => self.tasks.ask(id, |_| Box::pin(async { Ok(()) })).await,
        }
    }

    /// Records a new sandbox as moving, for any node to start.
    pub(crate) async fn offer(&self, record: Record, snapshot: &Pinned, timeout: Duration) -> Result<Record> {
        let (state, started_at) = (State::Paused { snapshot: snapshot.id }, Timestamp::now());
        let record = Record { state, started_at, end_at: started_at + timeout, is_moving: true, node: None, ..record };
        self.services.release(self.catalog().put_sandbox(&record, Some(snapshot)).await?);
        Ok(record)
    }
}

impl Services {
    /// Tells placement, in the background, that this node has a snapshot or an image in its cache.
    pub fn note_warm(self: &Arc<Self>, source: String) {
        if self.tenure.is_news(&source) {
            let catalog = self.catalog.clone();
            self.jobs.spawn(async move { catalog.note_warm(catalog.node(), &source).await });
        }
    }
}
