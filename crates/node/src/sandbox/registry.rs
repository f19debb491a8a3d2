//! The task and queue of each sandbox.
//!
//! A task exists only while its sandbox has a guest or has requests waiting, so a paused one costs nothing. Requests are
//! queued, and tasks retire, under one lock, so none is ever left in a queue that has no task.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use aenv_api::observation::Ending;
use aenv_catalog::Sandbox as Record;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::{
    adoption::Adoption,
    driver::{Driver, Roles},
    entrance::Entrance,
    lifecycle::Phase,
    queue::{Queue, Waiting},
    request::{Answer, NewGuest, Request},
    state::{Sandbox, State},
};
use crate::{
    error::{Error, Result},
    run::{Death, Orphan},
};

#[derive(Clone)]
pub struct Sandboxes(Arc<Shared>);

struct Shared {
    roles: Arc<Roles>,
    tasks: Mutex<HashMap<String, Task>>,
    tracker: TaskTracker,
    left_running: AtomicUsize,
    expiry: Notify,
}

struct Task {
    queue: Arc<Queue>,
    entrance: watch::Receiver<Option<Entrance>>,
}

/// How a task comes by its sandbox.
enum Beginning {
    Load,
    New(Box<Record>),
    Adopt(Box<(Record, Orphan)>),
}

impl Sandboxes {
    pub fn new(roles: Roles) -> Self {
        Self(Arc::new(Shared {
            roles: Arc::new(roles),
            tasks: Mutex::default(),
            tracker: TaskTracker::new(),
            left_running: AtomicUsize::new(0),
            expiry: Notify::new(),
        }))
    }

    pub fn adopt(&self, record: Record, orphan: Orphan) {
        let id = record.id.clone();
        let mut tasks = self.0.tasks.lock();
        tasks.insert(id.clone(), self.spawn(id, Beginning::Adopt(Box::new((record, orphan)))));
    }

    /// Starts a new sandbox. Once this has been polled, the start goes on whether or not it is awaited.
    pub async fn start(&self, record: Record, guest: NewGuest) -> Result<Record> {
        let id = record.id.clone();
        let answer = self.push(&id, Request::Start(guest), Beginning::New(Box::new(record)))?;
        Ok(receive(answer).await?.into_record())
    }

    /// Once this has been polled, the request is served whether or not it is awaited.
    pub async fn ask(&self, id: &str, request: Request) -> Result<Answer> {
        receive(self.push(id, request, Beginning::Load)?).await
    }

    fn push(&self, id: &str, request: Request, beginning: Beginning) -> Result<oneshot::Receiver<Result<Answer>>> {
        let mut tasks = self.0.tasks.lock();
        let task = tasks.entry(id.to_owned()).or_insert_with(|| self.spawn(id.to_owned(), beginning));
        task.queue.push(id, request)
    }

    pub fn has_task(&self, id: &str) -> bool {
        self.0.tasks.lock().contains_key(id)
    }

    /// The sandboxes that have a task: all that run, and any that are changing state.
    pub fn with_tasks(&self) -> Vec<String> {
        self.0.tasks.lock().keys().cloned().collect()
    }

    pub fn entrance(&self, id: &str) -> Option<Entrance> {
        self.0.tasks.lock().get(id)?.entrance.borrow().clone()
    }

    pub fn entrances(&self) -> HashMap<String, Entrance> {
        let open = |(id, task): (&String, &Task)| Some((id.clone(), task.entrance.borrow().clone()?));
        self.0.tasks.lock().iter().filter_map(open).collect()
    }

    /// Waits until a sandbox may have been given a time to expire.
    pub async fn expiry_changed(&self) {
        self.0.expiry.notified().await;
    }

    /// Once the node is closing, waits for every task, and returns how many left a guest running.
    pub async fn finished(&self) -> usize {
        self.0.tracker.close();
        self.0.tracker.wait().await;
        self.0.left_running.load(Ordering::Relaxed)
    }

    /// The caller must hold the lock on the tasks until it has registered the result.
    fn spawn(&self, id: String, beginning: Beginning) -> Task {
        let (gate, entrance) = watch::channel(None);
        let queue = Arc::new(Queue::default());
        let span = tracing::error_span!("task", sandbox = id);
        let shared = self.0.clone();
        let registered = Task { queue: queue.clone(), entrance };
        let task = async move {
            let registration = Registration { shared, id, queue };
            let driver = Box::pin(registration.begin(beginning, gate)).await;
            registration.serve(driver).await;
        };
        self.0.tracker.spawn(task.instrument(span));
        registered
    }
}

async fn receive(answer: oneshot::Receiver<Result<Answer>>) -> Result<Answer> {
    answer.await.map_err(|_| Error::internal("the sandbox's task failed; see the server's log"))?
}

/// A task's place in the registry. It is given up even if the task panics, so that the next request gets a new one.
struct Registration {
    shared: Arc<Shared>,
    id: String,
    queue: Arc<Queue>,
}

impl Registration {
    async fn begin(&self, beginning: Beginning, gate: watch::Sender<Option<Entrance>>) -> Result<Driver> {
        let roles = &self.shared.roles;
        let interrupt = self.queue.interrupt().clone();
        let catalog = roles.records.catalog().clone();
        let sandbox = match beginning {
            Beginning::Adopt(found) => {
                let (record, orphan) = *found;
                let adoption = Adoption::start(orphan, interrupt.clone(), &roles.background);
                Sandbox::new(record, State::Adopting(adoption), gate, interrupt, catalog)
            }
            _ if roles.background.is_closing() => return Err(Error::closing()),
            Beginning::New(record) => Sandbox::new(*record, State::New, gate, interrupt, catalog),
            Beginning::Load => {
                let record = roles.records.load(&self.id).await?;
                let state = State::without_guest(&record);
                let mut sandbox = Sandbox::new(record, state, gate, interrupt, catalog);
                // A sandbox that runs here has had a task all along, unless its end could not be recorded.
                if sandbox.phase() == Phase::Elsewhere && roles.records.is_ours(sandbox.record()) {
                    let cause = "its guest was lost; see the server's log".to_owned();
                    roles.ender.fail(&mut sandbox, Death { ending: Ending::NodeLost, cause }).await;
                }
                sandbox
            }
        };
        Ok(Driver::new(roles.clone(), self.queue.clone(), sandbox))
    }

    /// Without a driver, every request gets the reason why there is none.
    async fn serve(&self, mut driver: Result<Driver>) {
        loop {
            if let Ok(present) = driver {
                driver = present.drive_guest().await.ok_or_else(|| {
                    self.shared.left_running.fetch_add(1, Ordering::Relaxed);
                    Error::closing()
                });
            }
            if driver.as_ref().is_ok_and(|driver| driver.record().expires_at().is_some()) {
                self.shared.expiry.notify_one();
            }
            match (self.pop_or_retire(), &mut driver) {
                (None, _) => return,
                (Some(waiting), Ok(driver)) => Box::pin(driver.serve(waiting)).await,
                (Some(waiting), Err(error)) => drop(waiting.reply.send(Err(error.clone()))),
            }
        }
    }

    fn pop_or_retire(&self) -> Option<Waiting> {
        let mut tasks = self.shared.tasks.lock();
        let waiting = self.queue.pop();
        if waiting.is_none() {
            tasks.remove(&self.id);
        }
        waiting
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut tasks = self.shared.tasks.lock();
        if tasks.get(&self.id).is_some_and(|task| Arc::ptr_eq(&task.queue, &self.queue)) {
            tasks.remove(&self.id);
        }
    }
}
