//! Making replies.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use aenv_api::ErrorBody;
use aenv_api::agent::connect::{STREAM_CONTENT_TYPE, UNARY_CONTENT_TYPE};
use bytes::Bytes;
use futures::stream::{LocalBoxStream, Stream, StreamExt};
use hyper::StatusCode;
use hyper::body::{Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;

use crate::error::{Code, Error};

/// An HTTP response.
pub type Reply = hyper::Response<Body>;

/// A reply's body. A whole one leaves in the same write as the headers.
pub enum Body {
    Whole(Bytes),
    Stream(LocalBoxStream<'static, io::Result<Bytes>>),
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stream(stream) => stream.poll_next_unpin(context).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(_) => SizeHint::default(),
        }
    }
}

/// A 200 with this body.
pub fn typed(content_type: &'static str, body: Body) -> Reply {
    let mut reply = Reply::new(body);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

/// Changes a reply's status.
pub fn with_status(status: u16, mut reply: Reply) -> Reply {
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply
}

/// A reply without a body.
pub fn empty(status: StatusCode) -> Reply {
    with_status(status.as_u16(), Reply::new(Body::Whole(Bytes::new())))
}

/// A JSON reply.
pub fn json(value: &impl Serialize) -> Reply {
    let json = serde_json::to_vec(value).expect("replies have only string keys");
    typed(UNARY_CONTENT_TYPE, Body::Whole(json.into()))
}

/// An error outside Connect RPC.
pub fn plain_error(error: Error) -> Reply {
    let code = if error.code == Code::ResourceExhausted { 507 } else { error.code.http_status() };
    with_status(code, json(&ErrorBody { code, message: error.message }))
}

/// A Connect stream whose frames are all known.
pub fn frames(frames: Vec<u8>) -> Reply {
    typed(STREAM_CONTENT_TYPE, Body::Whole(frames.into()))
}

/// A Connect stream that opens with `first`.
pub fn stream(first: Vec<u8>, rest: impl Stream<Item = Vec<u8>> + 'static) -> Reply {
    let frames = futures::stream::iter([first]).chain(rest).map(|frames| Ok(frames.into()));
    typed(STREAM_CONTENT_TYPE, Body::Stream(frames.boxed_local()))
}
