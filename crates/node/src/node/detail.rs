//! What a node tells of itself beyond its report to the cluster: the fields of E2B's and AgentENV's node routes.

use std::sync::atomic::Ordering::Relaxed;

use aenv_api::node::{NodeDetail, NodeMetrics};
use uuid::Uuid;

use super::{parts::Node, statistics::Statistics};
use crate::error::Result;

const CLUSTER_ID: &str = "cluster_id";

impl Node {
    pub async fn detail(&self) -> Result<NodeDetail> {
        let Statistics { instance_id, host, creating, successes, failures, .. } = &self.0.statistics;
        let info = self.info().await?;
        let (paused_count, paused_cpus, paused_mib) = self.catalog().paused_here().await?;
        let running = self.0.sandboxes.entrances();
        let memory = self.0.admission.reading();

        let mut metrics = NodeMetrics::default();
        metrics.allocated_cpu = running.values().map(|entrance| u64::from(entrance.record.cpus)).sum();
        metrics.allocated_memory_bytes = info.configured_bytes;
        metrics.paused_allocated_cpu = paused_cpus;
        metrics.paused_allocated_memory_bytes = paused_mib << 20;
        metrics.cpu_count = host.cpu_count();
        metrics.cpu_percent = host.cpu_percent();
        metrics.memory_total_bytes = memory.limit;
        metrics.memory_used_bytes = memory.limit.saturating_sub(memory.room);
        metrics.disks.extend(host.disk());

        let mut detail = NodeDetail::from(info);
        detail.cluster_id = self.cluster_id().await.unwrap_or_default();
        detail.service_instance_id = instance_id.to_string();
        detail.machine_info = host.machine().clone();
        detail.sandbox_starting_count = creating.len() as u64;
        detail.sandbox_paused_count = paused_count;
        detail.create_successes = successes.load(Relaxed);
        detail.create_fails = failures.load(Relaxed);
        detail.metrics = metrics;
        Ok(detail)
    }

    /// The builds that it has made or started lately.
    pub fn cached_builds(&self) -> Vec<Uuid> {
        self.0.base.lease.warm().iter().filter_map(|source| source.parse().ok()).collect()
    }

    /// None while the first one cannot be written, as on a full disk, when the rest matters most.
    async fn cluster_id(&self) -> Option<String> {
        let agree = async || match self.catalog().fact(CLUSTER_ID).await? {
            Some(id) => Ok(id),
            None => self.catalog().agree_on(CLUSTER_ID, &aenv_api::id::uuid().to_string()).await,
        };
        self.0.statistics.cluster_id.get_or_try_init(agree).await.ok().cloned()
    }
}
