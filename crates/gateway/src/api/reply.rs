//! Successful replies whose type says their status, so that the OpenAPI document can too.

use std::convert::Infallible;

use aenv_api::NEXT_TOKEN_HEADER;
use aenv_catalog::Cursor;
use aide::{OperationOutput, generate::GenContext, openapi};
use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use http::{StatusCode, header::CONTENT_TYPE};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::mpsc;

const LINES: &str = "application/x-ndjson";
const OPEN_METRICS: &str = "application/openmetrics-text";

pub struct Created<T>(pub T);
pub struct Accepted<T>(pub T);
/// 201 if something had to be done, else 200.
pub struct Ensured<T> {
    pub value: T,
    pub is_new: bool,
}
/// The part of a list that comes before the cursor.
pub struct Page<T>(pub Vec<T>, pub Option<Cursor>);
/// A reply with one more header, if that has a value.
pub struct WithHeader<T>(Option<[(&'static str, String); 1]>, T);
/// One JSON object a line, as they happen.
pub struct Events<T>(pub mpsc::Receiver<T>);
pub struct OpenMetrics(pub String);
/// A file's bytes.
pub struct Download(pub Response);

impl<T> WithHeader<T> {
    pub fn new(name: &'static str, value: Option<impl ToString>, reply: T) -> Self {
        Self(value.map(|value| [(name, value.to_string())]), reply)
    }
}

impl<T: IntoResponse> IntoResponse for WithHeader<T> {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

impl<T: OperationOutput> OperationOutput for WithHeader<T> {
    type Inner = ();

    fn inferred_responses(
        context: &mut GenContext,
        operation: &mut openapi::Operation,
    ) -> Vec<(Option<u16>, openapi::Response)> {
        T::inferred_responses(context, operation)
    }
}

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl<T: IntoResponse> IntoResponse for Accepted<T> {
    fn into_response(self) -> Response {
        (StatusCode::ACCEPTED, self.0).into_response()
    }
}

impl<T: Serialize> IntoResponse for Ensured<T> {
    fn into_response(self) -> Response {
        (if self.is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(self.value)).into_response()
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        (self.1.map(|next| [(NEXT_TOKEN_HEADER, next.to_string())]), Json(self.0)).into_response()
    }
}

impl<T: Serialize + Send + 'static> IntoResponse for Events<T> {
    fn into_response(mut self) -> Response {
        let line = |event: T| Ok::<_, Infallible>(format!("{}\n", serde_json::json!(event)));
        let lines = futures::stream::poll_fn(move |context| self.0.poll_recv(context).map(|event| event.map(line)));
        ([(CONTENT_TYPE, LINES)], Body::from_stream(lines)).into_response()
    }
}

impl IntoResponse for OpenMetrics {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, format!("{OPEN_METRICS}; version=1.0.0; charset=utf-8"))], self.0).into_response()
    }
}

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        self.0
    }
}

fn retype(response: openapi::Response, kind: &str) -> openapi::Response {
    let content = response.content.into_values().map(|media| (kind.to_owned(), media)).collect();
    openapi::Response { content, ..response }
}

/// Documents a reply as being like another, under the given statuses.
macro_rules! document {
    ($([$($generics:tt)*] $reply:ty => $statuses:expr, $like:ty $(, $change:expr)?;)*) => {$(
        impl<$($generics)*> OperationOutput for $reply {
            type Inner = ();

            fn inferred_responses(context: &mut GenContext, operation: &mut openapi::Operation) -> Vec<(Option<u16>, openapi::Response)> {
                let response = <$like>::operation_response(context, operation)$(.map($change))?.unwrap_or_default();
                $statuses.map(|status| (status, response.clone())).into()
            }
        }
    )*};
}

document! {
    [T: JsonSchema] Created<T> => [Some(201)], Json<T>;
    [T: OperationOutput] Accepted<T> => [Some(202)], T;
    [T: JsonSchema] Ensured<T> => [Some(200), Some(201)], Json<T>;
    [T: JsonSchema] Page<T> => [Some(200)], Json<Vec<T>>, |list| openapi::Response {
        description: format!("A page. If there is another, the header {NEXT_TOKEN_HEADER} has its `nextToken`."),
        ..list
    };
    [T: JsonSchema] Events<T> => [Some(200)], Json<T>, |event| retype(event, LINES);
    [] OpenMetrics => [Some(200)], String, |text| retype(text, OPEN_METRICS);
    [] Download => [Some(200)], Vec<u8>;
    [] crate::error::Error => [None], Json<crate::error::Failure>;
}
