//! A connection whose TLS the proxy ends, so as to set the headers of its requests.
//!
//! It has one connection to the destination, which is verified for the guest's server name before the guest is answered.
//! Both speak the protocol that the destination chose, bodies pass as they come, and the end of either ends the other.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Request, Response, StatusCode,
    header::{CONTENT_TYPE, UPGRADE},
};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, client::conn as client, server::conn as server, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    hello::Hello,
    outbound::in_time,
    rewrite,
    sandbox::{MOST_REQUESTS, Sandbox},
    stream::Stream,
};

const HTTP_1: &[u8] = b"http/1.1";
const HTTP_2: &[u8] = b"h2";
/// Marks the replies that are the proxy's own.
const OWN_REPLY: HeaderName = HeaderName::from_static("aenv-egress-error");
/// Bounds a request's or a reply's head, and what waits to be sent on each side.
const BUFFER: usize = 128 << 10;
const MOST_HEADERS: usize = 256;
const MOST_STREAMS: u32 = 128;
/// How far a destination may send ahead of its guest, in one reply and in a whole connection.
const REPLY_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 4 << 20;

type Reply = Response<BoxBody<Bytes, hyper::Error>>;

/// If `outside` is a failure, the guest gets it as the reply to its request.
pub async fn serve(sandbox: Arc<Sandbox>, guest: Stream, hello: Hello, outside: Result<Stream>) -> Result<()> {
    let Hello { server_name, mut protocols } = hello;
    protocols.retain(|protocol| [HTTP_1, HTTP_2].contains(&protocol.as_slice()));
    let tasks = Tasks(CancellationToken::new());
    let _ends_tasks = tasks.0.clone().drop_guard();
    let spent = CancellationToken::new();
    let opened = async {
        let roots = sandbox.roots();
        let secured = in_time(roots.connect(outside?, &server_name, protocols.clone())).await;
        let (outside, protocol) = secured.with_context(|| format!("TLS to {server_name} failed"))?;
        anyhow::Ok((Destination::open(outside, protocol.as_deref(), &tasks, &spent).await?, protocol))
    };
    let (destination, protocol) = match opened.await {
        Ok((destination, protocol)) => (Ok(destination), protocol),
        Err(error) => (Err(format!("{error:#}")), protocols.into_iter().next()),
    };

    let settings = sandbox.settings();
    let signer = settings.signer.as_ref().context("the sandbox's header rules have been removed")?;
    let accepted = TlsAcceptor::from(signer.server_config(&server_name, protocol.as_deref())?).accept(guest).await;
    let guest = accepted.with_context(|| {
        format!("a program broke off TLS to {server_name}; have it trust /etc/ssl/certs/ca-certificates.crt")
    })?;
    let exchange = Exchange { sandbox, server_name, destination, spent, upgrade: Mutex::default() };
    Arc::new(exchange).serve(Stream::new(guest), protocol.as_deref() == Some(HTTP_2), tasks).await;
    Ok(())
}

/// Runs hyper's tasks for as long as their connection lasts.
#[derive(Clone)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

enum Destination {
    Http1 { sender: tokio::sync::Mutex<client::http1::SendRequest<Incoming>>, may_upgrade: Arc<AtomicBool> },
    Http2(client::http2::SendRequest<Incoming>),
}

impl Destination {
    /// Cancels `spent` once the connection takes no further request.
    async fn open(outside: Stream, protocol: Option<&[u8]>, tasks: &Tasks, spent: &CancellationToken) -> Result<Self> {
        use hyper::rt::Executor;
        let (outside, spent) = (TokioIo::new(outside), spent.clone());
        if protocol == Some(HTTP_2) {
            let mut builder = client::http2::Builder::new(tasks.clone());
            builder.initial_stream_window_size(REPLY_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
            builder.max_send_buf_size(BUFFER).max_header_list_size(BUFFER as u32);
            let (sender, connection) = builder.handshake(outside).await?;
            tasks.execute(async move {
                let _ = connection.await;
                spent.cancel();
            });
            return Ok(Self::Http2(sender));
        }
        let mut builder = client::http1::Builder::new();
        builder.preserve_header_case(true).title_case_headers(true).max_buf_size(BUFFER).max_headers(MOST_HEADERS);
        let (sender, connection) = builder.handshake(outside).await?;
        let may_upgrade = Arc::new(AtomicBool::new(false));
        let is_upgrading = may_upgrade.clone();
        tasks.execute(async move {
            let _ = connection.with_upgrades().await;
            // An upgrade ends HTTP too, but winding the guest's side down would spoil the reply that tells it so.
            if !is_upgrading.load(Relaxed) {
                spent.cancel();
            }
        });
        Ok(Self::Http1 { sender: sender.into(), may_upgrade })
    }

    async fn send(&self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1 { sender, may_upgrade } => {
                may_upgrade.store(request.headers().contains_key(UPGRADE), Relaxed);
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2(sender) => sender.clone().send_request(request).await,
        }
    }
}

struct Exchange {
    sandbox: Arc<Sandbox>,
    server_name: String,
    destination: Result<Destination, String>,
    /// Cancelled when the guest should make a new connection for its next request.
    spent: CancellationToken,
    /// The guest's side and the destination's, once that has agreed to another protocol.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

impl Exchange {
    async fn serve(self: Arc<Self>, guest: Stream, is_http_2: bool, tasks: Tasks) {
        let exchange = self.clone();
        let service = service_fn(move |request| exchange.clone().forward(request));
        // The two kinds of connection have these methods, and no trait in common.
        macro_rules! run {
            ($connection:expr) => {{
                let mut connection = std::pin::pin!($connection);
                if self.spent.run_until_cancelled(connection.as_mut()).await.is_none() {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }};
        }
        if is_http_2 {
            let mut builder = server::http2::Builder::new(tasks);
            builder.auto_date_header(false).max_concurrent_streams(MOST_STREAMS).max_send_buf_size(BUFFER);
            builder.initial_stream_window_size(BUFFER as u32).max_header_list_size(BUFFER as u32);
            return run!(builder.serve_connection(TokioIo::new(guest), service));
        }
        let mut builder = server::http1::Builder::new();
        builder.auto_date_header(false).preserve_header_case(true).header_read_timeout(None);
        builder.max_buf_size(BUFFER).max_headers(MOST_HEADERS);
        run!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
        let Some((guest, outside)) = self.upgrade.lock().take() else { return };
        if let Ok((guest, outside)) = tokio::try_join!(guest, outside) {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(outside)).await;
        }
    }

    /// If the destination breaks off, so does this, since clients know when they may then send a request again.
    async fn forward(self: Arc<Self>, mut request: Request<Incoming>) -> hyper::Result<Reply> {
        let Ok(place) = self.sandbox.requests.clone().try_acquire_owned() else {
            let cause = anyhow!("the sandbox has {MOST_REQUESTS} requests under way; wait for some");
            return Ok(self.refuse(StatusCode::TOO_MANY_REQUESTS, cause).await);
        };
        let destination = match &self.destination {
            Ok(destination) => destination,
            Err(cause) => {
                self.spent.cancel();
                return Ok(self.refuse(StatusCode::BAD_GATEWAY, anyhow!("{cause}")).await);
            }
        };
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        if let Err((status, cause)) = rewrite::confine(&mut head, &self.server_name) {
            return Ok(self.refuse(status, cause).await);
        }
        let settings = self.sandbox.settings();
        let rule = settings.proxying.rules.headers_for(&self.server_name);
        if let Err(cause) = rewrite::set_headers(&mut head.headers, rule, &self.sandbox.node).await {
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, cause).await);
        }
        let mut reply = destination.send(Request::from_parts(head, body)).await?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrade.lock() = Some((guest_upgrade, hyper::upgrade::on(&mut reply)));
        }
        let hold_place = move |error: hyper::Error| {
            let _until_the_body_is_dropped = &place;
            error
        };
        Ok(reply.map(|body| body.map_err(hold_place).boxed()))
    }

    async fn refuse(&self, status: StatusCode, cause: anyhow::Error) -> Reply {
        self.sandbox.node.report(&cause).await;
        let text = format!("aenv's egress proxy did not send this request: {cause:#}\n");
        let mut reply = Response::new(Full::from(text).map_err(|never| match never {}).boxed());
        *reply.status_mut() = status;
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        reply.headers_mut().insert(OWN_REPLY, HeaderValue::from_static("true"));
        reply
    }
}
