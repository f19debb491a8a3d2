//! OpenTelemetry traces: a span for each request of the API, and one inside it for each of its phases.

use std::time::SystemTime;

use aenv_node::Phases;
use anyhow::Context as _;
use axum::{extract::Request, response::Response};
use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

pub struct Trace<'a> {
    tracer: &'a SdkTracer,
    context: Context,
    began: SystemTime,
}

impl Traces {
    /// Spans go out in batches, from a thread of their own, and are dropped if the collector falls behind.
    pub fn new(url: &str) -> anyhow::Result<Self> {
        let exporter = SpanExporter::builder().with_http().with_endpoint(url).build();
        let exporter = exporter.context("otlp_endpoint needs correcting")?;
        let resource = Resource::builder().with_service_name("aenv").build();
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
        Ok(Self { tracer: provider.tracer("aenv"), provider })
    }

    /// Continues the client's trace, and changes the request so that a node which is passed it continues this one.
    pub fn begin(&self, route: &str, request: &mut Request) -> Trace<'_> {
        let propagator = TraceContextPropagator::new();
        let began = SystemTime::now();
        let parent = propagator.extract(&HeaderExtractor(request.headers()));
        let path = KeyValue::new("url.path", request.uri().path().to_owned());
        let span = self.tracer.span_builder(route.to_owned()).with_kind(SpanKind::Server).with_start_time(began);
        let context = parent.with_span(span.with_attributes([path]).start_with_context(&self.tracer, &parent));
        propagator.inject_context(&context, &mut HeaderInjector(request.headers_mut()));
        Trace { tracer: &self.tracer, context, began }
    }

    /// Sends what is left.
    pub async fn close(&self) {
        let provider = self.provider.clone();
        let _ = tokio::task::spawn_blocking(move || provider.shutdown()).await;
    }
}

impl Trace<'_> {
    pub fn end(self, phases: &Phases, response: &Response) {
        let mut time = self.began;
        for (name, duration) in phases.ended() {
            let mut span =
                self.tracer.span_builder(name).with_start_time(time).start_with_context(self.tracer, &self.context);
            time += duration;
            span.end_with_timestamp(time);
        }
        let span = self.context.span();
        let status = response.status();
        span.set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
        if status.is_server_error() {
            span.set_status(Status::error(status.to_string()));
        }
        span.end();
    }
}
