//! Finding the image that a client names, with what registries have said kept in the catalog.

use std::{path::Path, time::Duration};

use aenv_api::{team::Team, template::RegistryCredentials};
use aenv_catalog::{Among, Catalog};
use aenv_image::{AllowedRegistries, Freshness, Image, Mirror, Records, Resolver, SearchList};
use futures::future::BoxFuture;

use super::tuning::RegistryTuning;
use crate::error::{ErrorKind, Result};

/// What an image is wanted for, which decides how old the registry's answer may be.
#[derive(Clone, Copy)]
pub enum Purpose {
    Start,
    Build,
    Pull,
}

pub struct Finder {
    allowed: AllowedRegistries,
    search: SearchList,
    resolver: Resolver,
    catalog: Catalog,
    tag_check_interval: Duration,
}

impl Finder {
    pub fn new(
        client: aenv_registry::Client,
        catalog: Catalog,
        secrets: &Path,
        allowed: AllowedRegistries,
        docker_hub_mirror: Option<&str>,
        tuning: &RegistryTuning,
    ) -> Self {
        let of_docker_hub = docker_hub_mirror.map(Mirror::of_docker_hub);
        let mirrors = of_docker_hub.into_iter().chain(tuning.mirrors.iter().cloned()).collect();
        let key = fingerprint_key(&secrets.join("login-fingerprint-key"));
        let resolver = Resolver::new(client, mirrors, CatalogRecords(catalog.clone()), &key);
        Self {
            allowed,
            search: SearchList(tuning.search.clone()),
            resolver: resolver.with_referrers(&tuning.overlaybd_referrers),
            catalog,
            tag_check_interval: tuning.tag_check_interval,
        }
    }

    pub async fn find(&self, name: &str, credentials: Option<RegistryCredentials>, purpose: Purpose) -> Result<Image> {
        let freshness = match purpose {
            Purpose::Start => Freshness::Within(self.tag_check_interval),
            Purpose::Build => Freshness::Checked,
            Purpose::Pull => Freshness::Current,
        };
        Ok(self.search.find(&self.resolver, &self.allowed, name, credentials, freshness).await?)
    }

    /// Like [`Self::find`], for a name by which the user may have meant a template. The error then names that.
    pub async fn find_or_hint(
        &self,
        team: &Team,
        name: &str,
        credentials: Option<RegistryCredentials>,
        purpose: Purpose,
    ) -> Result<Image> {
        let error = match self.find(name, credentials, purpose).await {
            // Whoever names a registry means an image, and is not helped by a template's name when that registry fails.
            Err(error) if error.kind == ErrorKind::NotFound || !aenv_image::has_registry(name) => error,
            result => return result,
        };
        Err(match (self.catalog.of(team).hint(name, Among::OwnAndPublished).await, purpose) {
            (Some(hint), Purpose::Build) => {
                error.advise(format!("{hint} (a Dockerfile names one as `template://NAME`)"))
            }
            (Some(hint), _) => error.advise(hint),
            (None, _) => error,
        })
    }
}

/// With a new key, the server only forgets which clients' logins each registry has accepted.
fn fingerprint_key(path: &Path) -> [u8; 64] {
    if let Some(key) = std::fs::read(path).ok().and_then(|key| key.try_into().ok()) {
        return key;
    }
    let key = aenv_api::id::random();
    if let Err(error) = aenv_store::replace_file(path, key, aenv_store::Outlast::Host) {
        tracing::warn!("cannot save the key by which registry logins are recognised: {error}");
    }
    key
}

struct CatalogRecords(Catalog);

impl Records for CatalogRecords {
    fn get<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Option<String>> {
        Box::pin(async move {
            let fact = self.0.image_fact(key).await;
            fact.inspect_err(|error| tracing::warn!("cannot read what is known of an image: {error}")).ok()?
        })
    }

    fn set<'a>(&'a self, key: &'a str, value: Option<String>) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if let Err(error) = self.0.set_image_fact(key, value.as_deref()).await {
                tracing::warn!("cannot record what a registry said of an image: {error}");
            }
        })
    }
}
