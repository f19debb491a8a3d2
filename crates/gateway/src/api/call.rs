//! What the gate has found out about a request, for its handler.

use aenv_node::Phases;
use aide::OperationInput;
use axum::extract::FromRequestParts;
use http::{StatusCode, request::Parts};

use crate::{
    auth::Caller,
    error::{Error, Result},
};

/// Every route is mounted behind the gate, so every handler can take this.
#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    pub phases: Phases,
    /// The most children of a fork that a gateway wants to stay with their parent.
    pub kept: Option<u32>,
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let call = parts.extensions.get().cloned();
        call.ok_or_else(|| Error::new(StatusCode::INTERNAL_SERVER_ERROR, "a route was mounted without its gate"))
    }
}

impl OperationInput for Call {}
