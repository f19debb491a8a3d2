//! The lifecycle of sandboxes on one host.
//!
//! The modules are layers, and each imports only those listed after it:
//!
//! - `node`: [`Node`], which wires the rest together and is all that other crates call.
//! - `cluster`, `governor` and `expiry`: the loops that make requests of sandboxes.
//! - `sandbox`: a sandbox's states, and the task that takes its requests.
//! - `volume`: filesystems that outlive sandboxes.
//! - `template`: making templates from images and build plans.
//! - `egress`: header rules, and the process that applies them.
//! - `run`: a running guest, and snapshots of it.
//! - `machine`: a hypervisor process, and what it needs of the host.
//! - `hooks`: the calls to an operator's service as sandboxes start and stop.
//! - `blobs`: the layers that snapshots are made of, on this host and in the store.
//! - `preparation`: what sandboxes need of the host's kernel and network.
//! - `capacity` and `quota`: how much room is left, on the host and for a team, and who may have it.
//!
//! Each value releases what it holds when it is dropped.

mod background;
mod blobs;
mod capacity;
mod cluster;
mod cluster_lease;
mod cluster_tuning;
mod config;
mod egress;
mod error;
mod expiry;
mod governor;
mod home;
mod hooks;
mod host_tuning;
mod interrupt;
mod keyed_locks;
mod machine;
mod names;
mod node;
mod phases;
mod preparation;
mod quota;
mod rollout;
mod run;
mod sandbox;
mod template;
mod vault;
mod volume;

pub use aenv_vm::Affinity;

pub use crate::{
    blobs::{MODULES_SIZE, Peers},
    capacity::{DiskReserve, Limits},
    cluster::Room,
    cluster_lease::Membership,
    cluster_tuning::ClusterTuning,
    config::{Config, Tuning},
    error::{Error, ErrorKind, Result},
    home::Home,
    hooks::{CustomExtension, ExtensionParams, extension_params},
    host_tuning::HostTuning,
    keyed_locks::{KeyedLocks, KeyedLocks as Turns},
    machine::{Link, UntilCut},
    node::{Create, CreateOptions, Node},
    phases::Phases,
    preparation::{LISTEN_BACKLOG, Need},
    quota::check_measured_storage,
    rollout::require_rollout,
    sandbox::{Connect, Entrance, log::notice},
    template::{BuildLimits, Cold, LARGEST_UPLOAD, Origin, RegistryTuning, Source, Uploads},
    vault::SecretsKey,
    volume::{VolumeCall, no_volume},
};
