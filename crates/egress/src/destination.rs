//! The outer side of an intercepted connection: HTTP over TLS that is verified for the guest's server name.
//!
//! A destination may close its connection while the proxy holds a request that the guest counts as sent. So a request
//! that never left is sent on a new connection.

use std::{
    net::SocketAddrV4,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, ensure};
use http::{Request, Response, header::UPGRADE};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
    rt::Executor,
};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    outbound::{self, in_time},
    sandbox::Sandbox,
    stream::Stream,
};

pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";
/// Bounds a request's or a reply's head, and what waits to be sent on each side.
pub const BUFFER: usize = 128 << 10;
pub const MOST_HEADERS: usize = 256;
/// How far a destination may send ahead of its guest, in one reply and in a whole connection.
const REPLY_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 4 << 20;

/// Runs hyper's tasks until the token is cancelled.
#[derive(Clone, Default)]
pub struct Tasks(pub CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// What the two sides of one intercepted connection share.
pub struct Call {
    pub sandbox: Arc<Sandbox>,
    pub address: SocketAddrV4,
    pub server_name: String,
    pub tasks: Tasks,
    /// Cancelled when the guest should make a new connection for its next request.
    pub spent: CancellationToken,
}

pub enum Failure {
    /// The request was not sent.
    Unreachable(anyhow::Error),
    /// The destination or the guest broke off, and the request may have had its effect.
    Cut(hyper::Error),
}

pub struct Destination {
    /// What it chose by ALPN.
    pub protocol: Option<Vec<u8>>,
    sender: Mutex<Sender>,
}

impl Destination {
    pub async fn open(call: &Call, outside: Stream, offered: Vec<Vec<u8>>) -> Result<Self> {
        let (sender, protocol) = Sender::open(call, outside, offered).await?;
        Ok(Self { protocol, sender: sender.into() })
    }

    pub async fn send(&self, call: &Call, request: Request<Incoming>) -> Result<Response<Incoming>, Failure> {
        let reply = self.sender.lock().await.begin(request).await;
        let unsent = match reply.await {
            Ok(reply) => return Ok(reply),
            Err(mut error) => error.take_message().ok_or_else(|| Failure::Cut(error.into_error()))?,
        };
        let mut sender = self.sender.lock().await;
        // Another request may have done this meanwhile.
        if sender.is_closed() {
            *sender = self.reopen(call).await.map_err(Failure::Unreachable)?;
        }
        let reply = sender.begin(unsent).await;
        drop(sender);
        reply.await.map_err(|error| Failure::Cut(error.into_error()))
    }

    async fn reopen(&self, call: &Call) -> Result<Sender> {
        let Call { sandbox, address, server_name, .. } = call;
        let outside = outbound::connect(sandbox, &sandbox.settings(), *address, Some(server_name)).await?;
        let (sender, protocol) = Sender::open(call, outside, Vec::from_iter(self.protocol.clone())).await?;
        ensure!(protocol == self.protocol, "{server_name} now speaks another version of HTTP; connect again");
        Ok(sender)
    }
}

enum Sender {
    Http1 { sender: http1::SendRequest<Incoming>, may_upgrade: Arc<AtomicBool> },
    Http2(http2::SendRequest<Incoming>),
}

type Pending = Pin<Box<dyn Future<Output = Result<Response<Incoming>, TrySendError<Request<Incoming>>>> + Send>>;

impl Sender {
    async fn open(call: &Call, outside: Stream, offered: Vec<Vec<u8>>) -> Result<(Self, Option<Vec<u8>>)> {
        let secured = in_time(call.sandbox.roots().connect(outside, &call.server_name, offered)).await;
        let (outside, protocol) = secured.with_context(|| format!("TLS to {} failed", call.server_name))?;
        let open = if protocol.as_deref() == Some(HTTP_2) {
            Self::open_http_2(call, outside).await
        } else {
            Self::open_http_1(call, outside).await
        };
        Ok((open?, protocol))
    }

    async fn open_http_1(call: &Call, outside: Stream) -> hyper::Result<Self> {
        let mut builder = http1::Builder::new();
        builder.preserve_header_case(true).title_case_headers(true).max_buf_size(BUFFER).max_headers(MOST_HEADERS);
        let (sender, connection) = builder.handshake(TokioIo::new(outside)).await?;
        let may_upgrade = Arc::new(AtomicBool::new(false));
        let is_upgrading = may_upgrade.clone();
        let spent = call.spent.clone();
        call.tasks.execute(async move {
            let _ = connection.with_upgrades().await;
            // An upgrade ends HTTP too, but winding the guest's side down would spoil the reply that tells it so.
            if !is_upgrading.load(Relaxed) {
                spent.cancel();
            }
        });
        Ok(Self::Http1 { sender, may_upgrade })
    }

    async fn open_http_2(call: &Call, outside: Stream) -> hyper::Result<Self> {
        let mut builder = http2::Builder::new(call.tasks.clone());
        builder.initial_stream_window_size(REPLY_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        builder.max_send_buf_size(BUFFER).max_header_list_size(BUFFER as u32);
        let (sender, connection) = builder.handshake(TokioIo::new(outside)).await?;
        let spent = call.spent.clone();
        call.tasks.execute(async move {
            let _ = connection.await;
            spent.cancel();
        });
        Ok(Self::Http2(sender))
    }

    fn is_closed(&self) -> bool {
        match self {
            Self::Http1 { sender, .. } => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    /// Queues a request. Its reply can be awaited without holding the sender.
    async fn begin(&mut self, request: Request<Incoming>) -> Pending {
        match self {
            Self::Http1 { sender, may_upgrade } => {
                may_upgrade.store(request.headers().contains_key(UPGRADE), Relaxed);
                // If it has closed, the request comes back with the error.
                let _ = sender.ready().await;
                Box::pin(sender.try_send_request(request))
            }
            Self::Http2(sender) => Box::pin(sender.try_send_request(request)),
        }
    }
}
