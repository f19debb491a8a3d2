//! `Idempotency-Key`: however often a request is repeated, and however soon, it makes one sandbox.

use std::sync::Arc;

use aenv_catalog::{Idempotency, Sandbox as Record};
use aenv_node::{Create, CreateOptions, Node, Phases, Turns};
use http::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// A lock for each key whose request is under way. Those that are done are in the catalog, with their sandboxes.
#[derive(Clone, Default)]
pub struct IdempotencyLocks(Arc<Turns>);

pub fn read(headers: &HeaderMap, request: &impl serde::Serialize) -> Result<Option<Idempotency>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let is_valid = |key: &&str| {
        (1..=255).contains(&key.len()) && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let key = key.to_str().ok().filter(is_valid);
    let key =
        key.ok_or_else(|| Error::invalid("Idempotency-Key must be 1 to 255 lower-case letters, digits or hyphens"))?;
    let request = digestible(request).map_err(std::io::Error::from)?;
    Ok(Some(Idempotency { key: key.to_owned(), request_digest: hex::encode(Sha256::digest(request)) }))
}

/// The digest is stored, and would let someone test guesses at a password. Other requests keep the digest that they had.
fn digestible(request: &impl serde::Serialize) -> serde_json::Result<Vec<u8>> {
    let mut fields = serde_json::to_value(request)?;
    match fields.pointer_mut("/network/egressProxy/password").map(serde_json::Value::take) {
        Some(_) => serde_json::to_vec(&fields),
        None => serde_json::to_vec(request),
    }
}

pub fn mismatch() -> Error {
    let message = "this Idempotency-Key was used with a different request; use a new key";
    Error::new(StatusCode::CONFLICT, message).with_code("idempotency_request_mismatch")
}

impl IdempotencyLocks {
    /// Makes the sandbox, unless the request has a key that has made one.
    pub async fn create(&self, node: Node, request: Create, further: CreateOptions, phases: Phases) -> Result<Record> {
        let Some(idempotency) = request.options.idempotency.clone() else {
            return Ok(node.create_with(request, further, phases).await?);
        };
        let turns = self.0.clone();
        // A client that gives up and repeats its request must find the lock still held.
        let once = tokio::spawn(async move {
            let _turn = turns.take(node.team().cache_key(&idempotency.key)).await;
            let earlier = async || node.catalog().sandbox_with_key(&idempotency.key).await;
            let record = match earlier().await? {
                Some(record) => record,
                None => match node.create_with(request, further, phases).await {
                    Ok(record) => record,
                    // The catalog lets in only the first of two nodes that have the same request.
                    Err(error) => earlier().await.ok().flatten().ok_or(error)?,
                },
            };
            if record.options.idempotency != Some(idempotency) {
                return Err(mismatch());
            }
            Ok(record)
        });
        once.await?
    }
}
