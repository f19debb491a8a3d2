//! The HTTP API and the proxy to sandboxes, on one listener.
//!
//! A single server and a cluster's node answer with the same handlers. A cluster's gateway answers what needs no node,
//! and passes other requests on. Each module imports only those below it in this list.
//!
//! - `server` puts a role together, and `listener` accepts its connections.
//! - `api` has the table of routes, and their handlers.
//! - `cluster` finds the node for a request, and forwards it.
//! - `traffic` passes requests into sandboxes.
//! - `shared` is the state that every role has.
//! - `telemetry` records requests, and `history` a node's last hour.
//! - `auth` finds out who is calling, from an API key or from a gateway's header. `audit` records what they change.
//! - `extract`, `fields`, `timeouts` and `error` read requests, and refuse them.

mod api;
mod audit;
mod auth;
mod cluster;
mod error;
mod extract;
mod fields;
mod history;
mod listener;
mod server;
mod shared;
mod telemetry;
#[cfg(test)]
mod tests;
mod timeouts;
mod traffic;

pub use crate::{
    auth::Credentials,
    server::{Config, Role, Tuning, serve, serve_tuned},
    traffic::Tls,
};
