//! The nodes that save and restore a checkpoint's sandboxes: a single server's own, or a cluster's through the routes below.

use std::{sync::Arc, time::Duration};

use aenv_catalog::{Catalog, Sandbox as Record};
use aenv_node::Node;
use axum::{Json, extract::State};
use http::Method;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    cluster::{Cluster, Goal, Purpose},
    error::Result,
    extract::{Path, Query},
};

pub const SAVE_PATH: &str = "/sandboxes/{id}/checkpoints/{checkpoint}";
pub const RECALL_PATH: &str = "/sandboxes/{id}/checkpoints/{checkpoint}/recall";
pub const DRAFT_PATH: &str = "/draft-checkpoints/{checkpoint}";

/// Each `checkpoint` is an ID.
pub trait Fleet: Clone + Send + Sync + 'static {
    fn catalog(&self) -> &Catalog;
    /// False means that the sandbox has ended as it was meant to, and is left out.
    fn save(&self, checkpoint: &str, id: &str) -> impl Future<Output = Result<bool>> + Send;
    fn seal(&self, checkpoint: &str, count: u32) -> impl Future<Output = Result<()>> + Send;
    fn discard(&self, checkpoint: &str) -> impl Future<Output = Result<()>> + Send;
    fn recall(&self, checkpoint: &str, saved: &Record, timeout: Duration) -> impl Future<Output = Result<()>> + Send;
}

impl Fleet for Node {
    fn catalog(&self) -> &Catalog {
        self.catalog()
    }

    async fn save(&self, checkpoint: &str, id: &str) -> Result<bool> {
        Ok(self.add_to_checkpoint(checkpoint, id).await?)
    }

    async fn seal(&self, checkpoint: &str, count: u32) -> Result<()> {
        Ok(self.seal_checkpoint(checkpoint, count).await?)
    }

    async fn discard(&self, checkpoint: &str) -> Result<()> {
        Ok(self.delete_checkpoint(checkpoint).await?)
    }

    async fn recall(&self, checkpoint: &str, saved: &Record, timeout: Duration) -> Result<()> {
        Ok(self.recall(checkpoint, &saved.id, timeout).await?)
    }
}

impl Fleet for Arc<Cluster> {
    fn catalog(&self) -> &Catalog {
        &self.shared.catalog
    }

    async fn save(&self, checkpoint: &str, id: &str) -> Result<bool> {
        self.call(Method::POST, &fill(SAVE_PATH, checkpoint, id), &Goal::Sandbox(id.to_owned(), Purpose::Other)).await
    }

    async fn seal(&self, checkpoint: &str, count: u32) -> Result<()> {
        self.call(Method::POST, &format!("{}?count={count}", fill(DRAFT_PATH, checkpoint, "")), &Goal::Any).await
    }

    async fn discard(&self, checkpoint: &str) -> Result<()> {
        self.call(Method::DELETE, &fill(DRAFT_PATH, checkpoint, ""), &Goal::Any).await
    }

    async fn recall(&self, checkpoint: &str, saved: &Record, timeout: Duration) -> Result<()> {
        let purpose = if saved.is_paused() { Purpose::Other } else { Purpose::Start };
        let uri = format!("{}?timeout={}", fill(RECALL_PATH, checkpoint, &saved.id), timeout.as_secs());
        self.call(Method::POST, &uri, &Goal::Sandbox(saved.id.clone(), purpose)).await
    }
}

/// Both IDs come from the catalog, and have only letters and digits.
fn fill(path: &str, checkpoint: &str, id: &str) -> String {
    path.replace("{checkpoint}", checkpoint).replace("{id}", id)
}

pub async fn save(State(node): State<Node>, Path((id, checkpoint)): Path<(String, String)>) -> Result<Json<bool>> {
    node.save(&checkpoint, &id).await.map(Json)
}

#[derive(Deserialize, JsonSchema)]
pub struct Seal {
    count: u32,
}

pub async fn seal(
    State(node): State<Node>,
    Path(checkpoint): Path<String>,
    Query(query): Query<Seal>,
) -> Result<Json<()>> {
    node.seal(&checkpoint, query.count).await.map(Json)
}

pub async fn discard(State(node): State<Node>, Path(checkpoint): Path<String>) -> Result<Json<()>> {
    node.discard(&checkpoint).await.map(Json)
}

#[derive(Deserialize, JsonSchema)]
pub struct Recall {
    timeout: u64,
}

pub async fn recall(
    State(node): State<Node>,
    Path((id, checkpoint)): Path<(String, String)>,
    Query(query): Query<Recall>,
) -> Result<Json<()>> {
    Ok(Json(node.recall(&checkpoint, &id, Duration::from_secs(query.timeout)).await?))
}
