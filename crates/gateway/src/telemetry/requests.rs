//! Following one request from its arrival to the head of its reply.

use std::time::Instant;

use aenv_node::Phases;
use axum::{
    extract::{MatchedPath, Request},
    response::Response,
};
use http::{HeaderValue, Method, Uri};
use prometheus_client::registry::Registry;

use super::{
    metrics::Metrics,
    traces::{Trace, Traces},
};
use crate::auth::Caller;

pub struct Telemetry {
    metrics: Metrics,
    traces: Option<Traces>,
}

/// A request that is under way.
pub struct Observed<'a> {
    metrics: &'a Metrics,
    trace: Option<Trace<'a>>,
    route: String,
    uri: Uri,
    began: Instant,
}

impl Telemetry {
    pub fn new(otlp_endpoint: Option<&str>) -> anyhow::Result<Self> {
        Ok(Self { metrics: Metrics::default(), traces: otlp_endpoint.map(Traces::new).transpose()? })
    }

    pub fn begin(&self, request: &mut Request) -> Observed<'_> {
        let began = Instant::now();
        let route = route(request);
        let trace = self.traces.as_ref().map(|traces| traces.begin(&route, request));
        Observed { metrics: &self.metrics, trace, route, uri: request.uri().clone(), began }
    }

    /// The metrics of requests, to which a role adds its own.
    pub fn registry(&self) -> Registry {
        self.metrics.registry()
    }

    /// Sends the traces that are left.
    pub async fn close(&self) {
        if let Some(traces) = &self.traces {
            traces.close().await;
        }
    }
}

impl Observed<'_> {
    pub fn end(self, caller: &Caller, phases: &Phases, response: &mut Response) {
        if let Some(timing) = HeaderValue::try_from(phases.to_string()).ok().filter(|timing| !timing.is_empty()) {
            response.headers_mut().insert("server-timing", timing);
        }
        let time = self.began.elapsed();
        self.metrics.observe(&self.route, time, phases, response);
        tracing::debug!(path = self.uri.path(), status = response.status().as_u16(), %caller, ?time, "{}", self.route);
        if let Some(trace) = self.trace {
            trace.end(phases, response);
        }
    }
}

/// One of a few names, so that clients cannot make series.
fn route(request: &Request) -> String {
    let is_known = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE].contains(request.method());
    let pattern = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str);
    format!("{} {pattern}", if is_known { request.method().as_str() } else { "OTHER" })
}
