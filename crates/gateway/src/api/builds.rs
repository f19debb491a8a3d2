//! The routes that build templates, and those that describe and tag their builds.

use std::sync::Arc;

use aenv_api::{
    build::{
        Alias, AssignTags, AssignedTags, BuildCreated, BuildPlan, BuildQuery, BuildSummary, NewBuild, Progress,
        ProgressQuery, RemoveTags, Status, Tag, TemplateDetail, Upload,
    },
    image::{ConfigRequest, ImageConfig},
    sandbox::ENVD_VERSION,
    template::{DEFAULT_TAG, Template},
};
use aenv_catalog::{Among, Catalog, Job, Reference, TemplateName};
use aenv_node::{LARGEST_UPLOAD, Node, Uploads};
use axum::{Json, extract::State, response::NoContent};
use http::{
    HeaderMap, StatusCode, Uri,
    header::{CONTENT_LENGTH, HOST},
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    call::{Call, Own},
    reply::{Accepted, Created, Page},
    templates,
};
use crate::{
    error::{Error, Result},
    extract::{Body, Path, Query, RawBody, paging},
    shared::Shared,
};

pub(super) const LOG_PAGE: u32 = 100;
pub(super) const LONGEST_LOG_PAGE: u32 = 1000;

pub(super) fn no_template(name: &str) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("template '{name}' was not found; see `aenv template list`"))
}

/// Like [`no_template`], with what the user may have meant. Routes by which SDKs ask whether a template exists do without.
async fn unknown_template(catalog: &Catalog, name: &str) -> Error {
    match catalog.hint(name, Among::Own).await {
        Some(hint) => Error::new(StatusCode::NOT_FOUND, format!("template '{name}' was not found; {hint}")),
        None => no_template(name),
    }
}

async fn find_template(catalog: &Catalog, name: &str) -> Result<TemplateName> {
    catalog.template_name(name).await?.ok_or_else(|| no_template(name))
}

pub(super) async fn find_job(catalog: &Catalog, template: &str, id: &str) -> Result<Job> {
    let template = find_template(catalog, template).await?;
    let job = match id.parse() {
        Ok(id) => catalog.job(id).await?,
        Err(_) => None,
    };
    job.filter(|job| job.template_id == template.id).ok_or_else(|| {
        let message = format!("build '{id}' of '{}' was not found; it may have been deleted", template.name);
        Error::new(StatusCode::NOT_FOUND, message)
    })
}

async fn announced(node: &Node, call: &Call, request: NewBuild) -> Result<(Job, String)> {
    call.note_subject(request.name.as_deref().or(request.alias.as_deref()).unwrap_or_default());
    if request.name.is_some() && request.alias.is_some() && request.name != request.alias {
        return Err(Error::invalid("`alias` is the old word for `name`, and the two differ; give only `name`"));
    }
    Ok(node.announce_build(request).await?)
}

pub async fn announce(
    Own(node): Own<Node>,
    call: Call,
    Body(request): Body<NewBuild>,
) -> Result<Accepted<Json<BuildCreated>>> {
    let (job, name) = announced(&node, &call, request).await?;
    Ok(Accepted(Json(describe(job, name))))
}

fn describe(Job { id, template_id, tags, .. }: Job, name: String) -> BuildCreated {
    BuildCreated { template_id, build_id: id, public: false, names: vec![name.clone()], aliases: vec![name], tags }
}

pub async fn announce_older(
    Own(node): Own<Node>,
    call: Call,
    Body(request): Body<NewBuild>,
) -> Result<Accepted<Json<Template>>> {
    let (job, name) = announced(&node, &call, request).await?;
    let template = Template {
        build_count: node.catalog().history(&job.template_id).await?.len() as u64,
        template_id: job.template_id,
        build_id: job.id,
        names: vec![name.clone()],
        aliases: vec![name],
        tags: job.tags,
        image_ref: None,
        cpu_count: job.cpus,
        memory_mb: job.memory_mib,
        disk_size_mb: 0,
        public: false,
        created_at: job.created_at,
        updated_at: job.updated_at,
        created_by: None,
        last_spawned_at: None,
        spawn_count: 0,
        envd_version: ENVD_VERSION.to_owned(),
        build_status: "waiting".to_owned(),
    };
    Ok(Accepted(Json(template)))
}

pub async fn offer_upload(
    Own(node): Own<Node>,
    State(shared): State<Arc<Shared>>,
    Path((name, hash)): Path<(String, String)>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Created<Upload>> {
    find_template(node.catalog(), &name).await?;
    offer_upload_alone(Own(node), State(shared), Path(hash), uri, headers).await
}

pub async fn offer_upload_alone(
    Own(node): Own<Node>,
    State(shared): State<Arc<Shared>>,
    Path(hash): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Created<Upload>> {
    let hash = Uploads::name(&node.team(), &hash)?;
    let present = node.uploads().is_present(&hash).await?;
    // The client reaches this server by whatever way it just did.
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()?.split(',').next());
    let scheme = header("x-forwarded-proto").unwrap_or(if shared.has_tls { "https" } else { "http" });
    let host = header("x-forwarded-host").or(header(HOST.as_str())).or(uri.authority().map(|host| host.as_str()));
    let host = host.ok_or_else(|| Error::invalid("the request has no Host header"))?;
    let url = format!("{scheme}://{host}/uploads/{hash}?ticket={}", node.uploads().ticket(&hash));
    Ok(Created(Upload { present, url }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UploadQuery {
    ticket: String,
}

pub async fn upload(
    State(node): State<Node>,
    Path(hash): Path<String>,
    Query(query): Query<UploadQuery>,
    headers: HeaderMap,
    RawBody(body): RawBody,
) -> Result<()> {
    if !node.uploads().admits(&hash, &query.ticket) {
        return Err(Error::new(StatusCode::FORBIDDEN, "this upload URL is wrong or has expired; ask for a new one"));
    }
    if headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()) > Some(LARGEST_UPLOAD) {
        let message = format!("the files are over {} GiB; copy them in parts", LARGEST_UPLOAD >> 30);
        return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    node.uploads().receive(&hash, body).await?;
    Ok(())
}

pub async fn start(
    Own(node): Own<Node>,
    Path((name, build)): Path<(String, String)>,
    Body(plan): Body<BuildPlan>,
) -> Result<Accepted<()>> {
    node.start_build_with(find_job(node.catalog(), &name, &build).await?, plan).await?;
    Ok(Accepted(()))
}

/// Cancelling a build that has failed or has been cancelled changes nothing, so the request can be repeated.
pub async fn cancel(Own(catalog): Own<Catalog>, Path((name, build)): Path<(String, String)>) -> Result<NoContent> {
    let job = find_job(&catalog, &name, &build).await?;
    let is_cancelled = catalog.cancel_job(job.id, "the build was cancelled").await?;
    if !is_cancelled && find_job(&catalog, &name, &build).await?.status == Status::Ready {
        let message = format!("build '{build}' has finished; `aenv template delete {build}` removes it");
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    Ok(NoContent)
}

pub async fn image_config(Own(node): Own<Node>, Body(request): Body<ConfigRequest>) -> Result<Json<ImageConfig>> {
    Ok(Json(node.image_config(request).await?))
}

pub async fn progress(
    Own(catalog): Own<Catalog>,
    Path((name, build)): Path<(String, String)>,
    Query(query): Query<ProgressQuery>,
) -> Result<Json<Progress>> {
    // The status comes first, so that a final one is never paired with an unfinished log.
    let Job { id, template_id, status, reason, .. } = find_job(&catalog, &name, &build).await?;
    let limit = query.limit.unwrap_or(LOG_PAGE).min(LONGEST_LOG_PAGE);
    let log_entries = catalog.log(id, query.logs_offset, limit).await?;
    Ok(Json(Progress { template_id, build_id: id, status, logs: Vec::new(), log_entries, reason }))
}

pub async fn list(
    Own(catalog): Own<Catalog>,
    Path(name): Path<String>,
    Query(query): Query<BuildQuery>,
) -> Result<Page<BuildSummary>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let statuses = query.statuses.split_terminator(',').map(|status| serde_json::from_value(status.into()));
    let statuses: Vec<Status> = statuses
        .collect::<std::result::Result<_, _>>()
        .map_err(|error| Error::invalid(format!("statuses: {error}")))?;
    let wanted = |job: &Job| {
        (statuses.is_empty() || statuses.contains(&job.status))
            && (query.tags.is_empty() || query.tags.split(',').any(|wanted| job.tags.iter().any(|tag| tag == wanted)))
    };
    let found = catalog.history_page(&find_template(&catalog, &name).await?.id, wanted, after, limit).await?;
    Ok(Page(found.items.into_iter().map(Job::summary).collect(), found.next))
}

pub async fn under_way(Own(catalog): Own<Catalog>) -> Result<Json<Vec<BuildCreated>>> {
    Ok(Json(catalog.building().await?.into_iter().map(|(name, job)| describe(job, name)).collect()))
}

pub async fn detail(Own(catalog): Own<Catalog>, Path(name): Path<String>) -> Result<Json<TemplateDetail>> {
    let Some(template) = catalog.template_named(&name).await? else {
        return Err(unknown_template(&catalog, &name).await);
    };
    let starts = catalog.starts(&[&template.id]).await?.remove(&template.id);
    let history = catalog.history(&template.id).await?;
    let mut defaults = history.iter().filter(|job| job.tags.iter().any(|tag| tag == DEFAULT_TAG));
    let latest = defaults.clone().next().or(history.first()).ok_or_else(|| no_template(&name))?;
    Ok(Json(TemplateDetail {
        public: !catalog.published(&[&template.id]).await?.is_empty(),
        template_id: template.id,
        names: vec![template.name],
        is_default: false,
        created_at: template.created_at,
        updated_at: history.iter().map(|job| job.updated_at).fold(template.created_at, Ord::max),
        created_by: None,
        last_spawned_at: starts.map(|starts| starts.last),
        spawn_count: starts.map_or(0, |starts| starts.count),
        build_count: history.len() as u64,
        build_status: latest.status,
        default_build: defaults.find(|job| job.status == Status::Ready).cloned().map(Job::summary),
    }))
}

/// A template's builds that are ready or have started, newest first. Clients build what they cannot find, so a template
/// whose builds all failed or were abandoned counts as absent.
async fn live_builds(catalog: &Catalog, name: &str) -> Result<Vec<Job>> {
    let mut history = catalog.history(&find_template(catalog, name).await?.id).await?;
    history.retain(|job| matches!(job.status, Status::Building | Status::Ready));
    if history.is_empty() { Err(no_template(name)) } else { Ok(history) }
}

pub async fn alias(Own(catalog): Own<Catalog>, Path(given): Path<String>) -> Result<Json<Alias>> {
    let (name, tag) = given.split_once(':').map_or((given.as_str(), None), |(name, tag)| (name, Some(tag)));
    let has_tag = |job: &Job| tag.is_none_or(|tag| job.tags.iter().any(|own| own == tag) || job.id.to_string() == tag);
    let template_id = match catalog.template_name(name).await? {
        Some(_) => live_builds(&catalog, name).await?.into_iter().find(has_tag).map(|job| job.template_id),
        None => catalog.published_build(Reference::parse(&given)).await?.and_then(|build| Some(build.template?.0)),
    };
    let template_id = template_id.ok_or_else(|| no_template(&given))?;
    Ok(Json(Alias { public: !catalog.published(&[&template_id]).await?.is_empty(), template_id }))
}

/// A tag that no finished build has yet is listed with the newest build that is to get it.
pub async fn tags(Own(catalog): Own<Catalog>, Path(name): Path<String>) -> Result<Json<Vec<Tag>>> {
    let mut builds = live_builds(&catalog, &name).await?;
    builds.sort_by_key(|job| job.status != Status::Ready);
    let mut tags = Vec::new();
    for Job { id, tags: names, created_at, .. } in builds {
        tags.extend(names.into_iter().map(|tag| Tag { tag, build_id: id, created_at }));
    }
    tags.sort_by(|one, other| one.tag.cmp(&other.tag));
    tags.dedup_by(|later, earlier| later.tag == earlier.tag);
    Ok(Json(tags))
}

pub async fn assign_tags(
    Own(node): Own<Node>,
    call: Call,
    Body(request): Body<AssignTags>,
) -> Result<Created<AssignedTags>> {
    call.note_subject(&request.target);
    let (build_id, tags) = node.tag_build(&request.target, request.tags).await?;
    Ok(Created(AssignedTags { build_id, tags }))
}

pub async fn remove_tags(Own(node): Own<Node>, call: Call, Body(request): Body<RemoveTags>) -> Result<NoContent> {
    match request {
        // Without a body, this is the route that deletes a template, which happens to be called `tags`.
        RemoveTags { name: None, tags: None } => return templates::delete_named(Own(node), call, "tags").await,
        RemoveTags { name, tags } => {
            let template = find_template(node.catalog(), &name.unwrap_or_default()).await?;
            call.note_subject(&template.name);
            node.remove_tags(&template.id, tags.unwrap_or_default()).await?;
        }
    }
    Ok(NoContent)
}
