//! The pretend internet: a resolver, HTTPS servers and a SOCKS server.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::Arc,
};

use aenv_net::dns_message::Question;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
    sync::Notify,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer},
};

use crate::stage::{Machine, PUBLIC};

pub const SECOND: &str = "203.0.113.20";
pub const PRIVATE: &str = "10.1.2.3";
pub const SOCKS: &str = "203.0.113.108";
pub const TLS_SOCKS_PORT: u16 = 1443;
/// The certificate is for all but the last.
const NAMES: [(&str, &str); 7] = [
    ("api.test", PUBLIC),
    ("beside.test", PUBLIC),
    ("a.wild.test", SECOND),
    ("other.test", SECOND),
    ("private.test", PRIVATE),
    ("socks.test", SOCKS),
    ("forged.test", PUBLIC),
];

pub fn address_of(name: &str) -> Option<Ipv4Addr> {
    NAMES.iter().find(|(known, _)| *known == name).map(|(_, address)| address.parse().unwrap())
}

#[derive(Clone)]
pub struct Outside {
    pub machine: Arc<Machine>,
    /// PEM.
    pub certificate: String,
    acceptor: TlsAcceptor,
    /// The path of each request that has arrived.
    pub requests: Arc<Mutex<Vec<String>>>,
    /// Closes the HTTPS connections that are open.
    pub hang_up: Arc<Notify>,
    /// What the SOCKS server has been asked for.
    pub targets: Arc<Mutex<Vec<String>>>,
}

impl Outside {
    pub fn start() -> Self {
        let machine = Arc::new(Machine::internet());
        [SECOND, PRIVATE, SOCKS].iter().for_each(|address| machine.add_address(address));
        let names = Vec::from_iter(NAMES[..NAMES.len() - 1].iter().map(|(name, _)| name.to_string()));
        let made = rcgen::generate_simple_self_signed(names).unwrap();
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into();
        let chain = vec![made.cert.der().clone()];
        let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let encoded = BASE64_STANDARD.encode(made.cert.der());
        let outside = Self {
            machine,
            certificate: format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n"),
            acceptor: Arc::new(config).into(),
            requests: Arc::default(),
            hang_up: Arc::default(),
            targets: Arc::default(),
        };
        start_resolver();
        for address in [PUBLIC, SECOND, PRIVATE] {
            tokio::spawn(outside.clone().serve_https(outside.listen(address, 443)));
        }
        for port in [1080, TLS_SOCKS_PORT] {
            tokio::spawn(outside.clone().serve_socks(outside.listen(SOCKS, port)));
        }
        outside
    }

    pub fn listen(&self, address: &str, port: u16) -> TcpListener {
        let listener = self.machine.run(|| std::net::TcpListener::bind((address, port))).unwrap();
        listener.set_nonblocking(true).unwrap();
        TcpListener::from_std(listener).unwrap()
    }

    async fn serve_https(self, listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            let outside = self.clone();
            tokio::spawn(async move {
                let Ok(stream) = outside.acceptor.accept(stream).await else { return };
                let service = service_fn(|request| outside.clone().answer(request));
                let is_http_2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                let stream = TokioIo::new(stream);
                let http_2 = conn::http2::Builder::new(TokioExecutor::new());
                let serve = match is_http_2 {
                    true => http_2.serve_connection(stream, service).boxed(),
                    false => conn::http1::Builder::new().serve_connection(stream, service).with_upgrades().boxed(),
                };
                tokio::select! {
                    _ = serve => {}
                    () = outside.hang_up.notified() => {}
                }
            });
        }
    }

    /// Sends the values of `x-key` back in `seen`. `/echo` returns the body as it comes, and `/upgrade` what follows.
    async fn answer(self, request: Request<Incoming>) -> Result<Response<BoxBody<Bytes, hyper::Error>>, Infallible> {
        self.requests.lock().push(request.uri().path().to_owned());
        let keys = request.headers().get_all("x-key").iter();
        let reply = keys.fold(Response::builder(), |reply, key| reply.header("seen", key));
        let text = Full::from("text").map_err(|never| match never {}).boxed();
        let reply = match request.uri().path() {
            "/echo" => reply.body(request.into_body().boxed()),
            "/close" => reply.header("connection", "close").body(text),
            "/upgrade" => {
                tokio::spawn(async move {
                    let (mut reader, mut writer) =
                        tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await.unwrap()));
                    tokio::io::copy(&mut reader, &mut writer).await
                });
                reply
                    .status(101)
                    .header("connection", "upgrade")
                    .header("upgrade", "websocket")
                    .body(BoxBody::default())
            }
            _ => reply.body(text),
        };
        Ok(reply.unwrap())
    }

    async fn serve_socks(self, listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            let outside = self.clone();
            tokio::spawn(async move {
                match stream.local_addr()?.port() {
                    TLS_SOCKS_PORT => outside.tunnel(outside.acceptor.accept(stream).await?).await,
                    _ => outside.tunnel(stream).await,
                }
            });
        }
    }

    /// Demands the login `user` and `password`.
    async fn tunnel(&self, mut client: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
        async fn counted(client: &mut (impl AsyncRead + Unpin)) -> std::io::Result<Vec<u8>> {
            let mut bytes = vec![0; client.read_u8().await?.into()];
            client.read_exact(&mut bytes).await?;
            Ok(bytes)
        }
        assert_eq!(client.read_u8().await?, 5);
        if !counted(&mut client).await?.contains(&2) {
            return client.write_all(&[5, 0xff]).await;
        }
        client.write_all(&[5, 2]).await?;
        assert_eq!(client.read_u8().await?, 1);
        if [counted(&mut client).await?, counted(&mut client).await?] != [&b"user"[..], b"password"] {
            return client.write_all(&[1, 1]).await;
        }
        client.write_all(&[1, 0]).await?;
        let host = match client.read_u32().await?.to_be_bytes() {
            [5, 1, 0, 1] => Ipv4Addr::from_bits(client.read_u32().await?).to_string(),
            [5, 1, 0, 3] => String::from_utf8(counted(&mut client).await?).unwrap(),
            other => panic!("{other:?} is no request"),
        };
        let port = client.read_u16().await?;
        self.targets.lock().push(format!("{host}:{port}"));
        let address = SocketAddr::from((address_of(&host).unwrap_or_else(|| host.parse().unwrap()), port));
        let Ok(mut target) = self.machine.run(TcpSocket::new_v4)?.connect(address).await else {
            return client.write_all(&[5, 5, 0, 1, 0, 0, 0, 0, 0, 0]).await;
        };
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
        tokio::io::copy_bidirectional(&mut client, &mut target).await.map(drop)
    }
}

fn start_resolver() {
    let socket = UdpSocket::bind("127.0.0.53:53").unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, peer)) = socket.recv_from(&mut buffer) {
            let question = Question::parse(&buffer[..length]).unwrap();
            let found = address_of(&question.name().unwrap());
            socket.send_to(&question.answer(found.as_slice()), peer).unwrap();
        }
    });
}
