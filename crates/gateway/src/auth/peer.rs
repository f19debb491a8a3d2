//! What a gateway tells a node with each request, and the node's check of it.
//!
//! Both are one header. Nodes and gateways of two releases share a cluster, so fields are only ever added.

use std::sync::Arc;

use aenv_node::{Node, Room};
use anyhow::Context;
use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower_service::Service;

use super::caller::Caller;
use crate::error::{Error, Refusal};

pub const PEER_HEADER: &str = "aenv-peer";
/// Lists the ID and generation of each sandbox that runs on the node.
pub const RUNNING_PATH: &str = "/running";
/// Has the node start a sandbox that is between two.
pub const ARRIVE_PATH: &str = "/sandboxes/{id}/arrive";
/// Gives another node a blob that is on this one's disk.
pub const BLOB_PATH: &str = "/blobs/{blob}";
const REFUSED: &str = " refused";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerHeader {
    pub token: String,
    pub caller: Caller,
    pub sandbox: Option<KnownSandbox>,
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
pub struct KnownSandbox {
    pub id: String,
    pub generation: i64,
    pub as_running: bool,
}

/// What a node says of a request, in its reply's header.
pub enum Verdict {
    Accepted,
    /// Nothing was done.
    Refused,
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

    /// None if the reply is not the node's.
    pub(crate) fn read_reply(&self, header: Option<&HeaderValue>) -> Option<Verdict> {
        let (token, rest) = header?.as_bytes().split_at_checked(self.of_node.len())?;
        let verdict = if rest == REFUSED.as_bytes() { Verdict::Refused } else { Verdict::Accepted };
        bool::from(token.ct_eq(self.of_node.as_bytes())).then_some(verdict)
    }

    /// None if the request is not a gateway's.
    fn read_request(&self, header: Option<HeaderValue>) -> Option<PeerHeader> {
        let header: PeerHeader = serde_json::from_slice(header?.as_bytes()).ok()?;
        bool::from(header.token.as_bytes().ct_eq(self.of_gateway.as_bytes())).then_some(header)
    }
}

struct Guard {
    node: Node,
    credentials: Credentials,
    direct: Router,
}

/// Lets only gateways through to `router`, and only with requests that are this node's. Everyone else gets `direct`.
pub fn guard(router: Router, direct: Router, node: Node) -> anyhow::Result<Router> {
    let credentials = Credentials::derive(node.secret().context("the node is in no cluster")?, node.catalog().node());
    Ok(router.layer(from_fn_with_state(Arc::new(Guard { node, credentials, direct }), check)))
}

async fn check(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let Guard { node, credentials, direct } = &*guard;
    let Some(header) = credentials.read_request(request.headers_mut().remove(PEER_HEADER)) else {
        return direct.clone().call(request).await.into_response();
    };
    let accepted = match (&header.sandbox, header.room) {
        (Some(sandbox), room) => node.accept_for(&sandbox.id, sandbox.generation, sandbox.as_running, room).await,
        (None, Some(room)) => node.accept(room),
        (None, None) => Ok(()),
    };
    let mut response = match accepted {
        Err(error) => Error::from(error).into_response(),
        Ok(()) if header.is_probe => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => {
            request.extensions_mut().insert(header);
            next.run(request).await
        }
    };
    // This replaces whatever a guest has sent under the name.
    let verdict = if response.extensions().get::<Refusal>().is_some() { REFUSED } else { "" };
    if let Ok(proof) = HeaderValue::try_from(format!("{}{verdict}", credentials.of_node)) {
        response.headers_mut().insert(PEER_HEADER, proof);
    }
    response
}

#[cfg(test)]
mod tests {
    use aenv_api::team::{Role, Team};

    use super::{super::caller::Permission, *};

    #[test]
    fn a_node_takes_the_caller_from_gateways_of_any_release() {
        let credentials = Credentials::derive("secret", "node");
        let caller = |token: &str, rest: &str| {
            let header = HeaderValue::try_from(format!(r#"{{"token":"{token}"{rest}}}"#)).unwrap();
            credentials.read_request(Some(header)).map(|header| header.caller)
        };
        let token = &credentials.of_gateway;
        let first_release = r#","sandbox":null,"port":null,"room":"now","kept":null,"is_probe":false"#;
        assert_eq!(caller(token, first_release), Some(Caller::Gateway));

        let client = caller(token, r#","caller":{"kind":"key","id":"a","added_later":1}"#).unwrap();
        assert_eq!(client, Caller::Key { id: "a".to_owned(), team: Team::default(), role: Role::Admin });
        assert!(Permission::Read.allows(&client) && !Permission::Peer.allows(&client));

        let stranger = caller(token, r#","caller":{"kind":"added_later"}"#).unwrap();
        assert!(Permission::Public.allows(&stranger) && !Permission::Read.allows(&stranger));

        assert_eq!(caller(&Credentials::derive("secret", "another").of_gateway, ""), None);
        assert_eq!(caller(&credentials.of_node, ""), None);
    }
}
