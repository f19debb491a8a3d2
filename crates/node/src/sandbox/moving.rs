//! A sandbox's passage between nodes. It is let go by one and claimed by another, so no two ever have it.

use std::time::Duration;

use aenv_api::{observation::Ending, storage::Storage};
use aenv_catalog::{OnTimeout, Sandbox as Record, State};
use jiff::Timestamp;

use super::Sandbox;
use crate::{Error, ErrorKind, Phases, Result, run::Supply};

/// How long a sandbox waits, paused, for its upload before it goes on where it was.
const UPLOAD_WITHIN: Duration = Duration::from_secs(300);

impl Sandbox {
    pub fn is_ours(&self) -> bool {
        self.record.node.as_deref() == Some(self.services.catalog.node())
    }

    /// Fails if another node has the sandbox.
    pub async fn claim(&mut self) -> Result<()> {
        // A request that waited while the sandbox left must follow it, and not fetch it back.
        if !self.is_ours() && self.record.is_moving && self.services.tenure.is_draining() {
            return Err(Error::moved(&self.record.id));
        }
        // Nothing is written about one that is over for good.
        if !self.is_ours() && self.record.state.snapshot().is_some() {
            let claimed = self.services.catalog.claim(&self.record.id).await?;
            self.record = claimed.ok_or_else(|| Error::moved(&self.record.id))?;
        }
        Ok(())
    }

    /// Lets any node claim the sandbox, unless it runs. Says whether any may.
    pub async fn let_go(&mut self) -> Result<bool> {
        if self.is_ours() && !self.is_running() {
            self.change(Record { node: None, ..self.record.clone() }, None).await?;
        }
        Ok(!self.is_running())
    }

    /// Requests go to a sandbox's node, so one that cannot restore its memory must not keep it.
    pub async fn let_go_if_unfit(&mut self) -> Result<()> {
        let catalog = &self.services.catalog;
        let Some(id) = self.record.state.snapshot().filter(|_| catalog.is_shared() && !self.is_running()) else {
            return Ok(());
        };
        let memory = catalog.snapshot(id).await?.and_then(|snapshot| snapshot.manifest.memory);
        if memory.is_some_and(|memory| self.services.hypervisor.obstacle(&memory.host).is_some()) {
            self.let_go().await?;
        }
        Ok(())
    }

    /// Leaves a running sandbox in the store, for another node to start. After a failure it goes on here.
    pub async fn depart(&mut self) -> Result<()> {
        if self.is_running() {
            self.suspend(true, true, Phases::start()).await?;
        }
        let Some(snapshot) = self.record.state.snapshot().filter(|_| self.record.is_moving && self.is_ours()) else {
            return Ok(());
        };
        let departure = async {
            let status = self.services.storage(snapshot, UPLOAD_WITHIN).await?;
            if status.storage == Storage::Local {
                let cause = status.error.unwrap_or_else(|| "its upload did not end in time".to_owned());
                return Err(Error::new(ErrorKind::Unavailable, cause));
            }
            self.let_go().await.map(drop)
        };
        let result = departure.await;
        if result.is_err() && !self.services.closing.is_cancelled() {
            self.arrive().await?;
        }
        result
    }

    /// Starts a sandbox that is moving, with the deadline that it had.
    pub async fn arrive(&mut self) -> Result<()> {
        if !self.record.is_moving {
            return Ok(());
        }
        if self.record.end_at <= Timestamp::now() {
            return match self.record.on_timeout {
                OnTimeout::Kill => self.end(Ending::Timeout, "it reached its timeout".to_owned()).await,
                OnTimeout::Pause { .. } => self.change(Record { is_moving: false, ..self.record.clone() }, None).await,
            };
        }
        let Some(snapshot) = self.paused_as().await? else { return Ok(()) };
        let ticket = self.services.admit().await?;
        self.enter(self.record.clone(), snapshot, Supply::Fresh, None, &Phases::start()).await?;
        ticket.spend();
        Ok(())
    }

    /// Brings a running guest and the catalog into agreement, after a time in which they could not be kept so.
    pub async fn reconcile(&mut self) -> Result<()> {
        if !self.is_running() {
            return Ok(());
        }
        let recorded = self.services.catalog.sandbox(&self.record.id).await?;
        let is_ours = |it: &Record| (&it.node, it.generation) == (&self.record.node, self.record.generation);
        match recorded {
            Some(Record { state: State::Running { .. }, .. }) if recorded.as_ref().is_some_and(is_ours) => Ok(()),
            // A pause was committed although its reply was lost, and the client was told that the sandbox runs on.
            Some(ref paused @ Record { state: State::Paused { snapshot }, .. }) if is_ours(paused) => {
                let mut record = self.record.clone();
                if let State::Running { origin, .. } = &mut record.state {
                    *origin = snapshot;
                }
                self.change(record, None).await
            }
            _ => {
                tracing::warn!("ending its guest, since the sandbox is no longer this node's");
                self.open_link.send_replace(None);
                self.run = None;
                self.record = recorded.unwrap_or(Record { node: None, ..self.record.clone() });
                Ok(())
            }
        }
    }
}
