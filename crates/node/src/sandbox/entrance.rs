//! The way into a running sandbox, which traffic takes without passing through its queue.

use std::sync::Arc;

use aenv_catalog::Sandbox as Record;

use super::{meter::Meter, recorder::Reader};
use crate::{capacity::Withheld, machine::Link};

/// What traffic needs of a running sandbox.
#[derive(Clone)]
pub struct Entrance {
    pub link: Link,
    /// As it was when the entrance opened. Its tokens and its rules for ports never change.
    pub record: Arc<Record>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) reader: Reader,
    pub(crate) withheld: Arc<Withheld>,
    pub(crate) has_services: bool,
}

impl Entrance {
    /// Whether the node has stopped the guest's CPUs for the moment.
    pub fn is_parked(&self) -> bool {
        self.withheld.is_parked()
    }
}
