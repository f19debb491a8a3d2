//! Requests and replies of the checkpoint routes. A checkpoint is many sandboxes, saved all or none.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ErrorBody, sandbox::State, storage::Storage};

pub const MOST_SANDBOXES: u32 = 10_000;

/// `POST /checkpoints`, answered with 201 and a [`Checkpoint`].
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct NewCheckpoint {
    pub name: String,
    /// Selects the running and paused sandboxes whose metadata has all of these.
    pub metadata: BTreeMap<String, String>,
}

impl NewCheckpoint {
    pub fn new(name: String, metadata: BTreeMap<String, String>) -> Self {
        Self { name, metadata }
    }
}

/// An entry of `GET /checkpoints`, which is paged like the sandbox list, the newest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Checkpoint {
    pub name: String,
    /// What it was selected by.
    pub metadata: BTreeMap<String, String>,
    #[schemars(with = "crate::Time")]
    pub created_at: Timestamp,
    pub sandbox_count: u32,
    /// It outlasts the loss of a node once this is `stored`.
    pub storage: Storage,
    /// Why it cannot become `stored` as things are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Left out of lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<Vec<SavedSandbox>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SavedSandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub state: State,
    pub metadata: BTreeMap<String, String>,
}

impl SavedSandbox {
    pub fn new(sandbox_id: String, state: State, metadata: BTreeMap<String, String>) -> Self {
        Self { sandbox_id, state, metadata }
    }
}

/// `POST /checkpoints/{name}/restore`, answered with a [`RestoredSandbox`] for each.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct RestoreCheckpoint {
    /// Seconds from now. By default each has the time that it had left, and at least 300.
    pub timeout: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RestoredSandbox {
    #[serde(flatten)]
    pub sandbox: SavedSandbox,
    /// Why it was not restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorBody>,
}

impl RestoredSandbox {
    pub fn new(sandbox: SavedSandbox, error: Option<ErrorBody>) -> Self {
        Self { sandbox, error }
    }
}
