//! The routes of a cluster's node that only gateways use.

use aenv_node::Node;
use axum::{Json, extract::State, response::NoContent};

use crate::{error::Result, extract::SandboxId};

/// The ID and generation of each sandbox that runs here.
pub async fn running(State(node): State<Node>) -> Json<Vec<(String, i64)>> {
    Json(node.reachable())
}

/// Starts a sandbox here if it is between two nodes.
pub async fn arrive(State(node): State<Node>, SandboxId(id): SandboxId) -> Result<NoContent> {
    node.receive(&id).await?;
    Ok(NoContent)
}
