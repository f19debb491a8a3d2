//! Which sandbox, and which of its ports, a request is for.

use aenv_api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, agent::FILES_PATH, link::AGENT_PORT};
use axum::{body::HttpBody, extract::Request};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderValue, Method, StatusCode, Uri, header::HOST, request::Parts};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    auth::PeerHeader,
    error::{Error, Result},
    extract::{ID_LENGTH, sandbox_id},
    shared::Shared,
    timeouts::fail_if_stalled,
};

const ROUTING_HEADERS: [[&str; 2]; 2] =
    [[SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER], ["x-agentenv-sandbox-id", "x-agentenv-target-port"]];

pub struct Target {
    pub id: String,
    pub port: u16,
}

impl Target {
    /// The target of a request that is not for the API. Takes `/proxy` off its path.
    pub async fn of(shared: &Shared, request: Request) -> Result<(Option<Self>, Request)> {
        let (target, request) = Self::find(shared, request).await?;
        // A body of no declared length may be a stream, such as a command's input, which can be silent for any time.
        if target.is_some() && request.body().size_hint().exact().is_some() {
            return Ok((target, request.map(|body| fail_if_stalled(body, shared.timeouts.body))));
        }
        Ok((target, request))
    }

    async fn find(shared: &Shared, mut request: Request) -> Result<(Option<Self>, Request)> {
        if shared.has_tls {
            request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        if let Some(header) = request.extensions().get::<PeerHeader>() {
            let target =
                header.sandbox.as_ref().zip(header.port).map(|(sandbox, port)| Self { id: sandbox.id.clone(), port });
            return Ok((target, request));
        }
        match Self::named_by(&mut request)? {
            None if is_signed(request.uri()) => {
                let (head, body) = request.into_parts();
                Ok((Some(Self::of_signature(shared, &head).await?), Request::from_parts(head, body)))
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
    async fn of_signature(shared: &Shared, request: &Parts) -> Result<Self> {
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
        let _turn = shared.signature_search.lock().await;
        for paused in [false, true] {
            for (id, token) in shared.catalog.access_tokens(paused).await? {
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

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "abcdefghij0123456789";

    /// The target as `id:port path`, or `api`, or the status of a refusal.
    fn read(uri: &str, headers: &[(&str, &str)]) -> String {
        let builder =
            headers.iter().fold(http::Request::get(uri), |builder, (name, value)| builder.header(*name, *value));
        let mut request = builder.body(Default::default()).unwrap();
        match Target::named_by(&mut request) {
            Ok(Some(Target { id, port })) => format!("{id}:{port} {}", request.uri()),
            Ok(None) => "api".to_owned(),
            Err(error) => error.into_body().code.to_string(),
        }
    }

    #[test]
    fn a_host_names_a_sandbox_only_in_the_form_port_hyphen_id() {
        for host in [format!("80-{ID}.a.test:8000"), format!("80-{ID}-aenv.a"), format!("80-{}.a", ID.to_uppercase())] {
            assert_eq!(read("/proxy/a", &[("host", &host), (SANDBOX_ID_HEADER, "other")]), format!("{ID}:80 /proxy/a"));
        }
        let others = [format!("0-{ID}.a"), format!("65536-{ID}.a"), format!("80-{ID}"), format!("80-{ID}x.a")];
        for host in others.iter().map(String::as_str).chain(["10-0-0-1.a.test", "api.a.test", "[::1]:80", ""]) {
            assert_eq!(read("/sandboxes", &[("host", host)]), "api", "{host}");
        }
    }

    #[test]
    fn headers_name_a_sandbox_and_take_the_prefix_off_the_path() {
        let named = [(SANDBOX_ID_HEADER, ID), (SANDBOX_PORT_HEADER, "80")];
        for (given, passed) in
            [("/proxy/a?b", "/a?b"), ("/proxy?b", "/?b"), ("/proxy", "/"), ("/proxying", "/proxying")]
        {
            assert_eq!(read(given, &named), format!("{ID}:80 {passed}"));
        }
        assert_eq!(read("/health", &[(SANDBOX_ID_HEADER, &format!("{ID}-aenv"))]), format!("{ID}:49983 /health"));
        assert_eq!(read("/", &[("x-agentenv-sandbox-id", ID), ("x-agentenv-target-port", "1")]), format!("{ID}:1 /"));
        assert_eq!(read("/health", &[(SANDBOX_PORT_HEADER, "80")]), "api");
        assert_eq!(read("/proxy/a", &[]), "400");
        for port in ["0", "65536", "-1", "http", ""] {
            assert_eq!(read("/", &[(SANDBOX_ID_HEADER, ID), (SANDBOX_PORT_HEADER, port)]), "400", "{port}");
        }
    }
}
