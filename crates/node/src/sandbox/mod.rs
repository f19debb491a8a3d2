//! Sandboxes: their states, the requests that they take, and the task that owns each.
//!
//! [`Sandboxes`] gives each sandbox one task and one `queue` of [`Request`]s. The task's `driver` takes them one at a
//! time, asks `lifecycle` whether the move is legal, and has a role carry it out on the sandbox's `state`: the `starter`,
//! the `saver`, the `reclaimer`, the `handover`, the `ender`, or for a change to the record alone, `records`. Before that,
//! the `volume_saver` saves any volumes that the move could lose.

mod adoption;
mod driver;
mod ender;
mod entrance;
mod handover;
mod lifecycle;
pub mod log;
mod meter;
pub mod options;
mod queue;
mod reclaimer;
mod recorder;
mod records;
mod recovery;
mod registry;
mod request;
mod saver;
mod starter;
mod state;
mod volume_saver;

pub use self::{
    driver::Roles,
    ender::Ender,
    entrance::Entrance,
    handover::Handover,
    reclaimer::Reclaimer,
    records::{Records, child_record, unstarted},
    recovery::recover,
    registry::Sandboxes,
    request::{Answer, Connect, Kin, NewGuest, Recall, Reclaim, Request},
    saver::Saver,
    starter::Starter,
    volume_saver::VolumeSaver,
};
