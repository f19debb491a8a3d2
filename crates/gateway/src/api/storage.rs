//! The routes about the store, and for publishing images.

use std::time::Duration;

use aenv_api::storage::{Collect, Imported, Push, Pushed, Storage, StorageQuery, StorageStatus};
use aenv_catalog::{Catalog, Reference};
use aenv_node::Node;
use aenv_store::CollectReport;
use axum::{Json, extract::State};
use http::StatusCode;
use uuid::Uuid;

use super::call::Own;
use crate::{
    error::{Error, Result},
    extract::{Body, Path, Query, SandboxId},
};

/// Where a snapshot is now.
pub async fn of(catalog: &Catalog, snapshot: Uuid) -> Result<Storage> {
    Ok(if catalog.is_stored(snapshot).await? { Storage::Stored } else { Storage::Local })
}

pub async fn of_sandbox(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Query(query): Query<StorageQuery>,
) -> Result<Json<StorageStatus>> {
    let paused_as = async || match node.catalog().sandbox(&id).await?.map(|record| record.state) {
        Some(aenv_catalog::State::Paused { snapshot }) => Ok(snapshot),
        Some(aenv_catalog::State::Running { .. }) => {
            Err(Error::new(StatusCode::CONFLICT, format!("sandbox {id} is running; pause it or take a snapshot")))
        }
        _ => Err(aenv_node::Error::no_sandbox(&id, None).into()),
    };
    wait(&node, paused_as, query).await
}

pub async fn of_template(
    Own(node): Own<Node>,
    Path(name): Path<String>,
    Query(query): Query<StorageQuery>,
) -> Result<Json<StorageStatus>> {
    let named = async || {
        let build = node.catalog().build(Reference::parse(&name)).await?;
        Ok(build.ok_or_else(|| aenv_node::Error::no_template(&name))?.snapshot.id)
    };
    wait(&node, named, query).await
}

/// A snapshot that is deleted or replaced meanwhile also stops being behind, which must not pass for stored.
pub(super) async fn wait<F: Future<Output = Result<Uuid>>>(
    node: &Node,
    find: impl Fn() -> F,
    query: StorageQuery,
) -> Result<Json<StorageStatus>> {
    let snapshot = find().await?;
    let status = node.storage(snapshot, Duration::from_secs(query.wait.into())).await?;
    Ok(Json(if find().await? == snapshot { status } else { StorageStatus { storage: Storage::Local, error: None } }))
}

pub async fn push(Own(node): Own<Node>, Path(name): Path<String>, Body(request): Body<Push>) -> Result<Json<Pushed>> {
    Ok(Json(Pushed { image_ref: node.push(&name, request).await? }))
}

pub async fn import(State(node): State<Node>) -> Result<Json<Imported>> {
    Ok(Json(node.import().await?))
}

pub async fn collect(State(node): State<Node>, Body(request): Body<Collect>) -> Result<Json<CollectReport>> {
    Ok(Json(node.collect(request).await?))
}
