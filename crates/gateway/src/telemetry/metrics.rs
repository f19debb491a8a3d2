//! The metrics of requests.

use std::time::Duration;

use aenv_node::Phases;
use axum::response::Response;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::error::Code;

pub type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    requests: Family<Labels<1>, Histogram>,
    phases: Family<Labels<2>, Histogram>,
    failures: Family<Labels<3>, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        // From half a millisecond to a minute.
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0005, 2.0, 18));
        let (requests, phases) = (Family::new_with_constructor(histogram), Family::new_with_constructor(histogram));
        Self { requests, phases, failures: Family::default() }
    }
}

impl Metrics {
    pub fn observe(&self, route: &str, time: Duration, phases: &Phases, response: &Response) {
        let route = || ("route", route.to_owned());
        self.requests.get_or_create(&[route()]).observe(time.as_secs_f64());
        for (phase, time) in phases.ended() {
            self.phases.get_or_create(&[route(), ("phase", phase.to_owned())]).observe(time.as_secs_f64());
        }
        if response.status().as_u16() >= 400 {
            let cause = response.extensions().get::<Code>().map_or("", |code| code.0).to_owned();
            self.failures
                .get_or_create(&[route(), ("status", response.status().as_str().to_owned()), ("cause", cause)])
                .inc();
        }
    }

    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("aenv");
        registry.register("request_seconds", "Time to answer a request of the API", self.requests.clone());
        registry.register("phase_seconds", "Time in each phase of a request", self.phases.clone());
        registry.register("request_failures", "Requests of the API that failed", self.failures.clone());
        registry
    }
}
