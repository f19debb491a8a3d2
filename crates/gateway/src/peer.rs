//! What a gateway tells a node with each request, and the node's check of it.
//!
//! Both are one header. Nodes and gateways of two releases share a cluster, so fields are only ever added.

use std::sync::Arc;

use aenv_node::{Node, Room};
use anyhow::Context;
use axum::{
    Extension, Json, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    Gateway,
    error::{Error, Refusal, Result},
    extract::SandboxId,
    metrics,
    reply::OpenMetrics,
};

pub const HEADER: &str = "aenv-peer";
/// Lists the ID and generation of each sandbox that runs on the node.
pub const RUNNING_PATH: &str = "/running";
const REFUSED: &str = " refused";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Errand {
    pub token: String,
    pub sandbox: Option<Known>,
    /// Present if the request is for this port of the sandbox, and not for the API.
    pub port: Option<u16>,
    pub room: Option<Room>,
    /// The most children of a fork that stay with their parent.
    pub kept: Option<u32>,
    /// Only asks whether the node would accept the request, whose body cannot be sent twice.
    pub is_probe: bool,
}

/// A sandbox, as the gateway knows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Known {
    pub id: String,
    pub generation: i64,
    pub as_running: bool,
}

/// What gateways and one node prove themselves to each other with. Neither token is of use for another node.
pub struct Credentials {
    pub of_gateway: String,
    pub of_node: String,
}

impl Credentials {
    pub fn derive(secret: &str, node: &str) -> Self {
        let token = |role| hex::encode(Sha256::digest(format!("{role} {node} {secret}")));
        Self { of_gateway: token("gateway"), of_node: token("node") }
    }

    /// Whether a reply is a refusal, if it is the node's at all.
    pub(crate) fn read_reply(&self, header: Option<&HeaderValue>) -> Option<bool> {
        let (token, rest) = header?.as_bytes().split_at_checked(self.of_node.len())?;
        bool::from(token.ct_eq(self.of_node.as_bytes())).then_some(rest == REFUSED.as_bytes())
    }
}

/// The routes that only gateways use.
pub fn routes() -> Router<Node> {
    let arrive = async |State(node): State<Node>, SandboxId(id): SandboxId| -> Result<StatusCode> {
        node.receive(&id).await?;
        Ok(StatusCode::NO_CONTENT)
    };
    Router::new()
        .route(RUNNING_PATH, get(async |State(node): State<Node>| Json(node.reachable())))
        .route("/sandboxes/{id}/arrive", post(arrive))
}

/// Lets only gateways through to `router`, and only with requests that are this node's.
pub fn guard(router: Router, node: Node, gateway: Arc<Gateway>) -> anyhow::Result<Router> {
    let credentials = Credentials::derive(node.secret().context("the node is in no cluster")?, node.catalog().node());
    Ok(router.layer(from_fn_with_state((node, gateway, Arc::new(credentials)), check)))
}

async fn check(
    State((node, gateway, credentials)): State<(Node, Arc<Gateway>, Arc<Credentials>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let errand =
        request.headers_mut().remove(HEADER).and_then(|text| serde_json::from_slice::<Errand>(text.as_bytes()).ok());
    let Some(errand) = errand.filter(|errand| errand.token.as_bytes().ct_eq(credentials.of_gateway.as_bytes()).into())
    else {
        return match (request.uri().path(), node.accept(Room::Soon)) {
            ("/health", _) | ("/ready", Ok(())) => StatusCode::NO_CONTENT.into_response(),
            ("/metrics", _) => scrape(node, gateway, request.into_parts().0.headers).await.into_response(),
            ("/ready", Err(error)) => Error::unavailable(error.message).into_response(),
            _ => Error::new(StatusCode::UNAUTHORIZED, "this is a cluster's node; send requests to a gateway")
                .into_response(),
        };
    };
    let accepted = match (&errand.sandbox, errand.room) {
        (Some(Known { id, generation, as_running }), room) => node.accept_for(id, *generation, *as_running, room).await,
        (None, Some(room)) => node.accept(room),
        (None, None) => Ok(()),
    };
    let mut response = match accepted {
        Err(error) => Error::from(error).into_response(),
        Ok(()) if errand.is_probe => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => {
            request.extensions_mut().insert(errand);
            next.run(request).await
        }
    };
    // This replaces whatever a guest has sent under the name.
    let verdict = if response.extensions().get::<Refusal>().is_some() { REFUSED } else { "" };
    if let Ok(proof) = HeaderValue::try_from(format!("{}{verdict}", credentials.of_node)) {
        response.headers_mut().insert(HEADER, proof);
    }
    response
}

/// The one thing that a node tells the holder of an API key.
async fn scrape(node: Node, gateway: Arc<Gateway>, headers: HeaderMap) -> Result<OpenMetrics> {
    gateway.keys.refresh().await;
    gateway.keys.check(&headers).await?;
    metrics::of_node(State(node), Extension(gateway)).await
}
