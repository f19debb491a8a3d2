//! The JSON documents of an image, reduced to the fields in use. OCI's and Docker's forms agree on these.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api::agent::process::DEFAULT_PATH;
use aenv_api::control::ProcessDefaults;
use aenv_api::image::ImageConfig;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// The bound on an index, manifest or configuration, each of which is held in memory.
const MAX_DOCUMENT_SIZE: u64 = 8 << 20;

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| {
        Error::invalid(format!("the {what} is not that of a container image ({error}); use an OCI or Docker image"))
    })
}

pub fn check_size(size: u64) -> Result<(), Error> {
    if size <= MAX_DOCUMENT_SIZE {
        return Ok(());
    }
    let limit = MAX_DOCUMENT_SIZE >> 20;
    Err(Error::invalid(format!("a manifest or configuration is larger than {limit} MiB; use a smaller image")))
}

/// An index, which has `manifests`, or a manifest, which has `config`.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub artifact_type: Option<String>,
    pub digest: String,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Refuses a layer that is known to be unreadable.
    pub fn check_layer(&self) -> Result<(), Error> {
        if self.media_type.ends_with("+encrypted") {
            return Err(Error::invalid("the image's layers are encrypted; decrypt it first, with `skopeo copy`"));
        }
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// Like Docker, takes a field that is left out to match.
    pub fn is_supported(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

pub fn wrong_platform(found: &str) -> Error {
    Error::invalid(format!(
        "the image is for {found}, but sandboxes run linux/amd64; build it with `--platform linux/amd64`"
    ))
}

pub fn several_images() -> Error {
    Error::invalid("the archive holds several images; save one image to an archive of its own")
}

/// The entries of an index that are images for this platform, best first.
pub fn candidates(mut entries: Vec<Descriptor>) -> Result<Vec<Descriptor>, Error> {
    entries.retain(|entry| entry.annotation("vnd.docker.reference.type") != Some("attestation-manifest"));
    let offered: BTreeSet<_> = entries.iter().filter_map(|entry| entry.platform.as_ref().map(Platform::name)).collect();
    entries.retain(|entry| entry.platform.as_ref().is_none_or(Platform::is_supported));
    // The lowest variant runs on the most processors.
    entries.sort_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().and_then(|it| it.variant.clone())));
    match (entries.is_empty(), offered.is_empty()) {
        (false, _) => Ok(entries),
        (true, false) => Err(wrong_platform(&Vec::from_iter(offered).join(", "))),
        (true, true) => Err(Error::damaged("the index lists no image")),
    }
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub platform: Platform,
    pub rootfs: RootFilesystem,
    config: Option<ImageConfig>,
}

#[derive(Deserialize)]
pub struct RootFilesystem {
    pub diff_ids: Option<Vec<String>>,
}

impl Configuration {
    /// What its commands get, and the rest of its settings.
    pub fn split(self) -> (ProcessDefaults, ImageConfig) {
        let mut config = self.config.unwrap_or_default();
        let mut env = BTreeMap::from([("PATH".to_owned(), DEFAULT_PATH.to_owned())]);
        env.extend(config.variables());
        config.env.clear();
        // Docker's way to take a base image's entrypoint away.
        if config.entrypoint == [""] {
            config.entrypoint.clear();
        }
        config.working_dir = format!("/{}", config.working_dir.trim_start_matches('/'));
        let user = Some(config.user.clone()).filter(|user| !user.is_empty());
        (ProcessDefaults { env, user, workdir: Some(config.working_dir.clone()) }, config)
    }
}
