//! A real gateway on a real socket, with a SQLite catalog. Its nodes are scripts, so that they can refuse and fail.

mod forwarding;
mod slow_clients;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use aenv_api::node::NodeInfo;
use aenv_catalog::{Catalog, Database, Report};
use axum::{Router, body::Bytes, extract::Request, response::Response};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Config, Credentials, Role, Tls,
    auth::{PEER_HEADER, PeerHeader},
    error::Refusal,
    server::serve_with,
    timeouts::Timeouts,
};

const KEY: &str = "e2b_00";
/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// A request as a node got it.
#[derive(Clone)]
struct Seen {
    node: &'static str,
    uri: String,
    header: PeerHeader,
    body: Bytes,
}

/// Gives a node's reply, or none for a node that hangs up. It is told how many requests came before.
type Script = fn(usize, &Seen) -> Option<Response>;

struct Bench {
    catalog: Catalog,
    address: SocketAddr,
    seen: Arc<Mutex<Vec<Seen>>>,
    _stop: DropGuard,
    _home: TempDir,
}

impl Bench {
    async fn start(nodes: &[&'static str], script: Script, timeouts: Timeouts, tls: Option<Tls>) -> Self {
        let home = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&Database::Sqlite(home.path().join("catalog"))).await.unwrap();
        let seen = Arc::default();
        for node in nodes {
            start_node(&catalog, node, script, Arc::clone(&seen)).await;
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let api_key = Some(KEY.to_owned());
        let config = Config { api_key, domain: None, tls, image_metadata_key: None, otlp_endpoint: None };
        let stop = CancellationToken::new();
        tokio::spawn(serve_with(listener, Role::Gateway(catalog.clone()), config, timeouts, stop.clone()));
        Self { catalog, address, seen, _stop: stop.drop_guard(), _home: home }
    }

    /// A connection on which `text` has been sent.
    async fn open(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }

    /// The whole reply to a request with the key. `request` is a method and a path.
    async fn ask(&self, request: &str, body: &str) -> String {
        let headers = format!("x-api-key: {KEY}\r\ncontent-length: {}", body.len());
        until_closed(self.open(&(head(request, &headers) + body)).await).await
    }

    fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.seen.lock())
    }
}

fn head(request: &str, headers: &str) -> String {
    format!("{request} HTTP/1.1\r\nhost: gateway\r\nconnection: close\r\n{headers}\r\n\r\n")
}

async fn until_closed(mut stream: TcpStream) -> String {
    let mut reply = Vec::new();
    // A reset closes it too.
    let _ = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut reply)).await.expect("the server keeps it open");
    String::from_utf8(reply).unwrap()
}

#[track_caller]
fn assert_has(reply: &str, parts: &[&str]) {
    for part in parts {
        assert!(reply.contains(part), "{part:?} is not in {reply:?}");
    }
}

async fn start_node(catalog: &Catalog, node: &'static str, script: Script, all: Arc<Mutex<Vec<Seen>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = Some(format!("http://{}", listener.local_addr().unwrap()));
    let info = NodeInfo { id: node.to_owned(), url, limit_bytes: 1 << 40, ..NodeInfo::default() };
    catalog.renew(&Report { info, host: Default::default(), certificate: None, lease_seconds: 3600 }).await.unwrap();
    let token = Credentials::derive(&catalog.secret().await.unwrap(), node).of_node;
    let answer = move |request: Request| async move {
        let (head, body) = request.into_parts();
        let header = serde_json::from_slice(head.headers[PEER_HEADER].as_bytes()).unwrap();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
        let seen = Seen { node, uri: head.uri.to_string(), header, body };
        let mut all = all.lock();
        let reply = script(all.len(), &seen);
        all.push(seen);
        // Unwinding ends the connection's task, and with it the connection.
        let mut reply = reply.unwrap_or_else(|| std::panic::resume_unwind(Box::new(())));
        let verdict = if reply.extensions().get::<Refusal>().is_some() { " refused" } else { "" };
        reply.headers_mut().insert(PEER_HEADER, format!("{token}{verdict}").parse().unwrap());
        reply
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
}
