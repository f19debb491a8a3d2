//! Extension: calls that a client may repeat when it does not know whether the first attempt arrived.
//!
//! A `Start` or a `PUT` of an archive that carries [`ID_HEADER`] has its effect once, however often it is sent. The
//! agent remembers IDs in the guest's memory, so a rollback or a reboot makes it forget some. To be safe then too, a
//! client first sends [`RESERVE`], and adds [`RESERVED_HEADER`] to every attempt: a rollback or a reboot ends all
//! reservations, so the agent refuses the call.
//!
//! Agents from before this extension ignore both headers, and answer [`RESERVE`] with `unimplemented`.

use serde::{Deserialize, Serialize};

/// The client's name for a call: 1 to [`MAX_ID_LENGTH`] visible ASCII characters.
pub const ID_HEADER: &str = "aenv-call-id";
/// With the value `true`, the call fails with `not_found` unless its ID is reserved or already in use.
pub const RESERVED_HEADER: &str = "aenv-call-reserved";
pub const MAX_ID_LENGTH: usize = 128;

/// [`ReserveRequest`] to [`Empty`](super::Empty). It may itself be repeated, up to the call's first attempt.
pub const RESERVE: &str = "/process.Process/Reserve";

/// Announces a call.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ReserveRequest {
    pub id: String,
    /// For a command: how long it waits for its client to come back, rather than write more than can be kept.
    pub wait_seconds: u64,
}

impl ReserveRequest {
    pub fn new(id: &str, wait_seconds: u64) -> Self {
        Self { id: id.to_owned(), wait_seconds }
    }
}
