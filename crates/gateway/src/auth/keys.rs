//! The API keys that work. Only their digests are kept, here and in the catalog.

use std::time::{Duration, Instant};

use aenv_api::{
    API_KEY_HEADER,
    key::{CreatedKey, Key},
};
use aenv_catalog::Catalog;
use http::{HeaderMap, HeaderValue, StatusCode, header::AUTHORIZATION};
use jiff::Timestamp;
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq};

use super::caller::Caller;
use crate::error::{Error, Result};

const MOST_KEYS: usize = 1000;
const LONGEST_NAME: usize = 128;
/// Anyone can send a wrong key, so each cannot cost a query.
const REFRESH_APART: Duration = Duration::from_millis(100);
const REFRESH_WITHIN: Duration = Duration::from_secs(2);
const SERVERS_OWN: &str = "server";

/// A copy of the catalog's keys, so that no request waits for a query.
pub struct Keys {
    catalog: Catalog,
    /// Each with its digest.
    known: RwLock<Vec<(Key, String)>>,
    /// Has when the last refresh began.
    changing: tokio::sync::Mutex<Instant>,
}

fn digest(key: &[u8]) -> String {
    hex::encode(Sha256::digest(key))
}

/// Prometheus sends its key this way.
fn bearer(authorization: &HeaderValue) -> Option<HeaderValue> {
    HeaderValue::from_bytes(authorization.as_bytes().strip_prefix(b"Bearer ")?).ok()
}

impl Keys {
    /// `own` replaces the key that the last server was started with.
    pub async fn open(catalog: &Catalog, own: Option<&str>) -> aenv_catalog::Result<Self> {
        if let Some(own) = own {
            let key =
                Key { id: SERVERS_OWN.to_owned(), name: "the server's own".to_owned(), created_at: Timestamp::now() };
            catalog.put_key(&key, &digest(own.as_bytes())).await?;
        }
        let keys = Self { catalog: catalog.clone(), known: RwLock::default(), changing: Instant::now().into() };
        keys.load().await?;
        Ok(keys)
    }

    async fn load(&self) -> aenv_catalog::Result<()> {
        let keys = self.catalog.keys().await?;
        *self.known.write() = keys;
        Ok(())
    }

    /// Learns what other gateways have changed. If the catalog is away, the keys stay as they are.
    pub async fn refresh(&self) {
        let asked_at = Instant::now();
        let refresh = async {
            let mut last = self.changing.lock().await;
            if *last < asked_at {
                tokio::time::sleep(REFRESH_APART.saturating_sub(last.elapsed())).await;
                *last = Instant::now();
                let _ = self.load().await;
            }
        };
        let _ = tokio::time::timeout(REFRESH_WITHIN, refresh).await;
    }

    /// Whose key a request has. Another gateway may have made it just now.
    pub async fn check(&self, headers: &HeaderMap) -> Result<Caller> {
        let given = headers.get(API_KEY_HEADER).cloned().or_else(|| bearer(headers.get(AUTHORIZATION)?));
        let problem = match given {
            Some(given) => {
                let mut id = self.find(&given);
                if id.is_none() && self.catalog.is_shared() {
                    self.refresh().await;
                    id = self.find(&given);
                }
                if let Some(id) = id {
                    return Ok(Caller::Key { id });
                }
                "the API key is wrong or revoked"
            }
            None => "the X-API-Key header is missing",
        };
        let advice = "use the key in secrets/api-key under the server's home, or the one that it was started with";
        Err(Error::new(StatusCode::UNAUTHORIZED, format!("{problem}; {advice}")))
    }

    /// Keeps our keys from a guest. Any other is meant for its own server.
    pub fn remove_from(&self, headers: &mut HeaderMap) {
        if headers.get_all(API_KEY_HEADER).iter().any(|given| self.find(given).is_some()) {
            headers.remove(API_KEY_HEADER);
        }
        if headers.get_all(AUTHORIZATION).iter().filter_map(bearer).any(|given| self.find(&given).is_some()) {
            headers.remove(AUTHORIZATION);
        }
    }

    /// The ID of a key. The search takes the same time whichever key it is, and however near a wrong one comes.
    fn find(&self, given: &HeaderValue) -> Option<String> {
        let given = digest(given.as_bytes());
        let known = self.known.read();
        let mut found = u64::MAX;
        for (index, (_, digest)) in (0..).zip(known.iter()) {
            let is_same: Choice = digest.as_bytes().ct_eq(given.as_bytes());
            found.conditional_assign(&index, is_same);
        }
        known.get(found as usize).map(|(key, _)| key.id.clone())
    }

    pub async fn create(&self, name: String) -> Result<CreatedKey> {
        if name.len() > LONGEST_NAME {
            return Err(Error::invalid(format!("a key's name can have at most {LONGEST_NAME} bytes")));
        }
        let _turn = self.changing.lock().await;
        if self.known.read().len() >= MOST_KEYS {
            return Err(Error::new(StatusCode::CONFLICT, format!("there are {MOST_KEYS} keys already; revoke some")));
        }
        let details = Key { id: aenv_api::id::short(), name, created_at: Timestamp::now() };
        let key = aenv_api::id::api_key();
        self.catalog.put_key(&details, &digest(key.as_bytes())).await?;
        self.load().await?;
        Ok(CreatedKey { details, key })
    }

    pub async fn revoke(&self, id: &str) -> Result<()> {
        let _turn = self.changing.lock().await;
        if !self.catalog.keys().await?.iter().any(|(key, _)| key.id == id) {
            return Err(Error::new(StatusCode::NOT_FOUND, format!("key '{id}' was not found; see `aenv key list`")));
        }
        if !self.catalog.revoke_key(id).await? {
            return Err(Error::new(StatusCode::CONFLICT, "that is the last key; make another with `aenv key create`"));
        }
        Ok(self.load().await?)
    }
}
