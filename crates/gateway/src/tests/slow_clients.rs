//! Requests that stop coming are ended, and those that are only slow are not.
//!
//! Each test shortens only the timeouts that it is about, and leaves the others longer than its own patience.

use std::{process::Command, time::Duration};

use axum::response::{IntoResponse, Response};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{
    Bench, KEY, PATIENCE, Seen, assert_has,
    forwarding::{OWNER, add_sandbox},
    head, until_closed,
};
use crate::{Tls, timeouts::Timeouts};

const SHORT: Duration = Duration::from_secs(1);
const NEVER: Duration = Duration::from_secs(3600);
const LENIENT: Timeouts = Timeouts { handshake: NEVER, head: NEVER, idle: NEVER, body: NEVER, grace: NEVER };
const HEALTH: &str = "GET /health HTTP/1.1\r\nhost: gateway\r\n\r\n";

fn count_bytes(_: usize, seen: &Seen) -> Option<Response> {
    Some(format!("got {} bytes", seen.body.len()).into_response())
}

async fn start(timeouts: Timeouts) -> Bench {
    Bench::start(&[OWNER], count_bytes, timeouts, None).await
}

async fn expect_health(stream: &mut TcpStream) {
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") {
        reply.push(timeout(PATIENCE, stream.read_u8()).await.unwrap().unwrap());
    }
    assert!(reply.starts_with(b"HTTP/1.1 204"));
}

#[tokio::test]
async fn headers_that_never_end_are_cut_off_however_they_trickle() {
    let bench = start(Timeouts { head: SHORT, ..LENIENT }).await;
    let silent = bench.open("").await;
    let half = bench.open("GET /health HTTP/1.1\r\nhos").await;
    let mut trickling = bench.open("GET /health HTTP/1.1\r\nlong: ").await;
    let trickle = async {
        while trickling.write_all(b"a").await.is_ok() {
            sleep(SHORT / 10).await;
        }
    };
    timeout(PATIENCE, trickle).await.expect("the server keeps it open");
    assert_eq!(until_closed(silent).await, "");
    assert_eq!(until_closed(half).await, "");
}

#[tokio::test]
async fn a_connection_may_rest_between_requests_but_not_inside_one() {
    let bench = start(Timeouts { head: SHORT, ..LENIENT }).await;
    let mut stream = bench.open(HEALTH).await;
    expect_health(&mut stream).await;
    sleep(SHORT * 2).await;
    stream.write_all(HEALTH.as_bytes()).await.unwrap();
    expect_health(&mut stream).await;
    stream.write_all(b"GET /hea").await.unwrap();
    assert_eq!(until_closed(stream).await, "");

    let bench = start(Timeouts { idle: SHORT, ..LENIENT }).await;
    assert_has(&until_closed(bench.open(HEALTH).await).await, &["204 No Content"]);
}

#[tokio::test]
async fn a_body_that_stops_is_refused() {
    let bench = start(Timeouts { body: SHORT, ..LENIENT }).await;
    let key = format!("x-api-key: {KEY}");
    let mut streams = Vec::new();
    for (request, headers, start) in [
        ("POST /keys", format!("{key}\r\ncontent-length: 10"), "{"),
        ("POST /v2/sandboxes", format!("{key}\r\ntransfer-encoding: chunked"), "1\r\n{\r\n"),
        ("GET /nodes", format!("{key}\r\ncontent-length: 10"), ""),
        ("POST /files", "e2b-sandbox-id: any\r\ncontent-length: 10".to_owned(), "a"),
    ] {
        streams.push(bench.open(&(head(request, &headers) + start)).await);
    }
    let upload = bench.open(&head("PUT /uploads/a", "content-length: 1000000")).await;
    for stream in streams {
        assert_has(&until_closed(stream).await, &["408 Request Timeout", "nothing more of the request's body came"]);
    }
    assert_has(&until_closed(upload).await, &["nothing more of the request's body came"]);
}

#[tokio::test]
async fn an_upload_may_be_slow_and_a_stream_into_a_sandbox_may_be_silent() {
    // Long enough that a busy machine does not hold up the sender for all of it.
    let limit = 4 * SHORT;
    let bench = start(Timeouts { head: limit, body: limit, idle: limit, ..LENIENT }).await;
    let id = add_sandbox(&bench).await;
    let chunked = "transfer-encoding: chunked";
    let mut input = bench.open(&head("POST /input", &format!("e2b-sandbox-id: {id}\r\n{chunked}"))).await;
    let mut upload = bench.open(&head("PUT /uploads/a", chunked)).await;
    for _ in 0..50 {
        upload.write_all(b"1\r\na\r\n").await.unwrap();
        sleep(SHORT / 10).await;
    }
    upload.write_all(b"0\r\n\r\n").await.unwrap();
    input.write_all(b"2\r\nab\r\n0\r\n\r\n").await.unwrap();
    assert_has(&until_closed(upload).await, &["got 50 bytes"]);
    assert_has(&until_closed(input).await, &["got 2 bytes"]);
}

#[tokio::test]
async fn a_handshake_that_stops_is_cut_off() {
    let directory = tempfile::tempdir().unwrap();
    let request = "req -x509 -newkey ed25519 -nodes -subj /CN=any -out certificate -keyout key";
    assert!(
        Command::new("openssl").args(request.split(' ')).current_dir(&directory).output().unwrap().status.success()
    );
    let tls = Tls::load(&directory.path().join("certificate"), &directory.path().join("key")).unwrap();
    let bench = Bench::start(&[], count_bytes, Timeouts { handshake: SHORT, ..LENIENT }, Some(tls)).await;
    // The start of a record's header.
    let half = bench.open("\x16\x03\x01").await;
    let silent = bench.open("").await;
    assert_eq!(until_closed(half).await, "");
    assert_eq!(until_closed(silent).await, "");
}
