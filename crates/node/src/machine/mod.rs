//! Hypervisor processes, and what each needs of the host.
//!
//! [`Machines`] launches a [`Machine`], and the [`Pool`] keeps some ready. A machine's [`Resources`] are released when it
//! is dropped. A [`Link`] carries HTTP into its guest. Nothing here knows of sandboxes.

pub mod agent;
mod demand;
mod launch;
mod link;
mod open_memory;
mod pool;
mod process;
mod resources;
pub mod services;
mod unconfirmed;
pub mod wake_trace;

pub use self::{
    launch::{Machines, Paging, Platform, has_programs, has_usual_disks},
    link::{Link, UntilCut},
    pool::{Pool, PoolSize, Stock},
    process::{DiskExport, DiskName, Exports, Machine},
    resources::{Allocator, Resources},
};
