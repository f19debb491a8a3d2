//! API keys.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An entry of `GET /keys`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub id: String,
    pub name: String,
    #[schemars(with = "crate::Time")]
    pub created_at: Timestamp,
}

/// The body of `POST /keys`.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct NewKey {
    /// What it is for.
    pub name: Option<String>,
}

/// The reply to `POST /keys`, which is the only time that the secret is told.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CreatedKey {
    #[serde(flatten)]
    pub details: Key,
    pub key: String,
}
