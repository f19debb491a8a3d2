//! What a sandbox's task can be asked, and what it answers.

use std::{sync::Arc, time::Duration};

use aenv_catalog::{Build, OnTimeout, Sandbox as Record};
use jiff::Timestamp;

use super::{
    entrance::Entrance,
    lifecycle::{Call, Duty, Event},
};
use crate::{
    blobs::Pinned,
    capacity::Ticket,
    egress::Admitted,
    error::{Error, Result},
    hooks::ExtensionParams,
    phases::Phases,
    run::{Adopted, Contents, Death},
};

/// A request to have a sandbox running.
pub struct Connect {
    pub timeout: Duration,
    /// False boots a paused sandbox from its disk.
    pub memory: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Replaces the sandbox's own.
    pub on_timeout: Option<OnTimeout>,
    /// False refuses a sandbox that is running already.
    pub accept_running: bool,
}

/// The first guest of a new sandbox.
pub struct NewGuest {
    pub snapshot: Arc<Pinned>,
    pub kin: Kin,
    pub timeout: Duration,
    pub phases: Phases,
    pub ticket: Ticket,
}

/// A sandbox as a checkpoint has it.
pub struct Recall {
    pub record: Record,
    pub snapshot: Arc<Pinned>,
    /// How long it then runs, if it was running.
    pub timeout: Duration,
}

/// What a new sandbox comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Kin {
    Template,
    /// An image, by the route for cold starts.
    Cold,
    Fork,
}

/// The governor's ways to win memory back.
#[derive(Debug, Clone, Copy)]
pub enum Reclaim {
    Balloon { mib: u32 },
    Park,
    Unpark,
    Shrink,
}

pub enum Request {
    Connect(Connect, Phases),
    /// Resumes the sandbox for traffic, if it has asked for that.
    Wake,
    /// Waits for any change of state under way. The answer has the entrance.
    Look,
    Pause(Contents, Phases),
    /// Saves a snapshot for others to start from.
    Publish {
        name: Option<(String, String)>,
        contents: Contents,
        phases: Phases,
    },
    /// Takes the snapshot that a fork's children start from.
    Capture(Phases),
    /// Saves a snapshot into the checkpoint with this ID.
    Checkpoint(String, Phases),
    /// Saves what its guest has written to its volumes so far.
    SaveVolumes,
    Recall(Box<Recall>, Phases),
    Rollback(Arc<Pinned>, Phases),
    Restore(Duration, Phases),
    Delete,
    SetTimeout(Duration),
    /// Like `SetTimeout`, but never brings the deadline forward.
    Extend(Duration),
    SetNetwork(Box<Admitted>),
    PatchExtensionParams(ExtensionParams),
    SetRetention(Option<u64>),
    /// Ends the sandbox if it is paused and past its retention.
    Expire,

    Start(NewGuest),
    Adopt(Adopted),
    Lose(Death),
    Deadline,
    Reclaim(Reclaim),
    /// Leaves a running sandbox in the store, for another node to start.
    Depart,
    Arrive,
    /// Lets any node claim the sandbox, unless it has a guest.
    LetGo,
    /// Brings a guest and the catalog into agreement, after a time in which they could not be kept so.
    Reconcile,
    /// Only reads the record, whichever node has the sandbox.
    Peek,
    Console,
}

impl Request {
    pub(super) fn event(&self, record: &Record) -> Event {
        match self {
            Self::Connect(connect, _) => Event::Client(Call::Connect { accepts_running: connect.accept_running }),
            // Nothing would be listening in a guest that booted afresh.
            Self::Wake => Event::Client(Call::Traffic { resumes: record.auto_resume && record.paused_with_memory }),
            Self::Look => Event::Client(Call::Look),
            Self::Pause(..) => Event::Client(Call::Pause),
            Self::Publish { .. } | Self::Capture(_) | Self::Checkpoint(..) | Self::SaveVolumes => {
                Event::Client(Call::Snapshot)
            }
            Self::Recall(recall, _) => Event::Client(Call::Recall { as_paused: recall.record.is_paused() }),
            Self::Rollback(..) => Event::Client(Call::Rollback),
            Self::Restore(..) => Event::Client(Call::Restore),
            Self::Delete => Event::Client(Call::Delete),
            Self::SetTimeout(_) | Self::Extend(_) => Event::Client(Call::SetTimeout),
            // The extension acts on the network, so this too needs a guest that has been adopted.
            Self::SetNetwork(_) | Self::PatchExtensionParams(_) => Event::Client(Call::SetNetwork),
            Self::SetRetention(_) => Event::Client(Call::SetRetention),
            Self::Expire => {
                let is_due = record.expires_at().is_some_and(|time| time <= Timestamp::now());
                Event::Client(Call::Expire { is_due })
            }
            Self::Start(_) => Event::Node(Duty::Start),
            Self::Adopt(_) => Event::Node(Duty::Adopt),
            Self::Lose(_) => Event::Node(Duty::Lose),
            Self::Deadline => Event::Node(Duty::Deadline { pauses: record.on_timeout != OnTimeout::Kill }),
            Self::Reclaim(_) => Event::Node(Duty::Reclaim),
            Self::Depart => Event::Node(Duty::Depart),
            Self::Arrive => Event::Node(Duty::Arrive),
            Self::LetGo => Event::Node(Duty::LetGo),
            Self::Reconcile => Event::Node(Duty::Reconcile),
            Self::Peek | Self::Console => Event::Node(Duty::Peek),
        }
    }

    /// Whether a client that sent it in time may count on the sandbox outliving its present deadline.
    pub(super) fn may_avert_deadline(&self) -> bool {
        matches!(self, Self::Connect(..) | Self::Pause(..) | Self::Recall(..) | Self::SetTimeout(_) | Self::Extend(_))
    }

    /// Whether it is queued however many wait. The node sends few of these, and must not have them refused.
    pub(super) fn is_vital(&self) -> bool {
        matches!(self, Self::Delete | Self::Expire | Self::Reclaim(_) | Self::Depart | Self::LetGo | Self::Reconcile)
    }
}

/// What a request made, if anything.
pub enum Product {
    None,
    /// A guest, for a sandbox that had none.
    Guest,
    Snapshot(Arc<Pinned>),
    Build(Box<Build>),
    Console(String),
}

/// The sandbox as a request left it.
pub struct Answer {
    pub record: Arc<Record>,
    pub entrance: Option<Entrance>,
    pub has_guest: bool,
    pub(super) product: Product,
}

impl Answer {
    pub fn into_record(self) -> Record {
        Arc::unwrap_or_clone(self.record)
    }

    pub fn has_started_guest(&self) -> bool {
        matches!(self.product, Product::Guest)
    }

    pub fn snapshot(&self) -> Result<Arc<Pinned>> {
        match &self.product {
            Product::Snapshot(snapshot) => Ok(snapshot.clone()),
            _ => Err(Error::internal("the request took no snapshot")),
        }
    }

    pub fn into_build(self) -> Result<Build> {
        match self.product {
            Product::Build(build) => Ok(*build),
            _ => Err(Error::internal("the request published no snapshot")),
        }
    }

    pub fn into_console(self) -> String {
        match self.product {
            Product::Console(console) => console,
            _ => String::new(),
        }
    }
}
