//! The routes about a volume's files. They take the volume's token, and no API key.
//!
//! A guest gives each answer, and may be a sandbox's. So nothing of its reply is passed on but a file's bytes and length,
//! and JSON that has been parsed.

use aenv_api::volume::{ARCHIVE, Attributes, ContentQuery, DIRECTORY, Entry, FILE, PATH};
use aenv_catalog::VolumeRecord;
use aenv_node::{Node, VolumeCall, no_volume};
use aide::OperationInput;
use axum::{
    Json,
    extract::FromRequestParts,
    response::{NoContent, Response},
};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE},
    request::Parts,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use subtle::ConstantTimeEq;

use crate::{
    api::{
        reply::{Created, Download},
        state::OnNode,
    },
    error::{Error, Result},
    extract::{Body, Path, Query, RawBody, whole_body},
};

/// What the paths of these routes begin with.
pub const PREFIX: &str = "/volumecontent/";
const LONGEST_PATH: usize = 4095;
const LONGEST_LISTING: usize = 64 << 20;
const HIGHEST_MODE: u32 = 0o7777;

/// The volume of the request's path, whose token the request has.
pub struct Opened {
    node: Node,
    volume: VolumeRecord,
}

impl FromRequestParts<OnNode> for Opened {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &OnNode) -> Result<Self> {
        let Path(id) = Path::<String>::from_request_parts(parts, state).await?;
        let bad_token = || {
            let message = "the volume's token is missing or wrong; connect to the volume again to get it";
            Error::new(StatusCode::UNAUTHORIZED, message)
        };
        let header = parts.headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
        let (_, token) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(bad_token)?;
        // A token begins with the ID of its volume.
        let (own_id, _) = token.split_once('.').ok_or_else(bad_token)?;
        let volume = match state.shared.catalog.volume_with_id(own_id).await? {
            Some(volume) => volume.record,
            None if own_id == id => return Err(no_volume(&id).into()),
            None => return Err(bad_token()),
        };
        if !bool::from(volume.token.as_bytes().ct_eq(token.as_bytes())) {
            return Err(bad_token());
        }
        if volume.id != id {
            return Err(Error::new(StatusCode::FORBIDDEN, "the token is another volume's; use this volume's own"));
        }
        Ok(Self { node: state.node.clone(), volume })
    }
}

impl OperationInput for Opened {}

impl Opened {
    async fn call(self, call: VolumeCall) -> Result<Response> {
        Ok(self.node.call_volume(self.volume, call).await?)
    }

    async fn ask<T: DeserializeOwned>(self, call: VolumeCall) -> Result<T> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::unavailable(format!(
                "the reply of the guest that has the volume cannot be read ({cause}); try again"
            ))
        };
        let body = axum::body::to_bytes(self.call(call).await?.into_body(), LONGEST_LISTING).await;
        serde_json::from_slice(&body.map_err(|error| unreadable(&error))?).map_err(|error| unreadable(&error))
    }
}

/// Refuses a query that has more than its path and the parameters in `takes`, or a value that no file could have.
fn checked(method: Method, resource: &'static str, query: ContentQuery, takes: &[&str]) -> Result<VolumeCall> {
    let ContentQuery { path, uid, gid, mode, force, depth, .. } = &query;
    if path.is_empty() || path.len() > LONGEST_PATH || path.contains('\0') {
        return Err(Error::invalid(format!(
            "`path` must have from 1 to {LONGEST_PATH} bytes and no NUL; / is the top"
        )));
    }
    let given = [
        ("uid", uid.is_some()),
        ("gid", gid.is_some()),
        ("mode", mode.is_some()),
        ("force", force.is_some()),
        ("depth", depth.is_some()),
    ];
    if let Some((name, _)) = given.iter().find(|(name, is_given)| *is_given && !takes.contains(name)) {
        return Err(Error::invalid(format!("{method} of a {resource} takes no `{name}`; leave it out")));
    }
    if *depth == Some(0) {
        return Err(Error::invalid("`depth` must be at least 1"));
    }
    check_attributes(*uid, *gid, *mode)?;
    Ok(VolumeCall::new(method, resource, query))
}

fn check_attributes(uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<()> {
    // To the kernel, the highest number means that the owner is to stay.
    if [uid, gid].contains(&Some(u32::MAX)) {
        return Err(Error::invalid(format!("`uid` and `gid` must be below {}", u32::MAX)));
    }
    if mode.is_some_and(|mode| mode > HIGHEST_MODE) {
        return Err(Error::invalid(format!("`mode` is decimal and at most {HIGHEST_MODE}, so 0644 is 420")));
    }
    Ok(())
}

const FOR_MAKING: &[&str] = &["uid", "gid", "mode", "force"];

pub async fn read_file(volume: Opened, headers: HeaderMap, Query(query): Query<ContentQuery>) -> Result<Download> {
    let mut call = checked(Method::GET, FILE, query, &[])?;
    call.range = headers.get(RANGE).cloned();
    let (head, body) = volume.call(call).await?.into_parts();
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    for name in [CONTENT_LENGTH, CONTENT_RANGE] {
        if let Some(value) = head.headers.get(&name) {
            response.headers_mut().insert(name, value.clone());
        }
    }
    if head.status == StatusCode::PARTIAL_CONTENT {
        *response.status_mut() = head.status;
    }
    Ok(Download(response))
}

pub async fn write_file(
    volume: Opened,
    Query(query): Query<ContentQuery>,
    RawBody(body): RawBody,
) -> Result<Created<Entry>> {
    let mut call = checked(Method::PUT, FILE, query, FOR_MAKING)?;
    call.body = body;
    volume.ask(call).await.map(Created)
}

pub async fn unpack(volume: Opened, Query(query): Query<ContentQuery>, RawBody(body): RawBody) -> Result<NoContent> {
    let mut call = checked(Method::PUT, ARCHIVE, query, &[])?;
    call.body = body;
    volume.call(call).await.map(|_| NoContent)
}

pub async fn list(volume: Opened, Query(query): Query<ContentQuery>) -> Result<Json<Vec<Entry>>> {
    volume.ask(checked(Method::GET, DIRECTORY, query, &["depth"])?).await.map(Json)
}

pub async fn make_directory(volume: Opened, Query(query): Query<ContentQuery>) -> Result<Created<Entry>> {
    volume.ask(checked(Method::POST, DIRECTORY, query, FOR_MAKING)?).await.map(Created)
}

pub async fn look_at(volume: Opened, Query(query): Query<ContentQuery>) -> Result<Json<Entry>> {
    volume.ask(checked(Method::GET, PATH, query, &[])?).await.map(Json)
}

pub async fn change(
    volume: Opened,
    Query(query): Query<ContentQuery>,
    Body(attributes): Body<Attributes>,
) -> Result<Json<Entry>> {
    check_attributes(attributes.uid, attributes.gid, attributes.mode)?;
    let mut call = checked(Method::PATCH, PATH, query, &[])?;
    call.body = serde_json::json!(attributes).to_string().into();
    volume.ask(call).await.map(Json)
}

pub async fn remove(volume: Opened, Query(query): Query<ContentQuery>) -> Result<NoContent> {
    volume.call(checked(Method::DELETE, PATH, query, &[])?).await.map(|_| NoContent)
}

/// The SDKs want the `code` of these routes' errors as a text, and that of all others as a number.
pub async fn with_text_code(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error() && !status.is_server_error() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = whole_body(body).await.unwrap_or_default();
    let Ok(Value::Object(mut failure)) = serde_json::from_slice(&body) else {
        return Response::from_parts(head, body.into());
    };
    let reason = status.canonical_reason().unwrap_or("error").to_ascii_lowercase().replace(' ', "_");
    let code = failure.get("error_code").cloned().unwrap_or(reason.into());
    failure.insert("code".to_owned(), code);
    head.headers.remove(CONTENT_LENGTH);
    Response::from_parts(head, Value::Object(failure).to_string().into())
}
