//! What a client may choose for a sandbox beyond its template: its network, and how long it is kept while paused.

use aenv_api::link::AGENT_PORT;
use aenv_catalog::Options;
use aenv_net::Policy;
use http::uri::Authority;

use crate::error::{Error, Result};

/// A hundred years.
const LONGEST_RETENTION: u64 = 36_525 * 24 * 3600;

pub fn policy(options: &Options) -> Result<Policy> {
    Policy::new(&options.network.egress, options.internet).map_err(|error| Error::invalid(error.to_string()))
}

/// Refuses options that could not be honoured.
pub fn check(options: &Options) -> Result<()> {
    policy(options)?;
    if options.paused_retention.is_some_and(|seconds| !(1..=LONGEST_RETENTION).contains(&seconds)) {
        let advice = format!("pausedRetentionSeconds must be from 1 to {LONGEST_RETENTION}, or null for no limit");
        return Err(Error::invalid(advice));
    }
    if options.network.https_ports.iter().flatten().any(|port| matches!(*port, 0 | AGENT_PORT)) {
        return Err(Error::invalid(format!("httpsPorts cannot have 0 or the agent's port, {AGENT_PORT}")));
    }
    match options.masked_host(u16::MAX) {
        Some(host) if host.contains(['@', '$']) || host.parse::<Authority>().is_err() => {
            Err(Error::invalid("maskRequestHost must be a host with an optional port, such as localhost:${PORT}"))
        }
        _ => Ok(()),
    }
}

/// The options of a new sandbox, with a token of its own if its ports are private.
pub fn issue(options: &Options) -> Options {
    let is_private = options.network.allow_public_traffic == Some(false);
    Options { traffic_token: is_private.then(aenv_api::id::access_token), ..options.clone() }
}
