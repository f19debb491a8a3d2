//! From a name or an archive to one image's layers and settings.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use aenv_api::control::ProcessDefaults;
use aenv_api::image::ImageConfig;
use aenv_api::template::RegistryCredentials;
use aenv_registry::{Access, Client};
use serde::{Deserialize, Serialize};

use crate::archive::{Archive, Contents};
use crate::manifest::{self, Configuration, Descriptor, Manifest};
use crate::name::{self, Reference};
use crate::overlaybd::{self, OverlaybdLayer};
use crate::referrers::Referrer;
use crate::registry::{self, Registry};
use crate::source::Source;
use crate::{Error, digest};

pub const MAX_LAYERS: usize = 200;
const MAX_NESTED_INDEXES: usize = 4;

/// One layer of an image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    pub(crate) description: Arc<Description>,
    pub(crate) referrer: Option<Arc<Referrer>>,
    reference: Option<String>,
    identity: Option<String>,
    name: Option<String>,
}

/// What an image's manifest and configuration say. It is kept in the records of a [`Resolver`](crate::Resolver).
#[derive(Serialize, Deserialize)]
pub struct Description {
    /// That of this platform's manifest. The classic form of `docker save` has none.
    pub manifest_digest: Option<String>,
    pub is_overlaybd: bool,
    defaults: ProcessDefaults,
    config: ImageConfig,
    pub layers: Vec<LayerDescriptor>,
}

impl Image {
    /// Resolves a name as `docker pull` does. Without `credentials`, this host's Docker or Podman login is used.
    ///
    /// Each call is a pull. A [`Resolver`](crate::Resolver) avoids those that it can.
    pub async fn from_registry(reference: &str, credentials: Option<RegistryCredentials>) -> Result<Self, Error> {
        let reference = name::parse(reference)?;
        let load = async {
            let registry = Registry::new(&Client::default(), reference.clone(), credentials, Access::Pull)?;
            let (digest, description) = registry::with_retries(|| Description::download(&registry)).await?;
            Ok::<_, Error>(Self::in_registries(&reference, vec![registry], digest, Arc::new(description)))
        };
        load.await.map_err(|error| error.context(format_args!("image {reference}")))
    }

    /// The first of `registries` has said that `name` stands for `digest`.
    pub(crate) fn in_registries(
        name: &Reference,
        registries: Vec<Registry>,
        digest: String,
        description: Arc<Description>,
    ) -> Self {
        Self {
            reference: registries.first().map(|registry| registry.reference.clone_with_digest(digest).whole()),
            identity: description.manifest_digest.clone().map(|digest| name.clone_with_digest(digest).whole()),
            name: Some(name::short(name)),
            source: Source::Registries(registries),
            description,
            referrer: None,
        }
    }

    /// Reads, in place, an uncompressed tar of an OCI layout or from `docker save`. The file is kept open.
    pub async fn from_archive(path: &Path) -> Result<Self, Error> {
        let (archive, name, contents) = Archive::open(path.to_owned()).await?;
        let source = Source::Archive(archive);
        let description = match contents {
            Contents::Classic { config, layers } => Description::read(&source, &config, layers).await?,
            Contents::Layout { top } => Description::resolve(&source, source.manifest(&top).await?).await?,
        };
        if description.is_overlaybd {
            return Err(Error::invalid(
                "an overlaybd image is read from a registry; copy it to one with `skopeo copy --preserve-digests`",
            ));
        }
        let name = name.and_then(|name| name.parse().ok()).map(|reference| name::short(&reference));
        Ok(Self { source, description: Arc::new(description), referrer: None, reference: None, identity: None, name })
    }

    /// The full name in the registry or mirror that served it, pinned by the digest that the tag had. An archive has none.
    pub fn reference(&self) -> Option<String> {
        self.reference.clone()
    }

    /// The name that was asked for, pinned by the digest of this platform's manifest. Unlike [`Self::reference`], it is the
    /// same whichever mirror answers, and when only the image for another platform is built again.
    pub fn identity(&self) -> Option<String> {
        self.identity.clone()
    }

    /// The last part of the repository, with the tag unless that is `latest`. An archive may have none.
    pub fn default_name(&self) -> Option<String> {
        self.name.clone()
    }

    /// What a command gets under `docker exec`.
    pub fn defaults(&self) -> ProcessDefaults {
        self.description.defaults.clone()
    }

    /// Its configuration, without the variables, which [`Self::defaults`] has.
    pub fn config(&self) -> &ImageConfig {
        &self.description.config
    }

    /// The layers, bottom first.
    pub fn layers(&self) -> &[LayerDescriptor] {
        &self.description.layers
    }

    /// The digest of the overlaybd image that its registry lists as made from this one, if a resolver looked for one.
    pub fn referrer(&self) -> Option<&str> {
        self.referrer.as_ref().map(|referrer| referrer.digest.as_str())
    }

    /// The layers of an overlaybd image, bottom first. They are its whole disk, and are not to be applied.
    ///
    /// For an image with a [referrer](Self::referrer) they are the referrer's, and its own layers can still be applied.
    pub fn overlaybd_layers(&self) -> Option<Vec<OverlaybdLayer>> {
        let layers = match &self.referrer {
            Some(referrer) => &referrer.layers,
            None if self.description.is_overlaybd => self.layers(),
            None => return None,
        };
        let repository = self.source.registry()?.repository();
        let locate = |layer: &LayerDescriptor| OverlaybdLayer {
            repository: repository.clone(),
            digest: layer.digest.clone(),
            size: layer.size,
        };
        Some(layers.iter().map(locate).collect())
    }

    /// The login with which the image was read: the one given, or else this host's.
    pub fn credentials(&self) -> Option<RegistryCredentials> {
        self.source.registry()?.login()
    }

    /// The login that was given, unless a mirror served the image.
    pub fn given_credentials(&self) -> Option<RegistryCredentials> {
        self.source.registry()?.given.clone()
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Image")
            .field("name", &self.name)
            .field("layers", &self.layers())
            .finish_non_exhaustive()
    }
}

impl Description {
    /// Makes one pull. Also returns the digest that the name stands for.
    pub async fn download(registry: &Registry) -> Result<(String, Self), Error> {
        let top = registry.manifest(registry.reference.digest()).await?;
        let source = Source::Registries(vec![registry.clone()]);
        Ok((digest::of(&top), Self::resolve(&source, top).await.map_err(Error::of_present_image)?))
    }

    /// Follows indexes down to this platform's manifest.
    pub async fn resolve(source: &Source, mut document: Vec<u8>) -> Result<Self, Error> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let current: Manifest = manifest::parse("manifest", &document)?;
            if let Some(config) = current.config {
                let description = Self::read(source, &config, current.layers.unwrap_or_default()).await?;
                return Ok(Self { manifest_digest: Some(digest::of(&document)), ..description });
            }
            let entries = current.manifests.ok_or_else(|| {
                Error::invalid(
                    "the manifest is neither OCI nor Docker schema 2; push the image again with a current tool",
                )
            })?;
            let best = manifest::candidates(source.present(entries))?.remove(0);
            document = source.manifest(&best).await?;
        }
        Err(Error::damaged("its indexes are nested too deeply"))
    }

    async fn read(source: &Source, config: &Descriptor, layers: Vec<Descriptor>) -> Result<Self, Error> {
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
        let layers = layers.into_iter().zip(diff_ids).map(|(layer, diff_id)| {
            digest::validate(&layer.digest)?;
            digest::validate(&diff_id)?;
            Ok(LayerDescriptor { digest: layer.digest, diff_id, size: layer.size })
        });
        let layers = layers.collect::<Result<_, Error>>()?;
        let (defaults, config) = config.split();
        Ok(Self { manifest_digest: None, is_overlaybd, defaults, config, layers })
    }
}
