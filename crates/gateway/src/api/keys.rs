//! The routes that list, make and revoke API keys.

use std::sync::Arc;

use aenv_api::key::{CreatedKey, Key, NewKey};
use aenv_catalog::Catalog;
use axum::{Json, extract::State, response::NoContent};

use super::{call::Call, reply::Created};
use crate::{
    error::Result,
    extract::{Body, Path},
    shared::Shared,
};

pub async fn list(State(catalog): State<Catalog>) -> Result<Json<Vec<Key>>> {
    Ok(Json(catalog.keys().await?.into_iter().map(|(key, _)| key).collect()))
}

pub async fn create(
    State(shared): State<Arc<Shared>>,
    call: Call,
    Body(request): Body<NewKey>,
) -> Result<Created<CreatedKey>> {
    let created = shared.keys.create(request.name.unwrap_or_default()).await?;
    tracing::info!(key = created.details.id, caller = %call.caller, "made an API key");
    Ok(Created(created))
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
