//! Volumes: filesystems that outlive sandboxes.
//!
//! [`Volumes`] makes, finds and deletes them. The [`Mounter`] decides which disks a sandbox's guest gets, and saves what
//! that guest has written. The host never mounts a volume, so each call on its files (`content`) goes to the guest of its
//! writer, or else to one of the [`SpareGuests`].

mod content;
mod mounter;
mod plan;
mod spare_guests;
mod volumes;

pub use self::{
    content::{VolumeCall, send},
    mounter::{Mounter, Plan, is_writer, note_unflushed, unflushed},
    plan::give_up_writing,
    spare_guests::SpareGuests,
    volumes::{Volumes, check_request, has_writer, no_volume, was_taken},
};
