//! A host with a proxy, the node's part in it, and guests that make requests.

use std::{collections::BTreeMap, io, net::Ipv4Addr, os::unix::net::UnixListener, sync::Arc};

use aenv_api::{
    egress::{Proxying, Reference},
    link::GATEWAY_ADDRESS,
    network::Egress,
};
use aenv_egress::{Answer, Attachment, Authority, Client, Question, Roots, Route};
use aenv_net::{Network, Policy, Slot, dns_message};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, combinators::BoxBody};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    outside::{Outside, address_of},
    stage::{Machine, PATIENCE, isolated},
};

pub type Body = BoxBody<Bytes, std::convert::Infallible>;

/// Runs a test in a world of its own, where every sandbox may reach the `endpoints`.
pub fn in_a_world(endpoints: &[&str], test: impl AsyncFnOnce(&mut World)) {
    isolated(async || {
        let mut world = World::new(endpoints).await;
        tokio::time::timeout(6 * PATIENCE, test(&mut world)).await.expect("the test hangs");
    });
}

/// Rules that set `X-Key` for each domain.
pub fn rules(domains: &[&str], value: &str) -> Value {
    let rule = json!([{"transform": {"headers": {"X-Key": value}}}]);
    Value::Object(domains.iter().map(|domain| (domain.to_string(), rule.clone())).collect())
}

#[derive(Default)]
pub struct Node {
    pub secrets: BTreeMap<Reference, String>,
    pub reports: Vec<String>,
    attached: BTreeMap<String, Arc<Attachment>>,
}

pub struct World {
    pub outside: Outside,
    pub network: Network,
    pub client: Arc<Client>,
    pub authority: Authority,
    pub node: Arc<Mutex<Node>>,
    /// The node answers for as long as this is here.
    pub answering: Option<AbortOnDropHandle<anyhow::Result<()>>>,
    _state: TempDir,
}

impl World {
    async fn new(endpoints: &[&str]) -> Self {
        let outside = Outside::start();
        let state = tempfile::tempdir().unwrap();
        let endpoints = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.parse().unwrap()));
        let network = Network::open(state.path(), &endpoints).await.unwrap();
        let client = Arc::new(Client::open(state.path()).unwrap());
        let orders = UnixListener::bind(state.path().join("orders")).unwrap();
        let directory = state.path().to_owned();
        tokio::spawn(async move { aenv_egress::run(&directory, orders.into()).await.unwrap() });
        client.watch(&Roots::from_pem(outside.certificate.clone())).await.unwrap();
        let authority = Authority::generate().unwrap();
        let mut world =
            Self { outside, network, client, authority, node: Arc::default(), answering: None, _state: state };
        world.start_answering();
        world
    }

    pub fn start_answering(&mut self) {
        let (client, node) = (self.client.clone(), self.node.clone());
        let answer =
            async move { client.answer(move |machine, question| answer(node.clone(), machine, question)).await };
        self.answering = Some(AbortOnDropHandle::new(tokio::spawn(answer)));
    }

    pub fn set_secret(&self, name: &str, value: &str) {
        self.node.lock().secrets.insert(Reference::Name(name.to_owned()), value.to_owned());
    }

    pub fn has_reported(&self, cause: &str) -> bool {
        self.node.lock().reports.iter().any(|report| report.contains(cause))
    }

    pub async fn sandbox(&self, network: Value) -> Guest {
        self.sandbox_on(&self.network, network).await
    }

    pub async fn sandbox_on(&self, host: &Network, network: Value) -> Guest {
        let slot = host.create_slot().await.unwrap();
        let machine = Machine::guest(slot.namespace());
        let trusted = self.authority.certificate().to_owned();
        let mut guest = Guest { name: aenv_api::id::short(), slot, machine, trusted };
        self.set_network(&mut guest, network).await;
        guest
    }

    pub async fn set_network(&self, guest: &mut Guest, network: Value) {
        let egress: Egress = serde_json::from_value(network).unwrap();
        guest.slot.change_policy(Policy::new(&egress, None).unwrap()).await.unwrap();
        let Some(diverted) = guest.slot.diverted() else { return };
        let proxying = Proxying::of(&egress).unwrap();
        let attachment = Arc::new(Attachment { diverted, proxying, authority: Some(self.authority.clone()) });
        self.node.lock().attached.insert(guest.name.clone(), attachment.clone());
        self.client.attach(&guest.name, &attachment).await.unwrap();
    }
}

async fn answer(node: Arc<Mutex<Node>>, machine: String, question: Question) -> Answer {
    let attachment = node.lock().attached[&machine].clone();
    match question {
        Question::Values(secrets) => {
            Answer::Values(secrets.iter().map(|it| node.lock().secrets.get(it).cloned()).collect())
        }
        Question::Route { destination, server_name } => Route::find(&attachment, destination, server_name)
            .await
            .map_or_else(|error| Answer::Failed(error.to_string()), Answer::Route),
        Question::Admits(destination) => Answer::Verdict(attachment.diverted.router.admits(destination).await.unwrap()),
        Question::Report { cause, .. } => {
            node.lock().reports.push(cause);
            Answer::Noted
        }
        _ => unreachable!(),
    }
}

pub struct Guest {
    pub name: String,
    pub slot: Slot,
    pub machine: Machine,
    /// The one certificate that it trusts, which at first is the proxy's authority.
    pub trusted: String,
}

impl Guest {
    pub fn look_up(&self, name: &str) -> Ipv4Addr {
        let socket = self.machine.udp("0.0.0.0", 0);
        socket.send_to(&dns_message::query(name), (GATEWAY_ADDRESS, 53)).unwrap();
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).unwrap();
        dns_message::addresses(&reply[..length])[0]
    }

    pub async fn tcp(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        self.machine.run(TcpSocket::new_v4)?.connect((address, port).into()).await
    }

    pub async fn secure(&self, stream: TcpStream, name: &str, protocol: &str) -> io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.trusted.as_bytes()).unwrap()).unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into().unwrap(), stream).await
    }

    /// Connects as a guest does that remembers a name's address.
    pub async fn https_unresolved(&self, name: &str, protocol: &str) -> io::Result<Session> {
        let stream = self.tcp(address_of(name).unwrap(), 443).await?;
        Ok(Session::over(self.secure(stream, name, protocol).await?, name).await)
    }

    pub async fn https(&self, name: &str, protocol: &str) -> io::Result<Session> {
        self.look_up(name);
        self.https_unresolved(name, protocol).await
    }
}

enum Sender {
    Http1(conn::http1::SendRequest<Body>),
    Http2(conn::http2::SendRequest<Body>),
}

pub struct Session {
    sender: Sender,
    name: String,
}

impl Session {
    pub async fn over(stream: TlsStream<TcpStream>, name: &str) -> Self {
        let sender = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            let (sender, connection) =
                conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender)
        };
        Self { sender, name: name.to_owned() }
    }

    pub fn request(&self, path: &str) -> http::request::Builder {
        match self.sender {
            Sender::Http1(_) => Request::get(path).header("host", &self.name),
            Sender::Http2(_) => Request::get(format!("https://{}{path}", self.name)),
        }
    }

    pub async fn send(&mut self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match &mut self.sender {
            Sender::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request).await
            }
            Sender::Http2(sender) => sender.send_request(request).await,
        }
    }

    /// The values of `X-Key` that the destination saw, or else the status and the text of the proxy's own reply.
    pub async fn outcome(&mut self, request: http::request::Builder) -> String {
        let Ok(reply) = self.send(request.body(Body::default()).unwrap()).await else { return "cut".to_owned() };
        let (head, body) = reply.into_parts();
        let text = body.collect().await.unwrap().to_bytes();
        if head.headers.contains_key("aenv-egress-error") {
            return format!("{} {}", head.status.as_u16(), String::from_utf8_lossy(&text));
        }
        assert_eq!((head.status.as_u16(), &text[..]), (200, &b"text"[..]));
        Vec::from_iter(head.headers.get_all("seen").iter().map(|key| key.to_str().unwrap())).join("|")
    }

    pub async fn get(&mut self) -> String {
        self.outcome(self.request("/")).await
    }
}
