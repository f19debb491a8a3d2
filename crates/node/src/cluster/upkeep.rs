//! What a cluster's node does in the background: report, agree with the catalog, and drain.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use aenv_api::node::NodeStatus;
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use crate::{Node, Result, collector};

const TIDY_EVERY: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);
const MOVES_AT_ONCE: usize = 8;
/// How many of the sources that it has started a node is taken to cache.
const WARM_SOURCES: u32 = 2000;

impl Node {
    /// Does nothing for a single server.
    pub(crate) fn take_part(&self, is_stopping: bool) {
        if self.catalog().is_shared() && !is_stopping {
            let node = self.clone();
            tokio::spawn(self.services.closing.clone().run_until_cancelled_owned(async move {
                tokio::join!(node.keep_reporting(), node.keep_tidy(), node.keep_drained())
            }));
        }
    }

    /// Drains the node, and returns once it has nothing left to lose.
    pub async fn drain(&self) {
        self.services.tenure.start_leaving();
        while !self.info().await.is_ok_and(|info| info.status == NodeStatus::Drained) {
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn keep_reporting(&self) {
        let (tenure, mut status) = (&self.services.tenure, self.services.tenure.watch());
        loop {
            if let Ok(info) = self.info().await {
                tenure.report(info);
            }
            // Other nodes' changes make work for this one's publisher too.
            self.services.publisher.wake();
            let _ = timeout(tenure.interval(), status.changed()).await;
        }
    }

    async fn keep_tidy(&self) {
        let mut status = self.services.tenure.watch();
        loop {
            let failure = self.tidy().await.err();
            if let Some(error) = failure.as_ref().filter(|_| self.catalog().has_lease()) {
                tracing::warn!("cannot compare this node with the catalog: {error}");
            }
            let _ = timeout(if failure.is_some() { RETRY } else { TIDY_EVERY }, status.changed()).await;
        }
    }

    /// Ends the guests of sandboxes that have been taken from this node, and the sandboxes whose guests are gone.
    async fn tidy(&self) -> Result<()> {
        let recorded = self.catalog().running_here().await?.into_iter().map(|record| (record.id, record.generation));
        let (recorded, present): (HashMap<_, _>, HashMap<_, _>) =
            (recorded.collect(), self.reachable().into_iter().collect());
        let ids: HashSet<String> = self.running().into_iter().chain(recorded.keys().cloned()).collect();
        let doubtful =
            ids.iter().filter(|id| present.get(*id).is_none_or(|generation| recorded.get(*id) != Some(generation)));
        let results = doubtful.map(|id| self.tasks.visit(id, |sandbox| Box::pin(sandbox.reconcile())));
        let results = futures::future::join_all(results).await;
        self.services.release(self.catalog().inherit().await?);
        self.catalog().trim_warm(WARM_SOURCES).await?;
        collector::suspect_all(&self.services)?;
        results.into_iter().collect()
    }

    async fn keep_drained(&self) {
        let mut status = self.services.tenure.watch();
        while status.wait_for(|status| status.is_draining()).await.is_ok() {
            self.services.pool.empty();
            // No guest is stopped for an upload that is bound to fail.
            let can_move =
                !self.running().is_empty() && self.catalog().has_lease() && self.services.store.check().await.is_ok();
            if can_move {
                futures::stream::iter(self.running()).for_each_concurrent(MOVES_AT_ONCE, |id| self.send_away(id)).await;
            }
            sleep(RETRY).await;
        }
    }

    async fn send_away(&self, id: String) {
        if self.services.tenure.is_draining()
            && let Err(error) = self.tasks.visit(&id, |sandbox| Box::pin(sandbox.depart())).await
        {
            tracing::warn!(sandbox = id, "cannot move it yet: {error}");
        }
    }
}
