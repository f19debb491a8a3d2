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

pub struct Error {
    status: StatusCode,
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
        Self { status, message: message.into(), details: Details::default() }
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
        let retry = (status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "5")]);
        let is_refusal = status == StatusCode::MISDIRECTED_REQUEST || details.error_code == Some("node_full");
        (
            status,
            retry,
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
