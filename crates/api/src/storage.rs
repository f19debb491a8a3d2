//! Requests and replies about the store, the cache, and images that are started or published directly.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{sandbox::NewSandbox, template::RegistryCredentials};

/// Where a snapshot's data is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    /// Safe on its host's disk, and on its way to the store.
    Local,
    /// In the store, with all that is needed to find it again.
    #[default]
    Stored,
}

impl std::fmt::Display for Storage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(if *self == Self::Local { "local" } else { "stored" })
    }
}

/// The query of `GET /sandboxes/{id}/storage` and `GET /templates/{name or snapshot ID}/storage`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StorageQuery {
    /// Seconds to wait for [`Storage::Stored`].
    pub wait: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StorageStatus {
    pub storage: Storage,
    /// Why the last attempt to store it failed. Attempts go on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// `POST /store/gc`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Collect {
    pub dry_run: bool,
    /// Seconds for which a new blob is spared although nothing refers to it.
    pub grace: Option<u64>,
}

/// The reply to `POST /store/import`: what was added to the catalog.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Imported {
    pub templates: u64,
    pub snapshots: u64,
    pub paused_sandboxes: u64,
    /// The records that could not be read, each with the reason. They were left as they are.
    pub errors: Vec<String>,
}

/// `POST /sandboxes-cold`, answered like `POST /v2/sandboxes`. The sandbox boots from the image, with no template.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ColdSandbox {
    pub image: String,
    #[serde(default)]
    pub credentials: Option<RegistryCredentials>,
    #[serde(default, rename = "diskSizeMB")]
    pub disk_size_mb: Option<u64>,
    #[serde(default)]
    pub extra_boot_args: Option<String>,
    #[serde(default)]
    pub attached_drives: Option<Vec<AttachedDrive>>,
    #[serde(flatten)]
    pub sandbox: NewSandbox,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttachedDrive {
    #[serde(rename = "driveID")]
    pub drive_id: String,
    pub source: DriveSource,
    /// True if absent.
    #[serde(default)]
    pub read_only: Option<bool>,
    /// `/mnt/{driveID}` if absent.
    #[serde(default)]
    pub mount_path: Option<String>,
    /// The directory of the image to show, instead of all of it.
    #[serde(default)]
    pub sub_path: Option<String>,
    #[serde(default, rename = "diskSizeMB")]
    pub disk_size_mb: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DriveSource {
    pub image: String,
}

/// `POST /templates/{name or snapshot ID}/push`, answered with [`Pushed`] once the registry has the image.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Push {
    pub image: String,
    #[serde(default)]
    pub credentials: Option<RegistryCredentials>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pushed {
    /// Pinned by digest.
    pub image_ref: String,
}
