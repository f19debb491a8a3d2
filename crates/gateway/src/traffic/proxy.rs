//! Passes requests and raw connections into a sandbox, unbuffered and without a time limit.

use std::{io, sync::Arc};

use aenv_api::{
    ACCESS_TOKEN_HEADER,
    agent::{HEALTH_PATH, connect::STREAM_CONTENT_TYPE, process},
    control,
    link::AGENT_PORT,
    network::{TRAFFIC_TOKEN_HEADER, TUNNEL_PROTOCOL},
};
use aenv_catalog::Sandbox as Record;
use aenv_node::{Entrance, Link, Node};
use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{
    HeaderMap, HeaderValue, StatusCode, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, EXPECT, HOST, PROXY_AUTHORIZATION, UPGRADE,
    },
};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use subtle::ConstantTimeEq;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use super::{
    commands,
    cut::{self, for_traffic},
    target::{Target, parse_port},
    tls,
};
use crate::{
    error::{Error, Result},
    extract::{Path, SandboxId},
    shared::Shared,
};

pub async fn intercept(
    State((node, shared)): State<(Node, Arc<Shared>)>,
    request: Request,
    next: Next,
) -> Result<Response> {
    match Target::of(&shared, request).await? {
        (Some(target), request) => {
            forward(&node, &shared, &target, request).await.map_err(|error| error.about(&target.id))
        }
        (None, request) => Ok(next.run(request).await),
    }
}

async fn forward(node: &Node, shared: &Shared, target: &Target, mut request: Request) -> Result<Response> {
    let port = target.port;
    let given = request.headers_mut().remove(TRAFFIC_TOKEN_HEADER);
    // The agent checks a token of its own, and the SDKs never send it this one.
    let admits = move |record: &Record| match record.options.traffic_token.as_ref().filter(|_| port != AGENT_PORT) {
        Some(token) => given.as_ref().is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into()),
        None => true,
    };
    let entrance = node.entrance(&target.id, admits).await.map_err(for_traffic)?;
    // A parked guest is well, and would answer only once it runs again.
    if port == AGENT_PORT && request.uri().path() == HEALTH_PATH && entrance.as_ref().is_some_and(Entrance::is_parked) {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let Some(Entrance { link, record, .. }) = entrance else {
        let advice = "this sandbox's ports are private; send its trafficAccessToken in E2B-Traffic-Access-Token";
        return Err(Error::new(StatusCode::FORBIDDEN, advice));
    };

    let stream = Arc::new(link.open_stream()?);
    // A raw connection to the agent would get past the removal of the control header.
    let upgrade =
        (port != AGENT_PORT && request.headers().contains_key(UPGRADE)).then(|| hyper::upgrade::on(&mut request));
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    remove_hop_headers(headers, upgrade.is_some());
    headers.remove(control::HEADER);
    headers.remove(EXPECT);
    shared.keys.remove_from(headers);
    if let Some(masked) = record.options.masked_host(port).and_then(|host| HeaderValue::try_from(host).ok())
        && let Some(original) = headers.insert(HOST, masked)
    {
        headers.insert("x-forwarded-host", original);
    }

    if port == AGENT_PORT && request.uri().path() == process::START && has_token(request.headers(), &record) {
        request = commands::noting(request, link.clone());
    }

    let reader = cut::Reader::of(request.headers());
    let response = match record.options.network.https_ports.iter().flatten().any(|listed| *listed == port) {
        true => tls::send(&link, port, request).await,
        false => link.send(port, request).await,
    };
    let mut response = match response {
        Ok(response) => response.map(Body::new),
        Err(error) => return Err(unreachable(node, &target.id, &link, port, error).await),
    };
    let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    remove_hop_headers(response.headers_mut(), upgrade.is_some());
    if let Some(client) = upgrade {
        let guest = hyper::upgrade::on(&mut response);
        join(link.cut(), stream.clone(), client, async { guest.await.ok().map(TokioIo::new) });
    }
    // A signed URL shows a guest's file on the console's origin.
    if port == AGENT_PORT {
        response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
    // An old guest server must not make the client's connection one that ends with the reply.
    *response.version_mut() = Version::HTTP_11;
    if port == AGENT_PORT && is_open_stream(response.headers()) {
        response = response
            .map(|body| cut::explaining_end(body, reader, link.cut(), node.catalog().clone(), record.id.clone()));
    }
    let open = (port == AGENT_PORT).then(|| link.open_reply());
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _held = (&open, &stream);
            frame
        }))
    }))
}

/// Whether the agent will take the request. Whoever lacks the token must not be able to add to the sandbox's record.
fn has_token(headers: &HeaderMap, record: &Record) -> bool {
    headers.get(ACCESS_TOKEN_HEADER).is_some_and(|given| given.as_bytes().ct_eq(record.access_token.as_bytes()).into())
}

/// `GET /sandboxes/{id}/ports/{port}`: turns the client's connection into one to that port.
pub async fn tunnel(
    State(node): State<Node>,
    Path((SandboxId(id), port)): Path<(SandboxId, String)>,
    mut request: Request,
) -> Result<Response> {
    let port = parse_port(&port)?;
    if port == AGENT_PORT {
        return Err(Error::invalid(format!("port {port} is the agent's, and cannot be forwarded")));
    }
    let protocol = request.headers().get(UPGRADE).map(HeaderValue::as_bytes).unwrap_or_default();
    if !protocol.eq_ignore_ascii_case(TUNNEL_PROTOCOL.as_bytes()) {
        return Err(Error::invalid(format!("send `Connection: upgrade` and `Upgrade: {TUNNEL_PROTOCOL}`")));
    }
    let link = node.link(&id).await?;
    let stream = link.open_stream()?;
    let guest = match link.connect(port).await {
        Ok(guest) => guest,
        Err(error) => return Err(unreachable(&node, &id, &link, port, error).await.about(&id)),
    };
    join(link.cut(), stream, hyper::upgrade::on(&mut request), async { Some(guest) });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL_PROTOCOL)]).into_response())
}

/// Copies both ways, passing on each half-close, until both ends have closed or `cut` is cancelled.
pub fn join<T: AsyncRead + AsyncWrite + Unpin + Send>(
    cut: CancellationToken,
    stream: impl Send + 'static,
    client: OnUpgrade,
    guest: impl Future<Output = Option<T>> + Send + 'static,
) {
    tokio::spawn(cut.run_until_cancelled_owned(async {
        let _held = stream;
        if let (Ok(client), Some(mut guest)) = tokio::join!(client, guest) {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut guest).await;
        }
    }));
}

/// Why a request got no reply from the guest.
async fn unreachable(node: &Node, id: &str, link: &Link, port: u16, error: io::Error) -> Error {
    // The agent listens for as long as its guest lives.
    let is_cut = if port == AGENT_PORT { cut::is_imminent(&link.cut()).await } else { link.cut().is_cancelled() };
    if is_cut { cut::explain(node.catalog(), id).await } else { no_reply(id, port, &error) }
}

/// Why a guest that still runs gave no reply.
fn no_reply(id: &str, port: u16, error: &io::Error) -> Error {
    if matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) {
        return Error::unavailable(format!("the server cannot open a connection to the sandbox: {error}; try again"));
    }
    // By these words the SDKs tell a sandbox that runs from one that is gone.
    let closed = format!("The sandbox is running but port is not open: {port}");
    let bad_gateway = |message| Error::new(StatusCode::BAD_GATEWAY, message);
    match error.kind() {
        io::ErrorKind::ConnectionRefused | io::ErrorKind::TimedOut if port == AGENT_PORT => {
            let advice = format!("try again, or see `aenv logs {id}`");
            let message = format!("{closed}. Its agent does not answer ({error}); {advice}");
            bad_gateway(message).with_code("sandbox_guest_unresponsive")
        }
        io::ErrorKind::ConnectionRefused => bad_gateway(closed),
        _ => bad_gateway(format!("The sandbox's port {port} gave no valid reply: {error}")),
    }
}

/// Whether a reply is a Connect stream that is still being written.
fn is_open_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind == STREAM_CONTENT_TYPE) && !headers.contains_key(CONTENT_LENGTH)
}

/// Removes the headers that describe one connection rather than the message.
pub fn remove_hop_headers(headers: &mut HeaderMap, upgrading: bool) {
    headers.remove("keep-alive");
    headers.remove(PROXY_AUTHORIZATION);
    if !upgrading {
        headers.remove(CONNECTION);
        headers.remove(UPGRADE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;

    #[test]
    fn a_silent_agent_is_told_from_a_closed_port_and_from_the_hosts_own_trouble() {
        let unresponsive = Some("sandbox_guest_unresponsive");
        for (port, error, status, code) in [
            (AGENT_PORT, io::Error::from(io::ErrorKind::TimedOut), 502, unresponsive),
            (AGENT_PORT, io::ErrorKind::ConnectionRefused.into(), 502, unresponsive),
            (AGENT_PORT, io::Error::other("not HTTP"), 502, None),
            (AGENT_PORT, Errno::MFILE.into(), 503, None),
            (80, io::ErrorKind::ConnectionRefused.into(), 502, None),
            (80, io::ErrorKind::TimedOut.into(), 502, None),
        ] {
            let response = no_reply("any", port, &error).into_response();
            assert_eq!(response.status(), status, "{port} {error}");
            assert_eq!(response.extensions().get::<Code>().map(|code| code.0), code, "{port} {error}");
        }
    }
}
