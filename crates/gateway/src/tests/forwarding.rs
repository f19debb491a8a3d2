//! Which node a gateway asks, what it tells it, and what it does with the answer.

use aenv_catalog::{Entry, Snapshot};
use aenv_node::Room;
use axum::response::{IntoResponse, Response};
use http::StatusCode;

use super::{Bench, Script, Seen, assert_has, head, until_closed};
use crate::{auth::Caller, error::Error, timeouts::Timeouts};

/// A SQLite catalog gives its sandboxes to a node of this name.
pub const OWNER: &str = "local";

async fn cluster(script: Script) -> Bench {
    Bench::start(&[OWNER, "second", "third"], script, Timeouts::default(), None).await
}

/// Adds a paused sandbox of `OWNER`'s, and returns its ID.
pub async fn add_sandbox(bench: &Bench) -> String {
    let entry: Entry = serde_json::from_str(include_str!("../../../catalog/tests/entry-1.json")).unwrap();
    let manifest = aenv_store::Manifest::parse(&entry.manifest).unwrap();
    let id = entry.paused[0].id.clone();
    bench.catalog.import(&Snapshot { id: uuid::Uuid::from_u128(0xa), manifest }, &entry).await.unwrap();
    assert_eq!(bench.catalog.sandbox(&id).await.unwrap().unwrap().node.as_deref(), Some(OWNER));
    id
}

fn done(_: usize, _: &Seen) -> Option<Response> {
    Some("[]".into_response())
}

fn full() -> Option<Response> {
    Some(Error::new(StatusCode::TOO_MANY_REQUESTS, "no room").with_code("node_full").into_response())
}

fn only(bench: &Bench) -> Seen {
    let seen = bench.take_seen();
    assert_eq!(seen.len(), 1);
    seen[0].clone()
}

#[tokio::test]
async fn a_request_about_a_sandbox_goes_to_its_node_which_needs_room_only_to_start_it() {
    let bench = cluster(done).await;
    let id = add_sandbox(&bench).await;
    for (request, room, kept) in [
        ("POST /v2/sandboxes/ID/connect", Some(Room::Now), None),
        ("POST /sandboxes/ID-aenv/resume", Some(Room::Now), None),
        ("POST /sandboxes/ID/rollback", Some(Room::Now), None),
        ("POST /sandboxes/ID/fork", None, Some(10)),
        ("PUT /sandboxes/ID/network", None, None),
        ("GET /sandboxes/ID/ports/80", None, None),
        ("GET /v2/sandboxes/ID/logs?limit=1", None, None),
        ("DELETE /sandboxes/ID", None, None),
    ] {
        let request = request.replace("ID", &id);
        assert_has(&bench.ask(&request, r#"{"count": 30}"#).await, &["200 OK"]);
        let seen = only(&bench);
        assert!(request.ends_with(&seen.uri), "{request}");
        assert_eq!((seen.node, seen.header.room, seen.header.kept), (OWNER, room, kept), "{request}");
        assert_eq!(seen.header.sandbox.unwrap().id, id);
    }
}

#[tokio::test]
async fn only_new_work_asks_for_room() {
    let bench = cluster(done).await;
    for (request, room) in [
        ("POST /v2/sandboxes", Some(Room::Now)),
        ("POST /sandboxes-cold", Some(Room::Now)),
        ("POST /templates/pull", Some(Room::Now)),
        ("POST /templates/import", Some(Room::Now)),
        ("POST /v2/templates/a/builds/b", Some(Room::Now)),
        ("POST /v3/templates", None),
        ("DELETE /templates/pull", None),
        ("DELETE /snapshots/a%2Fb", None),
    ] {
        assert_has(&bench.ask(request, "{}").await, &["200 OK"]);
        assert_eq!(only(&bench).header.room, room, "{request}");
    }
}

#[tokio::test]
async fn no_node_hears_of_what_the_gateway_answers_or_refuses() {
    let bench = cluster(done).await;
    let id = add_sandbox(&bench).await;
    for (request, status) in [
        ("GET /sandboxes/ID", "200 OK"),
        ("GET /ready", "204 No Content"),
        ("GET /nodes?all=true", "`all` is not a query parameter of this route"),
        ("POST /sandboxes/ID/new-feature", "404 Not Found"),
        ("POST /sandboxes/ID/arrive", "404 Not Found"),
        ("GET /running", "404 Not Found"),
        ("PUT /sandboxes/ID/pause", "405 Method Not Allowed"),
    ] {
        assert_has(&bench.ask(&request.replace("ID", &id), "").await, &[status]);
    }
    for request in ["POST /v2/sandboxes", "PUT /v2/sandboxes", "GET /absent"] {
        let forged = head(request, r#"aenv-peer: {"caller": {"kind": "gateway"}}"#);
        assert_has(&until_closed(bench.open(&forged).await).await, &["401 Unauthorized"]);
    }
    assert!(bench.take_seen().is_empty());
}

#[tokio::test]
async fn the_list_of_nodes_has_those_too_that_give_no_figures() {
    let bench = cluster(|_, seen| match seen.node {
        OWNER => Some(r#"[{"clusterID": "ours", "createFails": 7}]"#.into_response()),
        "second" => Some(r#"[{"id": "as the first release answers"}]"#.into_response()),
        _ => None,
    })
    .await;
    let list = bench.ask("GET /nodes?clusterID=ours", "").await;
    assert_has(&list, &["200 OK", r#""id":"local""#, r#""id":"second""#, r#""id":"third""#, r#""createFails":7"#]);
}

#[tokio::test]
async fn the_clusters_nodes_are_listed_while_none_of_them_answers() {
    let bench = cluster(|_, _| None).await;
    let list = bench.ask("GET /nodes?clusterID=ours", "").await;
    assert_has(&list, &["200 OK", r#""id":"local""#, r#""id":"second""#, r#""id":"third""#]);
}

#[tokio::test]
async fn the_node_is_told_who_is_calling() {
    let bench = cluster(done).await;
    let id = add_sandbox(&bench).await;
    bench.ask("POST /v2/sandboxes", "").await;
    assert_eq!(only(&bench).header.caller, administrator("server"));

    let reply = bench.ask("POST /keys", "").await;
    let made: aenv_api::key::CreatedKey = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    for (request, header, caller) in [
        ("POST /v3/templates", format!("authorization: Bearer {}", made.key), administrator(&made.details.id)),
        ("PUT /uploads/a?ticket=b", "accept: */*".to_owned(), Caller::Anonymous),
        ("GET /keys", format!("e2b-sandbox-id: {id}"), Caller::Anonymous),
    ] {
        until_closed(bench.open(&head(request, &header)).await).await;
        assert_eq!(only(&bench).header.caller, caller, "{request}");
    }
}

#[tokio::test]
async fn a_start_goes_from_node_to_node_and_then_waits_in_one_queue() {
    let bench = cluster(|_, _| full()).await;
    assert_has(&bench.ask("POST /v2/sandboxes", r#"{"timeout": 1}"#).await, &["429", "retry-after: 5", "node_full"]);
    let seen = bench.take_seen();
    let rooms: Vec<_> = seen.iter().flat_map(|seen| seen.header.room).collect();
    assert_eq!(rooms, [Room::Now, Room::Now, Room::Now, Room::Soon]);
    let mut asked: Vec<_> = seen[..3].iter().map(|seen| seen.node).collect();
    asked.sort();
    assert_eq!(asked, [OWNER, "second", "third"]);
    assert!(seen.iter().all(|seen| seen.body == r#"{"timeout": 1}"#));
}

#[tokio::test]
async fn a_node_that_refuses_is_not_asked_again() {
    let draining = |earlier, seen: &Seen| match earlier {
        0 | 1 => Some(Error::new(StatusCode::MISDIRECTED_REQUEST, "draining").into_response()),
        _ => done(earlier, seen),
    };
    let bench = cluster(draining).await;
    assert_has(&bench.ask("POST /v2/sandboxes", "").await, &["200 OK"]);
    let mut asked: Vec<_> = bench.take_seen().iter().map(|seen| seen.node).collect();
    asked.sort();
    assert_eq!(asked, [OWNER, "second", "third"]);
}

#[tokio::test]
async fn a_start_that_may_have_happened_is_repeated_by_nobody() {
    let hangs_up: Script = |_, _| None;
    let fails: Script = |_, _| Some(StatusCode::INTERNAL_SERVER_ERROR.into_response());
    for (script, status) in [(hangs_up, "502 Bad Gateway"), (fails, "500 Internal")] {
        let bench = cluster(script).await;
        assert_has(&bench.ask("POST /v2/sandboxes", "").await, &[status, "should-retry: false"]);
        only(&bench);
    }
    // The children have started, though the gateway cannot read which they are.
    let bench = cluster(|_, _| Some("[{".into_response())).await;
    let fork = format!("POST /sandboxes/{}/fork", add_sandbox(&bench).await);
    assert_has(&bench.ask(&fork, "").await, &["502 Bad Gateway", "should-retry: false"]);
}

#[tokio::test]
async fn a_passing_failure_invites_a_retry_through_the_gateway() {
    let invitation = ["503 Service Unavailable", "should-retry: true", "retry-after: 1"];
    let bench = cluster(|_, _| Some(Error::unavailable("the store is away").into_response())).await;
    let id = add_sandbox(&bench).await;
    for request in ["POST /v2/sandboxes", "POST /sandboxes/ID/fork", "POST /v2/sandboxes/ID/connect", "POST /store/gc"]
    {
        let reply = bench.ask(&request.replace("ID", &id), "").await;
        assert_has(&reply, &invitation);
        assert_has(&reply, &["the store is away"]);
        only(&bench);
    }
    let traffic = bench.open(&head("GET /", &format!("e2b-sandbox-id: {id}"))).await;
    assert_has(&until_closed(traffic).await, &invitation);

    let bench = cluster(|_, _| Some(Error::new(StatusCode::MISDIRECTED_REQUEST, "no lease").into_response())).await;
    let reply = bench.ask(&format!("POST /sandboxes/{}/pause", add_sandbox(&bench).await), "").await;
    assert_has(&reply, &invitation);
    assert_has(&reply, &["no_node", "no lease"]);
}

fn administrator(id: &str) -> Caller {
    Caller::Key { id: id.to_owned(), team: Default::default(), role: aenv_api::team::Role::Admin }
}
