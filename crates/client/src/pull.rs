//! The progress of a pull or an import.

use aenv_api::template::{PullEvent, Template};
use bytes::BytesMut;
use reqwest::Response;

use crate::{Error, Result};

/// A reply with one event on each line.
pub struct PullEvents {
    response: Response,
    buffer: BytesMut,
}

impl PullEvents {
    pub(crate) fn new(response: Response) -> Self {
        Self { response, buffer: BytesMut::new() }
    }

    /// Waits for the template, and hands each event on the way to `progress`.
    pub async fn finish(mut self, mut progress: impl FnMut(PullEvent)) -> Result<Template> {
        loop {
            match self.next().await? {
                PullEvent::Done { template } => return Ok(*template),
                PullEvent::Failed { error } => {
                    return Err(Error::Status { status: error.code, message: error.message });
                }
                event => progress(event),
            }
        }
    }

    async fn next(&mut self) -> Result<PullEvent> {
        loop {
            if let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n') {
                let line = self.buffer.split_to(end + 1);
                if !line.trim_ascii().is_empty() {
                    return Ok(serde_json::from_slice(&line)?);
                }
            } else if let Some(chunk) = self.response.chunk().await? {
                self.buffer.extend_from_slice(&chunk);
            } else {
                return Err(Error::Interrupted("the reply ended before the template was made".into()));
            }
        }
    }
}
