//! Reading requests, and refusing them in JSON. A field or a parameter that would not be read is refused.

use std::{collections::BTreeMap, error::Error as _, time::Duration};

use aenv_catalog::Cursor;
use aide::{OperationInput, generate::GenContext, openapi::Operation};
use axum::{
    Json,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Request},
};
use http::{StatusCode, Uri, request::Parts};
use http_body_util::LengthLimitError;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    error::{Error, Result},
    fields::{self, Part},
    timeouts::Stalled,
};

pub const ID_LENGTH: usize = 20;
const LONGEST_BODY: usize = 1 << 20;
/// For the whole of a body that is kept in memory, however steadily it comes.
const BODY_WITHIN: Duration = Duration::from_secs(300);
pub const LONGEST_PAGE: u32 = 1000;

/// A JSON body, whatever its content type. None at all, or `null`, reads as `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned + JsonSchema + 'static, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = whole_body(request.into_body()).await?;
        // The names come first, since serde would report a misspelt field as a missing one.
        fields::check::<T>(Part::Body, &parse_object(&bytes)?)?;
        parse_object(&bytes).map(Self)
    }
}

fn parse_object<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let json = Some(bytes.trim_ascii()).filter(|json| !matches!(*json, b"" | b"null")).unwrap_or(b"{}");
    let parsed = match json.first() {
        Some(b'{') => serde_json::from_slice(json).map_err(|error| error.to_string()),
        _ => Err("it is not an object".to_owned()),
    };
    parsed.map_err(|error| Error::invalid(format!("the body is not the JSON that this route takes: {error}")))
}

/// For a route that takes no body.
pub async fn refuse_body(body: axum::body::Body) -> Result<()> {
    fields::check_unread(Part::Body, &parse_object(&whole_body(body).await?)?)
}

/// A body of any length and content.
pub struct RawBody(pub axum::body::Body);

impl<S: Sync> FromRequest<S> for RawBody {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Ok(Self(request.into_body()))
    }
}

pub async fn whole_body(body: axum::body::Body) -> Result<Bytes> {
    let Ok(read) = tokio::time::timeout(BODY_WITHIN, axum::body::to_bytes(body, LONGEST_BODY)).await else {
        let message = format!("the request's body took over {} s; send it again", BODY_WITHIN.as_secs());
        return Err(Error::new(StatusCode::REQUEST_TIMEOUT, message));
    };
    read.map_err(unreadable_body)
}

pub fn unreadable_body(error: axum::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    if causes.clone().any(|cause| cause.is::<Stalled>()) {
        Error::new(StatusCode::REQUEST_TIMEOUT, format!("{error}; send it again"))
    } else if causes.any(|cause| cause.is::<LengthLimitError>()) {
        Error::new(StatusCode::PAYLOAD_TOO_LARGE, "the request's body is too long; send at most 1 MiB")
    } else {
        Error::invalid(format!("the request's body broke off: {error}"))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned + JsonSchema + 'static, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        fields::check::<T>(Part::Query, &parameters(&parts.uri))?;
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| Error::invalid(error.body_text()))
    }
}

/// For a route that takes no query.
pub fn refuse_query(uri: &Uri) -> Result<()> {
    fields::check_unread(Part::Query, &parameters(uri))
}

/// Those that have a value.
fn parameters(uri: &Uri) -> Map<String, Value> {
    let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    pairs.filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.into_owned(), value.into())).collect()
}

/// The route's parameters.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| Error::invalid(error.body_text()))
    }
}

/// A route's parameter that names a sandbox.
#[derive(Deserialize)]
#[serde(from = "String")]
pub struct SandboxId(pub String);

impl From<String> for SandboxId {
    fn from(text: String) -> Self {
        Self(sandbox_id(&text).to_owned())
    }
}

impl<S: Send + Sync> FromRequestParts<S> for SandboxId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Path::from_request_parts(parts, state).await?.0)
    }
}

/// Takes the ID out of `{id}-{clientID}`, the form in which old SDKs show it.
pub fn sandbox_id(text: &str) -> &str {
    text.split_once('-').map(|(id, _)| id).filter(|id| id.len() == ID_LENGTH).unwrap_or(text)
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Reads form-encoded pairs. The SDKs encode each side once more than a form needs.
pub fn metadata_filter(query: Option<&str>) -> BTreeMap<String, String> {
    let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
    pairs.map(|(key, value)| (decode(&key), decode(&value))).collect()
}

/// The query of a list that has no filters.
#[derive(serde::Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}

/// Where a page starts, and how long it is.
pub fn paging(next_token: Option<&str>, limit: Option<u32>) -> Result<(Option<Cursor>, u32)> {
    let bad_token = |()| Error::invalid("nextToken is not one that this server gave; list again from the start");
    let cursor = next_token.filter(|token| !token.is_empty()).map(str::parse).transpose().map_err(bad_token)?;
    match limit.unwrap_or(100) {
        0 => Err(Error::invalid("limit must be at least 1")),
        limit => Ok((cursor, limit.min(LONGEST_PAGE))),
    }
}

impl<T: JsonSchema> OperationInput for Body<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        Json::<T>::operation_input(context, operation);
    }
}

impl<T: JsonSchema> OperationInput for Query<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        axum::extract::Query::<T>::operation_input(context, operation);
    }
}

impl OperationInput for RawBody {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        Vec::<u8>::operation_input(context, operation);
    }
}

impl<T> OperationInput for Path<T> {}

impl OperationInput for SandboxId {}
