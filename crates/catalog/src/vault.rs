//! Encrypting what the catalog must keep and must not reveal, with a key that is kept elsewhere.

use std::sync::Arc;

use aws_lc_rs::{
    aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    digest::{SHA256, digest},
};
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{Error, Result};

/// Begins a sealed text. A stored format: the key's ID, a dot, and the Base64 of the nonce and the ciphertext follow.
const VERSION: &str = "1.";
const ID_LENGTH: usize = 16;

/// Cheap to clone.
#[derive(Clone)]
pub struct Vault(Arc<(LessSafeKey, String)>);

pub(crate) fn sha256(data: &[u8]) -> String {
    hex::encode(digest(&SHA256, data))
}

impl Vault {
    pub fn new(key: &[u8; 32]) -> Self {
        let id = sha256(&[b"the ID of ", &key[..]].concat())[..ID_LENGTH].to_owned();
        // Nonces are random, and this mode stays safe however many one key sees.
        let key = UnboundKey::new(&AES_256_GCM_SIV, key).expect("the key has the cipher's length");
        Self(Arc::new((LessSafeKey::new(key), id)))
    }

    /// Tells this key from others, and reveals nothing of it.
    pub fn id(&self) -> &str {
        &self.0.1
    }

    /// The result opens only with the same `context`, so that it cannot be copied to another's row.
    pub fn seal(&self, context: &str, plain: &[u8]) -> String {
        let nonce: [u8; NONCE_LEN] = aenv_api::id::random();
        let mut sealed = plain.to_vec();
        let appended =
            self.0.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(context), &mut sealed);
        appended.expect("the cipher takes more than fits in memory");
        format!("{VERSION}{}.{}", self.id(), BASE64_STANDARD.encode([&nonce[..], &sealed].concat()))
    }

    pub fn open(&self, context: &str, sealed: &str) -> Result<Vec<u8>> {
        let damaged = || Error::Damaged("an encrypted value does not open".to_owned());
        let (id, text) = sealed.strip_prefix(VERSION).and_then(|rest| rest.split_once('.')).ok_or_else(damaged)?;
        if id != self.id() {
            return Err(wrong_key());
        }
        let mut bytes = BASE64_STANDARD.decode(text).map_err(|_| damaged())?;
        let (nonce, sealed) = bytes.split_first_chunk_mut().ok_or_else(damaged)?;
        let plain = self.0.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), sealed);
        Ok(plain.map_err(|_| damaged())?.to_vec())
    }
}

pub(crate) fn wrong_key() -> Error {
    Error::misconfigured(
        "its secrets were encrypted with another key than this server has; give every node the earlier `secrets_key`, or \
         delete the secrets and make them again",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_whole_and_with_its_key_and_context() {
        let vault = Vault::new(&[1; 32]);
        let sealed = vault.seal("a", b"value");
        assert_eq!(vault.open("a", &sealed).unwrap(), b"value");
        assert_ne!(vault.seal("a", b"value"), sealed);
        assert!(vault.open("b", &sealed).is_err());
        assert!(Vault::new(&[2; 32]).open("a", &sealed).unwrap_err().to_string().contains("another key"));
        for length in 0..sealed.len() {
            assert!(vault.open("a", &sealed[..length]).is_err(), "{length}");
        }
    }
}
