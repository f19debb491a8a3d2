//! The publisher and the collector, on a real catalog and a real store. Only the block server is replaced, by something
//! that uploads as it does and can be made to fail.

use std::{
    collections::{BTreeSet, HashSet},
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use aenv_api::storage::Storage;
use aenv_catalog::{Catalog, Database, Reference};
use aenv_store::{
    Cache, LocalBlobs, Location, Manifest, Pin, Pins, Remote, Store,
    manifest::{Disk, Host, VERSION},
};
use aenv_vm::Engine;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::{
    Blobs, Collector, Logins, Pinned, Publisher, import,
    publisher::ROOTS,
    reference,
    server::{BlobServer, Placed},
};
use crate::{
    background::Background,
    cluster_lease::ClusterLease,
    error::{Error, ErrorKind, Result},
};

struct Server {
    remote: Remote,
    local: LocalBlobs,
    located: Mutex<HashSet<Uuid>>,
    is_away: AtomicBool,
}

impl Server {
    fn check(&self) -> Result<()> {
        if self.is_away.load(Relaxed) { Err(Error::unavailable("the block server is away")) } else { Ok(()) }
    }
}

impl BlobServer for Server {
    fn locate(&self, blobs: Vec<Placed>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            self.check()?;
            self.located.lock().extend(blobs.iter().map(|(blob, ..)| *blob));
            Ok(())
        })
    }

    fn forget(&self, blob: Uuid) -> BoxFuture<'_, Result<()>> {
        self.located.lock().remove(&blob);
        Box::pin(async { Ok(()) })
    }

    fn upload(&self, blob: Uuid) -> BoxFuture<'_, Result<Location>> {
        Box::pin(async move {
            self.check()?;
            Ok(self.remote.upload(&self.local.path(blob)).await?)
        })
    }
}

/// No loop runs by itself, so each test chooses the order in which things happen.
struct Rig {
    catalog: Catalog,
    store: Store,
    server: Arc<Server>,
    blobs: Arc<Blobs>,
    publisher: Arc<Publisher>,
    collector: Collector,
    suspects: mpsc::UnboundedReceiver<Uuid>,
    _directory: tempfile::TempDir,
}

impl Rig {
    async fn new() -> Self {
        // In memory, since the stores and the catalog sync every change.
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = |name: &str| directory.path().join(name);
        let catalog = Catalog::open(&Database::Sqlite(path("catalog.sqlite"))).await.unwrap();
        let store = Store::open(path("store").to_str().unwrap()).await.unwrap();
        let local = LocalBlobs::open(&path("local")).unwrap();
        let cache = Cache::open(path("cache"), 64 << 20).unwrap();
        let remote = Remote::new(store.clone(), cache, tokio::runtime::Handle::current());
        let server =
            Arc::new(Server { remote, local: local.clone(), located: Mutex::default(), is_away: false.into() });
        let (pins, suspects) = Pins::new(local);
        let background = Background::default();
        let logins = Logins::open(path("logins")).unwrap();
        let blobs =
            Arc::new(Blobs::open(catalog.clone(), pins, server.clone(), logins, background.clone()).await.unwrap());
        let host: Host = serde_json::from_str(
            r#"{"engine": "", "engine_version": "", "kernel": "", "cpu_vendor": "", "cpu_features": []}"#,
        )
        .unwrap();
        let lease = ClusterLease::begin(&catalog, Engine::Emulated, &host, None).await.unwrap();
        let publisher =
            Arc::new(Publisher::new(catalog.clone(), store.clone(), blobs.clone(), lease, background.clone()));
        let collector = Collector::new(catalog.clone(), blobs.clone(), mpsc::unbounded_channel().1, background);
        Self { catalog, store, server, blobs, publisher, collector, suspects, _directory: directory }
    }

    /// A local blob whose bytes no other has.
    fn new_layer(&self) -> Pin {
        let layer = self.blobs.pins().reserve();
        self.blobs.local().create(layer.id(), |mut file| file.write_all(layer.id().as_bytes())).unwrap();
        layer
    }

    async fn save(&self, name: &str, layers: &[Pin]) -> Uuid {
        let manifest = Manifest {
            version: VERSION,
            cpus: 1,
            memory_mib: 128,
            disk: Disk { size: 1 << 30, room: None, layers: layers.iter().map(reference).collect(), image_layers: 0 },
            drives: Vec::new(),
            boot_arguments: String::new(),
            memory: None,
            defaults: Default::default(),
            image: None,
            startup: None,
        };
        let snapshot = Pinned::create(self.blobs.pins(), manifest).unwrap();
        let (_, released) = self.catalog.put_build(&snapshot, Some((name, "default")), None).await.unwrap();
        self.blobs.release(released);
        snapshot.id
    }

    async fn delete(&self, name: &str) {
        self.blobs.release(self.catalog.delete_builds(Reference::parse(name)).await.unwrap());
    }

    /// Gives each snapshot whose root is behind one attempt.
    async fn publish(&self) {
        for unstored in self.catalog.unstored().await.unwrap() {
            let updated = self.publisher.update(unstored).await;
            assert!(updated.is_ok() || self.server.is_away.load(Relaxed), "{updated:?}");
        }
    }

    async fn collect(&mut self) {
        while let Ok(blob) = self.suspects.try_recv() {
            self.collector.collect(blob).await.unwrap();
        }
    }

    /// The publisher and the collector each make work for the other, but not for more rounds than this.
    async fn settle(&mut self) {
        for _ in 0..4 {
            self.publish().await;
            self.collect().await;
        }
    }

    async fn has_root(&self, snapshot: Uuid) -> bool {
        self.store.get_root(&format!("{ROOTS}/{snapshot}")).await.unwrap().is_some()
    }

    /// The digests that roots name, which are all that the store's own collection spares.
    async fn rooted(&self) -> BTreeSet<String> {
        let roots: Vec<_> = futures::TryStreamExt::try_collect(self.store.list_roots(ROOTS)).await.unwrap();
        roots.iter().flat_map(|(_, root)| &root.blobs).map(|location| location.digest().to_owned()).collect()
    }

    async fn is_safe(&self, blob: Uuid) -> bool {
        let location = self.catalog.locations(&[blob]).await.unwrap().remove(&blob);
        let rooted = self.rooted().await;
        self.blobs.is_local(blob) || location.is_some_and(|location| rooted.contains(location.digest()))
    }
}

#[tokio::test]
async fn the_loop_stores_a_snapshot_and_its_local_copy_goes_with_its_last_pin() {
    let mut rig = Rig::new().await;
    let running = tokio::spawn(rig.publisher.clone().run());
    let layer = rig.new_layer();
    let blob = layer.id();
    let snapshot = rig.save("a", std::slice::from_ref(&layer)).await;
    let status = rig.publisher.status(snapshot, Duration::from_secs(600)).await.unwrap();
    assert_eq!(status.storage, Storage::Stored);
    assert!(rig.has_root(snapshot).await);
    running.abort();

    rig.collect().await;
    assert!(rig.blobs.is_local(blob));
    drop(layer);
    // The publisher may still be about to drop its own pin.
    while rig.blobs.is_local(blob) {
        let suspect = rig.suspects.recv().await.unwrap();
        rig.collector.collect(suspect).await.unwrap();
    }

    let (_, found) = rig.blobs.find_build(&Default::default(), "a").await.unwrap();
    assert!(rig.server.located.lock().contains(&blob));
    drop(found);
    rig.collect().await;
    assert!(rig.server.located.lock().is_empty());
}

#[tokio::test]
async fn an_import_waits_for_a_blob_that_the_collector_is_forgetting() {
    let source = Rig::new().await;
    let layer = source.new_layer();
    source.save("a", std::slice::from_ref(&layer)).await;
    source.publish().await;

    let rig = Rig::new().await;
    let mut doomed = rig.blobs.pins().doom(layer.id()).unwrap();
    assert!(doomed.condemn());
    let finish_forgetting = async move {
        tokio::time::sleep(Duration::from_millis(200)).await;
        drop(doomed);
    };
    let (imported, ()) = tokio::join!(import(&rig.catalog, &source.store, &rig.blobs), finish_forgetting);
    let imported = imported.unwrap();
    assert_eq!((imported.templates, imported.errors), (1, Vec::new()));
}

#[tokio::test]
async fn a_failed_upload_keeps_the_local_copy_and_is_reported() {
    let mut rig = Rig::new().await;
    rig.server.is_away.store(true, Relaxed);
    let layer = rig.new_layer();
    let blob = layer.id();
    let snapshot = rig.save("a", &[layer]).await;
    tokio::spawn(rig.publisher.clone().run());
    let error = loop {
        let status = rig.publisher.status(snapshot, Duration::from_millis(10)).await.unwrap();
        assert_eq!(status.storage, Storage::Local);
        if let Some(error) = status.error {
            break error;
        }
    };
    assert_eq!(error, "the block server is away");
    rig.collect().await;
    assert!(rig.blobs.is_local(blob) && !rig.has_root(snapshot).await);
}

#[tokio::test]
async fn an_outage_is_not_damage_but_a_missing_blob_is() {
    let mut rig = Rig::new().await;
    rig.save("stored", &[rig.new_layer()]).await;
    rig.settle().await;
    rig.server.is_away.store(true, Relaxed);
    let outage = rig.blobs.find_build(&Default::default(), "stored").await.err().unwrap();
    assert_eq!((outage.kind, outage.is_damage()), (ErrorKind::Unavailable, false));
    assert!(!outage.message.contains("delete"), "{outage}");

    let layer = rig.new_layer();
    let path = rig.blobs.local().path(layer.id());
    rig.save("lost", &[layer]).await;
    std::fs::remove_file(path).unwrap();
    assert!(rig.blobs.find_build(&Default::default(), "lost").await.err().unwrap().is_damage());
}

#[derive(Debug, Clone)]
enum Step {
    /// Starts a guest from a name, if that exists, and else from nothing.
    Start(usize),
    /// Adds a layer to a guest's, and saves them under a name.
    Save {
        guest: usize,
        name: usize,
    },
    End(usize),
    Delete(usize),
    Publish,
    Collect,
    SetAway(bool),
}

const NAMES: [&str; 3] = ["a", "b", "c"];

fn steps() -> impl Strategy<Value = Step> {
    let name = || 0..NAMES.len();
    prop_oneof![
        3 => name().prop_map(Step::Start),
        4 => (0..4_usize, name()).prop_map(|(guest, name)| Step::Save { guest, name }),
        2 => (0..4_usize).prop_map(Step::End),
        2 => name().prop_map(Step::Delete),
        3 => Just(Step::Publish),
        3 => Just(Step::Collect),
        1 => any::<bool>().prop_map(Step::SetAway),
    ]
}

async fn play(steps: Vec<Step>) {
    let mut rig = Rig::new().await;
    let mut guests: Vec<Vec<Pin>> = vec![Vec::new()];
    let mut saved: [Vec<Uuid>; 3] = Default::default();
    for step in steps {
        match step {
            Step::Start(name) => match rig.blobs.find_build(&Default::default(), NAMES[name]).await {
                Ok((_, snapshot)) => guests.push(snapshot.pins().cloned().collect()),
                Err(error) => assert!(matches!(error.kind, ErrorKind::NotFound | ErrorKind::Unavailable), "{error}"),
            },
            Step::Save { guest, name } => {
                let guest = guest % guests.len();
                guests[guest].push(rig.new_layer());
                rig.save(NAMES[name], &guests[guest]).await;
                saved[name] = guests[guest].iter().map(Pin::id).collect();
            }
            Step::End(guest) => {
                let guest = guest % guests.len();
                guests[guest].clear();
            }
            Step::Delete(name) => {
                rig.delete(NAMES[name]).await;
                saved[name].clear();
            }
            Step::Publish => rig.publish().await,
            Step::Collect => rig.collect().await,
            Step::SetAway(is_away) => rig.server.is_away.store(is_away, Relaxed),
        }
        let needed: BTreeSet<_> = guests.iter().flatten().map(Pin::id).chain(saved.iter().flatten().copied()).collect();
        for blob in needed {
            assert!(rig.is_safe(blob).await, "blob {blob} is needed, and is neither local nor under a root");
        }
    }

    rig.server.is_away.store(false, Relaxed);
    guests.clear();
    for name in NAMES {
        rig.delete(name).await;
    }
    rig.settle().await;
    assert_eq!(rig.blobs.local().list().unwrap(), Vec::<Uuid>::new());
    assert_eq!(rig.rooted().await, BTreeSet::new());
    assert_eq!(rig.catalog.unstored_count().await.unwrap(), 0);
    assert!(rig.server.located.lock().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..ProptestConfig::default() })]

    #[test]
    fn no_order_of_events_loses_a_needed_blob_or_keeps_an_unneeded_one(steps in prop::collection::vec(steps(), 10..40)) {
        tokio::runtime::Runtime::new().unwrap().block_on(play(steps));
    }
}
