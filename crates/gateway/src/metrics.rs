//! What Prometheus scrapes. Each process reports only itself.

use std::{sync::Arc, time::Duration};

use aenv_node::{Node, Phases};
use axum::{Extension, extract::State, response::Response};
use prometheus_client::{
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    Gateway,
    cluster::Cluster,
    error::{Code, Result},
    reply::OpenMetrics,
};

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    requests: Family<Labels<1>, Histogram>,
    phases: Family<Labels<2>, Histogram>,
    failures: Family<Labels<3>, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        // From half a millisecond to a minute.
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0005, 2.0, 18));
        let (requests, phases) = (Family::new_with_constructor(histogram), Family::new_with_constructor(histogram));
        Self { requests, phases, failures: Family::default() }
    }
}

impl Metrics {
    pub fn observe(&self, route: &str, time: Duration, phases: &Phases, response: &Response) {
        let route = || ("route", route.to_owned());
        self.requests.get_or_create(&[route()]).observe(time.as_secs_f64());
        for (phase, time) in phases.ended() {
            self.phases.get_or_create(&[route(), ("phase", phase.to_owned())]).observe(time.as_secs_f64());
        }
        if response.status().as_u16() >= 400 {
            let cause = response.extensions().get::<Code>().map_or("", |code| code.0).to_owned();
            self.failures
                .get_or_create(&[route(), ("status", response.status().as_str().to_owned()), ("cause", cause)])
                .inc();
        }
    }

    fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("aenv");
        registry.register("request_seconds", "Time to answer a request of the API", self.requests.clone());
        registry.register("phase_seconds", "Time in each phase of a request", self.phases.clone());
        registry.register("request_failures", "Requests of the API that failed", self.failures.clone());
        registry
    }
}

pub async fn of_node(State(node): State<Node>, Extension(gateway): Extension<Arc<Gateway>>) -> Result<OpenMetrics> {
    let (mut registry, info) = (gateway.metrics.registry(), node.info().await);
    let endings = Family::<Labels<1>, Counter>::default();
    for (cause, count) in node.endings() {
        endings.get_or_create(&[("cause", cause.to_owned())]).inc_by(count);
    }
    registry.register("sandbox_endings", "Sandboxes that ended", endings);
    let mut gauges = vec![
        ("queued_starts", "Starts that wait for room", node.queued_starts() as u64),
        ("has_lease", "Whether the node may change the catalog", node.catalog().has_lease().into()),
    ];
    // What cannot be read is left out, since the rest matters most just then.
    if let Ok(info) = info {
        gauges.extend([
            ("running_sandboxes", "Sandboxes that run", info.running_sandboxes as u64),
            ("running_builds", "Builds that run or wait", info.running_builds as u64),
            ("unstored_snapshots", "Snapshots that wait for their upload", info.unstored_snapshots as u64),
            ("pooled_machines", "Machines that wait in the pools", info.pooled_machines as u64),
            ("background_jobs", "Refills, merges and clean-ups under way", info.background_jobs as u64),
            ("memory_limit_bytes", "Memory that the node may use", info.limit_bytes),
            ("memory_available_bytes", "Memory that new sandboxes could take", info.available_bytes),
            ("memory_configured_bytes", "The sum of the running sandboxes' sizes", info.configured_bytes),
        ]);
    }
    if let Ok(cache) = node.cache_status().await {
        gauges.extend([
            ("cache_bound_bytes", "The cache's bound", cache.bound),
            ("cache_used_bytes", "The cache's use", cache.used),
        ]);
        for (name, help, count) in [
            ("cache_hits", "Reads that the cache served alone", cache.hits),
            ("cache_misses", "Reads that waited for a fetch", cache.misses),
            ("fetched_bytes", "Bytes from the store and registries", cache.fetched_bytes),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
    }
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value.cast_signed()));
    }
    encode(&registry)
}

pub async fn of_gateway(
    State(cluster): State<Arc<Cluster>>,
    Extension(gateway): Extension<Arc<Gateway>>,
) -> Result<OpenMetrics> {
    let (mut registry, nodes) = (gateway.metrics.registry(), Family::<Labels<1>, Gauge>::default());
    for node in cluster.nodes() {
        nodes.get_or_create(&[("status", format!("{:?}", node.status).to_lowercase())]).inc();
    }
    registry.register("nodes", "The cluster's nodes", nodes);
    registry.register(
        "database_reachable",
        "Whether the database answers",
        ConstGauge::new(i64::from(cluster.can_see())),
    );
    encode(&registry)
}

fn encode(registry: &Registry) -> Result<OpenMetrics> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry).map_err(std::io::Error::other)?;
    Ok(OpenMetrics(text))
}
