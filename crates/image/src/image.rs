//! From a name or an archive to one image's layers and settings.

use std::fmt;
use std::path::Path;

use aenv_api::control::ProcessDefaults;
use aenv_api::template::RegistryCredentials;
use oci_client::{Reference, RegistryOperation};

use crate::archive::{Archive, Contents};
use crate::manifest::{self, Configuration, Descriptor, Manifest};
use crate::overlaybd::{self, OverlaybdLayer};
use crate::registry::{self, Registry};
use crate::source::Source;
use crate::{Error, digest};

pub const MAX_LAYERS: usize = 200;
const MAX_NESTED_INDEXES: usize = 4;

/// One layer of an image.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LayerDescriptor {
    /// The digest of the blob as stored: `sha256:` and 64 hexadecimal digits.
    pub digest: String,
    /// The digest of the uncompressed tar. It is only the image's claim until the layer has been applied.
    pub diff_id: String,
    /// The length of the blob as stored.
    pub size: u64,
}

/// A linux/amd64 image whose manifest and configuration are read and verified. Layers are read when applied.
pub struct Image {
    pub(crate) source: Source,
    pub(crate) is_overlaybd: bool,
    reference: Option<String>,
    name: Option<String>,
    defaults: ProcessDefaults,
    layers: Vec<LayerDescriptor>,
}

impl Image {
    /// Resolves a name as `docker pull` does. Without `credentials`, this host's Docker or Podman login is used.
    pub async fn from_registry(reference: &str, credentials: Option<RegistryCredentials>) -> Result<Self, Error> {
        let reference = registry::parse_reference(reference)?;
        let load = async {
            let registry = Registry::connect(reference.clone(), credentials, RegistryOperation::Pull).await?;
            let top = registry.manifest(reference.digest()).await?;
            let source = Source::Registry(Box::new(registry));
            let (config, layers) = resolve(&source, &top).await?;
            let pinned = reference.clone_with_digest(digest::of(&top)).whole();
            Self::load(source, &config, layers, Some(pinned), Some(short_name(&reference))).await
        };
        load.await.map_err(|error| error.context(format_args!("image {reference}")))
    }

    /// Reads, in place, an uncompressed tar of an OCI layout or from `docker save`. The file is kept open.
    pub async fn from_archive(path: &Path) -> Result<Self, Error> {
        let (archive, name, contents) = Archive::open(path.to_owned()).await?;
        let source = Source::Archive(archive);
        let (config, layers) = match contents {
            Contents::Classic { config, layers } => (config, layers),
            Contents::Layout { top } => resolve(&source, &source.manifest(&top).await?).await?,
        };
        let name = name.and_then(|name| name.parse().ok()).map(|reference| short_name(&reference));
        Self::load(source, &config, layers, None, name).await
    }

    async fn load(
        source: Source,
        config: &Descriptor,
        layers: Vec<Descriptor>,
        reference: Option<String>,
        name: Option<String>,
    ) -> Result<Self, Error> {
        if layers.len() > MAX_LAYERS {
            let count = layers.len();
            return Err(Error::invalid(format!("it has {count} layers and the limit is {MAX_LAYERS}; squash some")));
        }
        layers.iter().try_for_each(Descriptor::check_layer)?;
        let mut config: Configuration = manifest::parse("configuration", &source.document(config).await?)?;
        if !config.platform.is_supported() {
            return Err(manifest::wrong_platform(&config.platform.name()));
        }
        let diff_ids = config.rootfs.diff_ids.take().unwrap_or_default();
        if diff_ids.len() != layers.len() {
            return Err(Error::damaged(format!("it has {} layers but {} diff IDs", layers.len(), diff_ids.len())));
        }
        let (layers, diff_ids): (Vec<_>, Vec<_>) =
            layers.into_iter().zip(diff_ids).filter(|(layer, _)| !overlaybd::is_trace(layer)).unzip();
        let is_overlaybd = overlaybd::recognise(&layers)?;
        if is_overlaybd && matches!(source, Source::Archive(_)) {
            return Err(Error::invalid(
                "an overlaybd image is read from a registry; copy it to one with `skopeo copy --preserve-digests`",
            ));
        }
        let layers = layers.into_iter().zip(diff_ids).map(|(layer, diff_id)| {
            digest::validate(&layer.digest)?;
            digest::validate(&diff_id)?;
            Ok(LayerDescriptor { digest: layer.digest, diff_id, size: layer.size })
        });
        let layers = layers.collect::<Result<_, Error>>()?;
        Ok(Self { source, is_overlaybd, reference, name, defaults: config.into_defaults(), layers })
    }

    /// The full name, pinned by the digest that the tag had. An archive has none.
    pub fn reference(&self) -> Option<String> {
        self.reference.clone()
    }

    /// The last part of the repository, with the tag unless that is `latest`. An archive may have none.
    pub fn default_name(&self) -> Option<String> {
        self.name.clone()
    }

    /// What a command gets under `docker exec`.
    pub fn defaults(&self) -> ProcessDefaults {
        self.defaults.clone()
    }

    /// The layers, bottom first.
    pub fn layers(&self) -> &[LayerDescriptor] {
        &self.layers
    }

    /// The layers of an overlaybd image, bottom first. They are its whole disk, and are not to be applied.
    pub fn overlaybd_layers(&self) -> Option<Vec<OverlaybdLayer>> {
        let repository = self.registry().filter(|_| self.is_overlaybd)?.repository();
        let locate = |layer: &LayerDescriptor| OverlaybdLayer {
            repository: repository.clone(),
            digest: layer.digest.clone(),
            size: layer.size,
        };
        Some(self.layers.iter().map(locate).collect())
    }

    /// The login with which the image was read: the one given, or else this host's.
    pub fn credentials(&self) -> Option<RegistryCredentials> {
        self.registry()?.credentials.clone()
    }

    fn registry(&self) -> Option<&Registry> {
        match &self.source {
            Source::Registry(registry) => Some(registry),
            Source::Archive(_) => None,
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Image").field("name", &self.name).field("layers", &self.layers).finish_non_exhaustive()
    }
}

/// Follows indexes down to this platform's manifest, and returns its configuration and layers.
async fn resolve(source: &Source, top: &[u8]) -> Result<(Descriptor, Vec<Descriptor>), Error> {
    let mut current: Manifest = manifest::parse("manifest", top)?;
    for _ in 0..=MAX_NESTED_INDEXES {
        if let Some(config) = current.config {
            return Ok((config, current.layers.unwrap_or_default()));
        }
        let entries = current.manifests.ok_or_else(|| {
            Error::invalid("the manifest is neither OCI nor Docker schema 2; push the image again with a current tool")
        })?;
        let best = manifest::candidates(entries)?.remove(0);
        current = manifest::parse("manifest", &source.manifest(&best).await?)?;
    }
    Err(Error::damaged("its indexes are nested too deeply"))
}

fn short_name(reference: &Reference) -> String {
    let name = reference.repository().rsplit('/').next().unwrap_or_default();
    match reference.tag() {
        None | Some("latest") => name.to_owned(),
        Some(tag) => format!("{name}:{tag}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_expand_as_in_docker() {
        for (given, whole, short) in [
            ("python", "docker.io/library/python:latest", "python"),
            ("python:3.12-slim", "docker.io/library/python:3.12-slim", "python:3.12-slim"),
            ("someone/tool", "docker.io/someone/tool:latest", "tool"),
            ("localhost:5000/a/b/c:1", "localhost:5000/a/b/c:1", "c:1"),
        ] {
            let reference = registry::parse_reference(given).unwrap();
            assert_eq!((reference.whole().as_str(), short_name(&reference).as_str()), (whole, short));
        }
        for bad in ["", "Python", "a b", "https://example.test/a", "a/../b", "a:1?x", "a@sha256:12"] {
            assert_eq!(registry::parse_reference(bad).unwrap_err().kind(), crate::ErrorKind::InvalidInput, "{bad}");
        }
    }
}
