//! The attempt to reach one guest that an earlier server left. It is a task of its own, so that a hypervisor which does
//! not answer holds up neither the server nor a delete of its sandbox.

use aenv_api::observation::Ending;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    background::Background,
    error::{Error, Result},
    interrupt::Interrupt,
    run::{Adopted, Death, Orphan},
};

/// Dropping it kills the guest.
pub struct Adoption(AbortOnDropHandle<Found>);

pub enum Found {
    Guest(Adopted),
    Lost(Death),
    /// The node closed first, and the guest runs on for the next server.
    LeftRunning,
}

impl Adoption {
    pub fn start(mut orphan: Orphan, interrupt: Interrupt, background: &Background) -> Self {
        let closing = background.clone();
        let adopt = async move {
            let Ok(reached) = closing.unless_closing(orphan.reach()).await else {
                orphan.abandon();
                return Found::LeftRunning;
            };
            found(reached.and_then(|reached| orphan.adopt(reached, &interrupt)))
        };
        Self(AbortOnDropHandle::new(background.spawn(adopt.in_current_span())))
    }

    /// May be dropped and called again until it has returned.
    pub async fn outcome(&mut self) -> Found {
        (&mut self.0).await.unwrap_or_else(|panic| found(Err(Error::from(panic))))
    }
}

fn found(adopted: Result<Adopted>) -> Found {
    adopted.map_or_else(|error| Found::Lost(lost(error)), Found::Guest)
}

pub fn lost(cause: impl std::fmt::Display) -> Death {
    Death { ending: Ending::NodeLost, cause: format!("it was lost: {cause}") }
}
