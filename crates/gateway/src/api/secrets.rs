//! The routes of secrets. Nodes answer them, since only nodes have the key.

use aenv_api::secret::{NewSecret, Secret, SecretUpdate, check_metadata, check_value, checked_name};
use aenv_catalog::{MOST_SECRETS, SecretCreation, SecretDraft, StoredSecret};
use aenv_node::{Node, require_rollout};
use axum::{Json, response::NoContent};
use http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    call::{Call, Own},
    idempotency,
    reply::{Created, Page},
};
use crate::{
    error::{Error, Result},
    extract::{Body, Path, Query, paging},
};

const LONGEST_PAGE: u32 = 100;

fn not_found(id: &str) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("secret '{id:.130}' was not found; see `aenv secret list`"))
        .with_code("secret_not_found")
}

/// A random placeholder is itself a credential.
async fn describe(node: &Node, stored: StoredSecret, with_placeholder: bool) -> Result<Secret> {
    if !with_placeholder {
        return Ok(stored.secret);
    }
    // Without its key a secret can still be found and deleted.
    let vault = if stored.secret.randomized_placeholder { node.vault().await.ok() } else { None };
    let placeholder = stored.placeholder(&node.team(), vault.as_ref()).ok().flatten();
    let mut secret = stored.secret;
    secret.placeholder = placeholder;
    Ok(secret)
}

pub async fn create(
    Own(node): Own<Node>,
    call: Call,
    headers: HeaderMap,
    Body(mut request): Body<NewSecret>,
) -> Result<Created<Secret>> {
    // The digest of the request is stored, and would let someone test guesses at the value.
    let value = std::mem::take(&mut request.value);
    let idempotency = idempotency::read(&headers, &request)?;
    let name = checked_name(&request.name).map_err(Error::invalid)?;
    let metadata = request.metadata.unwrap_or_default();
    check_value(&value).and(check_metadata(&metadata)).map_err(Error::invalid)?;
    call.note_subject(&name);

    let vault = node.vault().await?;
    require_rollout(node.catalog()).await?;
    let draft = SecretDraft {
        name: &name,
        value: &value,
        metadata: &metadata,
        has_random_placeholder: request.randomized_placeholder.unwrap_or(false),
        idempotency: idempotency.as_ref(),
    };
    let conflict = |message| Error::new(StatusCode::CONFLICT, message);
    match node.catalog().put_secret(&vault, &draft).await? {
        SecretCreation::Made(stored) => describe(&node, *stored, true).await.map(Created),
        SecretCreation::KeyTaken => Err(idempotency::mismatch()),
        SecretCreation::NameTaken => {
            Err(conflict(format!("secret '{name}' exists; choose another name, or use `aenv secret update {name}`")))
        }
        _ => Err(conflict(format!("the team has {MOST_SECRETS} secrets already; delete some"))
            .with_code("secret_limit_reached")),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretsQuery {
    limit: Option<u32>,
    next_token: Option<String>,
}

pub async fn list(Own(node): Own<Node>, call: Call, Query(query): Query<SecretsQuery>) -> Result<Page<Secret>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let found = node.catalog().secrets(after, limit.min(LONGEST_PAGE)).await?;
    let mut secrets = Vec::new();
    for stored in found.items {
        secrets.push(describe(&node, stored, call.may_write()).await?);
    }
    Ok(Page(secrets, found.next))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretQuery {
    /// By default, true unless the key is read-only.
    include_placeholder: Option<bool>,
}

pub async fn get(
    Own(node): Own<Node>,
    call: Call,
    Path(id): Path<String>,
    Query(query): Query<SecretQuery>,
) -> Result<Json<Secret>> {
    let with_placeholder = query.include_placeholder.unwrap_or(call.may_write());
    if with_placeholder && !call.may_write() {
        let message = "a read-only key cannot have a secret's placeholder; leave out `includePlaceholder`";
        return Err(Error::new(StatusCode::FORBIDDEN, message).with_code("forbidden"));
    }
    let stored = node.catalog().find_secret(&id).await?.ok_or_else(|| not_found(&id))?;
    describe(&node, stored, with_placeholder).await.map(Json)
}

pub async fn update(
    Own(node): Own<Node>,
    Path(id): Path<String>,
    Body(request): Body<SecretUpdate>,
) -> Result<Json<Secret>> {
    check_value(&request.value)
        .and(request.metadata.as_ref().map_or(Ok(()), check_metadata))
        .map_err(Error::invalid)?;
    let vault = node.vault().await?;
    let updated = node.catalog().update_secret(&vault, &id, &request.value, request.metadata.as_ref()).await?;
    updated.map(Json).ok_or_else(|| not_found(&id))
}

pub async fn delete(Own(node): Own<Node>, Path(id): Path<String>) -> Result<NoContent> {
    if node.catalog().delete_secret(&id).await? { Ok(NoContent) } else { Err(not_found(&id)) }
}
