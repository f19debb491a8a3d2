//! Volumes and their mounts, on both databases.

use aenv_api::{observation::Ending, team::Team};
use aenv_catalog::{
    Author, Catalog, FullEntry, Mount, MountSource, Sandbox, Snapshot, State, Volume, VolumeObstacle, VolumeRecord,
};
use aenv_store::manifest::{BlobRef, Disk};
use jiff::Timestamp;
use uuid::Uuid;

use crate::{databases::Empty, fixture};

on_both! {
    a_volume_has_one_writer_until_that_ends,
    the_latest_stored_contents_are_kept_until_the_store_has_newer,
    an_import_keeps_the_later_contents_in_either_order,
}

async fn create(catalog: &Catalog, team: &Team, name: &str) -> Option<Volume> {
    let record = VolumeRecord {
        id: aenv_api::id::short(),
        team: team.clone(),
        name: name.to_owned(),
        token: "token".to_owned(),
        mode: Default::default(),
        created_at: Timestamp::UNIX_EPOCH,
        saved_at: Timestamp::UNIX_EPOCH,
        saved_by: None,
    };
    catalog.create_volume(&record, &Snapshot { id: Uuid::new_v4(), ..fixture().0 }).await.unwrap();
    catalog.volume_with_id(&record.id).await.unwrap()
}

fn new_disk() -> Disk {
    Disk { size: 1 << 30, room: None, layers: vec![BlobRef { id: Uuid::new_v4() }], image_layers: 0 }
}

fn running(id: &str, volume: &Volume, read_only: bool) -> Sandbox {
    let (snapshot, entry) = fixture();
    let state = State::Running { machine: id.to_owned(), origin: snapshot.id };
    let mut sandbox = Sandbox { id: id.to_owned(), state, node: Some("local".to_owned()), ..entry.paused[0].clone() };
    sandbox.options.idempotency = None;
    let source = Some(MountSource { volume_id: volume.record.id.clone(), snapshot: volume.snapshot.id });
    sandbox.set_mounts(&[Mount { id: id.to_owned(), name: "data".to_owned(), paths: Vec::new(), read_only, source }]);
    sandbox
}

async fn put(catalog: &Catalog, sandbox: &Sandbox) -> bool {
    catalog.put_sandbox(sandbox, Some(&fixture().0)).await.is_ok()
}

async fn save(catalog: &Catalog, volume: &Volume, author: Author<'_>) -> Result<Uuid, VolumeObstacle> {
    catalog.save_volume(&volume.record.id, &new_disk(), author).await.unwrap().0
}

async fn store_all(catalog: &Catalog) {
    for unstored in catalog.unstored().await.unwrap() {
        catalog.mark_stored(unstored).await.unwrap();
    }
}

async fn a_volume_has_one_writer_until_that_ends(database: &Empty) {
    let catalog = database.open("local").await;
    let volume = create(&catalog, &Team::default(), "data").await.unwrap();
    let id = &volume.record.id;
    assert!(create(&catalog, &Team::default(), "data").await.is_none());
    let other_team = "other".parse().unwrap();
    catalog.put_team(&other_team, &Default::default()).await.unwrap();
    assert!(catalog.of(&other_team).volume(id).await.unwrap().is_none());
    assert!(create(&catalog, &other_team, "data").await.is_some());
    assert_eq!(catalog.of(&Team::default()).volumes(None, 10).await.unwrap().items.len(), 1);

    let rivals = ["one", "other"].map(|sandbox| running(sandbox, &volume, false));
    let won = tokio::join!(put(&catalog, &rivals[0]), put(&catalog, &rivals[1]));
    assert_ne!(won.0, won.1);
    let [winner, loser] = if won.0 { [&rivals[0], &rivals[1]] } else { [&rivals[1], &rivals[0]] };
    assert!(put(&catalog, &running("reader", &volume, true)).await);
    let used = catalog.volume_uses(Some(id)).await.unwrap().remove(id).unwrap();
    assert_eq!((used.writer.as_ref(), used.readers), (Some(&winner.id), 1));

    let by_winner = Author::Sandbox { id: &winner.id, mount_id: &winner.id };
    let by_outsider = Author::Outsider { base: volume.snapshot.id };
    assert_eq!(save(&catalog, &volume, by_outsider).await, Err(VolumeObstacle::MountedBy(winner.id.clone())));
    let saved = save(&catalog, &volume, by_winner).await.unwrap();
    let failed = winner.ended(Ending::Failed, String::new());
    assert!(put(&catalog, &failed).await);
    for author in [by_winner, by_outsider] {
        assert_eq!(save(&catalog, &volume, author).await, Err(VolumeObstacle::Overtaken));
    }

    // The loser saw earlier contents. The winner may go on only until another has written.
    assert!(!put(&catalog, loser).await);
    assert!(put(&catalog, winner).await && put(&catalog, &failed).await);
    save(&catalog, &volume, Author::Outsider { base: saved }).await.unwrap();
    assert!(!put(&catalog, winner).await);

    assert_eq!(catalog.delete_volume(id).await.unwrap().0, Err(VolumeObstacle::MountedBy("reader".to_owned())));
    database.execute("UPDATE sandboxes SET state = 'ended'").await;
    assert_eq!(catalog.delete_volume(id).await.unwrap().0, Ok(()));
}

async fn the_latest_stored_contents_are_kept_until_the_store_has_newer(database: &Empty) {
    let catalog = database.open("local").await;
    let exists = async |snapshot| catalog.snapshot(snapshot).await.unwrap().is_some();
    let volume = create(&catalog, &Team::default(), "data").await.unwrap();
    let id = &volume.record.id;
    let save_on = async |base| save(&catalog, &volume, Author::Outsider { base }).await.unwrap();
    store_all(&catalog).await;
    let stored = volume.snapshot.id;
    let first = save_on(stored).await;
    let second = save_on(first).await;
    let last = save_on(second).await;
    assert_eq!([exists(stored).await, exists(first).await, exists(second).await], [true, true, false]);

    // The uploads lag behind the saves, and the fallback still moves on.
    let lagging = catalog.unstored().await.unwrap().into_iter().find(|unstored| unstored.snapshot == first);
    catalog.mark_stored(lagging.unwrap()).await.unwrap();
    assert!(!exists(stored).await);
    assert_eq!(catalog.revert_volume(id).await.unwrap().0, Ok(()));
    assert_eq!(catalog.volume_with_id(id).await.unwrap().unwrap().snapshot.id, first);

    let third = save_on(first).await;
    store_all(&catalog).await;
    assert_eq!(catalog.revert_volume(id).await.unwrap().0, Err(VolumeObstacle::NoFallback));
    assert_eq!([exists(first).await, exists(last).await, exists(third).await], [false, false, true]);
    let fourth = save_on(third).await;
    assert_eq!(catalog.delete_volume(id).await.unwrap().0, Ok(()));
    assert!(!exists(third).await && !exists(fourth).await);
}

async fn an_import_keeps_the_later_contents_in_either_order(database: &Empty) {
    let source = Empty::sqlite().await;
    let (old, new) = (source.open("local").await, database.open("local").await);
    for (name, order) in [("forwards", [0, 1]), ("backwards", [1, 0])] {
        let earlier = create(&old, &Team::default(), name).await.unwrap();
        store_all(&old).await;
        save(&old, &earlier, Author::Outsider { base: earlier.snapshot.id }).await.unwrap();
        let later = old.volume_with_id(&earlier.record.id).await.unwrap().unwrap();
        for snapshot in order.map(|index| [&earlier.snapshot, &later.snapshot][index]) {
            let root = serde_json::to_value(old.full_entry(snapshot).await.unwrap()).unwrap();
            assert!(new.import_full(snapshot, &serde_json::from_value::<FullEntry>(root).unwrap()).await.unwrap());
        }
        let imported = new.volume_with_id(&later.record.id).await.unwrap().unwrap();
        assert!(imported.record == later.record && imported.snapshot == later.snapshot);
        assert!(new.snapshot(earlier.snapshot.id).await.unwrap().is_none());
    }
}
