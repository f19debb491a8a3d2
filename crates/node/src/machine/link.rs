//! HTTP into one run of one sandbox.

use std::{
    error::Error as _,
    io,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use aenv_api::{ACCESS_TOKEN_HEADER, activity::Command, agent::HEALTH_PATH, link::AGENT_PORT};
use aenv_net::Namespace;
use axum::body::{Body, Bytes};
use futures::future::BoxFuture;
use http::{Request, Response, Uri, uri::PathAndQuery};
use hyper::{body::Incoming, rt::Executor};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioIo, TokioTimer},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    sync::{Notify, Semaphore},
};
use tokio_util::sync::CancellationToken;

use super::unconfirmed::Unconfirmed;
use crate::{
    capacity::Withheld,
    error::{Error, ErrorKind, Result},
};

/// How long an agent may take over a question that needs no work.
const AGENT_PATIENCE: Duration = Duration::from_secs(5);
const MOST_STREAMS: usize = 1024;
const LONGEST_ANSWER: usize = 4096;

type Preparation = Box<dyn FnOnce() + Send>;

/// Its connections belong to the run's own namespace, so they can never reach another sandbox.
#[derive(Clone)]
pub struct Link {
    client: Client<Connector, Body>,
    network: Namespace,
    cut: CancellationToken,
    /// Has a weak reference for each reply of the agent that is still being passed on.
    replies: Arc<()>,
    streams: Arc<Semaphore>,
    unconfirmed: Arc<Unconfirmed>,
    /// Wakes whoever keeps the record.
    stirred: Arc<Notify>,
    /// See [`Self::at_next_stream`].
    preparation: Arc<Mutex<Option<Preparation>>>,
    withheld: Arc<Withheld>,
    /// How long the agent may be silent before it counts as unresponsive.
    agent_timeout: Duration,
}

impl Link {
    /// When `cut` is cancelled every connection is aborted, since a guest that has stopped cannot close them.
    pub(crate) fn new(
        network: Namespace,
        cut: CancellationToken,
        withheld: Arc<Withheld>,
        agent_timeout: Duration,
    ) -> Self {
        let mut builder = Client::builder(UntilCut(cut.clone()));
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(Duration::from_secs(60)).pool_max_idle_per_host(8);
        // As E2B's proxy sends them, which programs that compare names exactly have come to expect.
        builder.http1_title_case_headers(true);
        Self {
            client: builder.build(Connector(network.clone())),
            network,
            cut,
            replies: Arc::default(),
            streams: Arc::new(Semaphore::new(MOST_STREAMS)),
            unconfirmed: Arc::default(),
            stirred: Arc::default(),
            preparation: Arc::default(),
            withheld,
            agent_timeout,
        }
    }

    /// Sends a request to a port of the guest. Only the path and query of its URI count.
    ///
    /// A port on which nothing listens gives [`io::ErrorKind::ConnectionRefused`], and an agent that has stopped
    /// answering gives [`io::ErrorKind::TimedOut`].
    pub async fn send(&self, port: u16, request: Request<Body>) -> io::Result<Response<Incoming>> {
        tokio::select! {
            biased;
            response = self.exchange(port, request) => response,
            () = self.until_agent_is_silent(), if port == AGENT_PORT => {
                let seconds = self.agent_timeout.as_secs();
                Err(io::Error::new(io::ErrorKind::TimedOut, format!("it has been silent for {seconds} s")))
            }
        }
    }

    async fn exchange(&self, port: u16, mut request: Request<Body>) -> io::Result<Response<Incoming>> {
        let path = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
        *request.uri_mut() = format!("http://localhost:{port}{path}").parse().map_err(io::Error::other)?;
        match self.cut.run_until_cancelled(self.client.request(request)).await {
            Some(Ok(response)) => Ok(response),
            Some(Err(error)) if error.is_connect() => {
                let number = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
                Err(match number {
                    // The host's own want of sockets says nothing about the guest.
                    Some(number @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => io::Error::from_raw_os_error(number),
                    _ => io::ErrorKind::ConnectionRefused.into(),
                })
            }
            Some(Err(error)) => Err(io::Error::other(format!("{:#}", anyhow::Error::from(error)))),
            None => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }

    /// A request may take long for good reasons, such as a large upload. So once one has waited for a while, the agent
    /// is asked something that needs no work, and this returns if that goes unanswered too.
    async fn until_agent_is_silent(&self) {
        let before_asking = self.agent_timeout / 4;
        loop {
            tokio::time::sleep(before_asking).await;
            let asked_at = Instant::now();
            let mut question = Request::new(Body::empty());
            *question.uri_mut() = Uri::from_static(HEALTH_PATH);
            let answer = tokio::time::timeout(self.agent_timeout - before_asking, self.exchange(AGENT_PORT, question));
            if answer.await.is_err() && !self.withheld.was_parked_since(asked_at) {
                return;
            }
        }
    }

    pub(crate) fn agent_timeout(&self) -> Duration {
        self.agent_timeout
    }

    /// A connection of the caller's own, which it must drop when the link is [cut](Self::cut).
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let connection = self.cut.run_until_cancelled(self.network.connect(port)).await;
        connection.unwrap_or_else(|| Err(io::ErrorKind::ConnectionAborted.into()))
    }

    /// The agent's answer to a `GET`, if it is prompt, short and a success.
    pub(crate) async fn ask_agent(&self, path: &str, token: &str) -> Option<Bytes> {
        let reply = tokio::time::timeout(AGENT_PATIENCE, self.fetch(path, token, LONGEST_ANSWER)).await.ok()??;
        reply.status().is_success().then(|| reply.into_body())
    }

    /// The agent's reply to a `GET`, unless it breaks off or has more than `longest` bytes.
    pub(crate) async fn fetch(&self, path: &str, token: &str, longest: usize) -> Option<Response<Bytes>> {
        let request = Request::get(path).header(ACCESS_TOKEN_HEADER, token).body(Body::empty()).ok()?;
        let (head, body) = self.send(AGENT_PORT, request).await.ok()?.into_parts();
        Some(Response::from_parts(head, axum::body::to_bytes(Body::new(body), longest).await.ok()?))
    }

    /// Notes, for the sandbox's record, a command that a client is sending to the agent.
    pub fn note_command(&self, call_id: Option<String>, command: Command) {
        self.unconfirmed.add(call_id, command);
        self.stirred.notify_one();
    }

    pub(crate) fn confirm(&self, asked_at: Timestamp, journal: &[Command]) {
        self.unconfirmed.confirm(asked_at, journal);
    }

    pub(crate) fn take_unconfirmed(&self) -> Vec<Command> {
        self.unconfirmed.take()
    }

    /// Returns once a command has been sent, or a reply of the agent has ended, since the last call.
    pub(crate) async fn stirred(&self) {
        self.stirred.notified().await;
    }

    /// To be held for as long as a client's request or connection into the guest lasts.
    pub fn open_stream(&self) -> Result<impl Send + Sync + use<>> {
        let preparation = self.preparation.lock().take();
        if let Some(prepare) = preparation {
            prepare();
        }
        let message = || format!("the sandbox has {MOST_STREAMS} requests and connections open; close some");
        self.streams.clone().try_acquire_owned().map_err(|_| Error::new(ErrorKind::TooMany, message()))
    }

    /// Has the next [`Self::open_stream`] call `prepare`, which must not block. The node's own calls open no stream.
    pub(crate) fn at_next_stream(&self, prepare: impl FnOnce() + Send + 'static) {
        *self.preparation.lock() = Some(Box::new(prepare));
    }

    /// To be held while a reply of the agent is passed on.
    pub fn open_reply(&self) -> impl Send + Sync + use<> {
        OpenReply { _counted: Arc::downgrade(&self.replies), stirred: self.stirred.clone() }
    }

    pub(crate) fn has_open_replies(&self) -> bool {
        Arc::weak_count(&self.replies) > 0
    }

    /// Cancelled when the run is over.
    pub fn cut(&self) -> CancellationToken {
        self.cut.child_token()
    }
}

struct OpenReply {
    _counted: Weak<()>,
    stirred: Arc<Notify>,
}

impl Drop for OpenReply {
    fn drop(&mut self) {
        self.stirred.notify_one();
    }
}

#[derive(Clone)]
struct Connector(Namespace);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let network = self.0.clone();
        Box::pin(async move { network.connect(uri.port_u16().unwrap_or(80)).await.map(TokioIo::new) })
    }
}

/// Runs an HTTP client's connections until the token is cancelled.
#[derive(Clone)]
pub struct UntilCut(pub CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for UntilCut {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}
