//! The catalog on a real SQLite file.

use aenv_api::observation::Ending;
use aenv_catalog::{Catalog, Entry, Error, Reference, SandboxFilter, Snapshot, State};
use aenv_store::Manifest;
use sqlx::Connection;
use tempfile::TempDir;
use uuid::Uuid;

/// A root's entry as the first release wrote it.
const ENTRY: &str = include_str!("entry-1.json");

async fn open() -> (Catalog, TempDir) {
    let directory = tempfile::Builder::new().prefix("a home? with 100% odd #names").tempdir().expect("a directory");
    (Catalog::open(&directory.path().join("catalog")).await.expect("a new catalog"), directory)
}

fn fixture() -> (Snapshot, Entry) {
    let entry: Entry = serde_json::from_str(ENTRY).expect("the entry opens");
    let manifest = Manifest::parse(&entry.manifest).expect("its manifest opens");
    (Snapshot { id: Uuid::from_u128(0xa), manifest }, entry)
}

#[tokio::test]
async fn the_first_format_of_an_entry_imports_whole() {
    let ((catalog, _directory), (snapshot, entry)) = (open().await, fixture());
    assert!(catalog.import(&snapshot, &entry).await.unwrap());
    assert!(!catalog.import(&snapshot, &entry).await.unwrap());
    assert!(catalog.is_stored(snapshot.id).await.unwrap());
    assert_eq!(catalog.build(Reference::parse("task:v1")).await.unwrap().unwrap().snapshot, snapshot);
    let again = catalog.entry(&snapshot).await.unwrap();
    assert_eq!(serde_json::to_value(again).unwrap(), serde_json::to_value(entry).unwrap());
}

#[tokio::test]
async fn a_snapshot_lives_while_anything_refers_to_it_and_each_change_is_queued() {
    let ((catalog, _directory), (snapshot, entry)) = (open().await, fixture());
    catalog.import(&snapshot, &entry).await.unwrap();
    let blob = Uuid::from_u128(1);
    assert!(!catalog.needs_holding(blob).await.unwrap());

    assert!(catalog.delete_builds(Reference::parse("task")).await.unwrap().blobs.is_empty());
    let [listed] = catalog.unstored().await.unwrap()[..] else { panic!("one snapshot changed") };
    let mut sandbox = entry.paused[0].clone();
    sandbox.state = sandbox.state.end(Ending::Deleted, String::new());
    assert_eq!(catalog.put_sandbox(&sandbox, None).await.unwrap().blobs, [blob]);

    // The second change came after the listing.
    catalog.mark_stored(listed).await.unwrap();
    assert!(!catalog.is_stored(snapshot.id).await.unwrap());
    assert!(catalog.needs_holding(blob).await.unwrap() && !catalog.refers_to(blob).await.unwrap());
    assert!(!catalog.import(&snapshot, &entry).await.unwrap(), "a deleted snapshot must not come back");
}

#[tokio::test]
async fn a_metadata_filter_matches_whole_pairs_only() {
    let ((catalog, _directory), (snapshot, entry)) = (open().await, fixture());
    catalog.import(&snapshot, &entry).await.unwrap();
    for (key, value, count) in [("a b", "c&d=e", 1), ("a b", "c", 0), ("d", "e", 0), ("A B", "c&d=e", 0), ("%", "%", 0)]
    {
        let filter = SandboxFilter { metadata: [(key.to_owned(), value.to_owned())].into(), ..Default::default() };
        assert_eq!(catalog.sandboxes(&filter, None, 10).await.unwrap().items.len(), count, "{key}={value}");
    }
}

#[tokio::test]
async fn a_newer_schema_is_refused() {
    let (catalog, directory) = open().await;
    catalog.close().await;
    let file = directory.path().join("catalog");
    let mut database = sqlx::AnyConnection::connect(&aenv_catalog::url(&file)).await.unwrap();
    sqlx::raw_sql("INSERT INTO migrations VALUES (999)").execute(&mut database).await.unwrap();
    database.close().await.unwrap();
    let before = std::fs::read(&file).unwrap();
    assert!(matches!(Catalog::open(&file).await, Err(Error::Newer(999))));
    assert!(std::fs::read(&file).unwrap() == before);
}

#[tokio::test]
async fn a_catalog_of_the_first_release_opens_whole() {
    sqlx::any::install_default_drivers();
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("catalog");
    let mut database = sqlx::AnyConnection::connect(&aenv_catalog::url(&file)).await.unwrap();
    sqlx::raw_sql(include_str!("catalog-5.sql")).execute(&mut database).await.unwrap();
    let catalog = Catalog::open(&file).await.unwrap();

    let sandboxes = catalog.sandboxes(&SandboxFilter::default(), None, 10).await.unwrap().items;
    let [running, paused] = &sandboxes[..] else { panic!("two sandboxes have not ended") };
    assert_eq!((paused.metadata["task"].as_str(), paused.env["A"].as_str()), ("7", "b"));
    let (State::Running { origin, .. }, State::Paused { snapshot }) = (&running.state, &paused.state) else {
        panic!("one runs and one is paused")
    };
    assert!(catalog.snapshot(*origin).await.unwrap().is_some() && catalog.is_stored(*snapshot).await.unwrap());
    for name in ["base", "prepared"] {
        let manifest = catalog.build(Reference::parse(name)).await.unwrap().unwrap().snapshot.manifest;
        let blobs: Vec<_> = manifest.blobs().collect();
        assert_eq!(catalog.locations(&blobs).await.unwrap().len(), blobs.len());
    }
    assert_eq!(catalog.keys().await.unwrap()[1].0.name, "trainer");
}
