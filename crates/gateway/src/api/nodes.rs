//! The routes about nodes. A node answers for itself, and a cluster's gateway for all of them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use aenv_api::node::{NodeDetail, NodeInfo, NodeStatus, NodeUsage};
use aenv_catalog::{Catalog, Member, SandboxFilter, Standing};
use aenv_node::Node;
use aenv_store::CacheStatus;
use axum::{Json, extract::State};
use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    call::Call,
    observation::{LatestMetrics, Several},
};
use crate::{
    cluster::{Cluster, Peer, View, status},
    error::{Error, Result},
    extract::{Path, Query, encode},
};

/// The list of nodes is wanted most when one is stuck, so it waits only this long for their own figures.
const DETAIL_WITHIN: Duration = Duration::from_secs(1);

#[derive(Deserialize, JsonSchema)]
pub struct InCluster {
    /// Leaves out all nodes, unless it is this cluster's.
    #[serde(rename = "clusterID")]
    cluster_id: Option<String>,
}

impl InCluster {
    /// A gateway learns the cluster's ID from its nodes, and must not hide them because none of them answers.
    fn admits(&self, node: &NodeDetail) -> bool {
        node.cluster_id.is_empty() || self.cluster_id.as_ref().is_none_or(|id| id.is_empty() || *id == node.cluster_id)
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct Which {
    /// A node's ID or name. All, if it is absent.
    pub node: Option<String>,
}

fn no_node(name: &str) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("node '{name}' was not found; see `aenv node list`"))
}

pub async fn require_own(node: &Node, which: Which) -> Result<()> {
    let Some(name) = which.node else { return Ok(()) };
    let own = node.info().await?;
    if name == own.id || name == own.name { Ok(()) } else { Err(no_node(&name)) }
}

pub async fn own_entry(State(node): State<Node>, Query(wanted): Query<InCluster>) -> Result<Json<Vec<NodeDetail>>> {
    Ok(Json(Vec::from_iter(Some(node.detail().await?).filter(|own| wanted.admits(own)))))
}

pub async fn own_detail(
    State(node): State<Node>,
    call: Call,
    Path(name): Path<String>,
    Query(wanted): Query<InCluster>,
) -> Result<Json<NodeDetail>> {
    let mut own = node.detail().await?;
    if !wanted.admits(&own) || name != own.info.id && name != own.info.name {
        return Err(no_node(&name));
    }
    own.cached_builds = Some(node.cached_builds());
    Ok(Json(without_others_builds(own, &call)))
}

/// The cached builds are of all teams, so only an administrator sees them.
fn without_others_builds(mut node: NodeDetail, call: &Call) -> NodeDetail {
    let visible = node.cached_builds.take().filter(|_| call.overview_team().is_none());
    node.cached_builds = Some(visible.unwrap_or_default());
    node
}

pub async fn own_usage(State(node): State<Node>, call: Call, Query(which): Query<Which>) -> Result<Json<NodeUsage>> {
    require_own(&node, which).await?;
    visible(node.usage().await?, node.catalog(), &call).await.map(Json)
}

/// Leaves out the sandboxes of other teams. The totals stay those of the hosts.
async fn visible(mut usage: NodeUsage, catalog: &Catalog, call: &Call) -> Result<NodeUsage> {
    if let Some(team) = call.overview_team() {
        let filter = SandboxFilter { state: Some(aenv_api::sandbox::State::Running), ..SandboxFilter::default() };
        let own = catalog.of(team).sandboxes(&filter, None, u32::MAX).await?.items;
        let own = HashSet::<_>::from_iter(own.into_iter().map(|record| record.id));
        usage.sandboxes.retain(|sandbox| own.contains(&sandbox.sandbox_id));
    }
    Ok(usage)
}

pub async fn own_cache(State(node): State<Node>, Query(which): Query<Which>) -> Result<Json<CacheStatus>> {
    require_own(&node, which).await?;
    Ok(Json(node.cache_status().await?))
}

pub async fn list(State(cluster): State<Arc<Cluster>>, Query(wanted): Query<InCluster>) -> Json<Vec<NodeDetail>> {
    let live = cluster.view().live.values().cloned().collect();
    let answers = cluster.ask_all_within::<[NodeDetail; 1]>(live, "/nodes", DETAIL_WITHIN).await;
    let mut answers = HashMap::<_, _>::from_iter(answers.into_iter().map(|(peer, [own])| (peer.id().to_owned(), own)));
    let cluster_id = answers.values().map(|own| own.cluster_id.clone()).max().unwrap_or_default();
    let complete = |member: &Member| {
        let mut node = with_report(answers.remove(&member.id), member);
        node.cluster_id = cluster_id.clone();
        node
    };
    let mut nodes: Vec<_> = cluster.view().members.iter().map(complete).filter(|node| wanted.admits(node)).collect();
    nodes.sort_by(|one, other| one.info.name.cmp(&other.info.name));
    Json(nodes)
}

pub async fn detail(
    State(cluster): State<Arc<Cluster>>,
    call: Call,
    Path(name): Path<String>,
    Query(wanted): Query<InCluster>,
) -> Result<Json<NodeDetail>> {
    let view = cluster.view();
    let member = find(&view, &name)?;
    let peer = Vec::from_iter(view.live.get(&member.id).cloned());
    let mut answers = cluster.ask_all(peer, &format!("/nodes/{}", encode(&member.id))).await;
    let node = with_report(answers.pop().map(|(_, own)| own), member);
    if !wanted.admits(&node) {
        return Err(no_node(&name));
    }
    Ok(Json(without_others_builds(node, &call)))
}

/// What gateways go by is the node's report, so that is shown in place of the same figures in its own answer.
fn with_report(own: Option<NodeDetail>, member: &Member) -> NodeDetail {
    let mut node = own.unwrap_or_default();
    node.info = describe(member);
    node.sandbox_count = node.info.running_sandboxes as u64;
    node
}

fn describe(member: &Member) -> NodeInfo {
    let info = NodeInfo { status: status(member), ..member.report.info.clone() };
    match member.standing {
        Standing::Gone => NodeInfo { running_sandboxes: 0, running_builds: 0, configured_bytes: 0, ..info },
        _ => info,
    }
}

/// Takes an ID or a name. A name means the node that has it now, before any that had it.
fn find<'a>(view: &'a View, name: &str) -> Result<&'a Member> {
    let named = || view.members.iter().filter(|member| member.id == name || member.report.info.name == name);
    let mut live = named().filter(|member| member.standing == Standing::Live);
    match (live.next().or(named().next()), live.next()) {
        (Some(member), None) => Ok(member),
        (None, _) => Err(no_node(name)),
        _ => Err(Error::invalid(format!("several nodes are called '{name}'; give an ID from `aenv node list`"))),
    }
}

/// `POST` has a node drained, and `DELETE` lets it take work again.
pub async fn drain(
    State(cluster): State<Arc<Cluster>>,
    method: Method,
    Path(name): Path<String>,
) -> Result<Json<NodeInfo>> {
    let view = cluster.look().await?;
    let is_draining = method == Method::POST;
    let member = find(&view, &name)?;
    let can_take_over =
        |peer: &Arc<Peer>| peer.id() != member.id && peer.member.report.host.obstacle(&member.report.host).is_none();
    let has_work = status(member) == NodeStatus::Ready && member.report.info.running_sandboxes > 0;
    if is_draining && has_work && !view.ready_peers().any(can_take_over) {
        let message =
            format!("no other ready node could restore the sandboxes of '{name}'; add one, or pause them first");
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    cluster.shared.catalog.cordon(&member.id, is_draining).await?;
    Ok(Json(describe(find(&*cluster.look().await?, &member.id)?)))
}

pub fn peers(cluster: &Cluster, Which { node }: Which) -> Result<Vec<Arc<Peer>>> {
    let view = cluster.view();
    let only = node.map(|name| find(&view, &name)).transpose()?;
    Ok(view.live.values().filter(|peer| only.is_none_or(|only| only.id == peer.id())).cloned().collect())
}

pub async fn usage(
    State(cluster): State<Arc<Cluster>>,
    call: Call,
    Query(which): Query<Which>,
) -> Result<Json<NodeUsage>> {
    let mut answers = cluster.ask_all::<NodeUsage>(peers(&cluster, which)?, "/usage").await;
    answers.sort_by_key(|(_, usage)| usage.room_bytes);
    let mut all = NodeUsage::default();
    for (_, usage) in answers {
        all.limit_bytes += usage.limit_bytes;
        all.room_bytes += usage.room_bytes;
        all.reserve_bytes += usage.reserve_bytes;
        all.configured_bytes += usage.configured_bytes;
        all.queued_starts += usage.queued_starts;
        all.disk_free_bytes += usage.disk_free_bytes;
        all.pressure = usage.pressure;
        all.sandboxes.extend(usage.sandboxes);
    }
    all.overcommit = all.configured_bytes as f64 / all.limit_bytes.max(1) as f64;
    all.sandboxes.sort_by_key(|sandbox| std::cmp::Reverse(sandbox.private_bytes));
    visible(all, &cluster.shared.catalog, &call).await.map(Json)
}

/// The sum of each counter.
pub async fn cache(
    State(cluster): State<Arc<Cluster>>,
    Query(which): Query<Which>,
) -> Result<Json<Map<String, Value>>> {
    let mut sums = Map::new();
    for (_, counters) in cluster.ask_all::<Map<String, Value>>(peers(&cluster, which)?, "/cache").await {
        for (name, count) in counters {
            let sum = sums.entry(name).or_insert(Value::Null);
            *sum = (sum.as_u64().unwrap_or(0) + count.as_u64().unwrap_or(0)).into();
        }
    }
    Ok(Json(sums))
}

pub async fn latest_metrics(
    State(cluster): State<Arc<Cluster>>,
    call: Call,
    Query(query): Query<Several>,
) -> Result<Json<LatestMetrics>> {
    let catalog = call.confine(cluster.shared.catalog.clone());
    let view = cluster.view();
    let mut owners = Vec::<Arc<Peer>>::new();
    let mut ids = Vec::new();
    for id in query.ids()? {
        let record =
            catalog.sandbox(id).await?.filter(|record| matches!(record.state, aenv_catalog::State::Running { .. }));
        let Some((peer, record)) = record.and_then(|record| Some((view.live.get(record.node.as_ref()?)?, record)))
        else {
            continue;
        };
        if !owners.iter().any(|owner| owner.id() == peer.id()) {
            owners.push(peer.clone());
        }
        ids.push(record.id);
    }
    let answers =
        cluster.ask_all::<LatestMetrics>(owners, &format!("/sandboxes/metrics?sandbox_ids={}", ids.join(","))).await;
    Ok(Json(LatestMetrics { sandboxes: answers.into_iter().flat_map(|(_, answer)| answer.sandboxes).collect() }))
}
