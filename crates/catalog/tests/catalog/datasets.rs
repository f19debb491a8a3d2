//! The queue of pulls, and templates' labels, counts and sizes, on both databases.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{
    dataset::ListPull,
    image::WithEntrypoint,
    storage::Storage,
    template::{NewTemplate, RegistryCredentials},
};
use aenv_catalog::{Catalog, Outcome, QueuedImage, Reference, Snapshot, Started, TemplateFilter};
use aenv_store::{Location, manifest::BlobRef};
use jiff::Timestamp;
use uuid::Uuid;

use crate::{databases::Empty, fixture};

on_both! {
    a_pull_keeps_to_its_registrys_limit_and_repeats_only_its_failures,
    templates_and_images_are_selected_counted_and_sized,
}

const HOUR: Duration = Duration::from_secs(3600);

async fn queue(catalog: &Catalog, images: &[&str]) {
    let mut settings = ListPull::new(Vec::new(), WithEntrypoint::new(NewTemplate::default(), None), BTreeMap::new());
    settings.credentials.insert("r".to_owned(), RegistryCredentials { username: "u".into(), password: "p".into() });
    let images = Vec::from_iter(images.iter().map(|&name| QueuedImage::new(name.into(), name.into(), "r".into())));
    assert!(catalog.put_pull("id", "digest", &settings, &images).await.unwrap());
    assert!(!catalog.put_pull("id", "another", &settings, &images).await.unwrap());
}

/// A snapshot with a layer of 1,000 bytes that all share, and one of 10 of its own.
async fn on_one_base(catalog: &Catalog) -> Snapshot {
    let (mut snapshot, _) = fixture();
    let (base, own) = (Uuid::from_u128(1), Uuid::new_v4());
    snapshot.id = Uuid::new_v4();
    snapshot.manifest.memory = None;
    snapshot.manifest.drives.clear();
    snapshot.manifest.disk.layers = [base, own].map(|id| BlobRef { id }).into();
    let stored = |size| Location::Stored { digest: String::new(), size, head: 0, tail: 0 };
    catalog.put_locations(&[(base, stored(1000)), (own, stored(10))].into()).await.unwrap();
    snapshot
}

async fn a_pull_keeps_to_its_registrys_limit_and_repeats_only_its_failures(database: &Empty) {
    let catalog = database.open("local").await;
    let take = async || catalog.take_turn("r", 2).await.unwrap();
    queue(&catalog, &["a", "b", "c"]).await;
    let (a, b) = (take().await.unwrap(), take().await.unwrap());
    assert!(take().await.is_none());
    assert_eq!((a.image.name.as_str(), a.settings.credentials.len()), ("a", 1));

    catalog.end_turn(&b, &Outcome::Limited(HOUR)).await.unwrap();
    assert!(take().await.is_none());
    assert_eq!(catalog.pull_status("id").await.unwrap().unwrap().limited_by, ["r"]);
    database.execute("UPDATE pull_registries SET not_before = 0").await;
    catalog.end_turn(&take().await.unwrap(), &Outcome::Later(HOUR)).await.unwrap();
    let b = take().await.unwrap();
    assert_eq!((b.image.name.as_str(), b.attempts), ("b", 1));

    let _ = catalog.put_build(&on_one_base(&catalog).await, Some(("a", "default")), None).await.unwrap();
    for _ in 0..2 {
        catalog.end_turn(&a, &Outcome::Ready).await.unwrap();
        catalog.end_turn(&b, &Outcome::Failed("why".to_owned())).await.unwrap();
    }
    assert!(take().await.is_none());
    // The node that had it has gone.
    database.execute("UPDATE pull_images SET status = 'running', node = 'gone', not_before = 0 WHERE name = 'c'").await;
    catalog.end_turn(&take().await.unwrap(), &Outcome::Ready).await.unwrap();
    let status = catalog.pull_status("id").await.unwrap().unwrap();
    assert_eq!((status.ready, status.failed, status.images[1].error.as_deref()), (2, 1, Some("why")));
    assert!(take().await.is_none() && catalog.pull_registries().await.unwrap().is_empty());
    // This fails if the pull still has its login.
    database.execute("UPDATE pulls SET total = NULL WHERE settings LIKE '%password%'").await;

    // There is no template of the third, so that is pulled again too.
    queue(&catalog, &["a", "b", "c"]).await;
    assert_eq!([take().await.unwrap().image.name, take().await.unwrap().image.name], ["b", "c"]);
    catalog.expire_pulls(Timestamp::MAX).await.unwrap();
    assert!(catalog.pull_status("id").await.unwrap().is_none());
}

async fn templates_and_images_are_selected_counted_and_sized(database: &Empty) {
    let catalog = database.open("local").await;
    let mut ids = Vec::new();
    for name in ["a_1", "ab"] {
        let snapshot = on_one_base(&catalog).await;
        ids.push(catalog.put_build(&snapshot, Some((name, "default")), None).await.unwrap().0.template.unwrap().0);
        let _ = catalog.put_cached_step(name, &Snapshot { id: Uuid::new_v4(), ..snapshot }).await.unwrap();
    }
    let _ = catalog.put_cached_step("image x", &on_one_base(&catalog).await).await.unwrap();
    assert!(catalog.change_labels(&ids[1], &[("k".to_owned(), Some("v".to_owned()))].into()).await.unwrap());
    let made = Timestamp::now();
    let image = Started::Image { name: "r/x".into(), input: "image x".into(), warm_input: String::new() };
    let counts = [(Started::Source(ids[0].clone()), 2), (Started::Source("gone".into()), 1), (image, 3)].into();
    for _ in 0..2 {
        catalog.count_starts(&counts, HOUR).await.unwrap();
    }
    let starts = catalog.starts(&[&ids[0], &ids[1], "gone"]).await.unwrap();
    assert_eq!(Vec::from_iter(starts.values().map(|starts| starts.count)), [4]);

    let select = async |change: &dyn Fn(&mut TemplateFilter)| {
        let mut filter = TemplateFilter::default();
        change(&mut filter);
        let templates = catalog.templates_with(&filter, None, 9).await.unwrap().items.into_iter().map(|it| it.name);
        let images = catalog.started_images(&filter, None, 9).await.unwrap().items.into_iter().map(|it| it.name);
        Vec::from_iter(templates.chain(images))
    };
    assert_eq!(select(&|_| {}).await, ["a_1", "ab", "r/x"]);
    assert_eq!(select(&|filter| filter.prefix = Some("a_".into())).await, ["a_1"]);
    assert_eq!(select(&|filter| filter.prefix = Some("r/".into())).await, ["r/x"]);
    assert_eq!(select(&|filter| filter.labels = [("k".into(), "v".into())].into()).await, ["ab"]);
    assert_eq!(select(&|filter| filter.made_before = Some(made)).await, ["a_1", "ab"]);
    assert_eq!(select(&|filter| filter.unused_since = Some(made)).await, ["ab"]);

    // Whether it was started before the counts began is unknown.
    database.execute("UPDATE builds SET created_at = 0").await;
    assert!(select(&|filter| filter.unused_since = Some(made - HOUR)).await.is_empty());

    let size = catalog.template_sizes(&[&ids[0]]).await.unwrap()[&ids[0]];
    assert_eq!((size.own_bytes, size.shared_bytes, size.storage), (10, 1000, Storage::Stored));
    let uses = catalog.store_use().await.unwrap();
    let uses = Vec::from_iter(uses.iter().filter(|it| it.count > 0).map(|it| (it.kind.as_str(), it.count, it.bytes)));
    assert_eq!(uses, [("templates", 2, 1020), ("images", 1, 10), ("cache", 2, 0)]);

    let labelled = catalog.build(Reference::parse("ab")).await.unwrap().unwrap().snapshot;
    let other = Empty::sqlite().await;
    let imported = other.open("local").await;
    imported.import_full(&labelled, &catalog.full_entry(&labelled).await.unwrap()).await.unwrap();
    assert_eq!(imported.labels(&[&ids[1]]).await.unwrap()[&ids[1]]["k"], "v");

    let mut listed = on_one_base(&catalog).await;
    listed.manifest.image = Some("docker.io/library/task@sha256:00".to_owned());
    for (name, image, is_found) in [("task--v1", "task:v1", true), ("own--v1", "own:v1", false)] {
        listed.id = Uuid::new_v4();
        let _ = catalog.put_build(&listed, Some((name, "default")), None).await.unwrap();
        assert_eq!(catalog.build_named(image).await.unwrap().is_some(), is_found);
        let _ = catalog.delete_builds(Reference::parse(name)).await.unwrap();
    }

    assert_eq!(catalog.delete_started_image("r/x").await.unwrap().unwrap().builds.len(), 1);
    let _ = catalog.delete_builds(Reference::parse("a_1")).await.unwrap();
    assert!(catalog.starts(&[&ids[0]]).await.unwrap().is_empty());
    assert_eq!(select(&|_| {}).await, ["ab"]);
}
