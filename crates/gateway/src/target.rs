//! Which sandbox, and which of its ports, a request is for.

use aenv_api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, agent::FILES_PATH, link::AGENT_PORT};
use axum::extract::Request;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderValue, Method, StatusCode, Uri, header::HOST, request::Parts};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    Gateway,
    error::{Error, Result},
    extract::{ID_LENGTH, sandbox_id},
    peer::Errand,
};

const ROUTING_HEADERS: [[&str; 2]; 2] =
    [[SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER], ["x-agentenv-sandbox-id", "x-agentenv-target-port"]];

pub struct Target {
    pub id: String,
    pub port: u16,
}

impl Target {
    /// The target of a request that is not for the API. Takes `/proxy` off its path.
    pub async fn of(gateway: &Gateway, mut request: Request) -> Result<(Option<Self>, Request)> {
        if gateway.has_tls {
            request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        if let Some(errand) = request.extensions().get::<Errand>() {
            let target =
                errand.sandbox.as_ref().zip(errand.port).map(|(sandbox, port)| Self { id: sandbox.id.clone(), port });
            return Ok((target, request));
        }
        match Self::named_by(&mut request)? {
            None if is_signed(request.uri()) => {
                let (head, body) = request.into_parts();
                Ok((Some(Self::of_signature(gateway, &head).await?), Request::from_parts(head, body)))
            }
            target => Ok((target, request)),
        }
    }

    fn named_by(request: &mut Request) -> Result<Option<Self>> {
        let header = |name: &str| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        if let Some(target) = header(HOST.as_str()).and_then(|host| Self::of_host(&host)) {
            return Ok(Some(target));
        }
        let named = ROUTING_HEADERS.iter().find_map(|[id, port]| Some((header(id)?, header(port))));
        let below_proxy = below_proxy(request.uri());
        let Some((id, port)) = named else {
            let advice = "name the sandbox and its port with the E2b-Sandbox-Id and E2b-Sandbox-Port headers";
            return below_proxy.map_or(Ok(None), |_| Err(Error::invalid(advice)));
        };
        let target =
            Self { id: sandbox_id(&id).to_owned(), port: port.map_or(Ok(AGENT_PORT), |port| parse_port(&port))? };
        if let Some(uri) = below_proxy {
            *request.uri_mut() = uri;
        }
        Ok(Some(target))
    }

    /// Reads `{port}-{id}.{domain}`. Any domain will do, since clients may have been given one of their own.
    fn of_host(host: &str) -> Option<Self> {
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        let id = Some(sandbox_id(id)).filter(|id| id.len() == ID_LENGTH && !id.contains('-'))?;
        Some(Self { port: parse_port(port).ok()?, id: id.to_ascii_lowercase() })
    }

    /// Finds the sandbox whose token signed a file's URL, which is all that such a URL says about it.
    async fn of_signature(gateway: &Gateway, request: &Parts) -> Result<Self> {
        let parameter = |name| query(&request.uri, name);
        let refusal = || Error::new(StatusCode::UNAUTHORIZED, "invalid signature, or its sandbox is not running");
        // Form decoding turns an unescaped plus into a space, which base64 never has.
        let signature = parameter("signature").unwrap_or_default().replace(' ', "+");
        let digest = signature.strip_prefix("v1_").and_then(|digest| BASE64_STANDARD_NO_PAD.decode(digest).ok());
        let digest = digest.ok_or_else(refusal)?;
        let operation = if request.method == Method::GET { "read" } else { "write" };
        let [path, user] = ["path", "username"].map(|name| parameter(name).unwrap_or_default());
        let start = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
        let end = parameter("signature_expiration").map(|time| format!(":{time}")).unwrap_or_default();
        if end.len() > ":9223372036854775807".len() {
            return Err(refusal());
        }
        // Anyone can ask for this search, so only one runs at a time.
        let _turn = gateway.signature_search.lock().await;
        for paused in [false, true] {
            for (id, token) in gateway.catalog.access_tokens(paused).await? {
                if start.clone().chain_update(token).chain_update(&end).finalize().ct_eq(&digest).into() {
                    return Ok(Self { id, port: AGENT_PORT });
                }
            }
        }
        Err(refusal())
    }
}

fn is_signed(uri: &Uri) -> bool {
    uri.path() == FILES_PATH && query(uri, "signature").is_some()
}

pub fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|port| *port != 0);
    port.ok_or_else(|| Error::invalid(format!("the sandbox's port must be a number from 1 to 65535, not {text:?}")))
}

fn query(uri: &Uri, name: &str) -> Option<String> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn below_proxy(uri: &Uri) -> Option<Uri> {
    match uri.path_and_query()?.as_str().strip_prefix("/proxy")? {
        rest if rest.starts_with('/') => rest.parse().ok(),
        rest if rest.is_empty() || rest.starts_with('?') => format!("/{rest}").parse().ok(),
        _ => None,
    }
}
