//! SHA-256 digests in OCI's notation.

use sha2::{Digest, Sha256};

use crate::Error;

pub fn finish(hasher: Sha256) -> String {
    format!("sha256:{}", hex::encode(hasher.finalize()))
}

pub fn of(bytes: &[u8]) -> String {
    finish(Sha256::new_with_prefix(bytes))
}

/// Digests go into URLs, arguments and callers' keys, so each is checked before any use.
pub fn validate(digest: &str) -> Result<(), Error> {
    match digest.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) => Ok(()),
        _ => Err(Error::invalid(format!("\"{:.80}\" is not a SHA-256 digest; use an image that has those", digest))),
    }
}

pub fn verify(what: &str, expected: &str, actual: &str) -> Result<(), Error> {
    if expected == actual {
        return Ok(());
    }
    Err(Error::damaged(format!("{what} does not match: expected {expected}, found {actual}")))
}
