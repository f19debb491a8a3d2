//! The API keys that work. Only their digests are kept, here and in the catalog.

use std::time::{Duration, Instant};

use aenv_api::{
    API_KEY_HEADER,
    key::{CreatedKey, Key},
    team::{Role, TEAM_HEADER, Team},
};
use aenv_catalog::{Catalog, KnownKey};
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
    known: RwLock<Vec<KnownKey>>,
    /// Has when the last refresh began.
    changing: tokio::sync::Mutex<Instant>,
}

fn digest(key: &[u8]) -> String {
    hex::encode(Sha256::digest(key))
}

pub fn no_team(name: &str) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("team '{name:.70}' was not found; see `aenv team list`"))
        .with_code("team_not_found")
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
        let keys = self.catalog.known_keys().await?;
        *self.known.write() = keys;
        Ok(())
    }

    /// For a change that this process has made to keys in some other way.
    pub async fn reload(&self) -> aenv_catalog::Result<()> {
        let _turn = self.changing.lock().await;
        self.load().await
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
                let mut found = self.find(&given);
                if found.is_none() && self.catalog.is_shared() {
                    self.refresh().await;
                    found = self.find(&given);
                }
                if let Some(KnownKey { key, team, role, .. }) = found {
                    return Ok(Caller::Key { id: key.id, team, role });
                }
                "the API key is wrong or revoked"
            }
            None => "the X-API-Key header is missing",
        };
        let advice = "use the key in secrets/api-key under the server's home, or the one that it was started with";
        Err(Error::new(StatusCode::UNAUTHORIZED, format!("{problem}; {advice}")))
    }

    /// Moves a caller to the team that its request names.
    pub async fn act_in_named_team(&self, caller: &mut Caller, headers: &HeaderMap) -> Result<()> {
        let Caller::Key { team: own, role, .. } = caller else { return Ok(()) };
        let Some(named) = headers.get(TEAM_HEADER).filter(|named| *named != own.as_str()) else { return Ok(()) };
        if *role != Role::Admin {
            let message =
                format!("this key is team {own}'s, and only an administrator's can act in another; name no team");
            return Err(Error::new(StatusCode::FORBIDDEN, message).with_code("forbidden"));
        }
        let named = String::from_utf8_lossy(named.as_bytes());
        let team = named.parse().map_err(|_| no_team(&named))?;
        self.catalog.of(&team).quota().await?.ok_or_else(|| no_team(&named))?;
        *own = team;
        Ok(())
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

    /// The search takes the same time whichever key it is, and however near a wrong one comes.
    fn find(&self, given: &HeaderValue) -> Option<KnownKey> {
        let given = digest(given.as_bytes());
        let known = self.known.read();
        let mut found = u64::MAX;
        for (index, KnownKey { digest, .. }) in (0..).zip(known.iter()) {
            let is_same: Choice = digest.as_bytes().ct_eq(given.as_bytes());
            found.conditional_assign(&index, is_same);
        }
        known.get(found as usize).cloned()
    }

    pub async fn create(&self, name: String, team: &Team, role: Role) -> Result<CreatedKey> {
        if name.len() > LONGEST_NAME {
            return Err(Error::invalid(format!("a key's name can have at most {LONGEST_NAME} bytes")));
        }
        let _turn = self.changing.lock().await;
        if self.known.read().len() >= MOST_KEYS {
            return Err(Error::new(StatusCode::CONFLICT, format!("there are {MOST_KEYS} keys already; revoke some")));
        }
        let details = Key { id: aenv_api::id::short(), name, created_at: Timestamp::now() };
        let key = aenv_api::id::api_key();
        if !self.catalog.of(team).add_key(&details, &digest(key.as_bytes()), role).await? {
            return Err(no_team(team.as_str()));
        }
        self.load().await?;
        Ok(CreatedKey { details, key })
    }

    pub async fn revoke(&self, id: &str) -> Result<()> {
        let _turn = self.changing.lock().await;
        if !self.catalog.keys().await?.iter().any(|(key, _)| key.id == id) {
            return Err(Error::new(StatusCode::NOT_FOUND, format!("key '{id}' was not found; see `aenv key list`")));
        }
        if !self.catalog.revoke_key(id).await? {
            let message = "that is the last key of an administrator; make another with `aenv key create`";
            return Err(Error::new(StatusCode::CONFLICT, message));
        }
        Ok(self.load().await?)
    }
}
