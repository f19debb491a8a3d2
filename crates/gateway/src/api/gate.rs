//! What every request of the API goes through before its handler, in every role.

use std::{sync::Arc, time::Duration};

use aenv_node::Phases;
use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, request::Parts};

use super::{call::Call, route::Reads};
use crate::{
    auth::{Caller, PeerHeader, Permission},
    error::{Error, Result, SHOULD_RETRY},
    extract,
    shared::Shared,
    timeouts::fail_if_stalled,
};

/// The terms of one route.
pub struct Gate {
    pub shared: Arc<Shared>,
    pub permission: Permission,
    pub reads: Reads,
    pub makes_sandboxes: bool,
    /// How long the next piece of a body may take.
    pub body_timeout: Duration,
}

pub async fn pass(State(gate): State<Arc<Gate>>, mut request: Request, next: Next) -> Response {
    // Health checks and the console's files would drown the requests that matter.
    let observed = (!gate.permission.is_keyless()).then(|| gate.shared.telemetry.begin(&mut request));
    let kept = request.extensions().get::<PeerHeader>().and_then(|header| header.kept);
    let mut call = Call { caller: Caller::Anonymous, phases: Phases::start(), kept };
    let mut response = match gate.admit(request, &mut call).await {
        Ok(request) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    // Only a 503 promises that no sandbox was started. After another of the server's errors, a retry could make a second.
    let status = response.status();
    if gate.makes_sandboxes && status.is_server_error() && status != StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    if let Some(observed) = observed {
        observed.end(&call.caller, &call.phases, &mut response);
    }
    response
}

impl Gate {
    /// Fills in the caller, even of a request that is then refused.
    async fn admit(&self, request: Request, call: &mut Call) -> Result<Request> {
        let (mut head, body) = request.into_parts();
        call.caller = self.identify(&head).await?;
        if !self.permission.allows(&call.caller) {
            return Err(Error::new(StatusCode::FORBIDDEN, format!("{} may not use this route", call.caller)));
        }
        if !self.reads.query {
            extract::refuse_query(&head.uri)?;
        }
        let mut body = fail_if_stalled(body, self.body_timeout);
        if !self.reads.body {
            extract::refuse_body(std::mem::replace(&mut body, Body::empty())).await?;
        }
        head.extensions.insert(call.clone());
        Ok(Request::from_parts(head, body))
    }

    async fn identify(&self, head: &Parts) -> Result<Caller> {
        if let Some(header) = head.extensions.get::<PeerHeader>() {
            return Ok(header.caller.clone());
        }
        if self.permission.is_keyless() {
            return Ok(Caller::Anonymous);
        }
        // A node is seldom shown a key, so it does not follow their changes in the background.
        if self.shared.is_cluster_node {
            self.shared.keys.refresh().await;
        }
        self.shared.keys.check(&head.headers).await
    }
}
