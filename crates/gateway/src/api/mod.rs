//! The API. `routes` is the one table of routes, `router` makes each role's router of it, and `gate` is what a request
//! goes through before its handler. The other files are handlers, and what they share.

mod build_history;
mod builds;
mod call;
mod checkpoints;
mod compose;
mod console;
mod datasets;
mod extension;
mod gate;
mod health;
mod idempotency;
mod keys;
mod metrics;
mod node_history;
mod nodes;
mod observation;
mod openapi;
mod overview;
mod peers;
mod reply;
mod route;
mod router;
mod routes;
mod sandboxes;
mod secrets;
mod state;
mod storage;
mod teams;
mod templates;
mod unsupported;
mod volumes;

pub use self::router::{direct_router, gateway_router, node_router};
