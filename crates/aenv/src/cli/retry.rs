//! Repeating calls to a sandbox that is out of reach, because it is paused or the server or the network is away.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use aenv_api::sandbox::State;
use aenv_client::{Agent, Client, Error};
use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use tokio::time::sleep;

use crate::output::note;

/// Enough for a server's restart.
pub const DEFAULT_WAIT_SECONDS: u64 = 60;
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Decides when a call to one sandbox is made again, and when to give up.
#[derive(Clone, Copy)]
pub struct Retry<'a> {
    client: &'a Client,
    pub sandbox_id: &'a str,
    /// How long the sandbox may stay out of reach.
    pub limit: Duration,
}

/// What was seen while waiting to repeat a call.
#[derive(Clone, Copy, PartialEq)]
enum Outage {
    Pause,
    ServerAway,
    Unexplained,
}

impl<'a> Retry<'a> {
    pub fn new(client: &'a Client, sandbox_id: &'a str, seconds: u64) -> Self {
        Self { client, sandbox_id, limit: Duration::from_secs(seconds) }
    }

    /// Makes a call that is safe to repeat, until it is answered.
    pub async fn repeat<T>(&self, mut call: impl AsyncFnMut() -> aenv_client::Result<T>) -> Result<T> {
        let mut failing_since = None;
        loop {
            match call().await {
                Ok(answer) => return Ok(answer),
                Err(error) => self.await_next_attempt(error, *failing_since.get_or_insert_with(Instant::now)).await?,
            }
        }
    }

    /// Waits out the pause or the restart of the server that cut off a transfer, and says whether there was one.
    ///
    /// `started_at` is when the sandbox last started before the transfer, which reveals a pause that is over already.
    pub async fn await_interruption(&self, agent: &Agent, started_at: Timestamp) -> Result<bool> {
        let failing_since = Instant::now();
        let mut was_interrupted = false;
        loop {
            was_interrupted |= self.await_unpaused(failing_since).await? != Outage::Unexplained;
            // The server holds this request while a pause is under way, and then fails it.
            match agent.health().await {
                Ok(()) => return Ok(was_interrupted || self.started_at().await? != started_at),
                Err(error) if !error.is_transient() || self.is_late(failing_since) => return Err(error.into()),
                // A cluster's gateway answers for a sandbox whose node is restarting, so only this call shows that.
                Err(_) => was_interrupted = true,
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// When the sandbox was last started or resumed.
    pub async fn started_at(&self) -> Result<Timestamp> {
        Ok(self.repeat(async || self.client.get(self.sandbox_id).await).await?.started_at)
    }

    /// Waits until a call that failed with `error` is worth repeating, or fails if it is not.
    pub async fn await_next_attempt(&self, error: Error, failing_since: Instant) -> Result<()> {
        if !error.is_transient() {
            return Err(error.into());
        }
        let was_late = self.is_late(failing_since);
        self.await_unpaused(failing_since).await?;
        if was_late {
            return Err(error.into());
        }
        sleep(RETRY_DELAY).await;
        Ok(())
    }

    /// Asks only the server, since a call to the agent might undo the pause by waking the sandbox.
    async fn await_unpaused(&self, failing_since: Instant) -> Result<Outage> {
        let id = self.sandbox_id;
        let mut outage = Outage::Unexplained;
        loop {
            match self.client.get(id).await {
                Ok(info) if info.state == State::Paused => {
                    let news = format!("sandbox {id} was paused; `aenv resume {id}` continues it");
                    ensure!(!self.is_late(failing_since), news);
                    if outage != Outage::Pause && io::stderr().is_terminal() {
                        note(&format!("\r\nWaiting: {news}\r"));
                    }
                    outage = Outage::Pause;
                }
                Ok(_) => return Ok(outage),
                Err(error) if error.status() == Some(404) => bail!("sandbox {id} has ended: {error}"),
                Err(_) => return Ok(Outage::ServerAway),
            }
            sleep(RETRY_DELAY).await;
        }
    }

    fn is_late(&self, failing_since: Instant) -> bool {
        failing_since.elapsed() >= self.limit
    }

    /// Waits, without a limit, until a call that failed on its way is worth repeating.
    pub async fn await_running(&self) {
        loop {
            sleep(RETRY_DELAY).await;
            if self.client.get(self.sandbox_id).await.is_ok_and(|info| info.state == State::Running) {
                return;
            }
        }
    }
}
