//! Typed clients of the API ([`Client`]) and of a sandbox's agent ([`Agent`]).

mod agent;
mod api;
mod build;
mod checkpoints;
mod compose;
mod datasets;
pub mod dockerfile;
mod endpoint;
mod error;
mod lines;
mod pull;
mod secrets;
mod storage;
mod teams;
mod tunnel;
mod volumes;

pub use agent::{Agent, Archive, Events, Output, Reservation, exit_code};
pub use api::Client;
pub use endpoint::is_loopback;
pub use error::{Error, Result};
pub use pull::PullEvents;
pub use storage::Saved;
