//! The settings for registries and images that have a default.

use std::{path::PathBuf, time::Duration};

use aenv_image::{Mirror, Prefix};

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RegistryTuning {
    /// Asked in this order, after [`Config::mirror`](crate::Config::mirror) and before the registry itself.
    pub mirrors: Vec<Mirror>,
    /// Where short names are sought, in this order. With none, they are Docker Hub's.
    pub search: Vec<Prefix>,
    /// Where an image's overlaybd referrer is read in place, to save converting the image.
    pub overlaybd_referrers: Vec<Prefix>,
    /// Registries, as `host[:port]`, that speak plain HTTP.
    pub insecure: Vec<String>,
    /// A directory of CA certificates, beside Docker's `certs.d`.
    pub certificates: Option<PathBuf>,
    /// How long a start relies on what a registry last said of a tag.
    pub tag_check_interval: Duration,
    /// How long what was made from an image is kept after its last use.
    pub image_retention: Duration,
    /// How long a start waits for its image to be converted, if not to the end.
    pub image_wait: Option<Duration>,
    /// The most images of lists that are pulled from one registry at once, by all nodes together.
    pub pull_concurrency: u32,
}

impl Default for RegistryTuning {
    fn default() -> Self {
        Self {
            mirrors: Vec::new(),
            search: Vec::new(),
            overlaybd_referrers: Vec::new(),
            insecure: Vec::new(),
            certificates: None,
            tag_check_interval: Duration::from_secs(60),
            image_retention: Duration::from_secs(21 * 24 * 3600),
            image_wait: None,
            pull_concurrency: 8,
        }
    }
}

impl RegistryTuning {
    pub(crate) fn client_settings(&self) -> aenv_registry::Settings {
        let mut settings = aenv_registry::Settings::default();
        settings.insecure = self.insecure.clone();
        settings.certificates = self.certificates.clone();
        settings
    }
}
