//! Finding the overlaybd image that a registry lists as a referrer of an ordinary one.
//!
//! A referrer is a manifest whose `subject` is another manifest of the same repository. See "Listing Referrers" in the OCI
//! distribution specification.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::image::Description;
use crate::manifest::{self, Descriptor, Manifest};
use crate::registry::Registry;
use crate::source::Source;
use crate::{Error, ErrorKind, LayerDescriptor, digest};

/// In the order of preference: that of accelerated-container-image, and that of Azure's artifact streaming.
const ARTIFACT_TYPES: [&str; 2] =
    ["application/vnd.containerd.overlaybd.native.v1+json", "application/vnd.azure.artifact.streaming.v1"];
const MOST_PAGES: usize = 10;
/// How many referrers of one manifest are read in search of one that can be used.
const MOST_READ: usize = 4;

/// An overlaybd image that has the files of another image. The settings stay those of the other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Referrer {
    pub digest: String,
    pub layers: Vec<LayerDescriptor>,
}

/// `subjects` are the digests of one image: that of this platform's manifest, then that of any index above it.
///
/// `known` stays in use for as long as it is listed, since another would mean another disk.
pub async fn find(registry: &Registry, subjects: &[&str], known: Option<&Referrer>) -> Result<Option<Referrer>, Error> {
    for subject in subjects {
        let listed = overlaybd_images(list(registry, subject).await?);
        if let Some(known) = known.filter(|known| listed.iter().any(|entry| entry.digest == known.digest)) {
            return Ok(Some(known.clone()));
        }
        for entry in listed.into_iter().take(MOST_READ) {
            match read(registry, subject, &entry.digest).await {
                Ok(layers) => return Ok(Some(Referrer { digest: entry.digest, layers })),
                Err(error) if error.kind() == ErrorKind::Unreachable => return Err(error),
                Err(error) => tracing::info!("passed over a referrer of {}: {error}", registry.reference),
            }
        }
    }
    Ok(None)
}

/// Best first. Azure attaches one for each platform, and says which in an annotation.
fn overlaybd_images(mut entries: Vec<Descriptor>) -> Vec<Descriptor> {
    let rank = |entry: &Descriptor| ARTIFACT_TYPES.iter().position(|it| entry.artifact_type.as_deref() == Some(it));
    entries.retain(|entry| rank(entry).is_some());
    entries.retain(|entry| entry.annotation("streaming.platform.arch").is_none_or(|name| name == "amd64"));
    entries.sort_by_key(rank);
    entries
}

async fn list(registry: &Registry, subject: &str) -> Result<Vec<Descriptor>, Error> {
    let mut entries = Vec::new();
    let mut url = registry.referrers_url(subject)?;
    for _ in 0..MOST_PAGES {
        let Some((page, next)) = registry.referrers(url).await? else {
            return list_by_tag(registry, subject).await;
        };
        entries.extend(manifest::parse::<Manifest>("list of referrers", &page)?.manifests.unwrap_or_default());
        let Some(next) = next else { break };
        url = next;
    }
    Ok(entries)
}

/// Where a registry has no referrers API, those who push keep the list under a tag. Anything but an index there is no list.
async fn list_by_tag(registry: &Registry, subject: &str) -> Result<Vec<Descriptor>, Error> {
    match registry.with_tag(&subject.replace(':', "-")).manifest(None).await {
        Ok(index) => {
            Ok(serde_json::from_slice::<Manifest>(&index).ok().and_then(|it| it.manifests).unwrap_or_default())
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// The list's word is not taken for what a referrer is.
async fn read(registry: &Registry, subject: &str, referrer: &str) -> Result<Vec<LayerDescriptor>, Error> {
    digest::validate(referrer)?;
    let document = registry.manifest(Some(referrer)).await?;
    if manifest::parse::<Value>("referrer", &document)?["subject"]["digest"] != subject {
        return Err(Error::invalid(format!("{referrer} was made from another image")));
    }
    let description = Description::resolve(&Source::Registries(vec![registry.clone()]), document).await?;
    if !description.is_overlaybd {
        return Err(Error::invalid(format!("{referrer} is not an overlaybd image")));
    }
    Ok(description.layers)
}
