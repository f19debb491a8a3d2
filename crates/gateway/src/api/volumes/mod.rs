//! The routes about volumes. Those about their files are in `content`.

pub mod content;

use std::sync::Arc;

use aenv_api::{
    sandbox::NewSandbox,
    storage::{Storage, StorageQuery, StorageStatus},
    volume::{self as wire, MOUNTS_FIELD, NewVolume, VolumeMount},
};
use aenv_catalog::{Catalog, Volume, VolumeUse};
use aenv_node::{Node, no_volume};
use axum::{Json, extract::State, response::NoContent};

use super::{
    call::{Call, Own},
    reply::{Created, Page},
    storage,
};
use crate::{
    error::{Error, Result},
    extract::{Body, Paging, Path, Query, paging},
    fields::{self, Part},
    shared::Shared,
};

/// Given no domain, the SDKs would send a volume's token and files to E2B's own service. This one never resolves.
const NO_DOMAIN: &str = "e2b-volume-api-url-is-not-set.invalid";

fn describe(volume: Volume, used: VolumeUse) -> wire::Volume {
    let Volume { record, snapshot, .. } = volume;
    let disk = snapshot.manifest.disk;
    let mut described = wire::Volume::default();
    described.volume_id = record.id;
    described.name = record.name;
    described.size_mb = disk.room.unwrap_or(disk.size) >> 20;
    described.mode = record.mode;
    described.image = snapshot.manifest.image;
    described.created_at = record.created_at;
    described.saved_at = record.saved_at;
    described.storage = if used.is_unstored { Storage::Local } else { Storage::Stored };
    described.writer = used.writer;
    described.readers = used.readers;
    described
}

async fn describe_with_token(shared: &Shared, call: &Call, volume: Volume) -> Result<wire::Volume> {
    let id = &volume.record.id;
    let used = shared.catalog.volume_uses(Some(id)).await?.remove(id).unwrap_or_default();
    let token = volume.record.token.clone();
    let mut described = describe(volume, used);
    // The token lets its holder change the volume.
    if call.may_write() {
        described.token = Some(token);
        described.domain = Some(shared.domain.clone().unwrap_or_else(|| NO_DOMAIN.to_owned()));
    }
    Ok(described)
}

async fn find(catalog: &Catalog, name: &str) -> Result<Volume> {
    Ok(catalog.volume(name).await?.ok_or_else(|| no_volume(name))?)
}

pub async fn create(
    Own(node): Own<Node>,
    State(shared): State<Arc<Shared>>,
    call: Call,
    Body(request): Body<NewVolume>,
) -> Result<Created<wire::Volume>> {
    call.note_subject(&request.name);
    let volume = node.create_volume(request).await?;
    describe_with_token(&shared, &call, volume).await.map(Created)
}

/// E2B's SDKs follow no cursor here, so the list has pages only for a client that asks for them.
pub async fn list(Own(catalog): Own<Catalog>, Query(query): Query<Paging>) -> Result<Page<wire::Volume>> {
    let (after, page_size) = paging(query.next_token.as_deref(), query.limit)?;
    let limit = if query.limit.is_some() || after.is_some() { page_size } else { u32::MAX };
    let found = catalog.volumes(after, limit).await?;
    let mut uses = catalog.volume_uses(None).await?;
    let describe = |volume: Volume| {
        let used = uses.remove(&volume.record.id).unwrap_or_default();
        describe(volume, used)
    };
    Ok(Page(found.items.into_iter().map(describe).collect(), found.next))
}

pub async fn get(
    Own(catalog): Own<Catalog>,
    State(shared): State<Arc<Shared>>,
    call: Call,
    Path(name): Path<String>,
) -> Result<Json<wire::Volume>> {
    describe_with_token(&shared, &call, find(&catalog, &name).await?).await.map(Json)
}

pub async fn delete(Own(node): Own<Node>, Path(name): Path<String>) -> Result<NoContent> {
    node.delete_volume(&name).await?;
    Ok(NoContent)
}

pub async fn save(
    Own(node): Own<Node>,
    State(shared): State<Arc<Shared>>,
    call: Call,
    Path(name): Path<String>,
) -> Result<Json<wire::Volume>> {
    node.save_volume(&name).await?;
    describe_with_token(&shared, &call, find(node.catalog(), &name).await?).await.map(Json)
}

pub async fn revert(
    Own(node): Own<Node>,
    State(shared): State<Arc<Shared>>,
    call: Call,
    Path(name): Path<String>,
) -> Result<Json<wire::Volume>> {
    node.revert_volume(&name).await?;
    describe_with_token(&shared, &call, find(node.catalog(), &name).await?).await.map(Json)
}

pub async fn storage(
    Own(node): Own<Node>,
    Path(name): Path<String>,
    Query(query): Query<StorageQuery>,
) -> Result<Json<StorageStatus>> {
    storage::wait(&node, async || Ok(find(node.catalog(), &name).await?.snapshot.id), query).await
}

/// The `volumeMounts` of a request for a sandbox. The released type has no field for them.
pub fn mounts(request: &NewSandbox) -> Result<Vec<VolumeMount>> {
    let Some(entries) = request.other.get(MOUNTS_FIELD).filter(|entries| !entries.is_null()) else {
        return Ok(Vec::new());
    };
    for entry in entries.as_array().into_iter().flatten().filter_map(|entry| entry.as_object()) {
        fields::check::<VolumeMount>(Part::Body, entry)?;
    }
    serde_json::from_value(entries.clone()).map_err(|error| {
        Error::invalid(format!("{MOUNTS_FIELD} must be a list of objects with `name` and `path`: {error}"))
    })
}
