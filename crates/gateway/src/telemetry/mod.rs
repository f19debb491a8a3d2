//! The record of each request of the API: metrics, a trace, a line in the log, and the `Server-Timing` header.

mod metrics;
mod requests;
mod traces;

pub use self::{metrics::Labels, requests::Telemetry};
