//! What gateways and operators can ask about the node as a whole.

use aenv_api::node::{NodeInfo, NodeUsage};
use uuid::Uuid;

use super::parts::Node;
use crate::{
    blobs::Peers,
    cluster::Room,
    error::{Error, ErrorKind, Result},
};

impl Node {
    pub async fn info(&self) -> Result<NodeInfo> {
        self.0.member.info().await
    }

    /// What the node and each running sandbox take of the host.
    pub async fn usage(&self) -> Result<NodeUsage> {
        let governor = self.0.governor.clone();
        Ok(tokio::task::spawn_blocking(move || governor.usage()).await?)
    }

    /// Like [`Self::usage`], with the number of running sandboxes in place of their list, which is slow to make.
    pub async fn total_usage(&self) -> Result<(NodeUsage, usize)> {
        let governor = self.0.governor.clone();
        Ok(tokio::task::spawn_blocking(move || governor.total_usage()).await?)
    }

    /// What a cluster's processes prove themselves with.
    pub fn secret(&self) -> Option<&str> {
        self.0.base.lease.secret()
    }

    /// Lets this node copy a snapshot from the one that made it, without waiting for its upload.
    pub fn set_peers(&self, peers: impl Peers + 'static) {
        self.0.storage.blobs.set_peers(Box::new(peers));
    }

    /// A blob on this host's disk, for another node, and its size.
    pub async fn open_local_blob(&self, blob: Uuid) -> Result<(tokio::fs::File, u64)> {
        let file = match tokio::fs::File::open(self.0.storage.blobs.local().path(blob)).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(Error::new(ErrorKind::NotFound, format!("blob {blob} is not on this node")));
            }
            file => file?,
        };
        let size = file.metadata().await?.len();
        Ok((file, size))
    }

    /// The ID and generation of each sandbox that traffic can reach here.
    pub fn reachable(&self) -> Vec<(String, i64)> {
        self.0.member.reachable()
    }

    /// Fails if new work should go to another node.
    pub fn accept(&self, room: Room) -> Result<()> {
        self.0.member.accept(room)
    }

    /// Fails until gateways can give this node work, and once it drains. An outage of the database does not count: an
    /// orchestrator would take all nodes for broken, and replace them at once.
    pub fn check_membership(&self) -> Result<()> {
        self.0.member.check_membership()
    }

    /// Fails if a request about a sandbox should go to another node, which may then claim it.
    ///
    /// The gateway knows it in `generation` and, if `as_running`, has not looked at the catalog since it ran here.
    pub async fn accept_for(&self, id: &str, generation: i64, as_running: bool, room: Option<Room>) -> Result<()> {
        self.0.member.accept_for(id, generation, as_running, room).await
    }

    /// Starts a sandbox here if it is moving.
    pub async fn receive(&self, id: &str) -> Result<()> {
        self.entrance_if_running(id).await.map(drop)
    }

    /// Drains the node, and returns once it has nothing left to lose.
    pub async fn drain(&self) {
        self.0.member.drain().await;
    }

    /// Gives up a drain: pauses the sandboxes that have not left, into this node's home. That needs neither the store nor
    /// another node, but it waits for the database.
    pub async fn pause_remaining(&self) {
        self.0.member.pause_remaining().await;
    }
}
