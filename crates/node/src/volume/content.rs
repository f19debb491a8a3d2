//! Passing a call on a volume's files to a guest that has it mounted.

use aenv_api::{
    ErrorBody,
    control::{self, VOLUME_CONTENT_PATH},
    link::AGENT_PORT,
    volume::{ContentQuery, shortest_path},
};
use axum::body::Body;
use http::{HeaderValue, Method, Request, Response, StatusCode, header::RANGE};
use http_body_util::BodyExt;

use crate::{
    error::{Error, ErrorKind, Result},
    machine::Link,
};

const LONGEST_REFUSAL: usize = 64 << 10;

/// A request to one of the content routes.
#[non_exhaustive]
pub struct VolumeCall {
    pub method: Method,
    /// The last part of the route's path.
    pub resource: &'static str,
    pub query: ContentQuery,
    pub range: Option<HeaderValue>,
    pub body: Body,
}

impl VolumeCall {
    pub fn new(method: Method, resource: &'static str, query: ContentQuery) -> Self {
        Self { method, resource, query, range: None, body: Body::empty() }
    }

    pub(crate) fn is_change(&self) -> bool {
        self.method != Method::GET
    }

    fn into_request(self, mount_id: &str) -> Result<Request<Body>> {
        let ContentQuery { path, uid, gid, mode, force, depth, .. } = self.query;
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair("path", &shortest_path(&path));
        for (name, number) in [("uid", uid), ("gid", gid), ("mode", mode), ("depth", depth)] {
            query.extend_pairs(number.map(|number| (name, number.to_string())));
        }
        query.extend_pairs(force.map(|force| ("force", force.to_string())));
        let uri = format!("{VOLUME_CONTENT_PATH}{mount_id}/{}?{}", self.resource, query.finish());
        let mut request = Request::builder().method(self.method).uri(uri).header(control::HEADER, control::VERSION);
        if let Some(range) = self.range {
            request = request.header(RANGE, range);
        }
        request.body(self.body).map_err(|error| Error::invalid(format!("the call cannot be passed on: {error}")))
    }
}

/// Returns the agent's reply if it is a success. Its body keeps `guest` until it has been read.
pub async fn send(link: &Link, mount_id: &str, call: VolumeCall, guest: impl Send + 'static) -> Result<Response<Body>> {
    let stream = link.open_stream()?;
    let response = link.send(AGENT_PORT, call.into_request(mount_id)?).await.map_err(|error| {
        Error::unavailable(format!(
            "the call broke off on its way to the guest that has the volume ({error}); try again"
        ))
    })?;
    let status = response.status();
    if !status.is_success() {
        let body = axum::body::to_bytes(Body::new(response.into_body()), LONGEST_REFUSAL).await.unwrap_or_default();
        return Err(refusal(status, &body));
    }
    let held = (stream, guest);
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _ = &held;
            frame
        }))
    }))
}

fn refusal(status: StatusCode, body: &[u8]) -> Error {
    let message = serde_json::from_slice(body).map_or_else(|_| status.to_string(), |body: ErrorBody| body.message);
    let message = format!("{:.5000}", message.replace(char::is_control, " "));
    match status {
        StatusCode::BAD_REQUEST => Error::invalid(message),
        StatusCode::NOT_FOUND => Error::new(ErrorKind::NotFound, message),
        StatusCode::CONFLICT | StatusCode::FORBIDDEN => Error::conflict(message),
        StatusCode::INSUFFICIENT_STORAGE => Error::conflict(message)
            .advise("remove files, or copy the volume to a larger size")
            .with_code("volume_full"),
        StatusCode::SERVICE_UNAVAILABLE => Error::unavailable(message),
        _ => Error::internal(format!("the guest that has the volume failed: {message}")),
    }
}
