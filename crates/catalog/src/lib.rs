//! The schema and its queries: which snapshots, templates, sandboxes and nodes exist.
//!
//! A method that changes anything is one transaction, durable on return. Transactions are serializable: SQLite runs one
//! at a time, and those that PostgreSQL refuses are run again. In SQLite, concurrent ones share a commit (`group.rs`).

#[macro_use]
mod query;
#[macro_use]
mod change;

mod activity;
mod annotations;
mod audit;
mod blobs;
mod builds;
mod checkpoints;
mod copy;
mod counts;
mod error;
mod group;
mod hints;
mod image_names;
mod jobs;
mod keys;
mod labels;
mod nodes;
mod open;
mod ownership;
mod pool;
mod postgres;
mod published;
mod pulls;
mod pushes;
mod quotas;
mod reserve;
mod sandbox;
mod sandboxes;
mod schema;
mod secrets;
mod sizes;
mod snapshots;
mod starts;
mod steps;
mod stored;
mod tags;
mod team_storage;
mod teams;
mod usage;
mod vault;
mod volume_mounts;
mod volumes;

use std::sync::Arc;

use aenv_api::team::Team;
use tokio::{sync::watch, time::Instant};

use crate::pool::Pool;
pub use crate::{
    activity::News,
    annotations::Annotations,
    builds::{Build, Reference, Template, TemplateFilter},
    change::Released,
    checkpoints::{Checkpoint, CheckpointMember, Sealing},
    counts::SandboxCounts,
    error::{Error, Result},
    hints::{Among, Hint},
    image_names::template_name_of,
    jobs::Job,
    keys::KnownKey,
    nodes::{Member, Report, Standing, Whereabouts},
    open::{Database, OpenOptions, url},
    pulls::{Outcome, QueuedImage, Turn},
    query::{Cursor, Page},
    quotas::{Amount, Reservation, Shortage},
    sandbox::{Event, Idempotency, OnTimeout, Options, Sandbox, State},
    sandboxes::SandboxFilter,
    schema::Migration,
    secrets::{MOST_SECRETS, SecretCreation, SecretDraft, SecretRef, StoredSecret},
    snapshots::Snapshot,
    starts::{Started, StartedImage, Starts},
    stored::{Entry, FullEntry, Unstored},
    tags::{TemplateName, displaced_tag},
    teams::TeamDeletion,
    vault::Vault,
    volume_mounts::{Mount, MountSource, Writer},
    volumes::{Author, Volume, VolumeObstacle, VolumeRecord, VolumeUse},
};

/// A handle, which may be [confined to a team](Self::of).
#[derive(Clone)]
pub struct Catalog(Arc<Inner>, Option<Team>);

struct Inner {
    readers: Pool,
    /// SQLite has one writer at a time, and makes the others poll. Queueing for one connection is quicker.
    writer: Pool,
    /// Apart, so that a busy process neither loses its lease nor misses those of others.
    leases: Pool,
    is_shared: bool,
    /// Only for SQLite.
    reserve: Option<Arc<reserve::Reserve>>,
    /// Only for SQLite. PostgreSQL groups commits by itself.
    groups: Option<group::Groups>,
    /// Whose changes these are. Empty for a gateway.
    node: String,
    /// Until when a cluster's node may make changes.
    lease: Option<watch::Sender<Instant>>,
}

impl Catalog {
    /// Whether other processes change it too.
    pub fn is_shared(&self) -> bool {
        self.0.is_shared
    }

    /// The ID of the node that opened it.
    pub fn node(&self) -> &str {
        &self.0.node
    }
}
