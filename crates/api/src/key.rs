//! API keys.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::team::{Role, Team};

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

/// A [`Key`], a [`NewKey`] or a [`CreatedKey`], with what has been added since the first release.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}WithRights")]
#[non_exhaustive]
pub struct WithRights<T> {
    #[serde(flatten)]
    pub key: T,
    /// By default, the team that the request acts in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub team: Option<Team>,
    /// By default, `member` if the request names a team, and otherwise `admin`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
}

impl<T> WithRights<T> {
    pub fn new(key: T, team: Option<Team>, role: Option<Role>) -> Self {
        Self { key, team, role }
    }
}
