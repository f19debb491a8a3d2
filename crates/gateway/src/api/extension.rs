//! A sandbox's `customExtensionParams`, which the operator's lifecycle hooks are given.

use aenv_api::sandbox::NewSandbox;
use aenv_catalog::{Catalog, State};
use aenv_node::{ExtensionParams, Node};
use axum::Json;
use serde_json::Value;

use super::call::Own;
use crate::{
    error::{Error, Result},
    extract::{Body, SandboxId},
};

pub fn requested(request: &NewSandbox) -> Result<ExtensionParams> {
    match request.other.get("customExtensionParams") {
        None | Some(Value::Null) => Ok(ExtensionParams::new()),
        Some(Value::Object(params)) => Ok(params.clone()),
        Some(_) => Err(Error::invalid("customExtensionParams must be a JSON object")),
    }
}

pub async fn get(Own(catalog): Own<Catalog>, SandboxId(id): SandboxId) -> Result<Json<ExtensionParams>> {
    let record = catalog.sandbox(&id).await?.ok_or_else(|| aenv_node::Error::no_sandbox(&id, None))?;
    if matches!(record.state, State::Ended { .. }) {
        return Err(aenv_node::Error::ended(&record).into());
    }
    Ok(Json(aenv_node::extension_params(&record)?))
}

pub async fn patch(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Body(patch): Body<ExtensionParams>,
) -> Result<Json<ExtensionParams>> {
    Ok(Json(node.patch_extension_params(&id, patch).await?))
}
