//! HTTP from a gateway to one node.

use std::{
    io,
    task::{Context, Poll},
    time::Duration,
};

use aenv_catalog::Report;
use axum::{body::Body, extract::Request};
use futures::future::BoxFuture;
use http::{HeaderValue, Response, StatusCode, Uri, uri::PathAndQuery};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{self, Connected},
    },
    rt::{TokioIo, TokioTimer},
};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use crate::{
    auth::{Credentials, PEER_HEADER, PeerHeader, Verdict},
    error::{Error, Result},
    traffic::tls,
};

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const LONGEST_REPLY: usize = 64 << 20;

pub struct Connection {
    url: String,
    certificate: Option<String>,
    credentials: Credentials,
    client: Client<Connector, Body>,
    /// Cancelled when the node is lost, which ends all that is under way with it.
    pub cut: CancellationToken,
}

pub enum Outcome {
    Answered(Response<Incoming>),
    /// The node did nothing.
    Refused(Response<Incoming>),
    /// The node never had the request.
    Unreachable(String),
    /// The request may have had its effect.
    Broken(String),
}

impl Connection {
    pub fn new(report: &Report, secret: &str) -> Self {
        let (cut, certificate) = (CancellationToken::new(), report.certificate.clone());
        let mut builder = Client::builder(aenv_node::UntilCut(cut.clone()));
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(Duration::from_secs(30)).pool_max_idle_per_host(32);
        Self {
            url: report.info.url.clone().unwrap_or_default(),
            credentials: Credentials::derive(secret, &report.info.id),
            client: builder.build(Connector(certificate.clone())),
            certificate,
            cut,
        }
    }

    pub fn leads_to(&self, report: &Report) -> bool {
        (Some(&self.url), &self.certificate) == (report.info.url.as_ref(), &report.certificate)
    }

    pub async fn send(&self, mut request: Request, header: PeerHeader) -> Outcome {
        let header = serde_json::json!(PeerHeader { token: self.credentials.of_gateway.clone(), ..header });
        let uri = format!("{}{}", self.url, request.uri().path_and_query().map_or("/", PathAndQuery::as_str));
        let (Ok(uri), Ok(header)) = (uri.parse(), HeaderValue::try_from(header.to_string())) else {
            return Outcome::Unreachable(format!("{uri:?} is not a URL"));
        };
        *request.uri_mut() = uri;
        request.headers_mut().insert(PEER_HEADER, header);
        match self.cut.run_until_cancelled(self.client.request(request)).await {
            Some(Ok(mut response)) => {
                match self.credentials.read_reply(response.headers_mut().remove(PEER_HEADER).as_ref()) {
                    Some(Verdict::Accepted) => Outcome::Answered(response),
                    Some(Verdict::Refused) => Outcome::Refused(response),
                    None => Outcome::Unreachable(format!("something else answers at {}", self.url)),
                }
            }
            Some(Err(error)) if error.is_connect() => {
                Outcome::Unreachable(anyhow::Error::from(error).root_cause().to_string())
            }
            Some(Err(error)) => Outcome::Broken(anyhow::Error::from(error).root_cause().to_string()),
            None => Outcome::Broken("it was lost".to_owned()),
        }
    }
}

/// The JSON in a node's reply.
pub async fn read<T: DeserializeOwned>(response: Response<Body>) -> Result<T> {
    let unreadable =
        |cause: String| Error::new(StatusCode::BAD_GATEWAY, format!("a node's reply cannot be read: {cause}"));
    let body = axum::body::to_bytes(response.into_body(), LONGEST_REPLY)
        .await
        .map_err(|error| unreadable(error.to_string()))?;
    serde_json::from_slice(&body).map_err(|error| unreadable(error.to_string()))
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl connect::Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// Has the fingerprint of the node's certificate, if it speaks TLS.
#[derive(Clone)]
struct Connector(Option<String>);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Stream>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let fingerprint = self.0.clone();
        Box::pin(async move {
            let address = uri.authority().map_or("", |authority| authority.as_str());
            let stream = tokio::time::timeout(CONNECT_WITHIN, TcpStream::connect(address)).await??;
            stream.set_nodelay(true)?;
            Ok(TokioIo::new(match fingerprint {
                Some(_) => Box::new(tls::connect(stream, fingerprint).await?) as Box<dyn Stream>,
                None => Box::new(stream),
            }))
        })
    }
}
