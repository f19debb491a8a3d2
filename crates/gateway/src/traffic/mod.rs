//! Requests that are for a port of a sandbox, and not for the API. They need no API key.

mod proxy;
mod target;
pub mod tls;

pub use self::{
    proxy::{for_traffic, intercept, join, remove_hop_headers, tunnel},
    target::Target,
    tls::Tls,
};
