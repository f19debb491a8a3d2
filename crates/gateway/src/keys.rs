//! The API keys that work, and the routes that change them.

use std::sync::Arc;

use aenv_api::key::{CreatedKey, Key, NewKey};
use aenv_catalog::Catalog;
use aenv_node::Node;
use axum::{
    Extension, Json, Router,
    extract::State,
    routing::{delete, get},
};
use http::{HeaderValue, StatusCode};
use jiff::Timestamp;
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::{
    Gateway,
    error::{Error, Result},
    extract::{Body, Name},
};

const MOST_KEYS: usize = 1000;
const LONGEST_NAME: usize = 128;
const SERVERS_OWN: &str = "server";

/// The digests of the catalog's keys, so that no request waits for a query.
pub struct Keys {
    digests: RwLock<Vec<String>>,
    changing: tokio::sync::Mutex<()>,
}

fn digest(key: &[u8]) -> String {
    hex::encode(Sha256::digest(key))
}

impl Keys {
    /// `own` replaces the key that the last server was started with.
    pub async fn open(catalog: &Catalog, own: &str) -> aenv_catalog::Result<Self> {
        let key = Key { id: SERVERS_OWN.to_owned(), name: "the server's own".to_owned(), created_at: Timestamp::now() };
        catalog.put_key(&key, &digest(own.as_bytes())).await?;
        let keys = Self { digests: RwLock::default(), changing: Default::default() };
        keys.load(catalog).await?;
        Ok(keys)
    }

    async fn load(&self, catalog: &Catalog) -> aenv_catalog::Result<()> {
        *self.digests.write() = catalog.keys().await?.into_iter().map(|(_, digest)| digest).collect();
        Ok(())
    }

    /// Takes the same time whichever key it is, and however near a wrong one comes.
    pub fn contains(&self, given: &HeaderValue) -> bool {
        let (given, digests) = (digest(given.as_bytes()), self.digests.read());
        digests.iter().fold(Choice::from(0), |found, known| found | known.as_bytes().ct_eq(given.as_bytes())).into()
    }
}

pub fn routes() -> Router<Node> {
    Router::new().route("/keys", get(list).post(create)).route("/keys/{id}", delete(revoke))
}

async fn list(State(node): State<Node>) -> Result<Json<Vec<Key>>> {
    Ok(Json(node.catalog().keys().await?.into_iter().map(|(key, _)| key).collect()))
}

async fn create(
    State(node): State<Node>,
    Extension(gateway): Extension<Arc<Gateway>>,
    Body(request): Body<NewKey>,
) -> Result<(StatusCode, Json<CreatedKey>)> {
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
    node.catalog().put_key(&details, &digest(key.as_bytes())).await?;
    keys.load(node.catalog()).await?;
    Ok((StatusCode::CREATED, Json(CreatedKey { details, key })))
}

async fn revoke(
    State(node): State<Node>,
    Extension(gateway): Extension<Arc<Gateway>>,
    Name(id): Name,
) -> Result<StatusCode> {
    // A client that hangs up must not leave a key revoked in the catalog and working here.
    let whole = tokio::spawn(async move {
        let (_turn, catalog) = (gateway.keys.changing.lock().await, node.catalog());
        let working = catalog.keys().await?;
        if !working.iter().any(|(key, _)| key.id == id) {
            return Err(Error::new(StatusCode::NOT_FOUND, format!("key '{id}' was not found; see `aenv key list`")));
        }
        if working.len() == 1 {
            return Err(Error::new(StatusCode::CONFLICT, "that is the last key; make another with `aenv key create`"));
        }
        catalog.revoke_key(&id).await?;
        gateway.keys.load(catalog).await?;
        Ok(StatusCode::NO_CONTENT)
    });
    whole.await?
}
