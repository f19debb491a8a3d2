//! Teams: what each one sees, their quotas, their history and their secrets.

use std::collections::BTreeMap;

use aenv_api::{
    history::{AuditEntry, AuditQuery},
    key::Key,
    observation::Ending,
    team::{Quota, Role, Team},
};
use aenv_catalog::{
    Amount, Catalog, Idempotency, Reference, Reservation, Sandbox, SandboxFilter, SecretCreation, SecretDraft,
    SecretRef, Shortage, Snapshot, Standing, State, TeamDeletion, TemplateFilter, Vault,
};
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;

use crate::{
    cluster::running,
    databases::{Empty, report},
    fixture,
    servers::ask,
};

on_both! {
    all_of_the_first_release_is_the_default_teams,
    teams_share_names_and_see_only_their_own,
    a_published_template_is_found_by_all_and_changed_by_none,
    a_root_brings_its_team_back,
    concurrent_reservations_fill_a_quota_exactly,
    usage_counts_each_moment_once,
    storage_counts_each_blob_once,
    the_audit_log_is_filtered_paged_and_forgotten,
    a_secret_is_encrypted_and_opens_only_for_its_team,
    a_team_goes_only_once_it_has_nothing,
}

fn team(name: &str) -> Team {
    name.parse().unwrap()
}

async fn make(catalog: &Catalog, name: &str, quota: Quota) -> Catalog {
    assert!(catalog.put_team(&team(name), &quota).await.unwrap());
    catalog.of(&team(name))
}

fn snapshot() -> Snapshot {
    Snapshot { id: Uuid::new_v4(), ..fixture().0 }
}

/// Stores a running sandbox of the handle's team, with 2 CPUs and 512 MiB.
async fn start(catalog: &Catalog, id: &str, change: impl FnOnce(&mut Sandbox)) -> Sandbox {
    let snapshot = snapshot();
    let mut sandbox = Sandbox { cpus: 2, memory_mib: 512, ..running(catalog, id, snapshot.id) };
    sandbox.set_team(&catalog.team());
    change(&mut sandbox);
    let _ = catalog.put_sandbox(&sandbox, Some(&snapshot)).await.unwrap();
    sandbox
}

async fn end(catalog: &Catalog, sandbox: &Sandbox) {
    let _ = catalog.put_sandbox(&sandbox.ended(Ending::Deleted, String::new()), None).await.unwrap();
}

async fn put_template(catalog: &Catalog, name: &str) -> (String, Uuid) {
    let (build, _) = catalog.put_build(&snapshot(), Some((name, "default")), None).await.unwrap();
    (build.template.unwrap().0, build.snapshot.id)
}

async fn named(catalog: &Catalog, text: &str) -> Option<Uuid> {
    catalog.build_named(text).await.unwrap().map(|build| build.snapshot.id)
}

async fn template_names(catalog: &Catalog, filter: &TemplateFilter) -> Vec<String> {
    let mut names = Vec::new();
    let mut after = None;
    loop {
        let page = catalog.templates_with(filter, after, 1).await.unwrap();
        names.extend(page.items.into_iter().map(|template| template.name));
        let Some(next) = page.next else { return names };
        after = Some(next);
    }
}

async fn all_of_the_first_release_is_the_default_teams(database: &Empty) {
    database.execute(include_str!("../catalog-1.sql")).await;
    let catalog = database.open("local").await;
    crate::either::assert_is_first_release(&catalog.of(&Team::default())).await;
    assert!(catalog.known_keys().await.unwrap().iter().all(|key| key.team.is_default() && key.role == Role::Admin));
    let [default] = &catalog.teams().await.unwrap()[..] else { panic!("there is one team") };
    assert_eq!((default.sandboxes, default.quota), (1, Quota::default()));

    let other = make(&catalog, "other", Quota::default()).await;
    assert!(other.sandboxes(&SandboxFilter::default(), None, 10).await.unwrap().items.is_empty());
    assert_eq!(named(&other, "base").await, None);
}

async fn teams_share_names_and_see_only_their_own(database: &Empty) {
    let catalog = database.open("local").await;
    let teams = [
        catalog.of(&Team::default()),
        make(&catalog, "a", Quota::default()).await,
        make(&catalog, "b", Quota::default()).await,
    ];
    let mut made = Vec::new();
    for own in &teams {
        let key = Idempotency { key: "same".to_owned(), request_digest: String::new() };
        let sandbox = start(own, own.team().as_str(), |it| it.options.idempotency = Some(key)).await;
        let (taken, _) = own.put_build(&snapshot(), None, Some(&sandbox)).await.unwrap();
        let checkpoint = own.begin_checkpoint("same", &BTreeMap::new(), None).await.unwrap();
        let _ = own.add_to_checkpoint(&checkpoint, &snapshot(), &sandbox).await.unwrap().unwrap();
        own.seal_checkpoint(&checkpoint, 1).await.unwrap();
        let job = own.put_job("building", vec!["default".to_owned()], 1, 512).await.unwrap();
        assert!(own.start_job(job.id).await.unwrap());
        made.push((put_template(own, "same").await, taken.snapshot.id, job.id, checkpoint));
    }

    for (own, ((template_id, build), taken, job, checkpoint)) in teams.iter().zip(&made) {
        let id = own.team().to_string();
        for stranger in teams.iter().filter(|other| other.team() != own.team()) {
            assert!(stranger.sandbox(&id).await.unwrap().is_none() && stranger.job(*job).await.unwrap().is_none());
            assert!(stranger.checkpoint(&format!("{id}:same")).await.unwrap().is_none());
            assert!(stranger.template_name(&format!("{id}:same")).await.unwrap().is_none());
            assert!(!stranger.publish(template_id, true).await.unwrap());
            for text in
                [template_id.clone(), format!("{id}/same"), build.to_string(), taken.to_string(), job.to_string()]
            {
                assert_eq!(named(stranger, &text).await, None, "{text}");
                assert!(stranger.delete_builds(Reference::parse(&text)).await.unwrap().builds.is_empty());
                assert!(stranger.delete_snapshots(Reference::parse(&text)).await.unwrap().builds.is_empty());
            }
        }
        assert_eq!(named(own, "same").await, Some(*build));
        assert_eq!(template_names(own, &TemplateFilter::default()).await, ["same"]);
        assert_eq!(own.sandbox_with_key("same").await.unwrap().unwrap().id, id);
        assert_eq!(own.checkpoint("same").await.unwrap().unwrap().id, *checkpoint);
        assert_eq!(own.checkpoints(None, 10).await.unwrap().items[0].name, "same");
        let lengths = [
            own.sandboxes(&SandboxFilter::default(), None, 10).await.unwrap().items.len(),
            own.sandbox_builds(None, None, None, 10).await.unwrap().items.len(),
            own.checkpoints(None, 10).await.unwrap().items.len(),
            own.building().await.unwrap().len(),
            own.started_jobs().await.unwrap(),
        ];
        assert_eq!(lengths, [1; 5]);
    }
}

async fn a_published_template_is_found_by_all_and_changed_by_none(database: &Empty) {
    let catalog = database.open("local").await;
    let (maker, user) =
        (make(&catalog, "maker", Quota::default()).await, make(&catalog, "user", Quota::default()).await);
    let (id, build) = put_template(&maker, "tools/a").await;
    let (base_id, base) = put_template(&catalog, "base").await;
    assert!(maker.publish(&id, true).await.unwrap() && catalog.publish(&base_id, true).await.unwrap());

    for text in ["maker/tools/a", "maker/tools/a:default", &id, &build.to_string()] {
        assert_eq!(named(&user, text).await, Some(build), "{text}");
        assert!(user.delete_builds(Reference::parse(text)).await.unwrap().builds.is_empty());
        assert!(user.template_named(text).await.unwrap().is_none());
    }
    assert_eq!(named(&user, "tools/a").await, None);
    assert_eq!([named(&user, "base").await, named(&user, "default/base").await], [Some(base); 2]);
    let mut filter = TemplateFilter::default();
    filter.is_public = true;
    assert_eq!(template_names(&user, &filter).await, ["default/base", "maker/tools/a"]);
    filter.prefix = Some("mak".to_owned());
    assert_eq!(template_names(&user, &filter).await, ["maker/tools/a"]);

    let (image_id, _) = put_template(&catalog, "ghcr.io/org/task").await;
    assert!(catalog.publish(&image_id, true).await.unwrap());
    assert_eq!(named(&user, "ghcr.io/org/task").await, None);
    assert!(named(&user, "default/ghcr.io/org/task").await.is_some());

    let (_, own_base) = put_template(&user, "base").await;
    assert_eq!(named(&user, "base").await, Some(own_base));
    assert!(maker.publish(&id, false).await.unwrap());
    assert_eq!([named(&user, &id).await, named(&user, &build.to_string()).await], [None; 2]);
}

async fn a_root_brings_its_team_back(database: &Empty) {
    let lost = Empty::sqlite().await;
    let maker = make(&lost.open("local").await, "maker", Quota::default()).await;
    let (id, build) = put_template(&maker, "task").await;
    maker.publish(&id, true).await.unwrap();
    let paused =
        start(&maker, "paused", |it| it.state = State::Paused { snapshot: it.state.snapshot().unwrap() }).await;

    let catalog = database.open("local").await;
    for snapshot in [build, paused.state.snapshot().unwrap()] {
        let snapshot = maker.snapshot(snapshot).await.unwrap().unwrap();
        let root = serde_json::to_string(&maker.of_all().full_entry(&snapshot).await.unwrap()).unwrap();
        assert!(catalog.import_full(&snapshot, &serde_json::from_str(&root).unwrap()).await.unwrap());
    }
    let (again, default) = (catalog.of(&team("maker")), catalog.of(&Team::default()));
    assert_eq!(again.quota().await.unwrap(), Some(Quota::default()));
    assert_eq!([named(&again, "task").await, named(&default, "maker/task").await], [Some(build); 2]);
    assert_eq!(named(&default, "task").await, None);
    assert!(again.sandbox("paused").await.unwrap().is_some() && default.sandbox("paused").await.unwrap().is_none());
}

async fn concurrent_reservations_fill_a_quota_exactly(database: &Empty) {
    let mut quota = Quota::default();
    (quota.max_sandboxes, quota.max_cpus) = (Some(8), Some(10));
    let first = make(&database.open("a").await, "rl", quota).await;
    let second = if first.is_shared() { database.open("b").await.of(&team("rl")) } else { first.clone() };
    let nodes = [first, second];
    let wanted = Amount::of_one(2, 512);
    let attempt = async |number: usize| {
        let (node, id) = (&nodes[number % 2], number.to_string());
        match node.reserve(&id, wanted).await.unwrap() {
            Reservation::Made => Some((node, start(node, &id, |_| {}).await)),
            Reservation::Refused(Shortage::Of { unit: "CPUs", limit: 10, wanted: 2 }) => None,
            other => panic!("{other:?}"),
        }
    };
    let started = Vec::from_iter(join_all((0..40).map(attempt)).await.into_iter().flatten());
    assert_eq!(started.len(), 5);
    assert_eq!(nodes[0].of(&Team::default()).reserve("free", wanted).await.unwrap(), Reservation::Needless);

    // A sandbox that is given a guest of the same size again needs no more room.
    let (node, sandbox) = &started[0];
    assert_eq!(node.shortage(&sandbox.id, wanted).await.unwrap(), None);
    end(node, sandbox).await;
    assert_eq!(node.reserve("failing", wanted).await.unwrap(), Reservation::Made);
    assert!(node.shortage("next", wanted).await.unwrap().is_some());
    node.cancel_reservation(None).await.unwrap();
    assert_eq!(node.shortage("next", wanted).await.unwrap(), None);
}

#[tokio::test]
async fn a_lost_node_gives_its_room_back_and_its_sandboxes_time_is_kept() {
    let database = Empty::postgres().await;
    let mut quota = Quota::default();
    quota.max_sandboxes = Some(2);
    let lost = make(&database.open("lost").await, "rl", quota).await;
    let other = database.open("other").await.of(&team("rl"));
    start(&lost, "running", |it| it.started_at = Timestamp::now() - SignedDuration::from_hours(1)).await;
    assert_eq!(lost.reserve("starting", Amount::of_one(1, 128)).await.unwrap(), Reservation::Made);
    assert_eq!(other.teams().await.unwrap()[0].sandboxes, 2);

    assert!(other.evict("lost", None).await.unwrap());
    assert_eq!(other.teams().await.unwrap()[0].sandboxes, 0);
    assert!(other.usage(Timestamp::UNIX_EPOCH..Timestamp::MAX, None).await.unwrap()[0].sandbox_seconds >= 3600.0);
}

#[tokio::test]
async fn the_first_release_is_barred_once_its_last_node_has_gone() {
    let database = Empty::postgres().await;
    let (old, new) = (database.open("old").await, database.open("new").await);
    let mut as_old = report("old");
    (as_old.info.name, as_old.info.version) = ("elder".to_owned(), "0.1.0".to_owned());
    old.renew(&as_old).await.unwrap();
    let oldest_to_run = async || ask(&database.url(), "SELECT MAX(version) FROM migrations").await.unwrap();

    assert_eq!(new.close_to_first_release().await.unwrap().as_deref(), Some("elder"));
    assert_eq!(oldest_to_run().await, "1");
    assert!(new.evict("old", None).await.unwrap());
    assert_eq!(new.close_to_first_release().await.unwrap(), None);
    assert_eq!(oldest_to_run().await, "3");

    old.renew(&as_old).await.unwrap();
    assert_eq!(new.members().await.unwrap()[1].standing, Standing::Lost);

    // A gateway of that release may still be running, and compares whole digests.
    let key = Key { id: "reader".to_owned(), name: String::new(), created_at: Timestamp::now() };
    assert!(new.add_key(&key, "digest", Role::ReadOnly).await.unwrap());
    assert_eq!(new.known_keys().await.unwrap()[0].digest, "digest");
    assert_ne!(ask(&database.url(), "SELECT digest FROM api_keys").await.unwrap(), "digest");
}

async fn usage_counts_each_moment_once(database: &Empty) {
    let catalog = database.open("local").await;
    let rl = make(&catalog, "rl", Quota::default()).await;
    let now = Timestamp::now();
    let ago = |hours| now - SignedDuration::from_hours(hours);
    let since = |hours, job: Option<&str>| {
        let metadata = BTreeMap::from_iter(job.map(|job| ("job".to_owned(), job.to_owned())));
        move |it: &mut Sandbox| (it.started_at, it.metadata) = (ago(hours), metadata)
    };
    end(&rl, &start(&rl, "ended", since(10, Some("a&b"))).await).await;
    start(&rl, "unlabelled", since(2, None)).await;
    start(&catalog, "of-default", since(2, Some("a&b"))).await;
    // It stops while it gets a new hypervisor, and then goes on from the same start.
    let replaced = start(&rl, "replaced", since(3, Some("a&b"))).await;
    let stopped = Sandbox { state: State::Paused { snapshot: replaced.state.snapshot().unwrap() }, ..replaced.clone() };
    for record in [&stopped, &replaced, &replaced] {
        let _ = rl.put_sandbox(record, None).await.unwrap();
    }

    let hours = async |catalog: &Catalog, by| {
        let entries = catalog.usage(ago(5)..ago(1), by).await.unwrap().into_iter();
        Vec::from_iter(entries.map(|it| {
            let times = [it.sandbox_seconds, it.cpu_seconds, it.memory_gib_seconds].map(|seconds| seconds / 3600.0);
            format!("{} {} {times:?}", it.team, it.value.unwrap_or_default())
        }))
    };
    assert_eq!(hours(&catalog, None).await, ["default  [1.0, 2.0, 0.5]", "rl  [7.0, 14.0, 3.5]"]);
    assert_eq!(hours(&rl, Some("job")).await, ["rl  [1.0, 2.0, 0.5]", "rl a&b [6.0, 12.0, 3.0]"]);
    // A rollback to a snapshot of another size changes nothing of the time before it.
    let resized = Sandbox { cpus: 1, ..replaced.clone() };
    let _ = rl.put_sandbox(&resized, None).await.unwrap();
    assert_eq!(hours(&rl, None).await, ["rl  [7.0, 14.0, 3.5]"]);
    end(&rl, &resized).await;
    assert_eq!(hours(&rl, None).await, ["rl  [7.0, 14.0, 3.5]"]);
    assert!(catalog.forget_history(Timestamp::MAX).await.unwrap());
    assert_eq!(hours(&rl, None).await, ["rl  [1.0, 2.0, 0.5]"]);
}

async fn storage_counts_each_blob_once(database: &Empty) {
    let catalog = database.open("local").await;
    let rl = make(&catalog, "rl", Quota::default()).await;
    let locations = fixture().1.locations;
    catalog.put_locations(&locations).await.unwrap();
    let size: u64 = snapshot().manifest.blobs().map(|blob| locations[&blob].size()).sum();
    assert!(size > 0);

    let _ = rl.put_cached_step("step", &snapshot()).await.unwrap();
    assert_eq!(rl.measure_storage().await.unwrap(), 0);
    let _ = rl.expire_steps(Timestamp::MAX).await.unwrap();
    for id in ["one", "other"] {
        start(&rl, id, |it| it.state = State::Paused { snapshot: it.state.snapshot().unwrap() }).await;
    }
    assert_eq!([rl.measure_storage().await.unwrap(), catalog.measure_storage().await.unwrap()], [size, 0]);
    let stored = async |by| rl.usage(Timestamp::UNIX_EPOCH..Timestamp::MAX, by).await.unwrap()[0].storage_bytes;
    assert_eq!([stored(None).await, stored(Some("job")).await], [size; 2]);
    put_template(&rl, "of-the-same-layers").await;
    assert_eq!([rl.measure_storage().await.unwrap(), stored(Some("job")).await], [size, 0]);

    database.execute("DELETE FROM storage_samples; INSERT INTO storage_samples VALUES ('rl', 0, 1073741824), ('rl', 4000000, 2147483648)").await;
    let second = |count| Timestamp::from_second(count).unwrap();
    let entry = rl.usage(second(1)..second(6), None).await.unwrap().remove(0);
    assert_eq!((entry.storage_bytes, entry.storage_gib_seconds), (2 << 30, Some(3.0 + 2.0 * 2.0)));
    assert!(catalog.forget_history(second(5)).await.unwrap() && !catalog.forget_history(second(5)).await.unwrap());
    assert_eq!(rl.measured_storage().await.unwrap(), 2 << 30);
}

async fn the_audit_log_is_filtered_paged_and_forgotten(database: &Empty) {
    let catalog = database.open("local").await;
    let entries = Vec::from_iter((0..5).map(|number| {
        let mut entry = AuditEntry::default();
        entry.time = Timestamp::from_second(number / 2).unwrap();
        entry.team = team(if number == 4 { "other" } else { "rl" });
        (entry.key, entry.subject) = (format!("key{}", number % 2), format!("subject{number}"));
        entry.is_administrative = number == 3;
        entry.status = (number > 0).then_some(204);
        (number.to_string(), entry)
    }));
    for _ in 0..2 {
        catalog.add_to_audit(&entries).await.unwrap();
    }
    let rl = catalog.of(&team("rl"));
    let mut query = AuditQuery::default();
    let first = rl.audit(&query, true, None, 3).await.unwrap();
    let all = [first.items, rl.audit(&query, true, first.next, 3).await.unwrap().items].concat();
    assert_eq!(all, Vec::from_iter(entries[..4].iter().rev().map(|(_, entry)| entry.clone())));
    (query.key, query.since) = (Some("key1".to_owned()), Some(entries[2].1.time));
    assert_eq!(rl.audit(&query, true, None, 9).await.unwrap().items, [entries[3].1.clone()]);
    assert!(rl.audit(&query, false, None, 9).await.unwrap().items.is_empty());
    assert!(catalog.forget_history(entries[4].1.time).await.unwrap());
    assert_eq!(catalog.audit(&AuditQuery::default(), true, None, 9).await.unwrap().items, [entries[4].1.clone()]);
}

async fn put_secret(catalog: &Catalog, vault: &Vault, name: &str, has_random_placeholder: bool) -> SecretCreation {
    let metadata = BTreeMap::from([("kept".to_owned(), "yes".to_owned())]);
    let draft = SecretDraft { name, value: "first", metadata: &metadata, has_random_placeholder, idempotency: None };
    catalog.put_secret(vault, &draft).await.unwrap()
}

async fn a_secret_is_encrypted_and_opens_only_for_its_team(database: &Empty) {
    let catalog = database.open("local").await;
    let (rl, vault) = (make(&catalog, "rl", Quota::default()).await, Vault::new(&[1; 32]));
    let value = async |catalog: &Catalog, reference| catalog.secret_value(&vault, reference).await.unwrap();
    put_secret(&rl, &vault, "plain", false).await;
    assert!(matches!(put_secret(&rl, &vault, "plain", false).await, SecretCreation::NameTaken));
    let SecretCreation::Made(hidden) = put_secret(&rl, &vault, "hidden", true).await else { panic!("it is new") };
    let placeholder = hidden.placeholder(&rl.team(), Some(&vault)).unwrap().unwrap();
    let random = placeholder.strip_prefix("${e2b.secrets.v2.").unwrap().strip_suffix('}').unwrap();

    assert_eq!(value(&rl, SecretRef::Name("hidden")).await, None);
    for reference in [SecretRef::Name("PLAIN"), SecretRef::Random(random)] {
        assert_eq!([value(&rl, reference).await, value(&catalog, reference).await], [Some("first".to_owned()), None]);
    }
    assert!(catalog.update_secret(&vault, &hidden.secret.secret_id, "theirs", None).await.unwrap().is_none());
    assert!(!catalog.delete_secret(&hidden.secret.secret_id).await.unwrap());
    let updated = rl.update_secret(&vault, "Hidden", "second", None).await.unwrap().unwrap();
    assert_eq!((updated.current_version, &updated.metadata), (2, &hidden.secret.metadata));
    assert_eq!(value(&rl, SecretRef::Random(random)).await.as_deref(), Some("second"));

    let refusal = rl.update_secret(&Vault::new(&[2; 32]), "plain", "lost", None).await.unwrap_err();
    assert!(refusal.to_string().contains("another key"), "{refusal}");
    // Whoever can write to the database cannot give one team's secret to another.
    database.execute("UPDATE secrets SET team = 'default' WHERE name = 'plain'").await;
    assert!(catalog.secret_value(&vault, SecretRef::Name("plain")).await.is_err());
}

async fn a_team_goes_only_once_it_has_nothing(database: &Empty) {
    let catalog = database.open("local").await;
    let rl = make(&catalog, "rl", Quota::default()).await;
    let key = |id: &str| Key { id: id.to_owned(), name: String::new(), created_at: Timestamp::now() };
    let delete = async || format!("{:?}", catalog.delete_team(&team("rl")).await.unwrap());
    assert!(rl.add_key(&key("theirs"), "a", Role::Admin).await.unwrap());
    let sandbox = start(&rl, "failing", |_| {}).await;
    put_template(&rl, "task").await;
    put_secret(&rl, &Vault::new(&[1; 32]), "token", false).await;
    let _ = rl.put_cached_step("step", &snapshot()).await.unwrap();
    rl.put_job("never-started", vec!["default".to_owned()], 1, 512).await.unwrap();

    assert_eq!(delete().await, r#"Has("sandboxes")"#);
    let _ = rl.put_sandbox(&sandbox.ended(Ending::Failed, String::new()), None).await.unwrap();
    assert_eq!(delete().await, r#"Has("templates")"#);
    let _ = rl.delete_builds(Reference::parse("task")).await.unwrap();
    assert_eq!(delete().await, r#"Has("secrets")"#);
    rl.delete_secret("token").await.unwrap();
    assert_eq!(delete().await, "HasLastAdministrator");
    assert!(catalog.add_key(&key("reader"), "b", Role::ReadOnly).await.unwrap());
    assert!(!catalog.revoke_key("theirs").await.unwrap());
    catalog.put_key(&key("server"), "c").await.unwrap();

    let TeamDeletion::Deleted(released) = catalog.delete_team(&team("rl")).await.unwrap() else {
        panic!("it is empty")
    };
    assert!(!released.blobs.is_empty() && !catalog.refers_to(released.blobs[0]).await.unwrap());
    assert!(rl.known_keys().await.unwrap().is_empty() && catalog.sandbox("failing").await.unwrap().is_none());
    assert_eq!(rl.reserve("late", Amount::of_one(1, 1)).await.unwrap(), Reservation::Refused(Shortage::TeamDeleted));
    assert!(rl.template_name("never-started").await.unwrap().is_none());
    assert!(rl.put_build(&snapshot(), None, None).await.is_err());
    assert!(!rl.add_key(&key("late"), "d", Role::Member).await.unwrap());
}
