//! A connection whose TLS the proxy ends, so as to set the headers of its requests.
//!
//! It has one connection to the destination, which is verified for the guest's server name before the guest is answered.
//! Both speak the protocol that the destination chose, bodies pass as they come, and the end of either ends the other.

use std::{error::Error, net::SocketAddrV4, sync::Arc};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn as server, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    destination::{BUFFER, Call, Destination, Failure, HTTP_1, HTTP_2, MOST_HEADERS, Tasks},
    hello::Hello,
    rewrite,
    sandbox::{MOST_REQUESTS, Sandbox},
    stream::Stream,
};

/// Marks the replies that are the proxy's own.
const OWN_REPLY: HeaderName = HeaderName::from_static("aenv-egress-error");
const MOST_STREAMS: u32 = 128;

type Reply = Response<BoxBody<Bytes, hyper::Error>>;

/// If `outside` is a failure, the guest gets it as the reply to its request.
pub async fn serve(
    sandbox: Arc<Sandbox>,
    guest: Stream,
    hello: Hello,
    address: SocketAddrV4,
    outside: Result<Stream>,
) -> Result<()> {
    let Hello { server_name, mut protocols } = hello;
    protocols.retain(|protocol| [HTTP_1, HTTP_2].contains(&protocol.as_slice()));
    let call = Call { sandbox, address, server_name, tasks: Tasks::default(), spent: CancellationToken::new() };
    let _ends_tasks = call.tasks.0.clone().drop_guard();
    let destination = async { Destination::open(&call, outside?, protocols.clone()).await }.await;
    let protocol = destination.as_ref().map_or(protocols.first(), |it| it.protocol.as_ref()).cloned();

    let settings = call.sandbox.settings();
    let signer = settings.signer.as_ref().context("the sandbox's header rules have been removed")?;
    let acceptor = TlsAcceptor::from(signer.server_config(&call.server_name, protocol.as_deref())?);
    let guest = acceptor.accept(guest).await.with_context(|| {
        format!("a program broke off TLS to {}; have it trust /etc/ssl/certs/ca-certificates.crt", call.server_name)
    })?;
    let exchange = Arc::new(Exchange { call, destination, upgrade: Mutex::default() });
    exchange.serve(Stream::new(guest), protocol.as_deref() == Some(HTTP_2)).await;
    Ok(())
}

struct Exchange {
    call: Call,
    destination: Result<Destination>,
    /// The guest's side and the destination's, once that has agreed to another protocol.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

impl Exchange {
    async fn serve(self: Arc<Self>, guest: Stream, is_http_2: bool) {
        let exchange = self.clone();
        let service = service_fn(move |request| exchange.clone().forward(request));
        // The two kinds of connection have these methods, and no trait in common.
        macro_rules! run {
            ($connection:expr) => {{
                let mut connection = std::pin::pin!($connection);
                if self.call.spent.run_until_cancelled(connection.as_mut()).await.is_none() {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }};
        }
        if is_http_2 {
            let mut builder = server::http2::Builder::new(self.call.tasks.clone());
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
    async fn forward(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Reply, Cut> {
        let Ok(place) = self.call.sandbox.requests.clone().try_acquire_owned() else {
            let cause = anyhow!("the sandbox has {MOST_REQUESTS} requests under way; wait for some");
            return Ok(self.refuse(StatusCode::TOO_MANY_REQUESTS, cause).await);
        };
        let destination = match &self.destination {
            Ok(destination) => destination,
            Err(cause) => {
                self.call.spent.cancel();
                return Ok(self.refuse(StatusCode::BAD_GATEWAY, anyhow!("{cause:#}")).await);
            }
        };
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        if let Err((status, cause)) = rewrite::confine(&mut head, &self.call.server_name) {
            return Ok(self.refuse(status, cause).await);
        }
        let settings = self.call.sandbox.settings();
        let rule = settings.proxying.rules.headers_for(&self.call.server_name);
        if let Err(cause) = rewrite::set_headers(&mut head.headers, rule, &self.call.sandbox.node).await {
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, cause).await);
        }
        // The values may have been long in coming.
        if self.call.sandbox.denies_since(&settings, self.call.address).await {
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, anyhow!("the sandbox's policy now denies it")).await);
        }
        let mut reply = match destination.send(&self.call, Request::from_parts(head, body)).await {
            Ok(reply) => reply,
            Err(Failure::Unreachable(cause)) => return Ok(self.refuse(StatusCode::BAD_GATEWAY, cause).await),
            Err(Failure::Cut(error)) => return Err(Cut::of(error)),
        };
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
        self.call.sandbox.node.report(self.call.address, &cause).await;
        let text = format!("aenv's egress proxy did not send this request: {cause:#}\n");
        let mut reply = Response::new(Full::from(text).map_err(|never| match never {}).boxed());
        *reply.status_mut() = status;
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        reply.headers_mut().insert(OWN_REPLY, HeaderValue::from_static("true"));
        reply
    }
}

/// Ends the guest's connection, or in HTTP/2 its stream, for the reason that this has as its source.
#[derive(Debug, thiserror::Error)]
#[error("the request was cut")]
struct Cut(#[source] Box<dyn Error + Send + Sync>);

impl Cut {
    /// A destination that is winding its connection down has not taken the request, and the guest may send it again.
    fn of(error: hyper::Error) -> Self {
        let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
        if cause.is_some_and(|cause| cause.is_go_away() && cause.reason() == Some(h2::Reason::NO_ERROR)) {
            return Self(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
        }
        Self(error.into())
    }
}
