//! The sandbox routes, of both generations.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::{
    CREATED_SANDBOX_HEADER, TOTAL_RUNNING_HEADER,
    image::{StartedSandbox, WithEntrypoint},
    network::NetworkUpdate,
    sandbox::{self as wire, DEFAULT_TIMEOUT, ENVD_VERSION, ListQuery, MAX_FORK_COUNT},
    storage::ColdSandbox,
    volume::WithMounts,
};
use aenv_catalog::{Catalog, Idempotency, Mount, OnTimeout, Options, Sandbox as Record, SandboxFilter};
use aenv_node::{Cold, Connect, Create, CreateOptions, Node, Origin, Phases};
use axum::{Json, extract::State, response::NoContent};
use http::HeaderMap;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    call::{Call, Own},
    extension, idempotency,
    reply::{Created, Ensured, Page, WithHeader},
    state::OnNode,
    storage, unsupported, volumes,
};
use crate::{
    error::{Error, Result},
    extract::{Body, Query, SandboxId, metadata_filter, paging},
    shared::Shared,
};

/// Ten years.
const LONGEST_TIMEOUT: u64 = 10 * 365 * 24 * 3600;

/// Seconds that a refresh gives when it names no duration.
const DEFAULT_REFRESH: u64 = 15;

pub(super) type Started = WithHeader<Created<StartedSandbox>>;
type Listed = WithHeader<Page<WithMounts<wire::SandboxInfo>>>;

pub(super) fn timeout(seconds: Option<u64>) -> Result<Duration> {
    match seconds.unwrap_or(DEFAULT_TIMEOUT) {
        seconds @ ..=LONGEST_TIMEOUT => Ok(Duration::from_secs(seconds)),
        _ => Err(Error::invalid(format!("timeout is in seconds, and at most {LONGEST_TIMEOUT}"))),
    }
}

fn describe(shared: &Shared, record: &Record) -> wire::Sandbox {
    wire::Sandbox {
        sandbox_id: record.id.clone(),
        template_id: record.template_id.clone(),
        client_id: "aenv".to_owned(),
        envd_version: ENVD_VERSION.to_owned(),
        alias: record.alias.clone(),
        envd_access_token: Some(record.access_token.clone()),
        traffic_access_token: record.options.traffic_token.clone(),
        domain: shared.domain.clone(),
        cpu_count: record.cpus,
        memory_mb: record.memory_mib,
    }
}

async fn describe_fully(shared: &Shared, record: Record) -> Result<WithMounts<wire::SandboxInfo>> {
    let mounts = record.mounts()?.iter().flat_map(Mount::describe).collect();
    let (state, storage) = match &record.state {
        aenv_catalog::State::Running { .. } => (wire::State::Running, None),
        aenv_catalog::State::Paused { .. } if record.is_moving => (wire::State::Running, None),
        aenv_catalog::State::Paused { snapshot } => {
            (wire::State::Paused, Some(storage::of(&shared.catalog, *snapshot).await?))
        }
        aenv_catalog::State::Ended { .. } => return Err(aenv_node::Error::ended(&record).into()),
    };
    let on_timeout = if record.on_timeout == OnTimeout::Kill { wire::OnTimeout::Kill } else { wire::OnTimeout::Pause };
    let pause_mode = if record.paused_with_memory { wire::PauseMode::Full } else { wire::PauseMode::Filesystem };
    let info = wire::SandboxInfo {
        expires_at: record.expires_at(),
        sandbox: describe(shared, &record),
        state,
        started_at: record.started_at,
        end_at: record.end_at,
        disk_size_mb: record.disk_size >> 20,
        metadata: record.metadata,
        lifecycle: wire::Lifecycle { auto_resume: record.auto_resume, on_timeout },
        paused_retention_seconds: record.options.paused_retention,
        allow_internet_access: record.options.internet,
        network: Some(record.options.network).filter(|network| *network != Default::default()),
        pause_mode: (state == wire::State::Paused).then_some(pause_mode),
        storage,
        node_id: record.node,
        parent_id: record.options.parent,
    };
    Ok(WithMounts::new(info, mounts))
}

pub async fn create(
    Own(state): Own<OnNode>,
    call: Call,
    headers: HeaderMap,
    Body(body): Body<WithEntrypoint<wire::NewSandbox>>,
) -> Result<Started> {
    let idempotency = idempotency::read(&headers, &body)?;
    let (request, further) = split(body);
    let image = state.shared.image_metadata_key.as_ref().and_then(|key| request.metadata.as_ref()?.get(key));
    let source = match (image, &request.template_id) {
        (Some(image), _) => Origin::Image(image.clone()),
        (None, name) => Origin::Name(name.clone().unwrap_or_else(|| "base".to_owned())),
    };
    start(state, source, further, idempotency, request, &call).await
}

fn split<T>(body: WithEntrypoint<T>) -> (T, CreateOptions) {
    let mut further = CreateOptions::default();
    further.run_entrypoint = body.run_entrypoint;
    (body.request, further)
}

pub async fn create_cold(
    Own(state): Own<OnNode>,
    call: Call,
    headers: HeaderMap,
    Body(body): Body<WithEntrypoint<ColdSandbox>>,
) -> Result<Started> {
    let idempotency = idempotency::read(&headers, &body)?;
    let (request, further) = split(body);
    // `aenv start --cold` names the image in both.
    if request.sandbox.template_id.as_ref().is_some_and(|template| *template != request.image) {
        return Err(Error::invalid("this route boots `image`; leave out `templateID`, or use POST /v2/sandboxes"));
    }
    let mut drives = request.attached_drives.iter().flatten();
    if drives.any(|drive| drive.disk_size_mb.is_some() && drive.read_only != Some(false)) {
        return Err(Error::invalid("a read-only drive has no `diskSizeMB`; leave it out, or add `readOnly: false`"));
    }
    let cold = Cold {
        image: request.image,
        credentials: request.credentials,
        disk_mib: request.disk_size_mb,
        boot_arguments: request.extra_boot_args.unwrap_or_default(),
        drives: request.attached_drives.unwrap_or_default(),
    };
    start(state, Origin::Cold(Box::new(cold)), further, idempotency, request.sandbox, &call).await
}

pub(super) async fn start(
    state: OnNode,
    source: Origin,
    mut further: CreateOptions,
    idempotency: Option<Idempotency>,
    request: wire::NewSandbox,
    call: &Call,
) -> Result<Started> {
    unsupported::check_sandbox(&request)?;
    further.volume_mounts = volumes::mounts(&request)?;
    further.extension_params = extension::requested(&request)?;
    let on_timeout = match request.auto_pause.unwrap_or(state.node.pauses_on_timeout()) {
        true => OnTimeout::Pause { memory: request.auto_pause_memory.unwrap_or(true) },
        false => OnTimeout::Kill,
    };
    let auto_resume = request.auto_resume.is_some_and(|resume| resume.enabled);
    if auto_resume && on_timeout == (OnTimeout::Pause { memory: false }) {
        return Err(Error::invalid("autoResume needs the sandbox's memory; leave out `autoPauseMemory: false`"));
    }
    let create = Create {
        source,
        cpus: request.cpu_count,
        memory_mib: request.memory_mb,
        timeout: timeout(request.timeout)?,
        metadata: request.metadata.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default(),
        on_timeout,
        auto_resume,
        options: Options {
            network: request.network.unwrap_or_default(),
            internet: request.allow_internet_access,
            traffic_token: None,
            paused_retention: request.paused_retention_seconds,
            idempotency,
            parent: None,
        },
    };
    let began = Instant::now();
    let record = state.idempotency.create(state.node, create, further, call.phases.clone()).await?;
    state.shared.history.note_start(Timestamp::now(), began.elapsed());
    call.note_subject(&record.id);
    let notice = aenv_node::notice(&record).map(str::to_owned);
    let started = StartedSandbox::new(describe(&state.shared, &record), notice);
    Ok(WithHeader::new(CREATED_SANDBOX_HEADER, Some(record.id), Created(started)))
}

pub async fn connect(
    Own(state): Own<OnNode>,
    SandboxId(id): SandboxId,
    call: Call,
    Body(request): Body<wire::Connect>,
) -> Result<Ensured<wire::Sandbox>> {
    have_running(&state, &id, read_connect(request)?, call.phases).await
}

pub async fn resume(
    Own(state): Own<OnNode>,
    SandboxId(id): SandboxId,
    call: Call,
    Body(request): Body<wire::Connect>,
) -> Result<Ensured<wire::Sandbox>> {
    have_running(&state, &id, Connect { accept_running: false, ..read_connect(request)? }, call.phases).await
}

fn read_connect(request: wire::Connect) -> Result<Connect> {
    Ok(Connect {
        timeout: timeout(request.timeout)?,
        memory: request.memory.unwrap_or(true),
        cpus: request.cpu_count,
        memory_mib: request.memory_mb,
        on_timeout: request
            .auto_pause
            .map(|pause| if pause { OnTimeout::Pause { memory: true } } else { OnTimeout::Kill }),
        accept_running: true,
    })
}

async fn have_running(state: &OnNode, id: &str, connect: Connect, phases: Phases) -> Result<Ensured<wire::Sandbox>> {
    let (record, resumed) = state.node.connect(id, connect, phases).await?;
    Ok(Ensured { value: describe(&state.shared, &record), is_new: resumed })
}

pub async fn get(
    State(shared): State<Arc<Shared>>,
    call: Call,
    SandboxId(id): SandboxId,
) -> Result<Json<WithMounts<wire::SandboxInfo>>> {
    let record = call.confine(shared.catalog.clone()).sandbox(&id).await?;
    let mut described = describe_fully(&shared, record.ok_or_else(|| aenv_node::Error::no_sandbox(&id, None))?).await?;
    if !call.may_write() {
        let sandbox = &mut described.info.sandbox;
        (sandbox.envd_access_token, sandbox.traffic_access_token) = (None, None);
    }
    Ok(Json(described))
}

pub async fn delete(Own(node): Own<Node>, SandboxId(id): SandboxId) -> Result<NoContent> {
    node.delete(&id).await?;
    Ok(NoContent)
}

pub async fn set_timeout(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Body(request): Body<wire::SetTimeout>,
) -> Result<NoContent> {
    node.set_timeout(&id, timeout(Some(request.timeout))?).await?;
    Ok(NoContent)
}

pub async fn refresh(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Body(request): Body<wire::Refresh>,
) -> Result<NoContent> {
    node.refresh(&id, timeout(request.duration.or(Some(DEFAULT_REFRESH)))?).await?;
    Ok(NoContent)
}

pub async fn set_network(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Body(update): Body<NetworkUpdate>,
) -> Result<NoContent> {
    node.set_network(&id, update).await?;
    Ok(NoContent)
}

pub async fn set_retention(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Body(request): Body<wire::PausedRetention>,
) -> Result<NoContent> {
    node.set_retention(&id, request.paused_retention_seconds).await?;
    Ok(NoContent)
}

pub async fn pause(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    call: Call,
    Body(request): Body<wire::Pause>,
) -> Result<NoContent> {
    if request.require_healthy_guest == Some(true) {
        node.check_health(&id).await?;
    }
    node.pause(&id, request.memory.unwrap_or(true), call.phases).await?;
    Ok(NoContent)
}

pub async fn fork(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    call: Call,
    State(shared): State<Arc<Shared>>,
    Body(request): Body<wire::Fork>,
) -> Result<Created<Vec<wire::ForkResult>>> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORK_COUNT).contains(&count) {
        return Err(Error::invalid(format!("a fork cannot have {count} children; choose from 1 to {MAX_FORK_COUNT}")));
    }
    let children =
        node.fork(&id, count, call.kept, timeout(request.timeout)?, call.phases).await?.into_iter().map(|child| {
            match child {
                Ok(record) => wire::ForkResult { sandbox: Some(describe(&shared, &record)), error: None },
                Err(error) => wire::ForkResult { sandbox: None, error: Some(Error::from(error).into_body()) },
            }
        });
    Ok(Created(children.collect()))
}

pub async fn rollback(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    call: Call,
    State(shared): State<Arc<Shared>>,
    Body(request): Body<wire::Rollback>,
) -> Result<Json<wire::Sandbox>> {
    Ok(Json(describe(&shared, &node.rollback(&id, &request.snapshot_id, call.phases).await?)))
}

#[derive(Deserialize, JsonSchema)]
pub struct Restore {
    /// Seconds from now.
    timeout: Option<u64>,
}

pub async fn restore(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    call: Call,
    State(shared): State<Arc<Shared>>,
    Body(request): Body<Restore>,
) -> Result<Json<wire::Sandbox>> {
    Ok(Json(describe(&shared, &node.restore(&id, timeout(request.timeout)?, call.phases).await?)))
}

pub async fn list(
    State(shared): State<Arc<Shared>>,
    Own(catalog): Own<Catalog>,
    Query(query): Query<ListQuery>,
) -> Result<Listed> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    respond(&shared, &catalog, filter(query)?, after, limit).await
}

/// The first generation's list. Unless it is told otherwise, it has only running sandboxes, and all on one page.
pub async fn list_running(
    State(shared): State<Arc<Shared>>,
    Own(catalog): Own<Catalog>,
    Query(query): Query<ListQuery>,
) -> Result<Listed> {
    let (after, page_size) = paging(query.next_token.as_deref(), query.limit)?;
    let limit = if query.limit.is_some() { page_size } else { u32::MAX };
    let state = query.state.filter(|states| !states.is_empty()).or(Some("running".to_owned()));
    respond(&shared, &catalog, filter(ListQuery { state, ..query })?, after, limit).await
}

async fn respond(
    shared: &Shared,
    catalog: &Catalog,
    filter: SandboxFilter,
    after: Option<aenv_catalog::Cursor>,
    limit: u32,
) -> Result<Listed> {
    let is_first_page = after.is_none();
    let found = catalog.sandboxes(&filter, after, limit).await?;
    let running = match filter.state {
        Some(wire::State::Paused) => None,
        _ if is_first_page && found.next.is_none() => {
            Some(found.items.iter().filter(|record| record.is_active()).count())
        }
        _ => Some(catalog.count_sandboxes(&SandboxFilter { state: Some(wire::State::Running), ..filter }).await?),
    };
    let mut items =
        futures::future::try_join_all(found.items.into_iter().map(|record| describe_fully(shared, record))).await?;
    for WithMounts { info: item, .. } in &mut items {
        (item.sandbox.envd_access_token, item.sandbox.traffic_access_token, item.network) = (None, None, None);
    }
    Ok(WithHeader::new(TOTAL_RUNNING_HEADER, running, Page(items, found.next)))
}

fn filter(query: ListQuery) -> Result<SandboxFilter> {
    let states: Vec<_> =
        query.state.iter().flat_map(|states| states.split(',')).filter(|state| !state.is_empty()).collect();
    if let Some(state) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
        return Err(Error::invalid(format!("'{state}' is not a state; use running or paused")));
    }
    Ok(SandboxFilter {
        metadata: metadata_filter(query.metadata.as_deref()),
        state: match (states.contains(&"running"), states.contains(&"paused")) {
            (true, false) => Some(wire::State::Running),
            (false, true) => Some(wire::State::Paused),
            _ => None,
        },
        oldest_first: match query.order.as_deref() {
            None | Some("desc") => false,
            Some("asc") => true,
            Some(order) => return Err(Error::invalid(format!("'{order}' is not an order; use asc or desc"))),
        },
        id_prefix: query.prefix,
        template: query.template,
        started_after: query.started_after,
    })
}
