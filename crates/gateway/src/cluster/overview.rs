//! The routes that are about several nodes.

use std::{sync::Arc, time::Duration};

use aenv_api::node::{NodeInfo, NodeStatus, NodeUsage};
use aenv_catalog::{Member, Standing};
use aide::axum::ApiRouter;
use axum::{
    Json,
    body::Body,
    extract::{Request, State},
    routing::get,
};
use futures::StreamExt;
use http::{Method, StatusCode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{
    Cluster,
    connection::Outcome,
    forward::read,
    view::{Peer, View, status},
};
use crate::{
    error::{Error, Result},
    extract::{Path, Query},
    metrics,
    observation::{LatestMetrics, Several},
    openapi::api,
    peer::Errand,
};

const NODES_AT_ONCE: usize = 64;
const ANSWER_WITHIN: Duration = Duration::from_secs(6);

type Shared = State<Arc<Cluster>>;

pub fn routes() -> ApiRouter<Arc<Cluster>> {
    let drains = api! {
        post "/nodes/{id}/drain" => drain, "Move a cluster's node's sandboxes away";
        delete "/nodes/{id}/drain" => drain, "Let a drained node take work again";
    };
    // These are documented with a single server's.
    drains
        .route("/nodes", get(async |State(cluster): Shared| Json(cluster.nodes())))
        .route("/metrics", get(metrics::of_gateway))
        .route("/usage", get(usage))
        .route("/cache", get(cache))
        .route("/sandboxes/metrics", get(latest_metrics))
}

impl Cluster {
    pub fn nodes(&self) -> Vec<NodeInfo> {
        let mut nodes: Vec<_> = self.view().members.iter().map(describe).collect();
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        nodes
    }

    /// The answers of those of the nodes that give one in time.
    pub(super) async fn ask_all<T: DeserializeOwned>(&self, peers: Vec<Arc<Peer>>, path: &str) -> Vec<(Arc<Peer>, T)> {
        let ask = |peer: Arc<Peer>| async move {
            let answer = async {
                match peer.connection.send(Request::get(path).body(Body::empty()).ok()?, Errand::default()).await {
                    Outcome::Answered(response) if response.status().is_success() => {
                        read(response.map(Body::new)).await.ok()
                    }
                    _ => None,
                }
            };
            let answer = tokio::time::timeout(ANSWER_WITHIN, answer).await.ok()??;
            Some((peer, answer))
        };
        let answers: Vec<_> = futures::stream::iter(peers).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await;
        answers.into_iter().flatten().collect()
    }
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
        (None, _) => {
            Err(Error::new(StatusCode::NOT_FOUND, format!("node '{name}' was not found; see `aenv node list`")))
        }
        _ => Err(Error::invalid(format!("several nodes are called '{name}'; give an ID from `aenv node list`"))),
    }
}

/// `POST` has a node drained, and `DELETE` lets it take work again.
async fn drain(State(cluster): Shared, method: Method, Path(name): Path<String>) -> Result<Json<NodeInfo>> {
    let (view, is_draining) = (cluster.look().await?, method == Method::POST);
    let member = find(&view, &name)?;
    let can_take_over =
        |peer: &Arc<Peer>| peer.id() != member.id && peer.member.report.host.obstacle(&member.report.host).is_none();
    let has_work = status(member) == NodeStatus::Ready && member.report.info.running_sandboxes > 0;
    if is_draining && has_work && !view.ready_peers().any(can_take_over) {
        let message =
            format!("no other ready node could restore the sandboxes of '{name}'; add one, or pause them first");
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    cluster.gateway.catalog.cordon(&member.id, is_draining).await?;
    Ok(Json(describe(find(&*cluster.look().await?, &member.id)?)))
}

#[derive(Deserialize)]
struct Which {
    /// All, if it is absent.
    node: Option<String>,
}

fn peers(cluster: &Cluster, Which { node }: Which) -> Result<Vec<Arc<Peer>>> {
    let view = cluster.view();
    let only = node.map(|name| find(&view, &name)).transpose()?;
    Ok(view.live.values().filter(|peer| only.is_none_or(|only| only.id == peer.id())).cloned().collect())
}

async fn usage(State(cluster): Shared, Query(which): Query<Which>) -> Result<Json<NodeUsage>> {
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
    Ok(Json(all))
}

/// The sum of each counter.
async fn cache(State(cluster): Shared, Query(which): Query<Which>) -> Result<Json<Map<String, Value>>> {
    let mut sums = Map::new();
    for (_, counters) in cluster.ask_all::<Map<String, Value>>(peers(&cluster, which)?, "/cache").await {
        for (name, count) in counters {
            let sum = sums.entry(name).or_insert(Value::Null);
            *sum = (sum.as_u64().unwrap_or(0) + count.as_u64().unwrap_or(0)).into();
        }
    }
    Ok(Json(sums))
}

async fn latest_metrics(State(cluster): Shared, Query(query): Query<Several>) -> Result<Json<LatestMetrics>> {
    let (view, mut owners, mut ids) = (cluster.view(), Vec::<Arc<Peer>>::new(), Vec::new());
    for id in query.ids()? {
        let record = cluster
            .gateway
            .catalog
            .sandbox(id)
            .await?
            .filter(|record| matches!(record.state, aenv_catalog::State::Running { .. }));
        let Some((peer, record)) = record.and_then(|record| Some((view.live.get(record.node.as_ref()?)?, record)))
        else {
            continue;
        };
        owners.extend((!owners.iter().any(|owner| owner.id() == peer.id())).then(|| peer.clone()));
        ids.push(record.id);
    }
    let answers =
        cluster.ask_all::<LatestMetrics>(owners, &format!("/sandboxes/metrics?sandbox_ids={}", ids.join(","))).await;
    Ok(Json(LatestMetrics { sandboxes: answers.into_iter().flat_map(|(_, answer)| answer.sandboxes).collect() }))
}
