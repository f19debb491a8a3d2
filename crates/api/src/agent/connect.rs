//! Connect RPC's errors and stream framing.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Content type of unary calls and of errors outside a stream.
pub const UNARY_CONTENT_TYPE: &str = "application/json";
/// Content type of calls that stream in either direction. Both bodies are then framed.
pub const STREAM_CONTENT_TYPE: &str = "application/connect+json";
/// The call's deadline in milliseconds. On `Start`, its expiry kills the process.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";
/// Seconds of silence after which a stream gets a keepalive event.
pub const KEEPALIVE_HEADER: &str = "keepalive-ping-interval";
/// The largest message either side accepts.
pub const MAX_MESSAGE_SIZE: usize = 32 << 20;

const HEADER_SIZE: usize = 5;
const END_FLAG: u8 = 2;

/// The `Authorization` value that makes a call act as `user`.
pub fn authorization(user: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:")))
}

/// The user that an `Authorization` value names.
pub fn authorized_user(value: &str) -> Option<String> {
    let text = String::from_utf8(BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok()?).ok()?;
    // The password is empty, so the last colon ends the name, which may itself be `user:group`.
    Some(text.rsplit_once(':').map_or(text.as_str(), |(user, _)| user).to_owned())
}

/// Why a call failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Unimplemented,
    Internal,
    Unavailable,
    Unauthenticated,
    #[serde(other)]
    Unknown,
}

impl Code {
    /// The status of a unary reply with this code.
    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists => 409,
            Self::ResourceExhausted => 429,
            Self::Internal | Self::Unknown => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }
}

/// A failed call: the body of a unary reply, or the content of a stream's last frame.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    #[serde(default)]
    pub message: String,
}

impl Error {
    /// Makes an error.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Parses a message as proto3 asks: an empty body is `{}`, and a null field is an absent one.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let json = if json.is_empty() { b"{}" } else { json };
    serde_json::from_slice(json)
        .or_else(|_| {
            let mut value = serde_json::from_slice(json)?;
            remove_nulls(&mut value);
            serde_json::from_slice(&serde_json::to_vec(&value)?)
        })
        .map_err(|error| Error::new(Code::InvalidArgument, format!("malformed message: {error}")))
}

fn remove_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(remove_nulls);
    }
}

#[derive(Serialize, Deserialize)]
struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// Frames one message of a stream.
pub fn encode_message(message: &impl Serialize) -> Vec<u8> {
    encode(0, message)
}

/// Makes the frame that ends a response stream. Request streams have none.
pub fn encode_end(result: Result<(), Error>) -> Vec<u8> {
    encode(END_FLAG, &EndOfStream { error: result.err() })
}

fn encode(flag: u8, message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(128);
    frame.extend([flag, 0, 0, 0, 0]);
    serde_json::to_writer(&mut frame, message).expect("messages have only string keys");
    let length = (frame.len() - HEADER_SIZE) as u32;
    frame[1..HEADER_SIZE].copy_from_slice(&length.to_be_bytes());
    frame
}

/// One frame of a stream.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame<T> {
    Message(T),
    /// The call's outcome.
    End(Result<(), Error>),
}

/// Cuts a byte stream into frames, however it was split on the way.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    /// Adds received bytes.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        self.buffer.extend_from_slice(bytes);
    }

    /// Whether no part of a frame is waiting, so that the stream may end here.
    pub fn is_empty(&self) -> bool {
        self.consumed == self.buffer.len()
    }

    /// Takes the next frame, or `None` until more bytes are pushed.
    pub fn next_frame<T: DeserializeOwned>(&mut self) -> Result<Option<Frame<T>>, Error> {
        let Some((&[flag, length @ ..], rest)) = self.buffer[self.consumed..].split_first_chunk::<HEADER_SIZE>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if flag & !END_FLAG != 0 {
            return Err(Error::new(Code::InvalidArgument, "expected an uncompressed Connect frame"));
        }
        if length > MAX_MESSAGE_SIZE {
            return Err(Error::new(Code::InvalidArgument, format!("a message is over {MAX_MESSAGE_SIZE} bytes")));
        }
        let Some(json) = rest.get(..length) else { return Ok(None) };
        self.consumed += HEADER_SIZE + length;
        Ok(Some(match flag {
            END_FLAG => Frame::End(parse::<EndOfStream>(json)?.error.map_or(Ok(()), Err)),
            _ => Frame::Message(parse(json)?),
        }))
    }
}
