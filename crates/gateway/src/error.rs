//! Error replies. The SDKs crash on any that is not JSON with a numeric code.

use aenv_api::ErrorBody;
use aenv_node::ErrorKind;
use axum::{
    Extension, Json,
    response::{IntoResponse, Response},
};
use http::{StatusCode, header::RETRY_AFTER};
use schemars::JsonSchema;
use serde::Serialize;

pub type Result<T> = std::result::Result<T, Error>;

/// The SDKs obey this header before their own rule, which is to repeat a request after a 429, 502, 503 or 504.
pub const SHOULD_RETRY: &str = "should-retry";

pub struct Error {
    status: StatusCode,
    forbids_retry: bool,
    message: String,
    details: Details,
}

/// Marks a reply after which another node may be asked, since nothing was done.
#[derive(Clone)]
pub struct Refusal;

/// A reply's `error_code`.
#[derive(Clone)]
pub struct Code(pub &'static str);

/// The body of every error reply.
#[derive(Serialize, JsonSchema)]
pub struct Failure {
    #[serde(flatten)]
    body: ErrorBody,
    #[serde(flatten)]
    details: Details,
}

#[derive(Default, Serialize, JsonSchema)]
struct Details {
    /// A stable name of the cause, such as `sandbox_out_of_memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<&'static str>,
    #[serde(rename = "sandboxId", skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<String>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, forbids_retry: false, message: message.into(), details: Details::default() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn with_code(mut self, code: impl Into<Option<&'static str>>) -> Self {
        self.details.error_code = code.into();
        self
    }

    /// For a request that may have had its effect.
    pub fn without_retry(mut self) -> Self {
        self.forbids_retry = true;
        self
    }

    pub fn about(mut self, sandbox: &str) -> Self {
        self.details.sandbox_id = Some(sandbox.to_owned());
        self
    }

    pub fn into_body(self) -> ErrorBody {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{}", self.message);
        }
        ErrorBody { code: self.status.as_u16(), message: self.message }
    }
}

impl IntoResponse for Error {
    fn into_response(mut self) -> Response {
        let (status, details) = (self.status, std::mem::take(&mut self.details));
        let (should_retry, retry_after) = match status {
            _ if self.forbids_retry => (Some("false"), None),
            StatusCode::SERVICE_UNAVAILABLE => (Some("true"), Some("1")),
            StatusCode::TOO_MANY_REQUESTS => (None, Some("5")),
            _ => (None, None),
        };
        let is_refusal = status == StatusCode::MISDIRECTED_REQUEST || details.error_code == Some("node_full");
        (
            status,
            should_retry.map(|value| [(SHOULD_RETRY, value)]),
            retry_after.map(|seconds| [(RETRY_AFTER, seconds)]),
            is_refusal.then_some(Extension(Refusal)),
            details.error_code.map(Code).map(Extension),
            Json(Failure { body: self.into_body(), details }),
        )
            .into_response()
    }
}

impl<E: Into<aenv_node::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        let error = error.into();
        let status = match error.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::TooMany => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Misdirected => StatusCode::MISDIRECTED_REQUEST,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.message).with_code(error.code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_unavailable_is_a_503_that_invites_a_retry() {
        let unavailable = || aenv_node::Error::new(ErrorKind::Unavailable, "the store is away");
        for error in [
            unavailable().into(),
            anyhow::Error::from(unavailable()).context("while starting").into(),
            aenv_catalog::Error::NoLease.into(),
            crate::traffic::for_traffic(unavailable()),
        ] {
            let response = Error::into_response(error);
            assert_eq!(response.status(), 503);
            assert_eq!(response.headers()[SHOULD_RETRY], "true");
            assert_eq!(response.headers()[RETRY_AFTER], "1");
        }
    }
}
