//! Requests that are for a port of a sandbox, and not for the API. They need no API key.

mod commands;
mod cut;
mod proxy;
mod target;
pub mod tls;

pub use self::{
    cut::for_traffic,
    proxy::{intercept, join, remove_hop_headers, tunnel},
    target::Target,
    tls::Tls,
};
