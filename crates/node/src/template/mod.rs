//! Templates: making them from images and build plans, keeping them, and finding what a new sandbox starts from.
//!
//! The [`Finder`] asks registries for images, and [`Images`] turns them into disks. The [`Workshop`] starts the guests in
//! which a disk is changed by a `build`, or goes through its `startup` and is saved with its memory. [`Templates`] puts the
//! results in the catalog.

mod build;
mod entrypoint;
mod finder;
mod finish;
mod guest;
mod images;
mod list_pull;
mod mask;
mod origin;
mod popularity;
mod pull;
mod push;
mod starts;
mod startup;
mod sweeper;
mod templates;
mod tuning;
mod workshop;

pub use self::{
    build::{BuildLimits, Builder, Builds, LARGEST_UPLOAD, Projects, Uploads},
    finder::Finder,
    images::Images,
    list_pull::ListPuller,
    origin::{Cold, Origin, Origins, Resolved},
    pull::{Source, pull},
    push::Pusher,
    starts::StartCounts,
    sweeper::Sweeper,
    templates::Templates,
    tuning::RegistryTuning,
    workshop::Workshop,
};
