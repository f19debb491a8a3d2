//! The node's own calls to a guest's agent. Its replies are bounded and timed, since a guest is not trusted.

use std::{
    io,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use aenv_api::{
    ErrorBody,
    agent::{connect, process},
    control::{self, Clock, InitReply, InitRequest},
    link::AGENT_PORT,
};
use axum::body::{Body, Bytes};
use http::{Request, StatusCode, header::CONTENT_TYPE, request::Builder};
use http_body_util::{BodyExt, Limited};
use serde::Serialize;

use super::link::Link;
use crate::error::{Error, Result};

/// The least time that a call gets while the agent shows signs of life. It is enough to sync a large page cache.
const TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_REPLY: usize = 64 << 10;
/// The most by which a guest's clock may start out late.
pub const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);
/// On a host where every call takes longer than that, a late clock is better than no start.
const MOST_CLOCK_CALLS: u32 = 3;

pub fn clock() -> Clock {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Clock { unix_nanos: now.as_nanos() as u64 }
}

pub async fn init(link: &Link, request: &InitRequest) -> Result<InitReply> {
    let mut started = Instant::now();
    let (status, reply) = exchange(link, control_request(control::INIT_PATH), json(request)?, LONGEST_REPLY).await?;
    // Only the guest can tell that the path of a mount is a file of its image, or a link into /proc.
    if status == StatusCode::BAD_REQUEST
        && !request.volumes.is_empty()
        && let Ok(refusal) = serde_json::from_slice::<ErrorBody>(&reply)
    {
        return Err(Error::invalid(format!("{:.1000}", refusal.message.escape_debug().to_string())));
    }
    if !status.is_success() {
        return Err(unexpected(status, &reply));
    }
    // The guest's clock is late by as much as the call that set it was held up.
    for _ in 0..MOST_CLOCK_CALLS {
        if started.elapsed() <= CLOCK_TOLERANCE {
            break;
        }
        started = Instant::now();
        call(link, control::CLOCK_PATH, &clock()).await?;
    }
    // The first release's agent says nothing, and no guest needs what a later one says.
    Ok(serde_json::from_slice(&reply).unwrap_or_default())
}

pub async fn call(link: &Link, path: &str, body: &(impl Serialize + Sync)) -> Result<()> {
    send(link, control_request(path), json(body)?).await.map(drop)
}

fn control_request(path: &str) -> Builder {
    Request::post(path).header(control::HEADER, control::VERSION)
}

fn json(body: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(body).map_err(failure)
}

/// Makes a control call that has no arguments.
pub async fn tell(link: &Link, path: &str) -> Result<()> {
    call(link, path, &serde_json::Map::new()).await
}

/// Runs a command the way the SDKs do, so that all it needs is in the guest's memory. Only for a guest without a token.
pub async fn rehearse(link: &Link) -> Result<()> {
    let arguments = ["-l", "-c", "true"].map(str::to_owned).into();
    let process = process::ProcessConfig { cmd: "/bin/bash".to_owned(), args: arguments, ..Default::default() };
    let start = process::StartRequest { process, stdin: Some(false), ..Default::default() };
    let request = Request::post(process::START).header(CONTENT_TYPE, connect::STREAM_CONTENT_TYPE);
    let mut decoder = connect::Decoder::default();
    decoder.push(&send(link, request.header(connect::TIMEOUT_HEADER, 20_000), connect::encode_message(&start)).await?);
    while let Ok(Some(connect::Frame::Message(process::EventResponse { event }))) = decoder.next_frame() {
        if let process::Event::End(end) = event
            && end.signal.is_some()
        {
            return Err(Error::internal(format!("bash ended with {}", end.error.unwrap_or_default())));
        }
    }
    Ok(())
}

async fn send(link: &Link, request: Builder, body: Vec<u8>) -> Result<Bytes> {
    let (status, body) = exchange(link, request, body, LONGEST_REPLY).await?;
    if status.is_success() { Ok(body) } else { Err(unexpected(status, &body)) }
}

pub(super) fn unexpected(status: StatusCode, body: &[u8]) -> Error {
    failure(format!("it answered {status}: {:.1000}", String::from_utf8_lossy(body).escape_debug().to_string()))
}

pub async fn exchange(
    link: &Link,
    request: Builder,
    body: Vec<u8>,
    longest_reply: usize,
) -> Result<(StatusCode, Bytes)> {
    let exchange = async {
        let request = request.body(Body::from(body)).map_err(failure)?;
        let response = link.send(AGENT_PORT, request).await.map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused | io::ErrorKind::TimedOut => silence(error),
            _ => Error::from(error).context("the guest's agent failed"),
        })?;
        let status = response.status();
        Ok((status, Limited::new(response, longest_reply).collect().await.map_err(failure)?.to_bytes()))
    };
    // The link notices a silent agent first. One that meets this limit still answers, and its guest may only be slow.
    let limit = TIMEOUT.max(link.agent_timeout().saturating_mul(2));
    let too_slow = |_| Error::unavailable(format!("the guest's agent took over {} s; try again", limit.as_secs()));
    tokio::time::timeout(limit, exchange).await.map_err(too_slow)?
}

fn silence(cause: impl std::fmt::Display) -> Error {
    Error::unresponsive(format!("the guest's agent does not answer ({cause})"))
}

pub(super) fn failure(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("the guest's agent failed: {cause}"))
}
