//! The store: a directory or an S3 bucket that holds `version`, `blobs/`, `roots/`, `pins/`, `sweeps/` and `files/`.

mod claims;
mod collect;
mod files;
mod roots;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    BackoffConfig, ClientConfigKey, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use serde::Deserialize;
use tokio::sync::OnceCell;

pub(crate) use claims::Purpose;
pub use collect::{CollectOptions, CollectReport};
pub use roots::Root;

use crate::error::root_cause;
use crate::location::{hash_of, is_loopback};
use crate::{Error, Outlast, replace_file};

/// The version of the layout and of roots.
const VERSION: u32 = 1;
/// Bounds a request for a small object, with its retries.
const SMALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How many small objects are asked for at once.
const PARALLEL: usize = 32;

/// The start of each versioned document.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Blobs and roots that outlast this host. Any number of processes may share one.
#[derive(Clone, Debug)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    name: Arc<str>,
    directory: Option<Arc<PathBuf>>,
    checked: Arc<OnceCell<()>>,
    /// A file on this host that holds the name of the directory store that was last found marked.
    last_marked: Option<Arc<PathBuf>>,
}

impl Store {
    /// Names a directory or `s3://bucket/prefix`, without touching it.
    pub async fn open(location: &str) -> Result<Self, Error> {
        let invalid = |cause: String| {
            Error::Invalid(format!(
                "cannot use {location:?} as the store: {cause}; set AENV_STORE to a directory or to s3://bucket/prefix"
            ))
        };
        let (objects, directory): (Arc<dyn ObjectStore>, _) = match location.split_once("://") {
            Some(("s3", rest)) => {
                let rest = rest.to_owned();
                // Certificates are read from disk.
                let bucket = tokio::task::spawn_blocking(move || bucket(&rest)).await;
                (bucket.map_err(|error| invalid(error.to_string()))?.map_err(invalid)?, None)
            }
            Some((scheme, _)) => return Err(invalid(format!("{scheme}:// is not supported"))),
            None => {
                let directory = std::fs::canonicalize(location).or_else(|_| std::path::absolute(location));
                let directory = directory.map_err(|error| invalid(error.to_string()))?;
                let prefix = Path::from_absolute_path(&directory).map_err(|error| invalid(error.to_string()))?;
                (Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix)), Some(directory.into()))
            }
        };
        Ok(Self { objects, name: location.into(), directory, checked: Arc::default(), last_marked: None })
    }

    /// Keeps a note in the home's `local` directory once a directory store has been found marked. From then on a
    /// directory without the mark is away. Otherwise the empty mount point of a store would be taken for a new store:
    /// every blob would seem to be missing, and those written meanwhile would be hidden by the next mount.
    #[must_use]
    pub fn remembered_in(self, local: &std::path::Path) -> Self {
        let last_marked = self.directory.is_some().then(|| Arc::new(local.join("last-store")));
        Self { last_marked, ..self }
    }

    /// The note, if it is about this store.
    fn note(&self) -> Option<&PathBuf> {
        self.last_marked.as_deref().filter(|note| std::fs::read(note).is_ok_and(|name| name == self.name.as_bytes()))
    }

    fn remember(&self) {
        if let Some(note) = self.last_marked.as_deref()
            && self.note().is_none()
        {
            // A full disk must not make the store unusable. The next check tries again.
            let _ = replace_file(note, self.name.as_bytes(), Outlast::Host);
        }
    }

    /// Asks the store whether it is reachable and of a version that we know, and marks an unmarked one as ours.
    pub async fn check(&self) -> Result<(), Error> {
        let path = Path::from("version");
        // Asked first, since another process may be marking a new store just now.
        let was_marked = self.note().is_some();
        let marker = loop {
            if let Some(marker) = self.get(&path).await? {
                break marker;
            }
            if was_marked {
                return Err(self.away());
            }
            let marker = format!("{{\"version\":{VERSION}}}\n");
            match in_time(self.objects.put_opts(&path, marker.clone().into(), PutMode::Create.into())).await {
                Ok(_) => break marker.into(),
                Err(object_store::Error::AlreadyExists { .. }) => tokio::time::sleep(Duration::from_millis(20)).await,
                Err(error) => return Err(self.failed(error)),
            }
        };
        self.check_marker(&marker)
    }

    fn check_marker(&self, marker: &[u8]) -> Result<(), Error> {
        match serde_json::from_slice(marker) {
            Ok(Versioned { version: VERSION }) => {
                self.remember();
                Ok(())
            }
            Ok(Versioned { version }) if version > VERSION => Err(Error::Newer { what: self.place(), version }),
            _ => Err(Error::Damaged(format!(
                "the file `version` in {} is not aenv's; restore it, or give aenv a directory or prefix of its own",
                self.place()
            ))),
        }
    }

    /// Checks the store, unless that has already succeeded. A remembered directory is checked every time, since it can
    /// be unmounted at any moment.
    pub(crate) async fn ready(&self) -> Result<(), Error> {
        if self.last_marked.is_some() {
            return self.check().await;
        }
        self.checked.get_or_try_init(|| self.check()).await.copied()
    }

    /// Like [`ready`](Self::ready), but never marks the store, which would hide that it is away.
    pub(crate) async fn ready_to_read(&self) -> Result<(), Error> {
        self.checked.get_or_try_init(|| self.require_marker()).await.copied()
    }

    /// A store that has been given a blob has been marked. Without the mark, it is unmounted, moved or misnamed.
    async fn require_marker(&self) -> Result<(), Error> {
        match self.get(&Path::from("version")).await? {
            Some(marker) => self.check_marker(&marker),
            None => Err(self.away()),
        }
    }

    /// Tells a store that is away from one that is still empty, where that is known.
    async fn require_marker_if_remembered(&self) -> Result<(), Error> {
        if self.note().is_some() { self.require_marker().await } else { Ok(()) }
    }

    fn away(&self) -> Error {
        let anew = self.note().map(|note| format!("; if it is lost for good, delete {}", note.display()));
        Error::Unavailable(format!(
            "{} is not there, or lacks its file `version`; mount it, or correct AENV_STORE, then try again{}",
            self.place(),
            anew.unwrap_or_default()
        ))
    }

    /// The error for a blob that was not found. It counts as missing only if the store itself is there.
    pub(crate) async fn explain_absence(&self, digest: &str) -> Error {
        self.require_marker().await.err().unwrap_or_else(|| self.missing(digest))
    }

    pub(crate) fn objects(&self) -> &dyn ObjectStore {
        &*self.objects
    }

    pub(crate) fn directory(&self) -> Option<&std::path::Path> {
        self.directory.as_deref().map(PathBuf::as_path)
    }

    /// Whether the whole blob is there.
    pub(crate) async fn has_blob(&self, digest: &str, size: u64) -> Result<bool, Error> {
        let found = self.optional(in_time(self.objects.head(&blob_path(digest)?)).await)?;
        Ok(found.is_some_and(|object| object.size == size))
    }

    /// Starts reading `range` of a blob of `size` bytes.
    pub(crate) async fn read_blob(
        &self,
        digest: &str,
        size: u64,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes, Error>>, Error> {
        let path = blob_path(digest)?;
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        // Together, so that the check adds no round trip.
        let (ready, reply) = tokio::join!(self.ready_to_read(), self.objects.get_opts(&path, options));
        ready?;
        let Some(reply) = self.optional(reply)? else { return Err(self.explain_absence(digest).await) };
        if reply.meta.size != size {
            return Err(Error::Damaged(format!("it has {} bytes instead of {size}", reply.meta.size)));
        }
        let store = self.clone();
        Ok(reply.into_stream().map_err(move |error| store.failed(error)).boxed())
    }

    async fn get(&self, path: &Path) -> Result<Option<Bytes>, Error> {
        self.optional(in_time(async { self.objects.get(path).await?.bytes().await }).await)
    }

    async fn put(&self, path: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        in_time(self.objects.put(path, bytes.into())).await.map(drop).map_err(|error| self.failed(error))
    }

    async fn delete(&self, path: &Path) -> Result<(), Error> {
        self.optional(in_time(self.objects.delete(path)).await).map(drop)
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<ObjectMeta, Error>> {
        let store = self.clone();
        self.objects.list(Some(&Path::from(prefix))).map_err(move |error| store.failed(error)).boxed()
    }

    fn optional<T>(&self, result: object_store::Result<T>) -> Result<Option<T>, Error> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(error)),
        }
    }

    pub(crate) fn place(&self) -> String {
        format!("the store {}", self.name)
    }

    pub(crate) fn missing(&self, digest: &str) -> Error {
        Error::Missing { digest: digest.to_owned(), place: self.place() }
    }

    pub(crate) fn failed(&self, error: object_store::Error) -> Error {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        let (place, cause) = (self.place(), root_cause(&error));
        let step = match error {
            _ if self.directory.is_some() => "check that the directory is mounted, writable and not full",
            PermissionDenied { .. } | Unauthenticated { .. } => {
                return Error::Denied(format!(
                    "{place} denied access; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy"
                ));
            }
            NotFound { .. } => "create the bucket, or correct its name",
            _ => "check the network, AWS_ENDPOINT_URL, AWS_REGION and the keys, then try again",
        };
        Error::Unavailable(format!("cannot use {place}: {cause}; {step}"))
    }
}

/// Spread over 256 directories.
pub(crate) fn blob_path(digest: &str) -> Result<Path, Error> {
    let hash = hash_of(digest)?;
    Ok(Path::from_iter(["blobs", &hash[..2], hash]))
}

async fn in_time<T>(request: impl Future<Output = object_store::Result<T>>) -> object_store::Result<T> {
    let silent = |_| object_store::Error::Generic { store: "aenv", source: "it did not answer".into() };
    tokio::time::timeout(SMALL_TIMEOUT, request).await.map_err(silent)?
}

fn bucket(location: &str) -> Result<Arc<dyn ObjectStore>, String> {
    let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
    if bucket.is_empty() || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        return Err(format!("{bucket:?} is not the name of a bucket"));
    }
    let prefix = Path::parse(prefix).map_err(|error| error.to_string())?;
    // Brief, so that an error shows its cause. Reads of blobs retry for longer, above this.
    let backoff =
        BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: Duration::from_secs(1), base: 2.0 };
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_allow_http(true)
        .with_retry(RetryConfig { backoff, max_retries: 5, retry_timeout: Duration::from_secs(150) })
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "120s");
    let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    if let Some(endpoint) = endpoints.iter().find_map(|key| builder.get_config_value(key)) {
        let url = reqwest::Url::parse(&endpoint).ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && !endpoint.contains(char::is_whitespace));
        if is_loopback(&url.ok_or(format!("the endpoint {endpoint:?} is not an http:// or https:// URL"))?) {
            // The client ignores `HTTP_PROXY` only if it has a proxy of its own, from which all is then exempt.
            builder = builder.with_proxy_url(endpoint).with_proxy_excludes("*,0.0.0.0/0,::/0");
        }
    }
    Ok(Arc::new(PrefixStore::new(builder.build().map_err(|error| root_cause(&error))?, prefix)))
}
