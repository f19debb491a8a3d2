//! Passing a request to a node, and to the next if that one refuses.

use std::time::{Duration, Instant};

use aenv_api::{
    API_KEY_HEADER, ErrorBody,
    sandbox::{Fork, ForkResult},
};
use aenv_node::Room;
use axum::{
    Json,
    body::{Body, Bytes, HttpBody},
    extract::Request,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use http::{
    HeaderValue, Method, StatusCode, Version,
    header::{EXPECT, UPGRADE},
};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;

use super::{
    Cluster,
    connection::Outcome,
    goal::{Attempts, Choice, Goal, Purpose},
};
use crate::{
    error::{Error, Result},
    extract::whole_body,
    peer::Errand,
    proxy::{join, remove_hop_headers},
    target::Target,
};

/// A body up to this size is kept, so that it can be sent again.
const SHORT_BODY: u64 = 64 << 10;
/// How long a request waits while no node can have it: one has just joined, or is being declared lost.
const NODE_WITHIN: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(250);
const MOST_REFUSALS: usize = 12;
/// So few children of a fork start sooner beside their parent, and share its memory there.
const LEAST_KEPT: u32 = 4;
const CHILDREN_AT_ONCE: usize = 16;
const LONGEST_REPLY: usize = 64 << 20;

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

impl Cluster {
    /// Takes a request for the API.
    pub async fn forward(&self, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(API_KEY_HEADER);
        let (mut goal, path) = (Goal::of(&head.method, head.uri.path()), head.uri.path().to_owned());
        let is_fork = head.method == Method::POST && path.ends_with("/fork") && matches!(goal, Goal::Sandbox(..));
        let (payload, mut kept) = match is_fork || matches!(goal, Goal::Start(_)) && path != "/templates/import" {
            true => (Payload::Whole(whole_body(body).await?), None),
            false => (Payload::of(body).await?, None),
        };
        match (&mut goal, &payload) {
            (Goal::Start(source), Payload::Whole(body)) => *source = self.source_in(&path, body),
            (_, Payload::Whole(body)) if is_fork => {
                let count = serde_json::from_slice::<Fork>(body).ok().and_then(|fork| fork.count).unwrap_or(1);
                let nodes = self.view().ready_peers().count() as u32;
                kept = (nodes > 1).then(|| count.div_ceil(nodes).max(LEAST_KEPT));
            }
            _ => {}
        }
        let response = self.pass(&goal, Request::from_parts(head, ()), payload, kept).await?;
        if kept.is_some() && response.status().is_success() {
            self.settle_children(response).await
        } else {
            Ok(response)
        }
    }

    pub async fn forward_traffic(&self, target: &Target, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        self.gateway.keys.remove_from(&mut head.headers);
        let goal = Goal::Sandbox(target.id.clone(), Purpose::Traffic(target.port));
        self.pass(&goal, Request::from_parts(head, ()), Payload::of(body).await?, None).await
    }

    /// Has a node start a sandbox that is moving, and returns why it did not.
    pub(super) async fn land(&self, id: &str) -> Option<ErrorBody> {
        match self.order(Method::POST, id, "/arrive", Purpose::Other).await {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(read(response).await.unwrap_or_else(Error::into_body)),
            Err(error) => Some(error.into_body()),
        }
    }

    async fn order(&self, method: Method, id: &str, action: &str, purpose: Purpose) -> Result<Response> {
        let request = Request::builder().method(method).uri(format!("/sandboxes/{id}{action}")).body(());
        let request = request.map_err(|error| Error::invalid(error.to_string()))?;
        self.pass(&Goal::Sandbox(id.to_owned(), purpose), request, Payload::Whole(Bytes::new()), None).await
    }

    /// Answers a fork once all its children run, wherever that is.
    async fn settle_children(&self, response: Response) -> Result<Response> {
        let (status, timing) = (response.status(), response.headers().get("server-timing").cloned());
        let settle = |child: ForkResult| async move {
            let Some(id) = child.sandbox.as_ref().map(|sandbox| sandbox.sandbox_id.clone()) else { return child };
            let Some(error) = self.land(&id).await else { return child };
            let _ = self.order(Method::DELETE, &id, "", Purpose::Delete).await;
            ForkResult { sandbox: None, error: Some(error) }
        };
        let children = futures::stream::iter(read::<Vec<ForkResult>>(response).await?).map(settle);
        let children: Vec<_> = children.buffered(CHILDREN_AT_ONCE).collect().await;
        Ok((status, timing.map(|timing| [("server-timing", timing)]), Json(children)).into_response())
    }

    async fn pass(
        &self,
        goal: &Goal,
        mut head: Request<()>,
        mut payload: Payload,
        kept: Option<u32>,
    ) -> Result<Response> {
        let upgrade = head.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut head));
        remove_hop_headers(head.headers_mut(), upgrade.is_some());
        head.headers_mut().remove(EXPECT);
        head.extensions_mut().clear();
        *head.version_mut() = Version::HTTP_11;

        let (mut attempts, mut refusals, mut deadline) = (Attempts::default(), 0, None);
        let mut obstacle = "none is ready, or this sandbox's has just been lost".to_owned();
        while refusals < MOST_REFUSALS {
            let Some(mut choice) = self.choose(goal, &attempts).await? else {
                if Instant::now() > *deadline.get_or_insert(Instant::now() + NODE_WITHIN) {
                    break;
                }
                tokio::time::sleep(RETRY).await;
                continue;
            };
            choice.errand.kept = kept;
            let is_full = match send(&choice, &head, &mut payload).await {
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
                Outcome::Refused(response) if response.status() != StatusCode::TOO_MANY_REQUESTS => {
                    obstacle = message(response).await;
                    false
                }
                // It has waited in a queue.
                Outcome::Refused(response) if choice.errand.room != Some(Room::Now) => {
                    return Ok(response.map(Body::new));
                }
                Outcome::Refused(_) => true,
                Outcome::Unreachable(cause) if choice.is_owner && choice.node.is_some() => {
                    obstacle = format!("the sandbox's node cannot be reached ({cause})");
                    break;
                }
                Outcome::Unreachable(cause) => {
                    obstacle = format!("a node cannot be reached ({cause})");
                    false
                }
            };
            match goal {
                Goal::Sandbox(id, _) => self.routes.forget(id),
                Goal::Start(Some(source)) if !is_full => drop(self.needs.lock().remove(source)),
                _ => {}
            }
            // An owner that has let go of a sandbox is still the one to queue on, if all the others are full too.
            if is_full {
                attempts.full.extend(choice.node)
            } else {
                attempts.unfit.extend(choice.node)
            }
            refusals += 1;
        }
        Err(Error::unavailable(format!(
            "no node can take this request: {obstacle}; try again, and see `aenv node list`"
        ))
        .with_code("no_node"))
    }
}

async fn send(Choice { connection, errand, .. }: &Choice, head: &Request<()>, payload: &mut Payload) -> Outcome {
    let body = match payload {
        Payload::Whole(bytes) => {
            return connection.send(head.clone().map(|()| bytes.clone().into()), errand.clone()).await;
        }
        Payload::Stream(body) => body,
    };
    match connection.send(Request::default(), Errand { is_probe: true, ..errand.clone() }).await {
        Outcome::Answered(_) => {}
        Outcome::Broken(cause) => return Outcome::Unreachable(cause),
        outcome => return outcome,
    }
    let errand = Errand { room: errand.room.map(|_| Room::Soon), ..errand.clone() };
    match connection.send(head.clone().map(|()| std::mem::take(body)), errand).await {
        Outcome::Refused(response) => Outcome::Broken(message(response).await),
        Outcome::Unreachable(cause) => Outcome::Broken(cause),
        outcome => outcome,
    }
}

/// To the SDKs a 502 of a sandbox's means that it is gone, and a 503 of the API's that nothing was done.
fn broken(goal: &Goal, cause: &str) -> Response {
    let is_traffic = matches!(goal, Goal::Sandbox(_, Purpose::Traffic(_)));
    let status = if is_traffic { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_GATEWAY };
    let message = format!("the node gave no reply ({cause}), so the request may or may not have had its effect");
    ([("should-retry", HeaderValue::from_static("false"))], Error::new(status, message).with_code("node_silent"))
        .into_response()
}

async fn message(refusal: http::Response<Incoming>) -> String {
    read(refusal.map(Body::new)).await.unwrap_or_else(Error::into_body).message
}

pub(super) async fn read<T: DeserializeOwned>(response: Response) -> Result<T> {
    let unreadable =
        |cause: String| Error::new(StatusCode::BAD_GATEWAY, format!("a node's reply cannot be read: {cause}"));
    let body = axum::body::to_bytes(response.into_body(), LONGEST_REPLY)
        .await
        .map_err(|error| unreadable(error.to_string()))?;
    serde_json::from_slice(&body).map_err(|error| unreadable(error.to_string()))
}
