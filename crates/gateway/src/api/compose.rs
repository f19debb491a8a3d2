//! The routes of Compose projects, and of a sandbox's services.

use aenv_api::{
    compose::{ComposeBuild, ComposeEvent, ComposeSandbox},
    service::ServiceInfo,
};
use aenv_node::{CreateOptions, Node, Origin};
use axum::Json;
use http::HeaderMap;
use tokio::sync::mpsc;

use super::{
    call::{Call, Own},
    idempotency,
    reply::Events,
    sandboxes::{self, Started},
    state::OnNode,
    templates::describe_build,
};
use crate::{
    error::{Error, Result},
    extract::{Body, Path, SandboxId},
};

/// How many lines of a build's log may wait for a client, which misses further ones.
const MOST_QUEUED_LINES: usize = 4096;

pub async fn create(
    Own(state): Own<OnNode>,
    call: Call,
    headers: HeaderMap,
    Body(request): Body<ComposeSandbox>,
) -> Result<Started> {
    if request.sandbox.template_id.is_some() {
        return Err(Error::invalid("this route starts `compose`; leave out `templateID`, or use POST /v2/sandboxes"));
    }
    let idempotency = idempotency::read(&headers, &request)?;
    let mut further = CreateOptions::default();
    further.project = Some(request.project);
    sandboxes::start(state, Origin::Name(String::new()), further, idempotency, request.sandbox, &call).await
}

pub async fn build(
    Own(node): Own<Node>,
    call: Call,
    Body(request): Body<ComposeBuild>,
) -> Result<Events<ComposeEvent>> {
    call.note_subject(request.name.as_deref().unwrap_or_default());
    let (events, received) = mpsc::channel(MOST_QUEUED_LINES);
    tokio::spawn(async move {
        let made = async {
            let Some(build) = node.build_project(request, events.clone()).await? else { return Ok(None) };
            Result::Ok(Some(Box::new(describe_build(node.catalog(), build).await?)))
        };
        let last = match made.await {
            Ok(template) => ComposeEvent::Done { template },
            Err(error) => ComposeEvent::Failed { error: error.into_body() },
        };
        let _ = events.send(last).await;
    });
    Ok(Events(received))
}

pub async fn services(Own(node): Own<Node>, SandboxId(id): SandboxId) -> Result<Json<Vec<ServiceInfo>>> {
    Ok(Json(node.services(&id).await?))
}

pub async fn stop_service(
    Own(node): Own<Node>,
    Path((SandboxId(id), name)): Path<(SandboxId, String)>,
) -> Result<Json<ServiceInfo>> {
    Ok(Json(node.stop_service(&id, &name).await?))
}
