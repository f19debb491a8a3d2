//! Header rules.

use std::{
    io::ErrorKind,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use aenv_api::{egress::Reference, link::GATEWAY_ADDRESS};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    outside::{PRIVATE, SOCKS, address_of},
    stage::{Machine, PUBLIC, SILENCE, wait_until},
    world::{Body, Guest, Session, in_a_world, rules},
};

const PROTOCOLS: [&str; 2] = ["http/1.1", "h2"];
const KEY: &str = "${e2b.secrets.key}";

#[track_caller]
fn assert_refusal(outcome: String, status: &str, cause: &str) {
    assert!(outcome.starts_with(status) && outcome.contains(cause), "{outcome}");
}

#[test]
fn each_request_gets_the_rule_and_the_secret_of_its_time() {
    in_a_world(&[], async |world| {
        for protocol in PROTOCOLS {
            world.node.lock().secrets.clear();
            let mut guest = world.sandbox(json!({"rules": rules(&["api.test"], KEY)})).await;
            let mut session = guest.https("api.test", protocol).await.unwrap();
            assert_refusal(session.outcome(session.request("/unsent")).await, "502", "secret named key");
            world.set_secret("key", "first");
            let with_its_own = session.request("/").header("x-key", "a").header("x-key", KEY);
            assert_eq!(session.outcome(with_its_own).await, "first");
            world.set_secret("key", "second");
            assert_eq!(session.get().await, "second");
            world.set_secret("key", "hunter2\r\nX-Other: 1");
            let refusal = session.outcome(session.request("/unsent")).await;
            assert!(refusal.contains("line break") && !refusal.contains("hunter2"), "{refusal}");

            world.set_network(&mut guest, json!({"rules": rules(&["*.test"], "plain")})).await;
            assert_eq!(session.get().await, "plain");
            world.set_network(&mut guest, json!({})).await;
            assert_eq!(session.outcome(session.request("/").header("x-key", KEY)).await, KEY);
        }
        assert!(!world.outside.requests.lock().contains(&"/unsent".to_owned()));
    });
}

#[test]
fn a_random_placeholder_is_expanded_only_for_a_guest_that_sends_it() {
    in_a_world(&[], async |world| {
        world.node.lock().secrets.insert(Reference::Random("R4nd".to_owned()), "value".to_owned());
        let exact = "Bearer ${e2b.secrets.v2.R4nd}";
        let guest = world.sandbox(json!({"rules": rules(&["api.test"], &format!(" {exact}\t"))})).await;
        let mut session = guest.https("api.test", "http/1.1").await.unwrap();
        let cases: [(&[&str], _); 4] =
            [(&[exact], "Bearer value"), (&[], ""), (&["${e2b.secrets.v2.R4nd}"], ""), (&[exact, exact], "")];
        for (sent, seen) in cases {
            let request = sent.iter().fold(session.request("/"), |request, value| request.header("x-key", *value));
            assert_eq!(session.outcome(request).await, seen, "{sent:?}");
        }
    });
}

#[test]
fn a_header_goes_only_to_the_name_that_was_verified() {
    in_a_world(&[], async |world| {
        let guest = world.sandbox(json!({"rules": rules(&["api.test", "forged.test"], "value")})).await;
        for protocol in PROTOCOLS {
            let mut session = guest.https("api.test", protocol).await.unwrap();
            assert_refusal(session.outcome(Request::get("https://beside.test/")).await, "421", "another host");
            assert_refusal(session.outcome(Request::get("http://api.test/")).await, "421", "another host");
            assert_refusal(session.outcome(session.request("/").method("TRACE")).await, "405", "TRACE");
            let mut forged = guest.https("forged.test", protocol).await.unwrap();
            assert_refusal(forged.get().await, "502", "not valid for name");
        }
        let mut session = guest.https("api.test", "http/1.1").await.unwrap();
        for host in ["beside.test", "api.test:8443", "api.test@beside.test"] {
            assert_refusal(session.outcome(Request::get("/").header("host", host)).await, "421", "another host");
        }
        assert_refusal(
            session.outcome(session.request("/").header("host", "beside.test")).await,
            "421",
            "another host",
        );
        assert_eq!(*world.outside.requests.lock(), [""; 0]);
        assert_eq!(session.outcome(Request::get("/").header("host", "API.test.:443")).await, "value");
    });
}

#[test]
fn other_traffic_is_untouched_and_needs_no_proxy_once_its_name_is_known() {
    in_a_world(&[], async |world| {
        let mut guest = world.sandbox(json!({"rules": rules(&["api.test", "*.wild.test"], "value")})).await;
        assert_eq!(guest.https_unresolved("a.wild.test", "h2").await.unwrap().get().await, "value");
        guest.look_up("api.test");
        guest.look_up("beside.test");
        assert_eq!(guest.https_unresolved("api.test", "h2").await.unwrap().get().await, "value");

        guest.trusted = world.outside.certificate.clone();
        assert_eq!(guest.https("beside.test", "h2").await.unwrap().get().await, "");
        assert!(guest.https("api.test", "h2").await.is_err());
        wait_until("the report", || world.has_reported("have it trust")).await;

        let port = guest.slot.diverted().unwrap().listener.local_addr().unwrap().port();
        assert!(guest.machine.connect((GATEWAY_ADDRESS, port).into(), SILENCE).is_err());
        world.client.detach(&guest.name).await.unwrap();
        assert_eq!(guest.https("other.test", "h2").await.unwrap().get().await, "");
        guest.machine.assert_reaches(&world.outside.machine.serve(PUBLIC));
    });
}

#[test]
fn a_slow_guest_gets_its_header_and_a_server_may_speak_first() {
    in_a_world(&[], async |world| {
        let guest = world.sandbox(json!({"rules": rules(&["api.test"], "value")})).await;
        let slow = guest.tcp(guest.look_up("api.test"), 443).await.unwrap();
        let listener = world.outside.listen(SOCKS, 443);
        let mut listening = guest.tcp(SOCKS.parse().unwrap(), 443).await.unwrap();
        listener.accept().await.unwrap().0.write_all(b"SSH-2.0").await.unwrap();
        let mut banner = String::new();
        listening.read_to_string(&mut banner).await.unwrap();
        assert_eq!(banner, "SSH-2.0");
        let mut session = Session::over(guest.secure(slow, "api.test", "h2").await.unwrap(), "api.test").await;
        assert_eq!(session.get().await, "value");
    });
}

#[test]
fn bodies_stream_both_ways_and_connections_can_be_upgraded() {
    in_a_world(&[], async |world| {
        let guest = world.sandbox(json!({"rules": rules(&["api.test"], "value")})).await;
        for protocol in PROTOCOLS {
            let mut session = guest.https("api.test", protocol).await.unwrap();
            let (pieces, body) = futures::channel::mpsc::unbounded();
            let request = session.request("/echo").method("POST").body(StreamBody::new(body).boxed());
            let mut reply = session.send(request.unwrap()).await.unwrap().into_body();
            for piece in ["one", "two"] {
                pieces.unbounded_send(Ok(Frame::data(Bytes::from(piece)))).unwrap();
                assert_eq!(reply.frame().await.unwrap().unwrap().into_data().unwrap(), piece);
            }
            let large = Bytes::from_iter((0..3_000_000).map(|offset| (offset % 251) as u8));
            pieces.unbounded_send(Ok(Frame::data(large.clone()))).unwrap();
            drop(pieces);
            assert!(reply.collect().await.unwrap().to_bytes() == large);
        }

        let mut session = guest.https("api.test", "http/1.1").await.unwrap();
        let request = session.request("/upgrade").header("connection", "upgrade").header("upgrade", "websocket");
        let reply = session.send(request.body(Body::default()).unwrap()).await.unwrap();
        assert_eq!([&reply.headers()["seen"], &reply.headers()["connection"]], ["value", "upgrade"]);
        let mut upgraded = TokioIo::new(hyper::upgrade::on(reply).await.unwrap());
        upgraded.write_u32(7).await.unwrap();
        assert_eq!(upgraded.read_u32().await.unwrap(), 7);

        let mut session = guest.https("api.test", "http/1.1").await.unwrap();
        assert_eq!(session.outcome(session.request("/close")).await, "value");
        assert_eq!(session.get().await, "cut");
    });
}

#[test]
fn a_rule_opens_nothing_and_a_new_policy_cuts_its_connections() {
    in_a_world(&[], async |world| {
        let rules = rules(&["api.test", "other.test", "private.test"], "value");
        let mut guest = world.sandbox(json!({"rules": rules})).await;
        assert_refusal(guest.https("private.test", "h2").await.unwrap().get().await, "502", "refused");
        let mut kept = guest.https("api.test", "h2").await.unwrap();
        let mut denied = guest.https("other.test", "h2").await.unwrap();
        world
            .set_network(&mut guest, json!({"rules": rules, "allowOut": ["api.test"], "denyOut": ["0.0.0.0/0"]}))
            .await;
        assert_eq!(denied.outcome(denied.request("/denied")).await, "cut");
        assert_eq!(kept.get().await, "value");
        let refused = guest.tcp(address_of("other.test").unwrap(), 443).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let refusals = guest.slot.observer().traffic().await.unwrap().refusals;
        assert!(refusals.iter().any(|refusal| refusal.destination == "203.0.113.20:443" && refusal.by_policy));

        world.set_network(&mut guest, json!({"denyOut": ["0.0.0.0/0"]})).await;
        assert_eq!(kept.outcome(kept.request("/denied")).await, "cut");
        assert_eq!(*world.outside.requests.lock(), ["/"]);
    });
}

#[test]
fn rules_apply_to_the_operators_endpoints() {
    in_a_world(&[&format!("{PRIVATE}:443")], async |world| {
        let guest = world.sandbox(json!({"rules": rules(&["private.test"], "value")})).await;
        assert_eq!(guest.https("private.test", "h2").await.unwrap().get().await, "value");
        // No lookup of the server's own finds a name under a wildcard.
        let restored = world.sandbox(json!({"rules": rules(&["*.test"], "value")})).await;
        assert_eq!(restored.https_unresolved("private.test", "h2").await.unwrap().get().await, "value");
    });
}

#[test]
fn a_request_that_waits_for_its_secret_is_not_sent_once_the_policy_denies_it() {
    in_a_world(&[], async |world| {
        world.set_secret("key", "value");
        let socks = json!({"address": "socks.test:1080", "username": "user", "password": "password"});
        for proxy in [json!(null), socks] {
            let mut network = json!({"rules": rules(&["api.test"], KEY), "egressProxy": proxy});
            let mut guest = world.sandbox(network.clone()).await;
            let mut session = guest.https("api.test", "http/1.1").await.unwrap();
            assert_eq!(session.get().await, "value");
            world.answering = None;
            let mut waiting = tokio::spawn(async move { session.outcome(session.request("/denied")).await });
            assert!(tokio::time::timeout(SILENCE, &mut waiting).await.is_err());

            network["denyOut"] = json!(["0.0.0.0/0"]);
            world.set_network(&mut guest, network).await;
            world.start_answering();
            // The guest hears nothing more from a destination that it is denied, so it may wait on.
            let _ = tokio::time::timeout(3 * SILENCE, waiting).await;
            assert!(!world.outside.requests.lock().contains(&"/denied".to_owned()));
        }
    });
}

#[test]
fn a_rule_that_expands_too_far_is_refused_and_recorded_once_the_server_is_back() {
    in_a_world(&[], async |world| {
        world.set_secret("key", &"v".repeat(16 << 10));
        let guest = world.sandbox(json!({"rules": rules(&["api.test"], &KEY.repeat(5))})).await;
        let mut session = guest.https("api.test", "http/1.1").await.unwrap();
        assert_refusal(session.get().await, "502", "81920 bytes");

        world.answering = None;
        assert_refusal(session.outcome(session.request("/").method("TRACE")).await, "405", "TRACE");
        world.start_answering();
        wait_until("the late report", || world.has_reported("TRACE")).await;
    });
}

#[test]
fn connections_outlast_the_server_and_end_with_their_sandbox() {
    in_a_world(&[], async |world| {
        world.set_secret("key", "value");
        let network = json!({"rules": rules(&["api.test"], KEY), "denyOut": ["192.0.2.0/24"]});
        let guest = world.sandbox(network.clone()).await;
        let neighbour = world.sandbox(json!({"rules": rules(&["api.test"], "its own")})).await;
        let mut session = guest.https("api.test", "http/1.1").await.unwrap();
        assert_eq!(session.get().await, "value");

        world.answering = None;
        let Guest { name, slot, machine, trusted } = guest;
        let (index, namespace) = (slot.index(), slot.namespace().as_fd().try_clone_to_owned().unwrap());
        drop(slot);
        let mut waiting = tokio::spawn(async move { (session.get().await, session) });
        assert!(tokio::time::timeout(SILENCE, &mut waiting).await.is_err());
        let slot = world.network.adopt_slot(index, namespace).await.unwrap();
        let mut guest = Guest { name, slot, machine, trusted };
        world.set_network(&mut guest, network).await;
        world.start_answering();
        let (outcome, mut session) = waiting.await.unwrap();
        assert_eq!(outcome, "value");
        assert_eq!(guest.https_unresolved("api.test", "h2").await.unwrap().get().await, "value");

        world.client.detach(&guest.name).await.unwrap();
        assert_eq!(session.get().await, "cut");
        assert_eq!(neighbour.https("api.test", "h2").await.unwrap().get().await, "its own");
        assert_eq!(world.client.machines().await.unwrap(), [neighbour.name]);
    });
}

#[test]
fn a_request_that_waited_is_sent_even_if_the_destination_has_hung_up() {
    in_a_world(&[], async |world| {
        world.set_secret("key", "value");
        let guest = world.sandbox(json!({"rules": rules(&["api.test"], KEY)})).await;
        for protocol in PROTOCOLS {
            let mut session = guest.https("api.test", protocol).await.unwrap();
            assert_eq!(session.get().await, "value");
            world.answering = None;
            // This stands in for a node that has taken the question, and is then restarted.
            let (asked, mut questions) = tokio::sync::mpsc::unbounded_channel();
            let silent = world.client.answer(move |_, _| {
                asked.send(()).unwrap();
                std::future::pending()
            });
            let waiting = tokio::spawn(async move { session.get().await });
            tokio::select! {
                biased;
                failed = silent => panic!("{failed:?}"),
                _ = questions.recv() => {}
            }
            world.outside.hang_up.notify_waiters();
            let connections =
                || Machine::of(guest.slot.namespace()).shell("ss -Hnt state connected exclude time-wait dst :443");
            wait_until("the proxy to close its side", || connections().is_empty()).await;
            world.start_answering();
            assert_eq!(waiting.await.unwrap(), "value", "{protocol}");
        }
        assert_eq!(world.outside.requests.lock().len(), 4);
    });
}

#[test]
fn a_sandbox_takes_no_more_than_its_bounds() {
    in_a_world(&[], async |world| {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
        let network = json!({"rules": rules(&["api.test"], "value")});
        let greedy = world.sandbox(network.clone()).await;
        let mut held = Vec::new();
        for _ in 0..1024 {
            let mut stream = greedy.tcp(PUBLIC.parse().unwrap(), 443).await.unwrap();
            // The first byte of a TLS hello.
            stream.write_u8(22).await.unwrap();
            held.push(stream);
        }
        assert!(greedy.https("api.test", "h2").await.is_err());
        assert!(world.has_reported("1024 connections"));

        let busy = world.sandbox(network.clone()).await;
        let mut open = Vec::new();
        for _ in 0..8 {
            let mut session = busy.https("api.test", "h2").await.unwrap();
            for _ in 0..128 {
                let endless = BodyExt::boxed(StreamBody::new(futures::stream::pending()));
                open.push(session.send(session.request("/echo").method("POST").body(endless).unwrap()).await.unwrap());
            }
        }
        assert_refusal(busy.https("api.test", "h2").await.unwrap().get().await, "429", "1024 requests");

        const RATE: usize = 200_000;
        let limited = world.sandbox_on(&world.network.clone().with_rate(RATE as u64), network).await;
        let mut session = limited.https("api.test", "http/1.1").await.unwrap();
        let started = Instant::now();
        let request = session.request("/echo").method("POST").body(Full::from(vec![0; 2 * RATE]).boxed());
        let reply = session.send(request.unwrap()).await.unwrap().collect().await.unwrap();
        assert_eq!(reply.to_bytes().len(), 2 * RATE);
        // The first second's worth is free.
        assert!(started.elapsed() > Duration::from_millis(900));
    });
}
