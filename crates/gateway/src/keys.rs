//! The API keys that work, and the routes that change them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::{
    API_KEY_HEADER,
    key::{CreatedKey, Key, NewKey},
};
use aenv_catalog::Catalog;
use aide::axum::ApiRouter;
use axum::{Extension, Json, extract::State, response::NoContent};
use http::{HeaderMap, HeaderValue, StatusCode, header::AUTHORIZATION};
use jiff::Timestamp;
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::{
    Gateway,
    error::{Error, Result},
    extract::{Body, Path},
    openapi::api,
    reply::Created,
};

const MOST_KEYS: usize = 1000;
const LONGEST_NAME: usize = 128;
/// Anyone can send a wrong key, so each cannot cost a query.
const REFRESH_APART: Duration = Duration::from_millis(100);
const REFRESH_WITHIN: Duration = Duration::from_secs(2);
const SERVERS_OWN: &str = "server";

/// The digests of the catalog's keys, so that no request waits for a query.
pub struct Keys {
    catalog: Catalog,
    digests: RwLock<Vec<String>>,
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
        let keys = Self { catalog: catalog.clone(), digests: RwLock::default(), changing: Instant::now().into() };
        keys.load().await?;
        Ok(keys)
    }

    async fn load(&self) -> aenv_catalog::Result<()> {
        let keys = self.catalog.keys().await?;
        *self.digests.write() = keys.into_iter().map(|(_, digest)| digest).collect();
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

    /// Fails unless a request has a key that works, which another gateway may have made just now.
    pub async fn check(&self, headers: &HeaderMap) -> Result<()> {
        let given = headers.get(API_KEY_HEADER).cloned().or_else(|| bearer(headers.get(AUTHORIZATION)?));
        if self.catalog.is_shared() && given.as_ref().is_some_and(|given| !self.contains(given)) {
            self.refresh().await;
        }
        let problem = match given {
            Some(given) if self.contains(&given) => return Ok(()),
            Some(_) => "the API key is wrong or revoked",
            None => "the X-API-Key header is missing",
        };
        let advice = "use the key in secrets/api-key under the server's home, or the one that it was started with";
        Err(Error::new(StatusCode::UNAUTHORIZED, format!("{problem}; {advice}")))
    }

    /// Keeps our keys from a guest. Any other is meant for its own server.
    pub fn remove_from(&self, headers: &mut HeaderMap) {
        if headers.get_all(API_KEY_HEADER).iter().any(|given| self.contains(given)) {
            headers.remove(API_KEY_HEADER);
        }
        if headers.get_all(AUTHORIZATION).iter().filter_map(bearer).any(|given| self.contains(&given)) {
            headers.remove(AUTHORIZATION);
        }
    }

    /// Takes the same time whichever key it is, and however near a wrong one comes.
    fn contains(&self, given: &HeaderValue) -> bool {
        let (given, digests) = (digest(given.as_bytes()), self.digests.read());
        digests.iter().fold(Choice::from(0), |found, known| found | known.as_bytes().ct_eq(given.as_bytes())).into()
    }
}

pub fn routes() -> ApiRouter<Catalog> {
    api! {
        get "/keys" => list, "List the API keys";
        post "/keys" => create, "Make an API key";
        delete "/keys/{id}" => revoke, "Revoke an API key";
    }
}

async fn list(State(catalog): State<Catalog>) -> Result<Json<Vec<Key>>> {
    Ok(Json(catalog.keys().await?.into_iter().map(|(key, _)| key).collect()))
}

async fn create(
    State(catalog): State<Catalog>,
    Extension(gateway): Extension<Arc<Gateway>>,
    Body(request): Body<NewKey>,
) -> Result<Created<CreatedKey>> {
    let (keys, name) = (&gateway.keys, request.name.unwrap_or_default());
    if name.len() > LONGEST_NAME {
        return Err(Error::invalid(format!("a key's name can have at most {LONGEST_NAME} bytes")));
    }
    let _turn = keys.changing.lock().await;
    if keys.digests.read().len() >= MOST_KEYS {
        return Err(Error::new(StatusCode::CONFLICT, format!("there are {MOST_KEYS} keys already; revoke some")));
    }
    let (details, key) =
        (Key { id: aenv_api::id::short(), name, created_at: Timestamp::now() }, aenv_api::id::api_key());
    catalog.put_key(&details, &digest(key.as_bytes())).await?;
    keys.load().await?;
    Ok(Created(CreatedKey { details, key }))
}

async fn revoke(
    State(catalog): State<Catalog>,
    Extension(gateway): Extension<Arc<Gateway>>,
    Path(id): Path<String>,
) -> Result<NoContent> {
    // A client that hangs up must not leave a key revoked in the catalog and working here.
    let whole = tokio::spawn(async move {
        let _turn = gateway.keys.changing.lock().await;
        if !catalog.keys().await?.iter().any(|(key, _)| key.id == id) {
            return Err(Error::new(StatusCode::NOT_FOUND, format!("key '{id}' was not found; see `aenv key list`")));
        }
        if !catalog.revoke_key(&id).await? {
            return Err(Error::new(StatusCode::CONFLICT, "that is the last key; make another with `aenv key create`"));
        }
        gateway.keys.load().await?;
        Ok(NoContent)
    });
    whole.await?
}
