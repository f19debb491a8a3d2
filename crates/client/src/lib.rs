//! Typed clients of the API ([`Client`]) and of a sandbox's agent ([`Agent`]).

mod agent;
mod api;
mod build;
pub mod dockerfile;
mod endpoint;
mod error;
mod pull;

pub use agent::{Agent, Events, Output, exit_code};
pub use api::Client;
pub use endpoint::is_loopback;
pub use error::{Error, Result};
pub use pull::PullEvents;
