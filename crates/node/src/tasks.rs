//! The task and queue of each sandbox. A task exists only while its sandbox runs or has requests waiting.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use aenv_api::observation::Ending;
use aenv_catalog::{Sandbox as Record, State};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::{
    Entrance, Error, ErrorKind, Phases, Result,
    density::Ticket,
    run::{Remains, Supply},
    sandbox::Sandbox,
    services::Services,
    snapshot::Pinned,
};

const LONGEST_QUEUE: usize = 1024;

/// Gets the sandbox, or the reason why there is none.
type Request = Box<dyn for<'a> FnOnce(Result<&'a mut Sandbox>) -> BoxFuture<'a, ()> + Send>;

#[derive(Clone)]
pub struct Tasks(Arc<Shared>);

struct Shared {
    services: Arc<Services>,
    queues: Mutex<HashMap<String, Queue>>,
    tracker: TaskTracker,
    left_running: AtomicUsize,
    expiry: Notify,
}

struct Queue {
    requests: mpsc::UnboundedSender<(Request, Arc<()>)>,
    /// Has a reference for each request that waits.
    places: Arc<()>,
    open_link: watch::Receiver<Option<Entrance>>,
}

/// How a task comes by its sandbox.
enum Beginning {
    Load,
    Adopt(Record, Remains),
    Start(Record, Start),
}

struct Start {
    snapshot: Arc<Pinned>,
    supply: Supply,
    timeout: Duration,
    phases: Phases,
    ticket: Ticket,
    reply: oneshot::Sender<Result<Record>>,
}

impl Tasks {
    pub fn new(services: Arc<Services>) -> Self {
        let (queues, tracker, left_running, expiry) = Default::default();
        Self(Arc::new(Shared { services, queues, tracker, left_running, expiry }))
    }

    pub fn adopt(&self, record: Record, remains: Remains) {
        let id = record.id.clone();
        self.0.queues.lock().insert(id.clone(), self.spawn(id, Beginning::Adopt(record, remains)));
    }

    /// Starts a new sandbox, whether or not the result is awaited.
    pub fn start(
        &self,
        record: Record,
        snapshot: Arc<Pinned>,
        supply: Supply,
        timeout: Duration,
        phases: Phases,
        ticket: Ticket,
    ) -> impl Future<Output = Result<Record>> + use<> {
        let ((reply, result), id) = (oneshot::channel(), record.id.clone());
        let beginning = Beginning::Start(record, Start { snapshot, supply, timeout, phases, ticket, reply });
        self.0.queues.lock().insert(id.clone(), self.spawn(id, beginning));
        answer(result)
    }

    /// Queues a request for a sandbox that has not ended. One that is moving is first started here.
    pub async fn ask<T: Send + 'static>(
        &self,
        id: &str,
        request: impl for<'a> FnOnce(&'a mut Sandbox) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        if self.0.queues.lock().get(id).is_some_and(|queue| Arc::strong_count(&queue.places) > LONGEST_QUEUE) {
            let message =
                format!("sandbox {id} has {LONGEST_QUEUE} requests waiting; try again when they are answered");
            return Err(Error::new(ErrorKind::TooMany, message));
        }
        self.insist(id, |sandbox| {
            Box::pin(async {
                sandbox.arrive().await?;
                match sandbox.record().state {
                    State::Ended { .. } => Err(Error::ended(sandbox.record())),
                    _ => request(sandbox).await,
                }
            })
        })
        .await
    }

    /// Queues a request however long the queue is, and also for a sandbox that has ended.
    pub async fn insist<T: Send + 'static>(
        &self,
        id: &str,
        request: impl for<'a> FnOnce(&'a mut Sandbox) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.visit(id, |sandbox| {
            Box::pin(async {
                let was_ours = sandbox.is_ours();
                sandbox.claim().await?;
                let result = request(sandbox).await;
                if (!was_ours || result.is_err())
                    && let Err(error) = sandbox.let_go_if_unfit().await
                {
                    tracing::warn!("cannot leave it to other nodes: {error}");
                }
                result
            })
        })
        .await
    }

    /// Like [`Self::insist`], but the sandbox may be another node's, or nobody's.
    pub async fn visit<T: Send + 'static>(
        &self,
        id: &str,
        request: impl for<'a> FnOnce(&'a mut Sandbox) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let request: Request = Box::new(|sandbox| {
            Box::pin(async {
                let _ = reply.send(async { request(sandbox?).await }.await);
            })
        });
        {
            let mut queues = self.0.queues.lock();
            let queue = queues.entry(id.to_owned()).or_insert_with(|| self.spawn(id.to_owned(), Beginning::Load));
            let _ = queue.requests.send((request, queue.places.clone()));
        }
        answer(result).await
    }

    pub fn has(&self, id: &str) -> bool {
        self.0.queues.lock().contains_key(id)
    }

    pub fn entrance(&self, id: &str) -> Option<Entrance> {
        self.0.queues.lock().get(id)?.open_link.borrow().clone()
    }

    pub fn entrances(&self) -> HashMap<String, Entrance> {
        let open = |(id, queue): (&String, &Queue)| Some((id.clone(), queue.open_link.borrow().clone()?));
        self.0.queues.lock().iter().filter_map(open).collect()
    }

    /// Waits until a sandbox may have been given a time to expire.
    pub async fn expiry_changed(&self) {
        self.0.expiry.notified().await;
    }

    /// The sandboxes that have a task: all that run, and any that are changing state.
    pub fn running(&self) -> Vec<String> {
        self.0.queues.lock().keys().cloned().collect()
    }

    /// Once the node is closing, waits for every task, and returns how many left a guest running.
    pub async fn finished(&self) -> usize {
        self.0.tracker.close();
        self.0.tracker.wait().await;
        self.0.left_running.load(Ordering::Relaxed)
    }

    fn spawn(&self, id: String, beginning: Beginning) -> Queue {
        let ((requests, queued), (link, open_link)) = (mpsc::unbounded_channel(), watch::channel(None));
        let (shared, span) = (self.0.clone(), tracing::error_span!("task", sandbox = id));
        let task = async move {
            let _registration = Registration { shared: &shared, id: &id, link: link.subscribe() };
            let sandbox = Box::pin(begin(&shared.services, &id, beginning, link)).await;
            shared.serve(&id, sandbox, queued).await;
        };
        self.0.tracker.spawn(task.instrument(span));
        Queue { requests, places: Arc::default(), open_link }
    }
}

async fn answer<T>(result: oneshot::Receiver<Result<T>>) -> Result<T> {
    result.await.map_err(|_| Error::new(ErrorKind::Internal, "the sandbox's task failed; see the server's log"))?
}

async fn begin(
    services: &Arc<Services>,
    id: &str,
    beginning: Beginning,
    link: watch::Sender<Option<Entrance>>,
) -> Result<Sandbox> {
    let new = |record, run| Sandbox::new(services.clone(), record, run, link);
    match beginning {
        Beginning::Adopt(record, Remains::Saved(snapshot)) => {
            let mut sandbox = new(record, None);
            if let Err(error) = sandbox.move_to_new_machine(snapshot).await {
                tracing::warn!("{error}");
            }
            Ok(sandbox)
        }
        Beginning::Adopt(record, Remains::Running(run)) => {
            let mut sandbox = new(record, Some(*run));
            services.closing.run_until_cancelled(sandbox.rejoin()).await;
            Ok(sandbox)
        }
        Beginning::Start(_, Start { reply, .. }) if services.closing.is_cancelled() => {
            let _ = reply.send(Err(Error::closing()));
            Err(Error::closing())
        }
        Beginning::Start(record, Start { snapshot, supply, timeout, phases, ticket, reply }) => {
            let mut sandbox = new(record.clone(), None);
            let _ = reply.send(sandbox.enter(record, snapshot, supply, Some(timeout), &phases).await);
            ticket.spend();
            Ok(sandbox)
        }
        Beginning::Load if services.closing.is_cancelled() => Err(Error::closing()),
        Beginning::Load => {
            let mut sandbox =
                new(services.catalog.sandbox(id).await?.ok_or_else(|| Error::no_sandbox(id, None))?, None);
            // A sandbox that runs has had a task all along, unless its end could not be recorded.
            if sandbox.is_ours() && matches!(sandbox.record().state, State::Running { .. }) {
                sandbox.fail(Ending::NodeLost, "its guest was lost; see the server's log".to_owned()).await;
            }
            Ok(sandbox)
        }
    }
}

impl Shared {
    async fn serve(
        &self,
        id: &str,
        mut sandbox: Result<Sandbox>,
        mut queued: mpsc::UnboundedReceiver<(Request, Arc<()>)>,
    ) {
        loop {
            let (request, _) = match &mut sandbox {
                Ok(running) if running.is_running() => tokio::select! {
                    biased;
                    event = running.next_event() => {
                        // A request that came before the deadline was seen may move it.
                        if event.is_none() && let Ok(request) = queued.try_recv() {
                            request
                        } else {
                            Box::pin(running.handle(event)).await;
                            continue;
                        }
                    }
                    Some(request) = queued.recv() => request,
                    () = self.services.closing.cancelled() => {
                        let _ = running.set_parked(false).await;
                        self.left_running.fetch_add(1, Ordering::Relaxed);
                        std::mem::replace(&mut sandbox, Err(Error::closing())).into_iter().for_each(Sandbox::abandon);
                        continue;
                    }
                },
                idle => {
                    if idle.as_ref().is_ok_and(|sandbox| sandbox.record().expires_at().is_some()) {
                        self.expiry.notify_one();
                    }
                    // Requests are queued under this lock, so none can arrive unseen.
                    let mut queues = self.queues.lock();
                    let Ok(request) = queued.try_recv() else { return drop(queues.remove(id)) };
                    request
                }
            };
            request(sandbox.as_mut().map_err(|error| error.clone())).await;
        }
    }
}

/// Removes the queue of a task that panicked, so that the next request gets a new one.
struct Registration<'a> {
    shared: &'a Shared,
    id: &'a str,
    link: watch::Receiver<Option<Entrance>>,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut queues = self.shared.queues.lock();
        if queues.get(self.id).is_some_and(|queue| queue.open_link.same_channel(&self.link)) {
            queues.remove(self.id);
        }
    }
}
