//! From a name to an image, asking its registry as little as possible.
//!
//! Registries count a manifest's GET as a pull, and its HEAD as nothing. So two kinds of record are kept:
//!
//! - A *description* has what the manifest and configuration with one digest say. It never changes.
//! - A *sighting* says that a name, asked for with one login, last stood for a digest in one repository. It also
//!   has the overlaybd referrer that the image then had, where those are used.
//!
//! A description is only ever reached through a repository that has just accepted the client's login, or through a
//! sighting made with that login or with the server's own, which every client may use. A refusal removes the sighting.
//! So knowing a private image's name or digest is not enough to get it from here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_api::template::RegistryCredentials;
use aenv_registry::{Access, Client};
use futures::FutureExt;
use futures::future::{BoxFuture, WeakShared};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::image::Description;
use crate::name::{self, Reference};
use crate::referrers::{self, Referrer};
use crate::registry::{self, Registry};
use crate::{Error, ErrorKind, Image, Mirror, Prefix};

/// How long a registry may take to say what a name stands for, when the last answer could be used instead.
const CHECK_WITHIN: Duration = Duration::from_secs(5);
/// Likewise, to describe the new image of a tag that has moved.
const DESCRIBE_WITHIN: Duration = Duration::from_secs(20);
/// How long a mirror may take to say what a new name stands for, before the next registry is asked.
const MIRROR_WITHIN: Duration = Duration::from_secs(15);
/// How long a registry may take to show an image's referrer, before the image is used as it was.
const REFERRER_WITHIN: Duration = Duration::from_secs(10);
/// Part of every record's key. It changes when a record gets another meaning.
const RECORD_VERSION: u32 = 1;

/// Where a [`Resolver`] keeps what it has learnt. A record that is lost costs one more request, so nothing here fails.
pub trait Records: Send + Sync {
    fn get<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Option<String>>;
    /// Without a value, removes the record.
    fn set<'a>(&'a self, key: &'a str, value: Option<String>) -> BoxFuture<'a, ()>;
}

/// How old an answer may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Freshness {
    /// The registry must answer now.
    Current,
    /// The registry is asked, and if it cannot answer, its last answer is used.
    Checked,
    /// Like `Checked`, but for the server's own login, an answer younger than the given time is used without asking. For
    /// a name with a digest, so is one of any age.
    Within(Duration),
}

impl Freshness {
    /// Whether what the server's own login was told of `name` at that time can be used without asking.
    pub(crate) fn accepts(self, name: &Reference, asked_at: SystemTime) -> bool {
        let Self::Within(longest) = self else { return false };
        name.digest().is_some() || asked_at.elapsed().is_ok_and(|age| age < longest)
    }
}

/// Finds images in registries and their mirrors. Cheap to clone.
#[derive(Clone)]
pub struct Resolver {
    shared: Arc<Shared>,
    /// Where overlaybd referrers are looked for.
    referrers: Arc<[Prefix]>,
}

struct Shared {
    client: Client,
    mirrors: Vec<Mirror>,
    records: Box<dyn Records>,
    /// Keyed with a secret, so that the records do not let anyone test guesses at a password.
    fingerprint: Hmac<Sha256>,
    in_flight: Mutex<HashMap<(String, Freshness), WeakShared<Flight>>>,
}

type Flight = BoxFuture<'static, Result<Found, Error>>;

#[derive(Serialize, Deserialize)]
struct Sighting {
    repository: String,
    digest: String,
    /// When the registry was last asked, whether or not it answered.
    asked_at: SystemTime,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    referrer: Option<Referrer>,
}

#[derive(Clone)]
struct Found {
    /// An index into [`Lookup::registries`].
    registry: usize,
    /// That of the index or the manifest which the name stands for.
    digest: String,
    description: Arc<Description>,
    referrer: Option<Arc<Referrer>>,
}

/// One name with one login.
struct Lookup {
    shared: Arc<Shared>,
    name: Reference,
    /// The mirrors, and last the registry that is named.
    registries: Vec<Registry>,
    /// Absent for the server's own login.
    fingerprint: Option<String>,
    uses_referrers: bool,
}

impl Resolver {
    /// `mirrors` are tried in their order. `secret` should stay the same for as long as `records` do.
    pub fn new(client: Client, mirrors: Vec<Mirror>, records: impl Records + 'static, secret: &[u8; 64]) -> Self {
        let fingerprint = Hmac::new(secret.into());
        let shared = Shared { client, mirrors, records: Box::new(records), fingerprint, in_flight: Mutex::default() };
        Self { shared: Arc::new(shared), referrers: Arc::default() }
    }

    /// Gives the images under these prefixes the [referrers](Image::referrer) that their registries list.
    pub fn with_referrers(self, prefixes: &[Prefix]) -> Self {
        Self { referrers: prefixes.into(), ..self }
    }

    /// `credentials` go only to the registry that is named. Otherwise each registry gets this host's login for it.
    pub async fn find(
        &self,
        name: &str,
        credentials: Option<RegistryCredentials>,
        freshness: Freshness,
    ) -> Result<Image, Error> {
        let name = name::parse(name)?;
        let find = async {
            let lookup = Lookup::new(self, name.clone(), credentials)?;
            let mut registries = lookup.registries.clone();
            let key = (sighting_key(&name, lookup.fingerprint.as_deref()), freshness);
            let found = self.join_flight(key, async move { lookup.run(freshness).await }.boxed()).await?;
            registries.rotate_left(found.registry);
            let mut image = Image::in_registries(&name, registries, found.digest, found.description);
            image.referrer = found.referrer;
            Ok::<_, Error>(image)
        };
        find.await.map_err(|error| error.context(format_args!("image {name}")))
    }

    /// Asks whether the image is there, once and briefly, for a caller that has an earlier answer to fall back on.
    pub(crate) async fn probe(&self, name: &Reference, credentials: Option<RegistryCredentials>) -> Result<(), Error> {
        let key = (format!("probe of {}", self.key_of(name, credentials.as_ref())), Freshness::Checked);
        let lookup = Lookup::new(self, name.clone(), credentials)?;
        let probe = async move { lookup.ask_each(true).await.map_err(Error::of_all) };
        let found = self.join_flight(key, probe.boxed()).await;
        found.map(drop).map_err(|error| error.context(format_args!("image {name}")))
    }

    pub(crate) fn records(&self) -> &dyn Records {
        &*self.shared.records
    }

    /// What begins the key of a record about one name with one login.
    pub(crate) fn key_of(&self, name: &Reference, credentials: Option<&RegistryCredentials>) -> String {
        sighting_key(name, credentials.map(|login| self.fingerprint(login)).as_deref())
    }

    fn fingerprint(&self, login: &RegistryCredentials) -> String {
        let login = serde_json::json!([login.username, login.password]).to_string();
        hex::encode(self.shared.fingerprint.clone().chain_update(login).finalize().into_bytes())
    }

    /// Shares one lookup among all who ask the same at the same time.
    fn join_flight(&self, key: (String, Freshness), lookup: Flight) -> futures::future::Shared<Flight> {
        let mut in_flight = self.shared.in_flight.lock();
        in_flight.retain(|_, flight| flight.upgrade().is_some_and(|flight| flight.peek().is_none()));
        if let Some(flight) = in_flight.get(&key).and_then(WeakShared::upgrade) {
            return flight;
        }
        let flight = lookup.shared();
        in_flight.extend(flight.downgrade().map(|weak| (key, weak)));
        flight
    }
}

impl Lookup {
    fn new(resolver: &Resolver, name: Reference, credentials: Option<RegistryCredentials>) -> Result<Self, Error> {
        let shared = resolver.shared.clone();
        let fingerprint = credentials.as_ref().map(|login| resolver.fingerprint(login));
        let uses_referrers = resolver.referrers.iter().any(|prefix| prefix.covers(&name));
        let mut registries = Vec::new();
        for mirrored in shared.mirrors.iter().filter_map(|mirror| mirror.rename(&name)) {
            registries.push(Registry::new(&shared.client, mirrored, None, Access::Pull)?);
        }
        registries.push(Registry::new(&shared.client, name.clone(), credentials, Access::Pull)?);
        Ok(Self { shared, name, registries, fingerprint, uses_referrers })
    }

    async fn run(&self, freshness: Freshness) -> Result<Found, Error> {
        let key = sighting_key(&self.name, self.fingerprint.as_deref());
        let own = self.recall(&key).await;
        if let (Some((known, asked_at)), None) = (&own, &self.fingerprint)
            && freshness.accepts(&self.name, *asked_at)
        {
            return Ok(known.clone());
        }
        let last = own.as_ref().map(|(known, _)| known.clone());
        let fallback = match own {
            _ if freshness == Freshness::Current => None,
            None if self.fingerprint.is_some() => self.recall(&sighting_key(&self.name, None)).await,
            own => own,
        };
        let outcome = match fallback {
            Some((known, _)) => self.check(known).await,
            None => registry::with_retries(|| async { self.ask_each(false).await.map_err(Error::of_all) })
                .await
                .map(Answer::New),
        };
        let outcome = match outcome {
            Ok(Answer::New(found)) => Ok(Answer::New(self.with_referrer(found, last.as_ref()).await)),
            other => other,
        };
        match outcome {
            // The sighting may be the server's, or another lookup may have had an answer while this one waited.
            Ok(Answer::Last(found)) if self.read::<Sighting>(&key).await.is_none_or(|it| it.digest != found.digest) => {
                Ok(found)
            }
            Ok(Answer::New(found) | Answer::Last(found)) => {
                let repository = self.registries[found.registry].repository();
                let referrer = found.referrer.as_deref().cloned();
                let sighting =
                    Sighting { repository, digest: found.digest.clone(), asked_at: SystemTime::now(), referrer };
                self.shared.records.set(&key, serde_json::to_string(&sighting).ok()).await;
                Ok(found)
            }
            Err(error) => {
                let is_an_outage = freshness == Freshness::Current && error.kind() == ErrorKind::Unreachable;
                if last.is_some() && !is_an_outage {
                    self.shared.records.set(&key, None).await;
                }
                Err(error)
            }
        }
    }

    /// A referrer only saves a conversion, so a failure to find one leaves the image as it `last` was.
    async fn with_referrer(&self, found: Found, last: Option<&Found>) -> Found {
        if !self.uses_referrers || found.description.is_overlaybd {
            return found;
        }
        let last = last.filter(|last| last.registry == found.registry && last.digest == found.digest);
        let known = last.and_then(|last| last.referrer.clone());
        let mut subjects = Vec::from_iter(found.description.manifest_digest.as_deref());
        subjects.push(&found.digest);
        subjects.dedup();
        let find = referrers::find(&self.registries[found.registry], &subjects, known.as_deref());
        let referrer = match within(Some(REFERRER_WITHIN), find).await {
            Ok(referrer) => referrer.map(Arc::new),
            Err(error) => {
                tracing::warn!("cannot list the referrers of {}: {error}", self.name);
                known
            }
        };
        Found { referrer, ..found }
    }

    /// Asks once, and settles for `known` if the registry that it came from cannot answer. A mirror may evict any
    /// image, so its refusal counts for nothing while the registry that is named cannot answer.
    async fn check(&self, known: Found) -> Result<Answer, Error> {
        let failures = match self.ask_each(true).await {
            Ok(found) => return Ok(Answer::New(found)),
            Err(failures) => failures,
        };
        let mut witnesses = failures.get(known.registry).into_iter().chain(failures.last());
        match witnesses.find(|(_, error)| error.kind() == ErrorKind::Unreachable) {
            Some((_, error)) => {
                tracing::warn!("using the image that {} last stood for: {error}", self.name);
                Ok(Answer::Last(known))
            }
            _ => Err(Error::of_all(failures)),
        }
    }

    /// The first answer, or else the failure of each registry.
    async fn ask_each(&self, is_hurried: bool) -> Result<Found, Vec<(String, Error)>> {
        let mut failures = Vec::new();
        for (index, registry) in self.registries.iter().enumerate() {
            let is_mirror = index + 1 < self.registries.len();
            let check_within = if is_hurried { Some(CHECK_WITHIN) } else { is_mirror.then_some(MIRROR_WITHIN) };
            match self.ask(registry, check_within, is_hurried.then_some(DESCRIBE_WITHIN)).await {
                Ok((digest, description)) => {
                    for (mirror, error) in failures {
                        tracing::info!("passed over the mirror {mirror}: {error}");
                    }
                    return Ok(Found { registry: index, digest, description: Arc::new(description), referrer: None });
                }
                Err(error) => failures.push((registry.repository(), error)),
            }
        }
        Err(failures)
    }

    async fn ask(
        &self,
        registry: &Registry,
        check_within: Option<Duration>,
        describe_within: Option<Duration>,
    ) -> Result<(String, Description), Error> {
        let digest = within(check_within, registry.current_digest()).await?;
        if let Some(digest) = digest
            && let Some(description) = self.read(&self.description_key(&digest)).await
        {
            return Ok((digest, description));
        }
        let described = Description::download(registry);
        let (digest, description) = within(describe_within, described).await?;
        let key = self.description_key(&digest);
        self.shared.records.set(&key, serde_json::to_string(&description).ok()).await;
        Ok((digest, description))
    }

    /// A sighting in a mirror that is no longer used counts for nothing.
    async fn recall(&self, key: &str) -> Option<(Found, SystemTime)> {
        let Sighting { repository, digest, asked_at, referrer } = self.read(key).await?;
        let registry = self.registries.iter().position(|registry| registry.repository() == repository)?;
        let description = self.read(&self.description_key(&digest)).await?;
        let referrer = referrer.filter(|_| self.uses_referrers).map(Arc::new);
        Some((Found { registry, digest, description, referrer }, asked_at))
    }

    async fn read<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(&self.shared.records.get(key).await?).ok()
    }

    /// A repository and its mirrors share their descriptions, so that falling back costs no pull.
    fn description_key(&self, digest: &str) -> String {
        format!("{RECORD_VERSION} {}", self.name.clone_with_digest(digest.to_owned()).whole())
    }
}

fn sighting_key(name: &Reference, fingerprint: Option<&str>) -> String {
    format!("{RECORD_VERSION} {} for {}", name.whole(), fingerprint.unwrap_or("the server"))
}

enum Answer {
    New(Found),
    /// The registry could not answer.
    Last(Found),
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let Some(limit) = limit else { return work.await };
    tokio::time::timeout(limit, work).await.map_err(|_| Error::unreachable("it did not answer"))?
}
