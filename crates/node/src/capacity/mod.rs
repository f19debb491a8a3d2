//! Fitting more guests into a host than their configured memory would allow.
//!
//! The [`Gauge`] measures what is left. [`Admission`] hands out a [`Ticket`] for each guest that may start. The `policy`
//! says how to win memory back, and [`Withheld`] what has been done to one guest. Nothing here touches a guest.

mod admission;
pub mod balloon;
mod fair_queue;
mod gauge;
mod host_meter;
mod limits;
pub mod policy;
mod withheld;

pub use self::{
    admission::{Admission, Ticket},
    fair_queue::FairQueue,
    gauge::{Gauge, Level, Reading},
    host_meter::HostMeter,
    limits::{DiskReserve, Limits, MIB},
    withheld::Withheld,
};
