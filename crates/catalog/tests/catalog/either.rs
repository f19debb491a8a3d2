//! What holds on both databases.

use aenv_api::{
    build::{Level, LogEntry, Reason, Status},
    key::Key,
    observation::Ending,
};
use aenv_catalog::{Catalog, Error, Reference, SandboxFilter, Snapshot, State};
use jiff::Timestamp;
use uuid::Uuid;

use crate::{databases::Empty, fixture};

on_both! {
    the_first_format_of_an_entry_imports_whole,
    a_snapshot_lives_while_anything_refers_to_it_and_each_change_is_queued,
    a_metadata_filter_matches_whole_pairs_only,
    collection_is_due_for_one_caller_and_keeps_its_time_over_a_restart,
    a_newer_schema_is_refused,
    a_catalog_of_the_first_release_opens_whole,
    a_build_goes_from_its_announcement_to_its_expiry,
    a_cached_step_is_replaced_and_expires,
    a_failed_sandbox_keeps_its_snapshot_until_it_is_forgotten,
    the_last_key_is_never_revoked,
    deleting_snapshots_spares_the_template_whose_name_they_share,
}

async fn the_first_format_of_an_entry_imports_whole(database: &Empty) {
    let (catalog, (snapshot, entry)) = (database.open("local").await, fixture());
    assert!(catalog.import(&snapshot, &entry).await.unwrap());
    assert!(!catalog.import(&snapshot, &entry).await.unwrap());
    assert!(catalog.is_stored(snapshot.id).await.unwrap());
    assert_eq!(catalog.build(Reference::parse("task:v1")).await.unwrap().unwrap().snapshot, snapshot);
    let again = catalog.entry(&snapshot).await.unwrap();
    assert_eq!(serde_json::to_value(again).unwrap(), serde_json::to_value(entry).unwrap());
}

async fn a_snapshot_lives_while_anything_refers_to_it_and_each_change_is_queued(database: &Empty) {
    let (catalog, (snapshot, entry)) = (database.open("local").await, fixture());
    catalog.import(&snapshot, &entry).await.unwrap();
    let blob = Uuid::from_u128(1);
    assert!(!catalog.needs_holding(blob).await.unwrap());

    assert!(catalog.delete_builds(Reference::parse("task")).await.unwrap().blobs.is_empty());
    let [listed] = catalog.unstored().await.unwrap()[..] else { panic!("one snapshot changed") };
    let mut sandbox = catalog.sandbox(&entry.paused[0].id).await.unwrap().unwrap();
    sandbox = sandbox.ended(Ending::Deleted, String::new());
    assert_eq!(catalog.put_sandbox(&sandbox, None).await.unwrap().blobs, [blob]);

    // The second change came after the listing.
    catalog.mark_stored(listed).await.unwrap();
    assert!(!catalog.is_stored(snapshot.id).await.unwrap());
    assert!(catalog.needs_holding(blob).await.unwrap() && !catalog.refers_to(blob).await.unwrap());
    assert!(!catalog.import(&snapshot, &entry).await.unwrap(), "a deleted snapshot must not come back");
}

async fn a_metadata_filter_matches_whole_pairs_only(database: &Empty) {
    let (catalog, (snapshot, entry)) = (database.open("local").await, fixture());
    catalog.import(&snapshot, &entry).await.unwrap();
    for (key, value, count) in [("a b", "c&d=e", 1), ("a b", "c", 0), ("d", "e", 0), ("A B", "c&d=e", 0), ("%", "%", 0)]
    {
        let filter = SandboxFilter { metadata: [(key.to_owned(), value.to_owned())].into(), ..Default::default() };
        assert_eq!(catalog.sandboxes(&filter, None, 10).await.unwrap().items.len(), count, "{key}={value}");
    }
}

async fn collection_is_due_for_one_caller_and_keeps_its_time_over_a_restart(database: &Empty) {
    let hour = std::time::Duration::from_secs(3600);
    let catalog = database.open("a").await;
    catalog.plan_collection(Default::default(), hour * 12).await.unwrap();
    drop(catalog);

    let catalog = database.open("a").await;
    catalog.plan_collection(hour, hour * 12).await.unwrap();
    let claims = tokio::join!(catalog.claim_collection(hour), catalog.claim_collection(hour));
    assert_ne!(claims.0.unwrap(), claims.1.unwrap());
    assert!(!catalog.claim_collection(hour).await.unwrap());
    assert_eq!(catalog.collected_at().await.unwrap(), None);
    catalog.note_collected().await.unwrap();
    assert!(catalog.collected_at().await.unwrap().is_some());

    // A clock that was years ahead must not stop collection for years.
    catalog.postpone_collection(hour * 50_000).await.unwrap();
    catalog.plan_collection(Default::default(), hour * 12).await.unwrap();
    assert!(catalog.claim_collection(hour).await.unwrap());
}

async fn a_newer_schema_is_refused(database: &Empty) {
    database.open("local").await.close().await;
    database.execute("INSERT INTO migrations VALUES (999)").await;
    let before = std::fs::read(database.file()).ok();
    assert!(matches!(Catalog::open(&database.database("local")).await, Err(Error::Newer(999))));
    assert!(std::fs::read(database.file()).ok() == before);
}

async fn a_catalog_of_the_first_release_opens_whole(database: &Empty) {
    database.execute(include_str!("../catalog-1.sql")).await;
    assert_is_first_release(&database.open("local").await).await;
}

pub async fn assert_is_first_release(catalog: &Catalog) {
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

async fn a_build_goes_from_its_announcement_to_its_expiry(database: &Empty) {
    let (catalog, (snapshot, _)) = (database.open("local").await, fixture());
    let mut jobs = Vec::new();
    for _ in 0..3 {
        jobs.push(catalog.put_job("task", vec!["default".to_owned()], 1, 512).await.unwrap());
    }
    let [older, newer, failing] = [0, 1, 2].map(|index| Snapshot { id: jobs[index].id, ..snapshot.clone() });
    for job in &jobs {
        assert!(catalog.start_job(job.id).await.unwrap() && !catalog.start_job(job.id).await.unwrap());
    }
    let line =
        LogEntry { timestamp: Timestamp::now(), level: Level::Info, message: "a\0b".to_owned(), step: String::new() };
    catalog.append_log(older.id, 0, &[line.clone(), line]).await.unwrap();
    assert_eq!(catalog.log(older.id, 1, 10).await.unwrap()[0].message, "a\0b");
    catalog.fail_jobs(Some(failing.id), &Reason { message: "a\0b".to_owned(), step: None }).await.unwrap();
    assert_eq!(catalog.started_jobs().await.unwrap(), 2);
    for (snapshot, is_finished) in [(&newer, true), (&older, true), (&failing, false)] {
        assert_eq!(catalog.finish_job(snapshot).await.unwrap().is_some(), is_finished);
    }
    let [template] = &catalog.templates(Some("task"), None, 10).await.unwrap().items[..] else {
        panic!("one template")
    };
    assert_eq!(
        (template.build.snapshot.id, template.build_count, &template.tags[..]),
        (newer.id, 2, &["default".to_owned()][..])
    );
    let statuses = catalog.history(&template.id).await.unwrap().into_iter().map(|job| job.status);
    assert_eq!(statuses.collect::<Vec<_>>(), [Status::Error, Status::Ready, Status::Ready]);

    let _ = catalog.put_tags(older.id, &["default".to_owned()]).await.unwrap().unwrap();
    let expired = catalog.expire_jobs(Timestamp::MAX).await.unwrap().builds;
    assert!(expired.contains(&newer.id) && expired.contains(&failing.id) && !expired.contains(&older.id));
    assert!(catalog.template_name("ta\0sk").await.unwrap().is_none());
    let _ = catalog.delete_builds(Reference::parse("task")).await.unwrap();
    assert!(
        catalog.template_name("task").await.unwrap().is_none() && !catalog.refers_to(Uuid::from_u128(1)).await.unwrap()
    );
}

async fn a_cached_step_is_replaced_and_expires(database: &Empty) {
    let (catalog, (first, _)) = (database.open("local").await, fixture());
    let second = Snapshot { id: Uuid::new_v4(), ..first.clone() };
    let _ = catalog.put_cached_step("input", &first).await.unwrap();
    assert_eq!(catalog.put_cached_step("input", &second).await.unwrap().builds, [first.id]);
    database.execute("UPDATE cached_steps SET used_at = 0").await;
    assert_eq!(catalog.cached_step("input").await.unwrap(), Some(second.id));
    assert!(
        catalog
            .expire_steps(Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_secs(1))
            .await
            .unwrap()
            .builds
            .is_empty()
    );
    assert_eq!(catalog.expire_steps(Timestamp::MAX).await.unwrap().builds, [second.id]);
}

async fn a_failed_sandbox_keeps_its_snapshot_until_it_is_forgotten(database: &Empty) {
    database.execute(include_str!("../catalog-1.sql")).await;
    let catalog = database.open("local").await;
    let mut sandbox = catalog.sandbox("shp2xpqw7ecj46bmgz7c").await.unwrap().unwrap();
    let (snapshot, filter) =
        (sandbox.state.snapshot().unwrap(), SandboxFilter { id_prefix: Some("shp2".to_owned()), ..Default::default() });
    assert_eq!(catalog.sandboxes(&filter, None, 10).await.unwrap().items.len(), 1);
    sandbox = sandbox.ended(Ending::Failed, "a fault".to_owned());
    assert!(catalog.put_sandbox(&sandbox, None).await.unwrap().blobs.is_empty());
    assert!(!catalog.forget_ended(Timestamp::MAX).await.unwrap().blobs.is_empty());
    assert!(
        catalog.snapshot(snapshot).await.unwrap().is_none() && catalog.sandbox(&sandbox.id).await.unwrap().is_none()
    );
}

async fn the_last_key_is_never_revoked(database: &Empty) {
    let catalog = database.open("local").await;
    for id in ["a", "b"] {
        catalog
            .put_key(&Key { id: id.to_owned(), name: String::new(), created_at: Timestamp::now() }, id)
            .await
            .unwrap();
    }
    let (first, second) = tokio::join!(catalog.revoke_key("a"), catalog.revoke_key("b"));
    assert_ne!(first.unwrap(), second.unwrap());
    assert_eq!(catalog.keys().await.unwrap().len(), 1);
}

async fn deleting_snapshots_spares_the_template_whose_name_they_share(database: &Empty) {
    let catalog = database.open("local").await;
    let (original, entry) = fixture();
    catalog.import(&original, &entry).await.unwrap();
    let sandbox = catalog.sandbox(&entry.paused[0].id).await.unwrap().unwrap();
    let put = async |name, tag, sandbox| {
        let snapshot = Snapshot { id: Uuid::new_v4(), ..original.clone() };
        catalog.put_build(&snapshot, Some((name, tag)), sandbox).await.unwrap().0
    };
    let named = async |name: &str| catalog.build(Reference::parse(name)).await.unwrap().map(|build| build.snapshot.id);
    let delete = async |name: &str| {
        let mut deleted = catalog.delete_snapshots(Reference::parse(name)).await.unwrap().builds;
        deleted.sort();
        deleted
    };

    let pulled = put("shared", "default", None).await.snapshot.id;
    for name in ["shared", "shared:default", &pulled.to_string()] {
        assert!(delete(name).await.is_empty(), "{name}");
    }
    let mut taken = Vec::new();
    for tag in ["other", "default", "default"] {
        let build = put("shared", tag, Some(&sandbox)).await;
        assert!(catalog.has_own_builds(&build.template.unwrap().0).await.unwrap());
        taken.push(build.snapshot.id);
    }
    assert_eq!(named("shared").await, Some(taken[2]));
    assert_eq!(named("shared:default.before-snapshot").await, Some(pulled));
    assert_eq!(delete("shared:other").await, [taken.remove(0)]);
    taken.sort();
    assert_eq!(delete("shared").await, taken);
    assert_eq!(catalog.tags(pulled).await.unwrap(), ["default"]);

    // The SDKs delete a snapshot by its ID, as they would a template.
    let again = put("shared", "default", Some(&sandbox)).await.snapshot.id;
    assert_eq!(catalog.delete_builds(Reference::Build(again)).await.unwrap().builds, [again]);
    assert_eq!(named("shared").await, Some(pulled));

    let tagged = put("shared", "other", Some(&sandbox)).await.snapshot.id;
    assert!(catalog.put_tags(tagged, &["default".to_owned()]).await.unwrap().unwrap().builds.is_empty());
    assert_eq!(named("shared:default.before-snapshot").await, Some(pulled));
    let newer = put("shared", "default", None).await.snapshot.id;
    assert_eq!(named(&pulled.to_string()).await, None);
    assert_eq!(delete("shared").await, [tagged]);
    assert_eq!(named("shared").await, Some(newer));

    let alone = put("alone", "default", Some(&sandbox)).await;
    assert!(!catalog.has_own_builds(&alone.template.unwrap().0).await.unwrap());
    assert_eq!(delete("alone").await, [alone.snapshot.id]);
    assert!(catalog.template_name("alone").await.unwrap().is_none());
}
