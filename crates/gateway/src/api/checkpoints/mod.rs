//! The checkpoint routes. The process that takes a client's request does the work through its [`Fleet`], and goes on if the
//! client leaves.

pub mod fleet;

use std::time::Duration;

use aenv_api::{
    checkpoint::{self as wire, MOST_SANDBOXES, NewCheckpoint, RestoreCheckpoint, RestoredSandbox, SavedSandbox},
    sandbox::{DEFAULT_TIMEOUT, State as Seen},
    storage::Storage,
};
use aenv_catalog::{Catalog, Checkpoint, CheckpointMember, SandboxFilter};
use aenv_node::Node;
use axum::{Json, extract::State, response::NoContent};
use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;

use self::fleet::Fleet;
use super::{
    call::{Call, Own},
    idempotency,
    reply::{Created, Page},
    sandboxes,
};
use crate::{
    error::{Error, Result},
    extract::{Body, Path, Query, paging},
};

const SAVES_AT_ONCE: usize = 128;
const RESTORES_AT_ONCE: usize = 32;
/// A sandbox can be deleted again between its revival and its start.
const MOST_REVIVALS: u32 = 3;

pub async fn create<F: Fleet>(
    State(fleet): State<F>,
    call: Call,
    headers: HeaderMap,
    Body(request): Body<NewCheckpoint>,
) -> Result<Created<wire::Checkpoint>> {
    check(&request)?;
    call.note_subject(&request.name);
    let key = idempotency::read(&headers, &request)?.map(|idempotency| idempotency.key);
    let once = async move {
        let catalog = &call.confine(fleet.catalog().clone());
        let made = match catalog.checkpoint(&request.name).await? {
            Some(_) => Err(name_taken(&request.name)),
            None => make(&fleet, catalog, &request, key.as_deref()).await,
        };
        // An earlier attempt may have made it, and so may this one although it was not told so.
        let is_it =
            |found: &Checkpoint| key.is_some() && found.idempotency_key == key && found.metadata == request.metadata;
        let checkpoint = match (made, catalog.checkpoint(&request.name).await?) {
            (Ok(()), found) => found.ok_or_else(|| not_found(&request.name))?,
            (Err(error), found) => found.filter(is_it).ok_or(error)?,
        };
        describe_fully(catalog, checkpoint).await.map(Created)
    };
    tokio::spawn(once).await?
}

fn check(NewCheckpoint { name, metadata, .. }: &NewCheckpoint) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if name.len() > 128 || !is_plain || !name.starts_with(char::is_alphanumeric) {
        return Err(Error::invalid(format!(
            "'{name:.130}' cannot be a checkpoint's name; use up to 128 letters, digits, dots, hyphens and underscores"
        )));
    }
    if metadata.is_empty() {
        return Err(Error::invalid("a checkpoint selects its sandboxes by their metadata; give at least one pair"));
    }
    Ok(())
}

async fn make(fleet: &impl Fleet, catalog: &Catalog, request: &NewCheckpoint, key: Option<&str>) -> Result<()> {
    aenv_node::check_measured_storage(catalog).await?;
    let filter = SandboxFilter { metadata: request.metadata.clone(), ..SandboxFilter::default() };
    let selected = catalog.sandboxes(&filter, None, MOST_SANDBOXES).await?;
    if selected.next.is_some() {
        return Err(Error::invalid(format!("more than {MOST_SANDBOXES} sandboxes have that metadata; select fewer")));
    }
    let ids = Vec::from_iter(selected.items.into_iter().map(|record| record.id));
    if ids.is_empty() {
        return Err(none_selected());
    }

    let checkpoint = &catalog.begin_checkpoint(&request.name, &request.metadata, key).await?;
    let save = |id: String| async move { fleet.save(checkpoint, &id).await.map_err(|error| not_saved(&id, error)) };
    let saved = stream::iter(ids).map(save).buffer_unordered(SAVES_AT_ONCE);
    let sealed = match saved.try_fold(0, async |count, is_saved| Ok(count + u32::from(is_saved))).await {
        Ok(0) => Err(none_selected()),
        Ok(count) => fleet.seal(checkpoint, count).await,
        Err(error) => Err(error),
    };
    // A seal whose reply was lost has made it whole, and it stays. If that cannot be known, what is unsealed expires.
    if sealed.is_err() {
        if catalog.checkpoint(&request.name).await?.is_some_and(|whole| whole.id == *checkpoint) {
            return Ok(());
        }
        let _ = fleet.discard(checkpoint).await;
    }
    sealed
}

fn not_saved(id: &str, error: Error) -> Error {
    let cause = error.into_body();
    let message = format!("no checkpoint was made, since sandbox {id} could not be saved: {}", cause.message);
    let has_ended = cause.code == StatusCode::NOT_FOUND;
    Error::new(if has_ended { StatusCode::CONFLICT } else { StatusCode::SERVICE_UNAVAILABLE }, message)
        .with_code("checkpoint_incomplete")
}

fn none_selected() -> Error {
    let message = "no running or paused sandbox has that metadata; see `aenv list --metadata KEY=VALUE`";
    Error::new(StatusCode::CONFLICT, message).with_code("checkpoint_empty")
}

fn name_taken(name: &str) -> Error {
    let message = format!("checkpoint '{name}' exists; choose another name, or run `aenv checkpoint delete {name}`");
    Error::new(StatusCode::CONFLICT, message).with_code("checkpoint_exists")
}

fn not_found(name: &str) -> Error {
    let message = format!("checkpoint '{name}' was not found; see `aenv checkpoint list`");
    Error::new(StatusCode::NOT_FOUND, message).with_code("checkpoint_not_found")
}

async fn find(catalog: &Catalog, name: &str) -> Result<Checkpoint> {
    catalog.checkpoint(name).await?.ok_or_else(|| not_found(name))
}

pub async fn restore<F: Fleet>(
    State(fleet): State<F>,
    call: Call,
    Path(name): Path<String>,
    Body(request): Body<RestoreCheckpoint>,
) -> Result<Json<Vec<RestoredSandbox>>> {
    let timeout = request.timeout.map(|seconds| sandboxes::timeout(Some(seconds))).transpose()?;
    let checkpoint = find(&call.confine(fleet.catalog().clone()), &name).await?;
    let members = fleet.catalog().checkpoint_members(&checkpoint.id).await?;
    if members.len() != checkpoint.sandbox_count as usize {
        return Err(not_found(&name));
    }
    let all = async move {
        let (fleet, checkpoint) = (&fleet, &checkpoint.id);
        let restore = |member: CheckpointMember| async move {
            let error = restore_member(fleet, checkpoint, &member, timeout).await.err();
            RestoredSandbox::new(describe_member(member), error)
        };
        stream::iter(members).map(restore).buffered(RESTORES_AT_ONCE).collect().await
    };
    Ok(Json(tokio::spawn(all).await?))
}

async fn restore_member(
    fleet: &impl Fleet,
    checkpoint: &str,
    member: &CheckpointMember,
    timeout: Option<Duration>,
) -> std::result::Result<(), aenv_api::ErrorBody> {
    let left = Duration::try_from(member.sandbox.end_at.duration_since(member.saved_at)).unwrap_or_default();
    let timeout = timeout.unwrap_or(left.max(Duration::from_secs(DEFAULT_TIMEOUT)));
    let mut revivals = 0;
    loop {
        revivals += 1;
        let attempt = async {
            fleet.catalog().revive(member).await?;
            fleet.recall(checkpoint, &member.sandbox, timeout).await
        };
        match attempt.await.map_err(Error::into_body) {
            Err(error) if error.code == StatusCode::NOT_FOUND && revivals < MOST_REVIVALS => {}
            result => return result,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

pub async fn list(Own(catalog): Own<Catalog>, Query(query): Query<Paging>) -> Result<Page<wire::Checkpoint>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let found = catalog.checkpoints(after, limit).await?;
    let mut items = Vec::new();
    for checkpoint in found.items {
        items.push(describe(&catalog, checkpoint).await?);
    }
    Ok(Page(items, found.next))
}

pub async fn get(Own(catalog): Own<Catalog>, Path(name): Path<String>) -> Result<Json<wire::Checkpoint>> {
    describe_fully(&catalog, find(&catalog, &name).await?).await.map(Json)
}

pub async fn delete(Own(node): Own<Node>, call: Call, Path(name): Path<String>) -> Result<NoContent> {
    node.delete_checkpoint(&find(node.catalog(), &name).await?.id).await?;
    tracing::info!(name, caller = %call.caller, "deleted a checkpoint");
    Ok(NoContent)
}

async fn describe(catalog: &Catalog, checkpoint: Checkpoint) -> Result<wire::Checkpoint> {
    let mut described = wire::Checkpoint::default();
    if !catalog.is_checkpoint_stored(&checkpoint.id).await? {
        described.storage = Storage::Local;
        described.error = catalog.lost_holder_of_checkpoint(&checkpoint.id).await?.map(|node| {
            format!("node {node} was lost before it had uploaded its part; bring it back, or use another checkpoint")
        });
    }
    described.name = checkpoint.name;
    described.metadata = checkpoint.metadata;
    described.created_at = checkpoint.created_at;
    described.sandbox_count = checkpoint.sandbox_count;
    Ok(described)
}

async fn describe_fully(catalog: &Catalog, checkpoint: Checkpoint) -> Result<wire::Checkpoint> {
    let members = catalog.checkpoint_members(&checkpoint.id).await?;
    let mut described = describe(catalog, checkpoint).await?;
    described.sandboxes = Some(members.into_iter().map(describe_member).collect());
    Ok(described)
}

fn describe_member(CheckpointMember { sandbox, .. }: CheckpointMember) -> SavedSandbox {
    let state = if sandbox.is_paused() { Seen::Paused } else { Seen::Running };
    SavedSandbox::new(sandbox.id, state, sandbox.metadata)
}
