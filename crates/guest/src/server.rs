//! The HTTP server: accepts connections, checks who is calling, and routes.

mod access;
mod call;
mod connection;
pub mod reply;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use aenv_api::activity::JOURNAL_PATH;
use aenv_api::agent::connect::{STREAM_CONTENT_TYPE, encode_end};
use aenv_api::agent::{ARCHIVE_PATH, ENVS_PATH, FILES_PATH, HEALTH_PATH, METRICS_PATH};
use aenv_api::control::VOLUME_CONTENT_PATH;
use aenv_api::service;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket};

pub use self::call::{Call, next_chunk};
pub use self::connection::{Connection, Connections};
use self::reply::Reply;
use crate::agent::Agent;
use crate::error::{Code, Error, Result};
use crate::{control, files, metrics, process, services};

/// Bounds what hyper holds for each connection and direction.
const BUFFER_SIZE: usize = 256 << 10;
/// Keeps output in its process's buffer rather than in a socket that may die.
const MAX_UNSENT: libc::c_int = 128 << 10;

/// Opens the listening socket, with the options that connections inherit from it.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    use std::os::fd::AsRawFd;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    let value = std::ptr::from_ref(&MAX_UNSENT).cast();
    // SAFETY: this option reads one int.
    crate::error::checked(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, value, 4)
    })?;
    socket.bind(address)?;
    socket.listen(1024)
}

/// Serves for ever, each connection in a task of its own so that a panic ends nothing else.
///
/// Unless the listener `faces_host`, a peer with the host's address is a program of the guest that has taken it.
pub async fn accept(listener: TcpListener, agent: Rc<Agent>, faces_host: bool) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors or memory: the connection stays queued, so retrying at once would spin.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let from_host = agent.machine.is_none() || faces_host && peer.ip() == aenv_api::link::GATEWAY_ADDRESS;
        let (connection, socket) = Connection::new(stream, from_host);
        let (served, shared) = (connection.clone(), agent.clone());
        let task = tokio::task::spawn_local(async move {
            let service = hyper::service::service_fn(|request| {
                let (agent, connection) = (shared.clone(), served.clone());
                async move { Ok::<_, Infallible>(respond(agent, connection, request).await) }
            });
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder.auto_date_header(false).max_buf_size(BUFFER_SIZE);
            if builder.serve_connection(TokioIo::new(socket), service).await.is_ok() {
                served.close_cleanly();
            }
        });
        agent.connections.add(&connection, task.abort_handle());
    }
}

async fn respond(agent: Rc<Agent>, connection: Rc<Connection>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let is_rpc = path.starts_with("/process.") || path.starts_with("/filesystem.");
    let content_type = head.headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
    let is_stream = content_type.is_some_and(|value| value.starts_with(STREAM_CONTENT_TYPE.as_bytes()));
    let identity = agent.identity.borrow().clone();
    let has_body = !hyper::body::Body::is_end_stream(&body);
    route(Call { agent, connection, identity, head, body }).await.unwrap_or_else(|error| {
        // A body that was not read ends the connection, and the host must hear that before it sends another request.
        let closes = has_body && (!is_rpc || matches!(error.code, Code::Unauthenticated | Code::Unimplemented));
        let mut reply = match (is_rpc, is_stream) {
            (true, true) => reply::frames(encode_end(Err(error))),
            (true, false) => reply::with_status(error.code.http_status(), reply::json(&error)),
            (false, _) => reply::plain_error(error),
        };
        if closes {
            reply.headers_mut().insert(hyper::header::CONNECTION, hyper::header::HeaderValue::from_static("close"));
        }
        reply
    })
}

async fn route(mut call: Call) -> Result<Reply> {
    let (method, uri) = (call.head.method.clone(), call.head.uri.clone());
    let is_control = call.connection.from_host && call.header(aenv_api::control::HEADER).is_some();
    if is_control && let Some(rest) = uri.path().strip_prefix(VOLUME_CONTENT_PATH) {
        return files::serve_volume(rest, call).await;
    }
    if is_control && method == Method::POST {
        let body = call.bytes().await?;
        return control::call(&call.agent, &call.connection, uri.path(), &body).await;
    }
    if uri.path() == HEALTH_PATH {
        return Ok(reply::empty(StatusCode::NO_CONTENT));
    }
    access::check(&call)?;
    // Whatever a call wrote before that would be lost with the initramfs.
    if call.agent.machine.as_ref().is_some_and(|machine| !machine.has_root()) {
        return Err(Error::new(Code::Unavailable, "the sandbox's disk is not mounted yet; try again"));
    }
    match (&method, uri.path()) {
        (&Method::GET, METRICS_PATH) => return Ok(reply::json(&metrics::measure(&call.agent.cpu_times)?)),
        (&Method::GET, JOURNAL_PATH) => {
            let after = call.query("after").and_then(|position| position.parse().ok()).unwrap_or(0);
            return Ok(reply::json(&call.agent.processes.journal().since(after)?));
        }
        (_, path) if path.starts_with(service::LIST_PATH) => return services::serve(call).await,
        _ => call.identity = call.agent.services.identity(call.identity.clone(), call.header(service::HEADER))?,
    }
    match (method, uri.path()) {
        (Method::POST, path) if path.starts_with("/process.") => process::serve(path, call).await,
        (Method::POST, path) if path.starts_with("/filesystem.") => files::serve(path, call).await,
        (Method::GET, FILES_PATH) => files::download(call).await,
        (Method::POST, FILES_PATH) => files::upload(call).await,
        (Method::GET, ARCHIVE_PATH) => files::get_archive(call).await,
        (Method::PUT, ARCHIVE_PATH) => files::put_archive(call).await,
        (Method::GET, ENVS_PATH) => Ok(reply::json(&call.identity.environment())),
        (method, path) => Err(Error::new(Code::NotFound, format!("the agent has no route {method} {path}"))),
    }
}
