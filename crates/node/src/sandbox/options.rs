//! What a client may choose for a sandbox beyond its template: its network, and how long it is kept while paused.

use aenv_api::{link::AGENT_PORT, network::NetworkUpdate, observation::Ending};
use aenv_catalog::{Options, Sandbox as Record};
use aenv_net::Policy;
use http::uri::Authority;
use jiff::Timestamp;

use super::Sandbox;
use crate::{Error, Result};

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

impl Sandbox {
    /// Replaces the egress policy, or changes nothing.
    pub async fn set_network(&mut self, update: NetworkUpdate) -> Result<()> {
        let (previous, mut record) = (self.record.clone(), self.record.clone());
        (record.options.network.egress, record.options.internet) = (update.egress, update.allow_internet_access);
        let policy = policy(&record.options)?;
        record.note("its network policy was replaced");
        // The record goes first, since it is what the next server would enforce.
        self.change(record, None).await?;
        let Some(run) = &mut self.run else { return Ok(()) };
        let result = async { run.machine.slot()?.change_policy(policy).await }.await;
        if result.is_err() {
            self.change(previous, None).await?;
        }
        Ok(result?)
    }

    pub async fn set_retention(&mut self, seconds: Option<u64>) -> Result<()> {
        let options = Options { paused_retention: seconds, ..self.record.options.clone() };
        check(&options)?;
        self.change(Record { options, ..self.record.clone() }, None).await
    }

    /// Ends the sandbox if it is still paused and past its retention.
    pub async fn expire(&mut self) -> Result<()> {
        if self.record.expires_at().is_none_or(|time| time > Timestamp::now()) {
            return Ok(());
        }
        self.end(Ending::Expired, "it stayed paused for longer than its retention".to_owned()).await
    }
}
