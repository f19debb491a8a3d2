//! What a client is told when its sandbox stops under a request.
//!
//! A node records a sandbox's end before it cuts the link, so after a cut the catalog has the cause.
//!
//! | The reply | The sandbox failed or timed out | A client paused it, rolled it back or deleted it |
//! |---|---|---|
//! | Has not begun | 502 with the cause | 502 with the cause |
//! | Is a Connect stream | A last frame with the error `unavailable` and the cause | The connection is aborted |
//! | Is anything else | The connection is aborted | The connection is aborted |
//!
//! A reply that was cut never ends as a whole one does. Clients take an aborted stream as the sign to attach again.
//!
//! E2B's SDKs get the last frame after a deletion too. Some take an aborted HTTP/1.1 stream for a timeout, and never ask
//! what became of the sandbox.

use std::time::Duration;

use aenv_api::{
    agent::connect::{self, Code},
    observation::Ending,
};
use aenv_catalog::{Catalog, Sandbox as Record, State};
use aenv_node::ErrorKind;
use axum::body::{Body, BodyDataStream, Bytes};
use futures::StreamExt;
use http::{HeaderMap, StatusCode, header::USER_AGENT};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// A guest that dies can close the agent's connections a moment before its node notices.
const NOTICED_WITHIN: Duration = Duration::from_secs(1);
const CAUSE_WITHIN: Duration = Duration::from_secs(3);
const FRAME_HEADER: usize = 5;
const END_FLAG: u8 = 2;
/// More than the agent puts in a frame. A longer one is passed on as it comes, so that a guest cannot fill our memory.
const LONGEST_HELD: usize = 256 << 10;

/// Programs written for E2B look for these words, which its SDKs use for a stream that a deletion has cut.
const KILLED: &str = "The sandbox was killed or reached its end of life while the request was in flight";

/// Who reads a stream, which decides how it ends when its sandbox is deleted.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    E2bSdk,
    Other,
}

impl Reader {
    pub fn of(request: &HeaderMap) -> Self {
        let name = request.get(USER_AGENT).and_then(|name| name.to_str().ok()).unwrap_or_default();
        // In the newer Python SDKs, the name of their RPC library takes the place of their own.
        let is_sdk = name.starts_with("e2b-") || name.starts_with("connectrpc/");
        if is_sdk { Self::E2bSdk } else { Self::Other }
    }
}

/// A node's error, as the reply to a request for a sandbox's port.
pub fn for_traffic(error: aenv_node::Error) -> Error {
    match error.kind {
        ErrorKind::NotFound => not_found(&error.message).with_code(error.code),
        _ => error.into(),
    }
}

// The SDKs take a sandbox for gone only on this status, and tell the cases apart by these words.
fn not_found(reason: &str) -> Error {
    Error::new(StatusCode::BAD_GATEWAY, format!("The sandbox was not found ({reason})"))
}

/// Whether the link is cut, or is about to be. For use after a connection to the agent has failed.
pub async fn is_imminent(cut: &CancellationToken) -> bool {
    timeout(NOTICED_WITHIN, cut.cancelled()).await.is_ok()
}

async fn record(catalog: &Catalog, id: &str) -> Option<Record> {
    timeout(CAUSE_WITHIN, catalog.sandbox(id)).await.ok()?.ok()?
}

/// The answer to a request whose link was cut before the reply began.
pub async fn explain(catalog: &Catalog, id: &str) -> Error {
    match record(catalog, id).await {
        Some(record @ Record { state: State::Ended { .. }, .. }) => for_traffic(aenv_node::Error::ended(&record)),
        Some(Record { state: State::Paused { .. }, is_moving: false, .. }) => {
            not_found("it was paused during the request").with_code("sandbox_paused")
        }
        _ => not_found("it stopped during the request"),
    }
}

/// Passes on a Connect stream of the agent's, and ends it with the cause if the sandbox ends.
pub fn explaining_end(stream: Body, reader: Reader, cut: CancellationToken, catalog: Catalog, id: String) -> Body {
    with_last_frame(stream, async move {
        if !is_imminent(&cut).await {
            return None;
        }
        let record = record(&catalog, &id).await?;
        let State::Ended { ending, .. } = record.state else { return None };
        let cause = for_traffic(aenv_node::Error::ended(&record)).into_body().message;
        let message = match (ending, reader) {
            (Ending::Deleted, Reader::Other) => return None,
            (Ending::Deleted, Reader::E2bSdk) => format!("{cause}. {KILLED}"),
            _ => cause,
        };
        Some(connect::Error::new(Code::Unavailable, message))
    })
}

/// If `stream` breaks off and `failure` then gives an error, that becomes the stream's last frame.
fn with_last_frame(stream: Body, failure: impl Future<Output = Option<connect::Error>> + Send + 'static) -> Body {
    let start: (BodyDataStream, Frames, _) = (stream.into_data_stream(), Frames::default(), failure);
    Body::from_stream(futures::stream::unfold(Some(start), |state| async {
        let (mut chunks, mut frames, failure) = state?;
        let last = match chunks.next().await {
            Some(Ok(chunk)) => return Some((Ok(frames.push(chunk)), Some((chunks, frames, failure)))),
            None => Ok(frames.held.into()),
            Some(Err(error)) if frames.has_ended || frames.owed > 0 => Err(error),
            Some(Err(error)) => failure.await.map(|failure| connect::encode_end(Err(failure)).into()).ok_or(error),
        };
        Some((last, None))
    }))
}

/// Holds back a frame until it is whole, so that one of ours can follow whatever has been passed on.
#[derive(Default)]
struct Frames {
    held: Vec<u8>,
    /// How much is still to come of a frame that was too long to hold.
    owed: usize,
    has_ended: bool,
}

impl Frames {
    /// Returns what can be passed on now.
    fn push(&mut self, chunk: Bytes) -> Bytes {
        if self.held.is_empty() {
            let ready = self.advance(&chunk);
            self.held.extend_from_slice(&chunk[ready..]);
            return chunk.slice(..ready);
        }
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(&chunk);
        let ready = self.advance(&bytes);
        if ready == 0 {
            self.held = bytes;
            return Bytes::new();
        }
        self.held = bytes.split_off(ready);
        bytes.into()
    }

    /// Goes over as many of `bytes` as can be passed on, and returns their number.
    fn advance(&mut self, bytes: &[u8]) -> usize {
        let mut ready = 0;
        loop {
            let paid = self.owed.min(bytes.len() - ready);
            self.owed -= paid;
            ready += paid;
            let Some((&[flags, length @ ..], rest)) = bytes[ready..].split_first_chunk::<FRAME_HEADER>() else {
                return ready;
            };
            let length = u32::from_be_bytes(length) as usize;
            if rest.len() < length && length <= LONGEST_HELD {
                return ready;
            }
            self.has_ended |= flags & END_FLAG != 0;
            self.owed = FRAME_HEADER + length;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn failure() -> connect::Error {
        connect::Error::new(Code::Unavailable, "the cause")
    }

    /// What a client gets of a stream that breaks off after `sent`, and whether its connection is then aborted.
    async fn received(sent: &[u8], chunk_size: usize, failure: Option<connect::Error>) -> (Vec<u8>, bool) {
        let mut chunks: Vec<_> = sent.chunks(chunk_size).map(|chunk| Ok(chunk.to_vec())).collect();
        chunks.push(Err(io::Error::other("cut")));
        let stream = with_last_frame(Body::from_stream(futures::stream::iter(chunks)), async { failure });
        let results: Vec<_> = stream.into_data_stream().collect().await;
        (results.iter().flatten().flatten().copied().collect(), results.iter().any(Result::is_err))
    }

    #[tokio::test]
    async fn wherever_a_stream_is_cut_its_whole_frames_are_followed_by_the_cause() {
        let frames = ["", "one", "a longer one"].map(|text| connect::encode_message(&text));
        let all = frames.concat();
        for cut_at in 0..=all.len() {
            let mut prefixes = (0..=frames.len()).map(|count| frames[..count].concat());
            let whole = prefixes.rfind(|prefix| prefix.len() <= cut_at).unwrap();
            let explained = [whole.clone(), connect::encode_end(Err(failure()))].concat();
            for chunk_size in 1..=all.len() {
                assert_eq!(received(&all[..cut_at], chunk_size, Some(failure())).await, (explained.clone(), false));
                assert_eq!(received(&all[..cut_at], chunk_size, None).await, (whole.clone(), true));
            }
        }
    }

    #[tokio::test]
    async fn no_frame_is_added_inside_a_long_one_or_after_the_last() {
        let long = connect::encode_message(&"x".repeat(LONGEST_HELD));
        for sent in [&long[..1000], &connect::encode_end(Ok(()))] {
            assert_eq!(received(sent, 100, Some(failure())).await, (sent.to_vec(), true));
        }
        let explained = [long.clone(), connect::encode_end(Err(failure()))].concat();
        assert!(received(&long, 1000, Some(failure())).await == (explained, false));
    }
}
