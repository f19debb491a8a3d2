//! How a delete or a deadline cuts short the operation that a sandbox is busy with.
//!
//! An operation is never dropped halfway, since it may be committing to the catalog or sealing a layer. Instead, each
//! of its waits that could be long says what it waits for, and fails once something more urgent has waited for a
//! moment. So an operation that makes progress ends normally, and one that is stuck takes its usual path for errors.

use std::time::Duration;

use tokio::sync::watch;

use crate::error::{Error, Result};

/// How long one wait may go on while something more urgent is due.
const GRACE: Duration = Duration::from_millis(if cfg!(test) { 10 } else { 2000 });

/// What is due to happen to the sandbox after the present operation, the least urgent first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    #[default]
    None,
    /// Its deadline has passed, and it is to be paused.
    Pause,
    /// Its deadline has passed, and it is to be ended.
    Timeout,
    Delete,
}

/// What an operation waits for, by what it costs to give that up.
#[derive(Debug, Clone, Copy)]
pub enum Wait {
    /// The agent, room on the node, or another process. Giving up loses nothing.
    Harmless,
    /// The hypervisor's answer to a quick request. Giving up loses the guest, since the late answer would be taken
    /// for that of the next request.
    Hypervisor,
    /// Work that takes as long as the guest is large. A pause that was asked for in time is not lost to the deadline.
    Transfer,
}

impl Wait {
    fn yields_to(self) -> Urgency {
        match self {
            Self::Harmless => Urgency::Pause,
            Self::Hypervisor => Urgency::Timeout,
            Self::Transfer => Urgency::Delete,
        }
    }
}

/// Shared by one sandbox's task and its guest. The default one, which a build's guest has, is never raised.
#[derive(Clone, Default)]
pub struct Interrupt(watch::Sender<Urgency>);

impl Interrupt {
    pub fn set(&self, urgency: Urgency) {
        self.0.send_replace(urgency);
    }

    pub fn urgency(&self) -> Urgency {
        *self.0.borrow()
    }

    /// Whether the sandbox is ended next, whatever the present operation leaves of it.
    pub fn is_ending(&self) -> bool {
        self.urgency() >= Urgency::Timeout
    }

    /// Waits for `work`, which must be safe to drop. The outer error is the interruption.
    pub async fn wait<T>(&self, wait: Wait, work: impl Future<Output = T>) -> Result<T> {
        let interrupted = async {
            let mut urgency = self.0.subscribe();
            let reached = urgency.wait_for(|urgency| *urgency >= wait.yields_to()).await.map(|urgency| *urgency);
            tokio::time::sleep(GRACE).await;
            reached
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            Ok(urgency) = interrupted => Err(Error::conflict(match urgency {
                Urgency::Delete => "it was cut short, since the sandbox is being deleted",
                _ => "it was cut short, since the sandbox has reached its timeout",
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::{task::yield_now, time::timeout};

    use super::*;

    #[tokio::test]
    async fn only_a_long_wait_yields_and_only_to_what_is_worth_its_cost() {
        let waits = [Wait::Harmless, Wait::Hypervisor, Wait::Transfer];
        for (urgency, yielding) in
            [(Urgency::None, 0), (Urgency::Pause, 1), (Urgency::Timeout, 2), (Urgency::Delete, 3)]
        {
            let interrupt = Interrupt::default();
            interrupt.set(urgency);
            for (index, wait) in waits.into_iter().enumerate() {
                assert!(interrupt.wait(wait, yield_now()).await.is_ok());
                let endless = interrupt.wait(wait, pending::<()>());
                if index < yielding {
                    assert!(endless.await.is_err());
                } else {
                    assert!(timeout(GRACE * 5, endless).await.is_err(), "{wait:?} yielded to {urgency:?}");
                }
            }
        }
    }
}
