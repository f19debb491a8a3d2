//! The template and snapshot routes.

use aenv_api::{
    image::WithEntrypoint,
    sandbox::ENVD_VERSION,
    team::{TemplateChanges, TemplateNames},
    template::{self as wire, NewTemplate, PullEvent, TemplateQuery},
};
use aenv_catalog::{Build, Catalog, Reference, Starts, Template, displaced_tag};
use aenv_node::{Node, Source};
use axum::{Json, response::NoContent};
use futures::TryStreamExt;
use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, sync::mpsc};

use super::{
    call::{Call, Own},
    reply::{Created, Events, Page},
    storage,
};
use crate::{
    error::{Error, Result},
    extract::{Body, Path, Query, RawBody, SandboxId, paging, unreadable_body},
};

/// Twice the size of an image's filesystem, since layers can replace what lower ones hold.
const LARGEST_ARCHIVE: u64 = 128 << 30;

pub(super) fn describe(Template { id, name, created_at, tags, build_count, build }: Template) -> wire::Template {
    let manifest = build.snapshot.manifest;
    wire::Template {
        template_id: id,
        build_id: build.snapshot.id,
        names: vec![name.clone()],
        aliases: vec![name],
        tags,
        image_ref: manifest.image,
        cpu_count: manifest.cpus,
        memory_mb: manifest.memory_mib,
        disk_size_mb: manifest.disk.size >> 20,
        public: false,
        created_at,
        updated_at: build.created_at,
        created_by: None,
        last_spawned_at: None,
        spawn_count: 0,
        build_count,
        envd_version: ENVD_VERSION.to_owned(),
        build_status: "ready".to_owned(),
    }
}

pub(super) fn with_starts(template: wire::Template, starts: Option<&Starts>) -> wire::Template {
    let (spawn_count, last_spawned_at) = starts.map(|starts| (starts.count, starts.last)).unzip();
    wire::Template { spawn_count: spawn_count.unwrap_or(0), last_spawned_at, ..template }
}

async fn describe_snapshot(catalog: &Catalog, build: Build) -> Result<wire::ListedSnapshot> {
    let mut names = Vec::new();
    if let Some((_, name)) = &build.template {
        names.extend(catalog.tags(build.snapshot.id).await?.iter().map(|tag| format!("{name}:{tag}")));
    }
    let manifest = build.snapshot.manifest;
    let snapshot = wire::Snapshot {
        snapshot_id: build.snapshot.id.to_string(),
        names,
        storage: storage::of(catalog, build.snapshot.id).await?,
        sandbox_id: build.sandbox_id.unwrap_or_default(),
        memory: manifest.memory.is_some(),
        cpu_count: manifest.cpus,
        memory_mb: manifest.memory_mib,
        disk_size_mb: manifest.disk.size >> 20,
        created_at: build.created_at,
    };
    Ok(wire::ListedSnapshot::new(snapshot, catalog.last_push(build.snapshot.id).await?))
}

pub async fn delete(node: Own<Node>, call: Call, Path(name): Path<String>) -> Result<NoContent> {
    delete_named(node, call, &name).await
}

pub async fn delete_named(Own(node): Own<Node>, call: Call, name: &str) -> Result<NoContent> {
    call.note_subject(name);
    node.delete_template(name).await?;
    tracing::info!(name, caller = %call.caller, "deleted a template or a snapshot");
    Ok(NoContent)
}

pub async fn publish(
    Own(node): Own<Node>,
    Path(name): Path<String>,
    Body(changes): Body<TemplateChanges>,
) -> Result<Json<TemplateNames>> {
    let mut reply = TemplateNames::default();
    reply.names.push(node.publish_template(&name, changes.public).await?);
    Ok(Json(reply))
}

pub async fn delete_snapshot(Own(node): Own<Node>, call: Call, Path(name): Path<String>) -> Result<NoContent> {
    node.delete_snapshot(&name).await?;
    tracing::info!(name, caller = %call.caller, "deleted a snapshot");
    Ok(NoContent)
}

/// A [`wire::TakenSnapshot`], with the fields that a listed one has gained.
#[derive(Serialize, JsonSchema)]
pub struct TakenSnapshot {
    #[serde(flatten)]
    snapshot: wire::ListedSnapshot,
    /// What the user may not have expected, such as that the name is a template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    notice: Option<String>,
}

pub async fn create_snapshot(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    call: Call,
    Body(request): Body<wire::NewSnapshot>,
) -> Result<Created<TakenSnapshot>> {
    let build = node.snapshot(&id, request.name.as_deref(), request.memory.unwrap_or(true), call.phases).await?;
    let notice = joining_notice(node.catalog(), &build).await?;
    Ok(Created(TakenSnapshot { snapshot: describe_snapshot(node.catalog(), build).await?, notice }))
}

/// What to tell a user whose new snapshot has a template's name.
async fn joining_notice(catalog: &Catalog, snapshot: &Build) -> Result<Option<String>> {
    let Some((template_id, name)) = &snapshot.template else { return Ok(None) };
    if !catalog.has_own_builds(template_id).await? {
        return Ok(None);
    }
    let mut notice = format!("'{name}' is a template, and this snapshot has joined it");
    for tag in catalog.tags(snapshot.snapshot.id).await? {
        notice += &format!(": {name}:{tag} now starts the snapshot");
        let displaced = displaced_tag(&tag);
        if catalog.build(Reference::Template(name, Some(&displaced))).await?.is_some() {
            notice += &format!(", and what it started before is {name}:{displaced} until the snapshot is deleted");
        }
    }
    Ok(Some(notice))
}

/// A name alone means what it starts, or else the newest snapshot that has it.
pub async fn get_snapshot(Own(catalog): Own<Catalog>, Path(name): Path<String>) -> Result<Json<wire::ListedSnapshot>> {
    let reference = Reference::parse(&name);
    let build = match catalog.build(reference).await?.filter(|build| build.sandbox_id.is_some()) {
        Some(build) => Some(build),
        None => catalog.sandbox_builds(None, Some(reference), None, 1).await?.items.into_iter().next(),
    };
    let absent =
        || Error::new(StatusCode::NOT_FOUND, format!("snapshot '{name}' was not found; see `aenv snapshot list`"));
    Ok(Json(describe_snapshot(&catalog, build.ok_or_else(absent)?).await?))
}

pub async fn list_snapshots(
    Own(catalog): Own<Catalog>,
    Query(query): Query<TemplateQuery>,
) -> Result<Page<wire::ListedSnapshot>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let name = query.name.as_deref().map(Reference::parse);
    let found = catalog.sandbox_builds(query.sandbox_id.as_deref(), name, after, limit).await?;
    let mut items = Vec::new();
    for build in found.items {
        items.push(describe_snapshot(&catalog, build).await?);
    }
    Ok(Page(items, found.next))
}

pub async fn pull(
    Own(node): Own<Node>,
    call: Call,
    Body(body): Body<WithEntrypoint<wire::Pull>>,
) -> Result<Events<PullEvent>> {
    let wire::Pull { image, template, credentials } = body.request;
    call.note_subject(template.name.as_ref().unwrap_or(&image));
    Ok(make(node, Source::Registry { image, credentials }, WithEntrypoint::new(template, body.run_entrypoint)))
}

/// A [`NewTemplate`] and its `runEntrypoint`. Numbers in a query cannot be read through a flattened type.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImportQuery {
    /// `name` or `name:tag`.
    name: Option<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    probe: Option<String>,
    run_entrypoint: Option<bool>,
}

pub async fn import(
    Own(node): Own<Node>,
    call: Call,
    Query(query): Query<ImportQuery>,
    RawBody(body): RawBody,
) -> Result<Events<PullEvent>> {
    let ImportQuery { name, cpu_count, memory_mb, start_cmd, ready_cmd, probe, run_entrypoint } = query;
    call.note_subject(name.as_deref().unwrap_or_default());
    node.check_storage().await?;
    let template = NewTemplate { name, cpu_count, memory_mb, start_cmd, ready_cmd, probe };
    let template = WithEntrypoint::new(template, run_entrypoint);
    // A file without a name leaves nothing behind, however this ends.
    let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(node.home().local())?);
    let mut pieces = body.into_data_stream().map_err(unreadable_body);
    let mut size = 0;
    while let Some(piece) = pieces.try_next().await? {
        size += piece.len() as u64;
        if size > LARGEST_ARCHIVE {
            let message = format!("the archive is over {} GiB, which no image here can be", LARGEST_ARCHIVE >> 30);
            return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        file.write_all(&piece).await?;
    }
    file.flush().await?;
    Ok(make(node, Source::Archive(file.into_std().await), template))
}

/// The template that a build has just become part of.
pub async fn describe_build(catalog: &Catalog, build: Build) -> Result<wire::Template> {
    let found = catalog.templates(build.template.as_ref().map(|(id, _)| id.as_str()), None, 1).await?;
    let template = found.items.into_iter().next();
    let template = template.ok_or_else(|| Error::new(StatusCode::CONFLICT, "the template was deleted meanwhile"))?;
    let starts = catalog.starts(&[&template.id]).await?.remove(&template.id);
    let public = !catalog.published(&[&template.id]).await?.is_empty();
    Ok(wire::Template { public, ..with_starts(describe(Template { build, ..template }), starts.as_ref()) })
}

fn make(node: Node, source: Source, template: WithEntrypoint<NewTemplate>) -> Events<PullEvent> {
    let (events, received) = mpsc::channel(256);
    tokio::spawn(async move {
        let made =
            async { describe_build(node.catalog(), node.pull_with(source, template, events.clone()).await?).await };
        let _ = events
            .send(match made.await {
                Ok(template) => PullEvent::Done { template: Box::new(template) },
                Err(error) => PullEvent::Failed { error: error.into_body() },
            })
            .await;
    });
    Events(received)
}
