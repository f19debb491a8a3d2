//! What every request of the API goes through: the check of its key, and the record of where its time went.

use std::{sync::Arc, time::Instant};

use aenv_node::Phases;
use axum::{
    extract::{MatchedPath, Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method};

use crate::{Gateway, peer::Errand};

pub async fn admit(State(gateway): State<Arc<Gateway>>, mut request: Request, next: Next) -> Response {
    let (began, route) = (Instant::now(), route(&request));
    let (trace, phases) = (gateway.traces.as_ref().map(|traces| traces.begin(&route, &mut request)), Phases::start());
    // A gateway has checked the key of a request that has an errand.
    let checked = match request.extensions().get::<Errand>() {
        Some(_) => Ok(()),
        None => gateway.keys.check(request.headers()).await,
    };
    request.extensions_mut().insert(phases.clone());
    request.extensions_mut().insert(gateway.clone());
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    if let Some(timing) = HeaderValue::try_from(phases.to_string()).ok().filter(|timing| !timing.is_empty()) {
        response.headers_mut().insert("server-timing", timing);
    }
    gateway.metrics.observe(&route, began.elapsed(), &phases, &response);
    if let Some(trace) = trace {
        trace.end(&phases, &response);
    }
    response
}

/// One of a few names, so that clients cannot make series.
fn route(request: &Request) -> String {
    let is_known = [Method::GET, Method::POST, Method::PUT, Method::DELETE].contains(request.method());
    let pattern = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str);
    format!("{} {pattern}", if is_known { request.method().as_str() } else { "OTHER" })
}
