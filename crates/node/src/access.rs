//! Reaching a sandbox, watching it, and changing its options.

use std::{sync::Arc, time::Duration};

use aenv_api::{
    agent::HEALTH_PATH,
    network::NetworkUpdate,
    observation::{LogEntry, Metric},
};
use aenv_catalog::{Sandbox as Record, State};
use jiff::Timestamp;

use crate::{Error, ErrorKind, Link, Node, Result, metrics::Meter, sandbox::log};

/// The longest that expiry goes without a look at the catalog, in case the clock was set or the last look failed.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// What traffic needs of a running sandbox.
#[derive(Clone)]
pub struct Entrance {
    pub link: Link,
    /// As it was when the entrance opened. Its tokens and its rules for ports never change.
    pub record: Arc<Record>,
    pub(crate) meter: Arc<Meter>,
}

impl Node {
    /// The way into a sandbox, or none if `admits` refuses its record. Waits for a change of state under way. A sandbox
    /// that resumes on traffic is woken, but only by traffic that it admits.
    pub async fn entrance(
        &self,
        id: &str,
        admits: impl FnOnce(&Record) -> bool + Send + 'static,
    ) -> Result<Option<Entrance>> {
        if let Some(entrance) = self.tasks.entrance(id) {
            return Ok(admits(&entrance.record).then_some(entrance));
        }
        let entrance = self.tasks.ask(id, |sandbox| {
            Box::pin(async { if admits(sandbox.record()) { sandbox.wake().await.map(Some) } else { Ok(None) } })
        });
        entrance.await
    }

    /// Like [`Self::entrance`], but gives none for a paused sandbox.
    async fn entrance_if_running(&self, id: &str) -> Result<Option<Entrance>> {
        match self.tasks.entrance(id) {
            None => self.tasks.ask(id, |sandbox| Box::pin(async { Ok(sandbox.entrance()) })).await,
            open => Ok(open),
        }
    }

    /// Fails if the sandbox runs and its agent does not answer.
    pub async fn check_health(&self, id: &str) -> Result<()> {
        let Some(Entrance { link, record, .. }) = self.entrance_if_running(id).await? else { return Ok(()) };
        if link.ask_agent(HEALTH_PATH, &record.access_token).await.is_some() || link.cut().is_cancelled() {
            return Ok(());
        }
        let message = format!("the agent of sandbox {id} does not answer; try again, or leave out requireHealthyGuest");
        Err(Error::new(ErrorKind::Unavailable, message).with_code("sandbox_guest_unresponsive"))
    }

    /// The samples since the sandbox last started or resumed, oldest first.
    pub async fn metrics(&self, id: &str) -> Result<Vec<Metric>> {
        let Some(entrance) = self.entrance_if_running(id).await? else { return Ok(Vec::new()) };
        Ok(entrance.meter.samples().await)
    }

    /// The log, oldest first, which can be read for as long as the cause of the sandbox's end.
    pub async fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        let record = self.catalog().sandbox(id).await?.ok_or_else(|| Error::no_sandbox(id, None))?;
        let console = match record.state {
            State::Running { .. } => self.tasks.ask(id, |sandbox| Box::pin(async { Ok(sandbox.console()) })).await.ok(),
            _ => None,
        };
        Ok(log::entries(&record, &console.unwrap_or_default()))
    }

    /// Replaces the egress policy of a running or a paused sandbox.
    pub async fn set_network(&self, id: &str, update: NetworkUpdate) -> Result<()> {
        self.tasks.ask(id, |sandbox| Box::pin(sandbox.set_network(update))).await
    }

    pub async fn set_retention(&self, id: &str, seconds: Option<u64>) -> Result<()> {
        self.tasks.ask(id, move |sandbox| Box::pin(sandbox.set_retention(seconds))).await
    }

    /// Moves a running sandbox's deadline to `duration` from now, unless it is later already.
    pub async fn refresh(&self, id: &str, duration: Duration) -> Result<()> {
        self.tasks.ask(id, move |sandbox| Box::pin(sandbox.extend(duration))).await
    }

    /// Ends paused sandboxes as their retention runs out, until the node closes.
    pub(crate) async fn expire_paused(self) {
        loop {
            let wait = self.expire_due().await.unwrap_or_else(|error| {
                tracing::warn!("cannot delete the paused sandboxes that have expired: {error}");
                EXPIRY_INTERVAL
            });
            let changed = tokio::time::timeout(wait, self.tasks.expiry_changed());
            if self.services.closing.run_until_cancelled(changed).await.is_none() {
                return;
            }
        }
    }

    /// Returns how long to wait for the next.
    async fn expire_due(&self) -> Result<Duration> {
        while !self.services.closing.is_cancelled()
            && let Some((id, time)) = self.catalog().next_to_expire().await?
        {
            if let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
                return Ok(left.min(EXPIRY_INTERVAL));
            }
            match self.tasks.ask(&id, |sandbox| Box::pin(sandbox.expire())).await {
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(EXPIRY_INTERVAL)
    }
}
