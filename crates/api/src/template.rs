//! Requests and replies of the template and snapshot routes.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::ErrorBody;

/// The tag meant by a name without one.
pub const DEFAULT_TAG: &str = "default";

/// `POST /templates/pull`, answered with 200 and one [`PullEvent`] per line.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Pull {
    pub image: String,
    #[serde(flatten)]
    pub template: NewTemplate,
    /// The server falls back on its own Docker credentials.
    #[serde(default)]
    pub credentials: Option<RegistryCredentials>,
}

/// What to make of an image. Also the query of `POST /templates/import`, whose body is a tar of an OCI layout or the
/// output of `docker save`, and whose reply is that of [`Pull`].
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewTemplate {
    /// `name` or `name:tag`. Defaults to the last part of the image's repository, with its tag unless that is `latest`.
    pub name: Option<String>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// A shell command that is left running, so that every sandbox starts with it under way.
    pub start_cmd: Option<String>,
    /// A shell command that is tried until it succeeds, before the snapshot is taken.
    pub ready_cmd: Option<String>,
    /// What must also answer before then: a TCP port of the guest, such as `8080`, or a URL there, such as
    /// `http://localhost:8080/health`, with a status below 400.
    pub probe: Option<String>,
}

/// The user name under which the password is an identity token, as in Docker's credential helpers.
pub const IDENTITY_TOKEN_USERNAME: &str = "<token>";
/// The user name under which the password holds [`AwsKeys`].
const AWS_KEYS_USERNAME: &str = "<aws>";

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct RegistryCredentials {
    /// `<token>` makes the password an identity token.
    pub username: String,
    pub password: String,
}

/// Access keys that the server exchanges for a login to Amazon ECR whenever it needs one.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AwsKeys {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub region: String,
}

impl AwsKeys {
    /// The keys in the form in which every login is passed on and saved.
    pub fn into_login(self) -> RegistryCredentials {
        RegistryCredentials { username: AWS_KEYS_USERNAME.to_owned(), password: serde_json::json!(self).to_string() }
    }

    /// Undoes [`Self::into_login`].
    pub fn in_login(login: &RegistryCredentials) -> Option<Self> {
        serde_json::from_str(&login.password).ok().filter(|_| login.username == AWS_KEYS_USERNAME)
    }
}

/// The last event is always `Done` or `Failed`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "camelCase")]
pub enum PullEvent {
    /// A step has begun.
    Step {
        message: String,
    },
    /// `done` of the layer's `total` bytes are converted. `number` counts from 1 to `count`.
    Layer {
        number: usize,
        count: usize,
        digest: String,
        done: u64,
        total: u64,
        cached: bool,
    },
    Done {
        template: Box<Template>,
    },
    Failed {
        error: ErrorBody,
    },
    /// An event of a newer server.
    #[serde(other)]
    Unknown,
}

/// An entry of `GET /v2/templates`, which is paged like the sandbox list. `DELETE /templates/{id or name}` removes one.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The snapshot of the default tag, else of the newest tag. The sizes are this snapshot's.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    /// The image it was made from, pinned by digest.
    pub image_ref: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    pub public: bool,
    #[schemars(with = "crate::Time")]
    pub created_at: Timestamp,
    #[schemars(with = "crate::Time")]
    pub updated_at: Timestamp,
    pub created_by: Option<String>,
    #[schemars(with = "Option<crate::Time>")]
    pub last_spawned_at: Option<Timestamp>,
    pub spawn_count: u64,
    pub build_count: u64,
    pub envd_version: String,
    pub build_status: String,
}

/// `POST /sandboxes/{id}/snapshots`, answered with 201 and a [`TakenSnapshot`].
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NewSnapshot {
    pub name: Option<String>,
    /// `false` keeps the disk only.
    pub memory: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TakenSnapshot {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// What the user may not have expected, such as that the name is a template's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

/// An entry of `GET /snapshots`, and the reply to `GET /snapshots/{id or name}`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ListedSnapshot {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// When it was last pushed, or else taken. The first release does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<crate::Time>")]
    pub updated_at: Option<Timestamp>,
    /// The image that it was last pushed as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_ref: Option<String>,
}

impl ListedSnapshot {
    pub fn new(snapshot: Snapshot, last_push: Option<(String, Timestamp)>) -> Self {
        let (image_ref, pushed_at) = last_push.unzip();
        Self { updated_at: pushed_at.or(Some(snapshot.created_at)), image_ref, snapshot }
    }
}

/// A snapshot of a sandbox. Its ID serves wherever a template's does, `DELETE /templates/{id}` included.
/// `DELETE /snapshots/{id or name}` deletes only snapshots.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    /// The sandbox it was taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub storage: crate::storage::Storage,
    /// Whether it holds memory as well as the disk.
    pub memory: bool,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    #[schemars(with = "crate::Time")]
    pub created_at: Timestamp,
}

/// The query of `GET /snapshots` and, without `sandboxID`, of `GET /v2/templates`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateQuery {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: Option<String>,
    pub name: Option<String>,
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}
