//! `GET /node-history`. A node answers for itself, and a cluster's gateway adds up its nodes.

use std::{collections::BTreeMap, sync::Arc};

use aenv_node::Node;
use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::nodes::{self, Which};
use crate::{
    cluster::Cluster,
    error::Result,
    extract::Query,
    history::{self, Sample},
    shared::Shared,
};

#[derive(Deserialize, JsonSchema)]
pub struct HistoryQuery {
    /// A node's ID or name. All, if it is absent.
    node: Option<String>,
    /// The earliest sample that is wanted, in Unix seconds.
    since: Option<i64>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct NodeHistory {
    /// Oldest first.
    samples: Vec<Sample>,
    /// The present figures of each node that has answered, by its ID.
    nodes: BTreeMap<String, Sample>,
}

pub async fn of_node(
    State(node): State<Node>,
    State(shared): State<Arc<Shared>>,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<NodeHistory>> {
    nodes::require_own(&node, Which { node: query.node }).await?;
    shared.history.measure(&node).await?;
    let samples = shared.history.since(query.since.unwrap_or(0));
    let present = samples.last().map(|sample| (node.catalog().node().to_owned(), sample.clone()));
    Ok(Json(NodeHistory { samples, nodes: present.into_iter().collect() }))
}

pub async fn of_cluster(
    State(cluster): State<Arc<Cluster>>,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<NodeHistory>> {
    let peers = nodes::peers(&cluster, Which { node: query.node })?;
    let path = format!("/node-history?since={}", query.since.unwrap_or(0));
    let mut series = Vec::new();
    let mut nodes = BTreeMap::new();
    for (_, answer) in cluster.ask_all::<NodeHistory>(peers, &path).await {
        series.push(answer.samples);
        nodes.extend(answer.nodes);
    }
    Ok(Json(NodeHistory { samples: history::sum(&series), nodes }))
}
