//! What a node is made of. Only this folder can see the parts, and none of them knows of the whole.

use std::sync::Arc;

use aenv_catalog::Catalog;
use aenv_store::Store;

use super::{host::Host, statistics::Statistics};
use crate::{
    background::Background,
    blobs::{Blobs, Collector, Publisher},
    capacity::{Admission, Gauge},
    cluster::Member,
    cluster_lease::ClusterLease,
    egress::EgressProxy,
    governor::Governor,
    hooks::Hooks,
    machine::{Allocator, Machines, Pool},
    quota::Quotas,
    run::{Orphanage, Runner},
    sandbox::{Ender, Records, Sandboxes},
    template::{Builds, Images, ListPuller, Origins, Projects, Pusher, StartCounts, Sweeper, Templates, Workshop},
    vault::Keyring,
    volume::{SpareGuests, Volumes},
};

/// Every operation, once begun, runs to its end even if its caller goes away.
#[derive(Clone)]
pub struct Node(pub(super) Arc<Parts>, pub(super) Catalog);

pub(super) struct Parts {
    pub base: Base,
    pub storage: Storage,
    pub making: Making,
    pub volumes: Arc<Volumes>,
    pub spare_guests: SpareGuests,
    pub admission: Arc<Admission>,
    pub pool: Arc<Pool>,
    pub records: Records,
    pub ender: Arc<Ender>,
    pub sandboxes: Sandboxes,
    pub governor: Arc<Governor>,
    pub member: Arc<Member>,
    pub statistics: Statistics,
    pub pauses_on_timeout: bool,
}

/// What every other part stands on.
pub(super) struct Base {
    pub host: Host,
    pub catalog: Catalog,
    pub lease: ClusterLease,
    pub background: Background,
    pub quotas: Arc<Quotas>,
    pub keyring: Arc<Keyring>,
    pub egress: Arc<EgressProxy>,
    pub hooks: Arc<Hooks>,
}

pub(super) struct Storage {
    pub store: Store,
    pub blobs: Arc<Blobs>,
    pub publisher: Arc<Publisher>,
    pub collector: Arc<Collector>,
}

/// What makes and keeps templates.
pub(super) struct Making {
    pub images: Arc<Images>,
    pub workshop: Arc<Workshop>,
    pub templates: Arc<Templates>,
    pub origins: Arc<Origins>,
    pub builds: Arc<Builds>,
    pub projects: Arc<Projects>,
    pub pusher: Pusher,
    pub lists: Arc<ListPuller>,
    pub starts: Arc<StartCounts>,
    pub sweeper: Arc<Sweeper>,
}

/// What starts and runs guests.
pub(super) struct Guests {
    pub gauge: Arc<Gauge>,
    pub admission: Arc<Admission>,
    pub allocator: Arc<Allocator>,
    pub machines: Arc<Machines>,
    pub pool: Arc<Pool>,
    pub runner: Arc<Runner>,
    pub orphanage: Orphanage,
}
