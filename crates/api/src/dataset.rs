//! Requests and replies for handling many images: pulling a list, labelling and selecting templates, and their sizes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    image::WithEntrypoint,
    storage::Storage,
    template::{NewTemplate, RegistryCredentials, Template},
};

/// A longer list is sent as several pulls.
pub const MOST_IMAGES: usize = 1000;
pub const LONGEST_IMAGE: usize = 512;
const MOST_LABELS: usize = 64;

pub type Labels = BTreeMap<String, String>;

/// Says what is wrong with the labels of one template.
pub fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > MOST_LABELS {
        return Err(format!("a template can have at most {MOST_LABELS} labels; remove some"));
    }
    let is_valid = |key: &str, value: &str| {
        (1..=128).contains(&key.len()) && value.len() <= 512 && !key.contains(['=', '\0']) && !value.contains('\0')
    };
    match labels.iter().find(|(key, value)| !is_valid(key, value)) {
        Some((key, _)) => Err(format!(
            "the label '{key:.60}' cannot be set; give it a key of 1 to 128 bytes without '=', and a value of at most 512"
        )),
        None => Ok(()),
    }
}

/// `PUT /pulls/{id}`, answered with a [`PullStatus`]. The client chooses the ID.
///
/// Sent again, it queues only the images that have failed, and those whose templates have been deleted.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ListPull {
    pub images: Vec<ListedImage>,
    /// What to make of each image, without a `name`.
    #[serde(default = "usual_template")]
    pub template: WithEntrypoint<NewTemplate>,
    #[serde(default)]
    pub labels: Labels,
    /// By registry, as in `docker.io`. They are kept in the catalog until the pull ends.
    #[serde(default)]
    pub credentials: BTreeMap<String, RegistryCredentials>,
    /// Also queues the images that are ready, in case their tags have moved.
    #[serde(default)]
    pub refresh: bool,
}

impl ListPull {
    pub fn new(images: Vec<ListedImage>, template: WithEntrypoint<NewTemplate>, labels: Labels) -> Self {
        Self { images, template, labels, credentials: BTreeMap::new(), refresh: false }
    }
}

fn usual_template() -> WithEntrypoint<NewTemplate> {
    WithEntrypoint::new(NewTemplate::default(), None)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ListedImage {
    pub image: String,
    /// Without one, the template is found by the image's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl ListedImage {
    pub fn new(image: String, name: Option<String>) -> Self {
        Self { image, name }
    }
}

/// The reply to `GET /pulls/{id}`. The pull has ended once `ready` and `failed` add up to `total`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PullStatus {
    pub total: u32,
    pub ready: u32,
    pub failed: u32,
    /// The registries that are left alone for a while, since they have asked for fewer requests.
    pub limited_by: Vec<String>,
    /// In the list's order, once the pull has ended.
    pub images: Vec<PulledImage>,
}

impl PullStatus {
    pub fn has_ended(&self) -> bool {
        self.ready + self.failed == self.total
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PulledImage {
    pub image: String,
    /// Its template's.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// `PUT /templates/{name}/labels`, answered with all of the template's labels.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LabelChanges {
    /// Null removes a label. Those that are left out stay.
    pub labels: BTreeMap<String, Option<String>>,
}

/// The query of `GET /v2/templates` and `GET /images`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Selection {
    /// A name or an ID.
    pub name: Option<String>,
    /// How the name begins.
    pub prefix: Option<String>,
    /// Form-encoded pairs, of which it must have all.
    pub labels: Option<String>,
    /// It was last made or pulled more than this many seconds ago.
    pub older_than: Option<u64>,
    /// Likewise, and it has not been started since.
    pub unused_for: Option<u64>,
    /// Lists the templates that any team has published, in place of one's own.
    pub public: Option<bool>,
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}

/// An entry of `GET /v2/templates` or `GET /images`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ListedTemplate {
    #[serde(flatten)]
    pub template: Template,
    #[serde(default)]
    pub kind: Kind,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub size: Size,
    /// When an image goes, unless it is started again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<crate::Time>")]
    pub expires_at: Option<Timestamp>,
}

impl ListedTemplate {
    pub fn new(template: Template, kind: Kind, labels: Labels, size: Size) -> Self {
        Self { template, kind, labels, size, expires_at: None }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    #[default]
    Template,
    /// An image that was started by its name.
    Image,
}

/// Compressed bytes, as the store holds them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Size {
    /// What nothing else needs, the build cache aside.
    pub own_bytes: u64,
    pub shared_bytes: u64,
    /// While it is `local`, the layers that the store does not have yet are not counted.
    pub storage: Storage,
}

/// An entry of the reply to `GET /store/usage`. Data that several kinds need counts for the first of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct StoreUse {
    /// `templates`, `images`, `snapshots`, `checkpoints`, `sandboxes` or `cache`.
    pub kind: String,
    /// How many there are of that kind.
    pub count: u64,
    pub bytes: u64,
    /// Layers that are read from their registries, and take no room in the store.
    pub registry_bytes: u64,
}
