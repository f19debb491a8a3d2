//! Which node has which sandbox, and taking over from one that has gone.

use std::time::Duration;

use aenv_api::observation::Ending;
use jiff::Timestamp;
use uuid::Uuid;

use crate::{Catalog, Released, Result, Sandbox, change::Change, query::first};

/// How long a node that has gone stays in the list.
const REMEMBER_GONE: Duration = Duration::from_secs(24 * 3600);

impl Catalog {
    /// Makes a sandbox this node's, and returns it, unless another node has it.
    pub async fn claim(&self, id: &str) -> Result<Option<Sandbox>> {
        let update = "UPDATE sandboxes SET node = $2, generation = generation + 1
            WHERE id = $1 AND COALESCE(node, $2) = $2 AND state <> 'running' RETURNING *";
        Ok(transact!(self, |change| change.one(sql!(update, id, self.node()), Sandbox::read).await?)?.0)
    }

    /// The sandboxes that are recorded as running on this node.
    pub async fn running_here(&self) -> Result<Vec<Sandbox>> {
        self.all(sql!("SELECT * FROM sandboxes WHERE node = $1 AND state = 'running'", self.node()), Sandbox::read)
            .await
    }

    /// The IDs of some of the sandboxes that are between two nodes, those with the nearest deadlines first.
    pub async fn moving(&self, limit: u32) -> Result<Vec<String>> {
        self.all(sql!("SELECT id FROM sandboxes WHERE state = 'moving' ORDER BY end_at LIMIT $1", limit), first).await
    }

    /// Takes everything from a node: its running sandboxes and builds fail, and any node may claim the other sandboxes.
    /// Given `beats`, this happens only if it has not renewed its lease since it had them. Says whether it happened.
    pub async fn evict(&self, node: &str, beats: Option<i64>) -> Result<bool> {
        let mark = "UPDATE nodes SET state = 'gone', epoch = epoch + 1
            WHERE id = $1 AND beats = COALESCE($2, beats) AND state <> 'gone'";
        let fail = "UPDATE jobs SET status = 'error', failure = $2, updated_at = $3, wanted_at = $3
            WHERE status = 'building' AND node = $1";
        let (is_evicted, _) = transact!(self, |change| {
            let (is_evicted, now) = (change.run(sql!(mark, node, beats)).await?, Timestamp::now());
            if is_evicted {
                let cause = change.take_sandboxes(node).await?;
                change.run(sql!(fail, node, &format!("{cause}; build it again"), now)).await?;
            }
            is_evicted
        })?;
        Ok(is_evicted)
    }

    /// Takes on what nodes that have gone left undone: the roots whose blobs are all uploaded, and letting go of blobs.
    pub async fn inherit(&self) -> Result<Released> {
        const GONE: &str = "SELECT id FROM nodes WHERE state = 'gone'";
        if !self.finds(sql!(format!("{GONE} LIMIT 1"))).await? {
            return Ok(Released::default());
        }
        let roots = format!(
            "UPDATE unstored SET node = $1 WHERE node IN ({GONE}) AND NOT EXISTS (SELECT 1 FROM snapshot_blobs b
             WHERE b.snapshot_id = unstored.snapshot_id AND NOT EXISTS (SELECT 1 FROM locations l WHERE l.blob_id = b.blob_id))"
        );
        let forget = "DELETE FROM nodes WHERE state = 'gone' AND renewed_at < $1
            AND NOT EXISTS (SELECT 1 FROM unstored WHERE node = nodes.id)";
        let (blobs, _) = transact!(self, |change| {
            // A transaction that began within a node's lease can commit after its eviction.
            let strays = format!("{GONE} AND EXISTS (SELECT 1 FROM sandboxes WHERE node = nodes.id)");
            for node in change.all::<String>(sql!(strays), first).await? {
                change.take_sandboxes(&node).await?;
            }
            change.run(sql!(format!("DELETE FROM reservations WHERE node IN ({GONE})"))).await?;
            change.run(sql!(&roots, self.node())).await?;
            let holds = sql!(format!("DELETE FROM holds WHERE node IN ({GONE}) RETURNING blob_id"));
            let blobs: Vec<Uuid> = change.all(holds, first).await?;
            change.run(sql!(forget, Timestamp::now() - REMEMBER_GONE)).await?;
            blobs
        })?;
        Ok(Released { builds: Vec::new(), blobs })
    }
}

impl Change<'_> {
    /// Ends a node's running sandboxes and frees the others. Returns the cause that they were given.
    async fn take_sandboxes(&mut self, node: &str) -> Result<String> {
        let end = "UPDATE sandboxes SET state = 'ended', ending = $2, detail = $3, end_at = $4
            WHERE node = $1 AND state = 'running'";
        let cause = format!("its node, {node}, was lost");
        self.account_for_loss_of(node).await?;
        self.run(sql!(end, node, Ending::NodeLost.code(), &cause, Timestamp::now())).await?;
        self.run(sql!("UPDATE sandboxes SET node = NULL, generation = generation + 1 WHERE node = $1", node)).await?;
        Ok(cause)
    }
}
