//! What the proxy does to one request: seeing that it is for the name that was verified, and setting its headers.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api::egress::{Header, Reference};
use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version,
    header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING},
    request::Parts,
};
use subtle::ConstantTimeEq;

use crate::{
    protocol::{Answer, Question},
    questions::Node,
};

/// A rule can name one secret thousands of times, and all sandboxes share this process's memory.
const LONGEST_VALUES: usize = 64 << 10;

/// Refuses a request that would take a header anywhere but to `server_name`, or bring it back.
pub fn confine(request: &mut Parts, server_name: &str) -> Result<(), (StatusCode, anyhow::Error)> {
    let method = request.method.as_str();
    if request.method == Method::CONNECT || ["TRACE", "TRACK"].iter().any(|echo| method.eq_ignore_ascii_case(echo)) {
        return Err((StatusCode::METHOD_NOT_ALLOWED, anyhow!("{method} is refused for a domain with a header rule")));
    }
    let hosts = request.headers.get_all(HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let mut named = hosts.chain(request.uri.authority().map(|authority| authority.as_str()));
    let lacks_authority = request.version == Version::HTTP_2 && request.uri.authority().is_none();
    let is_plain = request.uri.scheme_str().is_some_and(|scheme| scheme != "https");
    if lacks_authority || is_plain || !named.all(|host| is_same_host(host, server_name)) {
        let cause = anyhow!("a request on a connection to {server_name} names another host; connect to that one");
        return Err((StatusCode::MISDIRECTED_REQUEST, cause));
    }
    if request.version != Version::HTTP_2 {
        request.uri = request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        if request.headers.get_all(HOST).iter().count() != 1 {
            let host = server_name.parse().map_err(|error| (StatusCode::BAD_REQUEST, anyhow::Error::new(error)))?;
            request.headers.insert(HOST, host);
        }
        // A destination that went by the other would take the next request, with its headers, for this one's body.
        if request.headers.contains_key(TRANSFER_ENCODING) {
            request.headers.remove(CONTENT_LENGTH);
        }
    }
    Ok(())
}

fn is_same_host(host: &str, server_name: &str) -> bool {
    let host = host.strip_suffix(":443").unwrap_or(host);
    host.strip_suffix('.').unwrap_or(host).eq_ignore_ascii_case(server_name)
}

/// Replaces the guest's headers of these names. After a failure the request must not be sent.
pub async fn set_headers(headers: &mut HeaderMap, rule: &[Header], node: &Node) -> Result<()> {
    let mut wanted = Vec::new();
    for header in rule {
        let name = HeaderName::try_from(header.name())?;
        if !header.is_presented() || has_only(headers, &name, header.unexpanded()) {
            wanted.push((name, header));
        } else {
            headers.remove(name);
        }
    }
    let secrets = wanted.iter().flat_map(|(_, header)| header.secrets()).cloned().collect();
    let values = look_up(secrets, node).await?;
    let used = wanted.iter().flat_map(|(_, header)| header.secrets());
    let length: usize = used.filter_map(|secret| values.get(secret)).map(String::len).sum();
    ensure!(length <= LONGEST_VALUES, "its rule's secrets have {length} bytes in all; use at most {LONGEST_VALUES}");
    for (name, header) in wanted {
        let missing = |secret| anyhow!("the header {name} needs a {secret}, and there is none; see `aenv secret list`");
        let mut value = HeaderValue::from_bytes(header.expand(&values).map_err(missing)?.as_bytes())
            .with_context(|| format!("a secret in the header {name} has a line break or a control character"))?;
        // HTTP/2 then keeps it out of its compression, whose sizes would tell a guest how near a guess is.
        value.set_sensitive(true);
        headers.try_insert(name, value)?;
    }
    Ok(())
}

fn has_only(headers: &HeaderMap, name: &HeaderName, expected: &str) -> bool {
    let mut sent = headers.get_all(name).iter();
    sent.next().is_some_and(|value| value.as_bytes().ct_eq(expected.as_bytes()).into()) && sent.next().is_none()
}

async fn look_up(secrets: BTreeSet<Reference>, node: &Node) -> Result<BTreeMap<Reference, String>> {
    if secrets.is_empty() {
        return Ok(BTreeMap::new());
    }
    let Answer::Values(values) = node.ask(&Question::Values(secrets.iter().cloned().collect())).await? else {
        bail!("the aenv server gave no values");
    };
    Ok(secrets.into_iter().zip(values).filter_map(|(secret, value)| Some((secret, value?))).collect())
}
