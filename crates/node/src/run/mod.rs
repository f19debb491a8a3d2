//! A guest on a machine, from a boot or a restore until it is paused or ends.
//!
//! The [`Runner`] starts a [`Run`], which can be captured as a snapshot any number of times. Each run keeps a record
//! from which the next server, to which it is an [`Orphan`], takes it over. Nothing here writes to the catalog.

mod base;
mod capture;
mod guest;
mod layers;
mod memory;
mod orphan;
mod reclaim;
mod record;
mod runner;
mod volumes;

pub use self::{
    base::Bases,
    capture::Contents,
    guest::{Death, Run, RunFactory},
    layers::LayerStore,
    memory::{MemorySavers, Then},
    orphan::{Adopted, Orphan, Orphanage},
    runner::{Flushed, Launch, Runner, Supply},
    volumes::volume_patience,
};
