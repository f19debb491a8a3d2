//! Passing a request to a node, and to the next if that one refuses.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::{
    API_KEY_HEADER, ErrorBody,
    sandbox::{Fork, ForkResult},
};
use aenv_node::Room;
use axum::{
    Json,
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    middleware,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use http::{
    Method, StatusCode, Version,
    header::{EXPECT, UPGRADE},
};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;

use super::{
    class::{Class, Goal, Purpose},
    connection::{Outcome, read},
    placement::Attempts,
    retry::{self, Basis, Next, Setback},
    routing::Choice,
    state::Cluster,
};
use crate::{
    auth::{ARRIVE_PATH, Caller, PeerHeader},
    error::{Error, Result},
    extract::whole_body,
    traffic::{Target, join, remove_hop_headers},
};

/// A body up to this size is kept, so that it can be sent again.
const SHORT_BODY: u64 = 64 << 10;
/// How long a request waits while no node can have it: one has just joined, or is being declared lost.
const NODE_WITHIN: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(250);
const MOST_REFUSALS: usize = 12;
/// A snapshot that this many nodes cannot load is at fault itself.
const MOST_LOADS: usize = 3;
/// So few children of a fork start sooner beside their parent, and share its memory there.
const LEAST_KEPT: u32 = 4;
const CHILDREN_AT_ONCE: usize = 16;

enum Payload {
    Whole(Bytes),
    Stream(Body),
}

impl Payload {
    async fn of(body: Body) -> Result<Self> {
        match body.size_hint().exact() {
            Some(..=SHORT_BODY) => whole_body(body).await.map(Self::Whole),
            _ => Ok(Self::Stream(body)),
        }
    }
}

/// What the node is told with each attempt at one request.
struct Sender {
    caller: Caller,
    /// The most children of a fork that stay with their parent.
    kept: Option<u32>,
    needs_services: bool,
}

/// Takes the requests that are for a sandbox's port, and lets those for the API go on.
pub async fn intercept(
    State(cluster): State<Arc<Cluster>>,
    request: Request,
    next: middleware::Next,
) -> Result<Response> {
    match Target::of(&cluster.shared, request).await? {
        (Some(target), request) => {
            cluster.forward_traffic(&target, request).await.map_err(|error| error.about(&target.id))
        }
        (None, request) => Ok(next.run(request).await),
    }
}

impl Cluster {
    /// Takes a request for the API. `named` is the sandbox or the volume of its path, if its class is about one.
    pub async fn forward(&self, class: Class, named: &str, caller: Caller, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(API_KEY_HEADER);
        let payload =
            if class.keeps_body() { Payload::Whole(whole_body(body).await?) } else { Payload::of(body).await? };
        let body: &[u8] = match &payload {
            Payload::Whole(bytes) => bytes,
            Payload::Stream(_) => &[],
        };
        let goal = match class {
            Class::Volume => self.goal_for_volume(named, &caller).await?,
            _ => class.goal(named, body, self.shared.image_metadata_key.as_deref()),
        };
        let kept = if class == Class::Fork { self.children_to_keep(body) } else { None };
        let needs_services = class.needs_services(body) || caller.team().is_some_and(|team| !team.is_default());
        let sender = Sender { caller, kept, needs_services };
        let response = self.pass(&goal, Request::from_parts(head, ()), payload, sender).await?;
        if kept.is_some() && response.status().is_success() {
            self.settle_children(response).await
        } else {
            Ok(response)
        }
    }

    /// None if there is no other node for a fork's children to go to.
    fn children_to_keep(&self, body: &[u8]) -> Option<u32> {
        let count = serde_json::from_slice::<Fork>(body).ok().and_then(|fork| fork.count).unwrap_or(1);
        let nodes = self.view().ready_peers().count() as u32;
        (nodes > 1).then(|| count.div_ceil(nodes).max(LEAST_KEPT))
    }

    async fn forward_traffic(&self, target: &Target, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        self.shared.keys.remove_from(&mut head.headers);
        let goal = Goal::Sandbox(target.id.clone(), Purpose::Traffic(target.port));
        let sender = Sender { caller: Caller::Anonymous, kept: None, needs_services: false };
        self.pass(&goal, Request::from_parts(head, ()), Payload::of(body).await?, sender).await
    }

    /// Has a node start a sandbox that is moving, and returns why it did not.
    pub(super) async fn land(&self, id: &str) -> Option<ErrorBody> {
        match self.order(Method::POST, ARRIVE_PATH, id, Purpose::Other).await {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(read(response).await.unwrap_or_else(Error::into_body)),
            Err(error) => Some(error.into_body()),
        }
    }

    /// A request of the gateway's own about a sandbox.
    async fn order(&self, method: Method, route: &str, id: &str, purpose: Purpose) -> Result<Response> {
        self.send_own(method, &route.replace("{id}", id), &Goal::Sandbox(id.to_owned(), purpose), false).await
    }

    /// A request of the gateway's own, to a route that the first release lacks. Gives the reply's JSON, or its error.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, uri: &str, goal: &Goal) -> Result<T> {
        let response = self.send_own(method, uri, goal, true).await?;
        match response.status() {
            status if status.is_success() => read(response).await,
            status => Err(Error::new(status, read::<ErrorBody>(response).await?.message)),
        }
    }

    async fn send_own(&self, method: Method, uri: &str, goal: &Goal, needs_services: bool) -> Result<Response> {
        let request = Request::builder().method(method).uri(uri).body(());
        let request = request.map_err(|error| Error::invalid(error.to_string()))?;
        let sender = Sender { caller: Caller::Gateway, kept: None, needs_services };
        self.pass(goal, request, Payload::Whole(Bytes::new()), sender).await
    }

    /// Answers a fork once all its children run, wherever that is.
    async fn settle_children(&self, response: Response) -> Result<Response> {
        let status = response.status();
        let timing = response.headers().get("server-timing").cloned();
        let settle = |child: ForkResult| async move {
            let Some(id) = child.sandbox.as_ref().map(|sandbox| sandbox.sandbox_id.clone()) else { return child };
            let Some(error) = self.land(&id).await else { return child };
            let _ = self.order(Method::DELETE, "/sandboxes/{id}", &id, Purpose::Delete).await;
            ForkResult { sandbox: None, error: Some(error) }
        };
        let children = futures::stream::iter(read::<Vec<ForkResult>>(response).await?).map(settle);
        let children: Vec<_> = children.buffered(CHILDREN_AT_ONCE).collect().await;
        Ok((status, timing.map(|timing| [("server-timing", timing)]), Json(children)).into_response())
    }

    async fn pass(&self, goal: &Goal, mut head: Request<()>, mut payload: Payload, sender: Sender) -> Result<Response> {
        let upgrade = head.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut head));
        remove_hop_headers(head.headers_mut(), upgrade.is_some());
        head.headers_mut().remove(EXPECT);
        head.extensions_mut().clear();
        *head.version_mut() = Version::HTTP_11;

        let mut attempts = Attempts {
            needs_services: sender.needs_services,
            team: sender.caller.team().cloned(),
            ..Attempts::default()
        };
        let mut refusals = 0;
        let mut deadline = None;
        let mut failed_load = None;
        let mut obstacle = match sender.needs_services {
            true => "none is ready that has been upgraded to this release".to_owned(),
            false => "none is ready, or this sandbox's has just been lost".to_owned(),
        };
        while refusals < MOST_REFUSALS {
            let Some(mut choice) = self.choose(goal, &attempts).await? else {
                if failed_load.is_some() || Instant::now() > *deadline.get_or_insert(Instant::now() + NODE_WITHIN) {
                    break;
                }
                tokio::time::sleep(RETRY).await;
                continue;
            };
            choice.header.caller = sender.caller.clone();
            choice.header.kept = sender.kept;
            let (setback, refusal) = match send(&choice, &head, &mut payload).await {
                Outcome::Answered(response) if may_be_unloadable(&response, goal, &choice, &payload) => {
                    let (response, is_unloadable) = read_failure(response).await;
                    if !is_unloadable || attempts.suspect.len() + 1 == MOST_LOADS {
                        return Ok(response);
                    }
                    failed_load = Some(response);
                    let peer = choice.node.as_ref().and_then(|node| self.view().live.get(node).cloned());
                    attempts.suspect.push(peer.map(|peer| peer.member.report.host.clone()).unwrap_or_default());
                    (Setback::Refused, None)
                }
                Outcome::Answered(mut response) => {
                    let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
                    remove_hop_headers(response.headers_mut(), upgrade.is_some());
                    if let Some(client) = upgrade {
                        let node = hyper::upgrade::on(&mut response);
                        join(choice.connection.cut.clone(), (), client, async { node.await.ok().map(TokioIo::new) });
                    }
                    return Ok(response.map(Body::new));
                }
                Outcome::Broken(cause) => return Ok(broken(goal, &cause)),
                Outcome::Refused(response) if response.status() == StatusCode::TOO_MANY_REQUESTS => {
                    (Setback::Full, Some(response))
                }
                Outcome::Refused(response) => {
                    obstacle = message(response).await;
                    (Setback::Refused, None)
                }
                Outcome::Unreachable(cause) => {
                    let node = if choice.basis == Basis::Owner { "the sandbox's node" } else { "a node" };
                    obstacle = format!("{node} cannot be reached ({cause})");
                    (Setback::Unreachable, None)
                }
            };
            match retry::decide(setback, choice.basis, choice.header.room) {
                Next::PassOver => attempts.full.extend(choice.node),
                Next::Exclude => {
                    attempts.unfit.extend(choice.node);
                    if let Goal::Start(Some(source)) = goal {
                        self.needs.lock().remove(&(attempts.team.clone(), source.clone()));
                    }
                }
                Next::GiveUp => match refusal {
                    Some(response) => return Ok(response.map(Body::new)),
                    None => break,
                },
            }
            if let Goal::Sandbox(id, _) = goal {
                self.locations.forget(id);
            }
            refusals += 1;
        }
        if let Some(response) = failed_load {
            return Ok(response);
        }
        Err(Error::unavailable(format!(
            "no node can take this request: {obstacle}; try again, and see `aenv node list`"
        ))
        .with_code("no_node"))
    }
}

async fn send(Choice { connection, header, .. }: &Choice, head: &Request<()>, payload: &mut Payload) -> Outcome {
    let body = match payload {
        Payload::Whole(bytes) => {
            return connection.send(head.clone().map(|()| bytes.clone().into()), header.clone()).await;
        }
        Payload::Stream(body) => body,
    };
    match connection.send(Request::default(), PeerHeader { is_probe: true, ..header.clone() }).await {
        Outcome::Answered(_) => {}
        Outcome::Broken(cause) => return Outcome::Unreachable(cause),
        outcome => return outcome,
    }
    let header = PeerHeader { room: header.room.map(|_| Room::Soon), ..header.clone() };
    match connection.send(head.clone().map(|()| std::mem::take(body)), header).await {
        Outcome::Refused(response) => Outcome::Broken(message(response).await),
        Outcome::Unreachable(cause) => Outcome::Broken(cause),
        outcome => outcome,
    }
}

/// Whether it is a node's own reply to a start that could be sent again. Replies to traffic may be a guest's.
fn may_be_unloadable(response: &http::Response<Incoming>, goal: &Goal, choice: &Choice, payload: &Payload) -> bool {
    let is_start = choice.header.room.is_some() && !matches!(goal, Goal::Sandbox(_, Purpose::Traffic(_)));
    is_start && matches!(payload, Payload::Whole(_)) && response.status() == StatusCode::INTERNAL_SERVER_ERROR
}

/// Also says whether the hypervisor refused the snapshot. No program has run then, so another node may try.
async fn read_failure(response: http::Response<Incoming>) -> (Response, bool) {
    let (mut head, body) = response.into_parts();
    remove_hop_headers(&mut head.headers, false);
    let Ok(body) = whole_body(Body::new(body)).await else { return (broken(&Goal::Any, "its reply was cut"), false) };
    let failure: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    (Response::from_parts(head, body.into()), failure["error_code"] == "snapshot_unloadable")
}

/// To the SDKs a 502 of a sandbox's means that it is gone, and a 503 of the API's that nothing was done.
fn broken(goal: &Goal, cause: &str) -> Response {
    let is_traffic = matches!(goal, Goal::Sandbox(_, Purpose::Traffic(_)));
    let status = if is_traffic { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_GATEWAY };
    let message = format!("the node gave no reply ({cause}), so the request may or may not have had its effect");
    Error::new(status, message).with_code("node_silent").without_retry().into_response()
}

async fn message(refusal: http::Response<Incoming>) -> String {
    read(refusal.map(Body::new)).await.unwrap_or_else(Error::into_body).message
}
