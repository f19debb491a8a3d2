//! Passes requests with routing headers into a sandbox, unbuffered and without a time limit.

use std::io;

use aenv_api::{API_KEY_HEADER, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, control, link::AGENT_PORT};
use aenv_node::{ErrorKind, Node};
use axum::{
    Json,
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{
    HeaderMap, StatusCode, Version,
    header::{CONNECTION, EXPECT, PROXY_AUTHORIZATION, UPGRADE},
};
use hyper_util::rt::TokioIo;
use serde_json::json;

use crate::error::Error;

pub async fn intercept(State(node): State<Node>, request: Request, next: Next) -> Response {
    let [id, port] = [SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER]
        .map(|name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()));
    let Some(id) = id else { return next.run(request).await };
    let port = port.map_or(Some(AGENT_PORT), |port| port.parse().ok().filter(|port| *port != 0));
    let Some(port) = port else {
        return Error::invalid("E2b-Sandbox-Port must be a number from 1 to 65535").into_response();
    };
    // The SDKs take a sandbox for gone only on this status, and tell the cases apart by these words.
    forward(&node, &id, port, request).await.unwrap_or_else(|message| {
        (StatusCode::BAD_GATEWAY, Json(json!({"code": 502, "message": message, "sandboxId": id}))).into_response()
    })
}

async fn forward(node: &Node, id: &str, port: u16, mut request: Request) -> Result<Response, String> {
    let link = match node.link(id).await {
        Ok(link) => link,
        Err(error) if error.kind == ErrorKind::NotFound => return Err(format!("The sandbox was not found ({error})")),
        Err(error) => return Ok(Error::from(error).into_response()),
    };
    // A raw connection to the agent would get past the removal of the control header.
    let upgrade =
        (port != AGENT_PORT && request.headers().contains_key(UPGRADE)).then(|| hyper::upgrade::on(&mut request));
    remove_hop_headers(request.headers_mut(), upgrade.is_some());
    for name in [API_KEY_HEADER, control::HEADER, EXPECT.as_str()] {
        request.headers_mut().remove(name);
    }
    *request.version_mut() = Version::HTTP_11;

    let mut response = link.send(port, request).await.map_err(|error| match error.kind() {
        _ if link.cut().is_cancelled() => "The sandbox was not found (it stopped during the request)".to_owned(),
        io::ErrorKind::ConnectionRefused => format!("The sandbox is running but port is not open: {port}"),
        _ => format!("The sandbox's port {port} gave no valid reply: {error}"),
    })?;
    let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    remove_hop_headers(response.headers_mut(), upgrade.is_some());
    if let Some(client) = upgrade {
        let guest = hyper::upgrade::on(&mut response);
        tokio::spawn(link.cut().run_until_cancelled_owned(async {
            if let Ok((client, guest)) = tokio::try_join!(client, guest) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await;
            }
        }));
    }
    Ok(response.map(Body::new))
}

/// Removes the headers that describe one connection rather than the message.
fn remove_hop_headers(headers: &mut HeaderMap, upgrading: bool) {
    headers.remove("keep-alive");
    headers.remove(PROXY_AUTHORIZATION);
    if !upgrading {
        headers.remove(CONNECTION);
        headers.remove(UPGRADE);
    }
}
