//! The routes that list, make and revoke API keys.

use std::sync::Arc;

use aenv_api::{
    key::{CreatedKey, Key, NewKey, WithRights},
    team::Role,
};
use aenv_catalog::{Catalog, KnownKey};
use axum::{Json, extract::State, response::NoContent};

use super::{call::Call, reply::Created};
use crate::{
    error::Result,
    extract::{Body, Path},
    shared::Shared,
};

pub async fn list(State(catalog): State<Catalog>, call: Call) -> Result<Json<Vec<WithRights<Key>>>> {
    let describe = |KnownKey { key, team, role, .. }| WithRights::new(key, Some(team), Some(role));
    Ok(Json(call.overview(catalog).known_keys().await?.into_iter().map(describe).collect()))
}

pub async fn create(
    State(shared): State<Arc<Shared>>,
    call: Call,
    Body(request): Body<WithRights<NewKey>>,
) -> Result<Created<WithRights<CreatedKey>>> {
    let names_team = request.team.is_some() || call.names_team;
    let role = request.role.unwrap_or(if names_team { Role::Member } else { Role::of_earlier_keys() });
    let team = request.team.or(call.caller.team().cloned()).unwrap_or_default();
    if role != Role::Admin {
        aenv_node::require_rollout(&shared.catalog).await?;
    }
    let created = shared.keys.create(request.key.name.unwrap_or_default(), &team, role).await?;
    tracing::info!(key = created.details.id, caller = %call.caller, "made an API key");
    call.note_subject(&created.details.id);
    Ok(Created(WithRights::new(created, Some(team), Some(role))))
}

pub async fn revoke(State(shared): State<Arc<Shared>>, call: Call, Path(id): Path<String>) -> Result<NoContent> {
    // A client that hangs up must not leave a key revoked in the catalog and working here.
    let whole = tokio::spawn(async move {
        shared.keys.revoke(&id).await?;
        tracing::info!(key = id, caller = %call.caller, "revoked an API key");
        Ok(NoContent)
    });
    whole.await?
}
