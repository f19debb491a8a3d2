//! One sandbox, as its own task has it.
//!
//! The record is the catalog's, and the state agrees with it: a guest is held exactly while the record says that the
//! sandbox runs here. The entrance is open only while that guest is meant to answer. All three change only through the
//! methods of this file.

use std::sync::Arc;

use aenv_catalog::{Catalog, Sandbox as Record, State as Recorded};
use tokio::sync::watch;
use uuid::Uuid;

use super::{
    adoption::{Adoption, Found},
    entrance::Entrance,
    lifecycle::Phase,
    meter::{Meter, Series},
    recorder::Recorder,
};
use crate::{
    error::{Error, Result},
    interrupt::Interrupt,
    run::Run,
};

/// A [`Phase`], with what the sandbox holds in it.
pub enum State {
    New,
    Adopting(Adoption),
    Running(Box<Run>),
    Paused { snapshot: Uuid },
    Moving { snapshot: Uuid },
    Failed { last: Uuid },
    Ended,
    Elsewhere,
}

impl State {
    /// The state of a sandbox that has no guest on this node.
    pub fn without_guest(record: &Record) -> Self {
        match record.state {
            Recorded::Running { .. } => Self::Elsewhere,
            Recorded::Paused { snapshot } if record.is_moving => Self::Moving { snapshot },
            Recorded::Paused { snapshot } => Self::Paused { snapshot },
            Recorded::Ended { last: Some(last), .. } => Self::Failed { last },
            Recorded::Ended { last: None, .. } => Self::Ended,
        }
    }
}

pub struct Sandbox {
    record: Arc<Record>,
    state: State,
    entrance: watch::Sender<Option<Entrance>>,
    series: Series,
    recorder: Recorder,
    interrupt: Interrupt,
}

impl Sandbox {
    pub fn new(
        record: Record,
        state: State,
        entrance: watch::Sender<Option<Entrance>>,
        interrupt: Interrupt,
        catalog: Catalog,
    ) -> Self {
        let recorder = Recorder::new(catalog, record.id.clone());
        Self { record: Arc::new(record), state, entrance, series: Series::default(), recorder, interrupt }
    }

    pub fn recorder(&mut self) -> &mut Recorder {
        &mut self.recorder
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn record(&self) -> &Arc<Record> {
        &self.record
    }

    /// A copy of the record, to be changed and committed.
    pub fn draft(&self) -> Record {
        Record::clone(&self.record)
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.interrupt
    }

    pub fn phase(&self) -> Phase {
        match self.state {
            State::New => Phase::New,
            State::Adopting(_) => Phase::Adopting,
            State::Running(_) => Phase::Running,
            State::Paused { .. } => Phase::Paused,
            State::Moving { .. } => Phase::Moving,
            State::Failed { .. } => Phase::Failed,
            State::Ended => Phase::Ended,
            State::Elsewhere => Phase::Elsewhere,
        }
    }

    pub fn has_guest(&self) -> bool {
        matches!(self.state, State::Adopting(_) | State::Running(_))
    }

    pub fn run(&mut self) -> Result<&mut Run> {
        match &mut self.state {
            State::Running(run) => Ok(run),
            _ => Err(Error::internal(format!("sandbox {} has no guest", self.record.id))),
        }
    }

    /// The snapshot that a sandbox without a guest would start from.
    pub fn saved_as(&self) -> Result<Uuid> {
        match self.state {
            State::Paused { snapshot } | State::Moving { snapshot } | State::Failed { last: snapshot } => Ok(snapshot),
            _ => Err(Error::internal(format!("sandbox {} is not saved", self.record.id))),
        }
    }

    /// The last output of the present guest.
    pub fn console(&self) -> String {
        match &self.state {
            State::Running(run) => run.machine().vm().console(),
            _ => String::new(),
        }
    }

    /// Takes on a record that the catalog has. Unless that says that the sandbox runs, any guest is killed.
    pub fn set_record(&mut self, record: Record) {
        if self.has_guest() && matches!(record.state, Recorded::Running { .. }) {
            self.record = Arc::new(record);
        } else {
            self.drop_guest(record);
        }
    }

    /// Kills any guest, whatever the record says.
    pub fn drop_guest(&mut self, record: Record) {
        self.close_entrance();
        self.recorder.detach();
        self.state = State::without_guest(&record);
        self.record = Arc::new(record);
    }

    /// Takes on a guest, and kills any that it replaces. The entrance stays closed until the guest has been greeted.
    pub fn set_guest(&mut self, record: Record, run: Box<Run>) {
        self.close_entrance();
        self.recorder.detach();
        self.state = State::Running(run);
        self.record = Arc::new(record);
    }

    pub fn entrance(&self) -> Option<Entrance> {
        self.entrance.borrow().clone()
    }

    /// Lets traffic into a running guest, and samples it for as long as that lasts.
    pub fn open_entrance(&mut self) {
        let State::Running(run) = &mut self.state else { return };
        let reader = self.recorder.attach(run, &self.record.access_token);
        let link = run.link().clone();
        let hypervisor = run.machine().vm().process().id();
        let meter = Arc::new(Meter::start(link.clone(), self.record.clone(), hypervisor, self.series.clone()));
        let withheld = run.withheld().clone();
        let entrance =
            Entrance { link, record: self.record.clone(), meter, reader, withheld, has_services: run.has_workload() };
        self.entrance.send_replace(Some(entrance));
    }

    /// Sends new traffic through the queue, since the guest may be about to stop.
    pub fn close_entrance(&self) {
        self.entrance.send_replace(None);
    }

    /// Waits until the guest has ended or been reached. The driver must then move the sandbox out of its phase.
    pub async fn news(&mut self) -> Found {
        match &mut self.state {
            State::Adopting(adoption) => adoption.outcome().await,
            State::Running(run) => {
                run.exited().await;
                Found::Lost(run.death().await)
            }
            _ => std::future::pending().await,
        }
    }

    /// Leaves a running guest as it is, for the next server.
    pub fn abandon(self) {
        self.close_entrance();
        if let State::Running(run) = self.state {
            run.abandon();
        }
    }
}
