//! Reaching a sandbox, watching it, and changing its options.

use std::{sync::Arc, time::Duration};

use aenv_api::{
    agent::HEALTH_PATH,
    network::NetworkUpdate,
    observation::{LogEntry, Metric},
};
use aenv_catalog::{Sandbox as Record, State};
use jiff::Timestamp;

use crate::{
    Error, ErrorKind, Link, Node, Result, density::Ticket, metrics::Meter, restraint::Restraint, sandbox::log,
};

/// The longest that expiry goes without a look at the catalog, in case the clock was set or the last look failed.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// What traffic needs of a running sandbox.
#[derive(Clone)]
pub struct Entrance {
    pub link: Link,
    /// As it was when the entrance opened. Its tokens and its rules for ports never change.
    pub record: Arc<Record>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) restraint: Arc<Restraint>,
}

impl Entrance {
    /// Whether the node has stopped the guest's CPUs for the moment.
    pub fn is_parked(&self) -> bool {
        self.restraint.is_parked()
    }
}

impl Node {
    /// The way into a sandbox, or none if `admits` refuses its record. Waits for a change of state under way. A sandbox
    /// that resumes on traffic is woken, but only by traffic that it admits.
    pub async fn entrance(
        &self,
        id: &str,
        admits: impl Fn(&Record) -> bool + Send + Sync + 'static,
    ) -> Result<Option<Entrance>> {
        if let Some(entrance) = self.tasks.entrance(id) {
            return Ok(admits(&entrance.record).then_some(entrance));
        }
        let ticket = self.admit_if_paused(id, |record| record.auto_resume && admits(record)).await?;
        let entrance = self.tasks.ask(id, |sandbox| {
            Box::pin(async move {
                if !admits(sandbox.record()) {
                    return Ok(None);
                }
                let (was_running, entrance) = (sandbox.is_running(), sandbox.wake().await?);
                ticket.filter(|_| !was_running).into_iter().for_each(Ticket::spend);
                Ok(Some(entrance))
            })
        });
        entrance.await
    }

    /// Waits for room to resume a sandbox. That is done outside its queue, so that it can be deleted meanwhile.
    pub(crate) async fn admit_if_paused(&self, id: &str, resumes: impl Fn(&Record) -> bool) -> Result<Option<Ticket>> {
        if self.tasks.entrance(id).is_some() {
            return Ok(None);
        }
        if let Some(ticket) = self.services.admission.try_admit() {
            return Ok(Some(ticket));
        }
        match self.catalog().sandbox(id).await? {
            Some(record) if record.is_paused() && resumes(&record) => self.services.admit().await.map(Some),
            _ => Ok(None),
        }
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
        let entrance = self.entrance_if_running(id).await?.filter(|entrance| !entrance.is_parked());
        let Some(Entrance { link, record, .. }) = entrance else { return Ok(()) };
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
                Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Misdirected) => return Err(error),
                _ => {}
            }
        }
        Ok(EXPIRY_INTERVAL)
    }
}
