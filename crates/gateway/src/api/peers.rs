//! The routes of a cluster's node that only gateways and other nodes use.

use aenv_node::Node;
use axum::{
    Json,
    body::Body,
    extract::State,
    response::{IntoResponse, NoContent, Response},
};
use http::header::CONTENT_LENGTH;
use tokio_util::io::ReaderStream;
use uuid::Uuid;

use crate::{
    error::Result,
    extract::{Path, SandboxId},
};

const BLOB_PIECE: usize = 1 << 20;

/// The ID and generation of each sandbox that runs here.
pub async fn running(State(node): State<Node>) -> Json<Vec<(String, i64)>> {
    Json(node.reachable())
}

/// Starts a sandbox here if it is between two nodes.
pub async fn arrive(State(node): State<Node>, SandboxId(id): SandboxId) -> Result<NoContent> {
    node.receive(&id).await?;
    Ok(NoContent)
}

pub async fn blob(State(node): State<Node>, Path(blob): Path<Uuid>) -> Result<Response> {
    let (file, size) = node.open_local_blob(blob).await?;
    let body = Body::from_stream(ReaderStream::with_capacity(file, BLOB_PIECE));
    Ok(([(CONTENT_LENGTH, size)], body).into_response())
}
