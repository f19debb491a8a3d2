//! What teams have used, and which key changed what.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::team::Team;

/// The query of `GET /usage/report`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct UsageQuery {
    /// By default, 30 days before `until`.
    #[schemars(with = "Option<crate::Time>")]
    pub since: Option<Timestamp>,
    /// By default, now.
    #[schemars(with = "Option<crate::Time>")]
    pub until: Option<Timestamp>,
    /// A key of sandboxes' metadata. Each team then has an entry for each of its values.
    pub by: Option<String>,
}

/// An entry of `GET /usage/report`. Time counts while a sandbox runs, at its full size.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct UsageEntry {
    pub team: Team,
    /// That of the key in `by`. Null for the sandboxes that lack the key.
    pub value: Option<String>,
    pub sandbox_seconds: f64,
    pub cpu_seconds: f64,
    #[serde(rename = "memoryGiBSeconds")]
    pub memory_gib_seconds: f64,
    /// What the team took of the store at the period's end. With `by`, what its paused sandboxes add to their templates now.
    pub storage_bytes: u64,
    /// Null with `by`.
    #[serde(rename = "storageGiBSeconds")]
    pub storage_gib_seconds: Option<f64>,
}

/// The query of `GET /audit`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct AuditQuery {
    #[schemars(with = "Option<crate::Time>")]
    pub since: Option<Timestamp>,
    #[schemars(with = "Option<crate::Time>")]
    pub until: Option<Timestamp>,
    /// A key's ID.
    pub key: Option<String>,
    /// The name or ID of what was changed, as the request or its reply had it.
    pub subject: Option<String>,
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}

/// An entry of `GET /audit`: one request for a change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct AuditEntry {
    /// When the request came.
    #[schemars(with = "crate::Time")]
    pub time: Timestamp,
    /// The ID of its key.
    pub key: String,
    /// The team that it acted in.
    pub team: Team,
    /// Its method and its route, such as `DELETE /sandboxes/{id}`.
    pub action: String,
    /// What it made, or else what its path names.
    pub subject: String,
    /// That of its reply. Null if the client left first, in which case the change may still have been made.
    pub status: Option<u16>,
    /// Whether the route is only for administrators. So is the entry then, since it may be about another team.
    pub is_administrative: bool,
}
