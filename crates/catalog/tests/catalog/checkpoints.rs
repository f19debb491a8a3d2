//! Checkpoints, on both databases.

use aenv_catalog::{Catalog, FullEntry, Sandbox, Sealing, Snapshot, State};
use uuid::Uuid;

use crate::{databases::Empty, fixture};

on_both! {
    a_checkpoint_is_seen_only_when_whole_and_keeps_its_snapshots,
    a_checkpoint_comes_back_from_the_store_with_its_last_member,
}

/// Begins a checkpoint, and adds two paused sandboxes to it. Returns its ID and their snapshots.
async fn begin(catalog: &Catalog, name: &str) -> (String, Vec<Snapshot>) {
    let (snapshot, entry) = fixture();
    let id = catalog.begin_checkpoint(name, &[("run".to_owned(), "7".to_owned())].into(), None).await.unwrap();
    let mut snapshots = Vec::new();
    for sandbox_id in ["one", "other"] {
        let snapshot = Snapshot { id: Uuid::new_v4(), ..snapshot.clone() };
        let state = State::Paused { snapshot: snapshot.id };
        let sandbox = Sandbox { id: sandbox_id.to_owned(), state, ..entry.paused[0].clone() };
        assert!(catalog.add_to_checkpoint(&id, &snapshot, &sandbox).await.unwrap().is_some());
        assert!(catalog.add_to_checkpoint(&id, &snapshot, &sandbox).await.unwrap().is_none());
        snapshots.push(snapshot);
    }
    (id, snapshots)
}

async fn a_checkpoint_is_seen_only_when_whole_and_keeps_its_snapshots(database: &Empty) {
    let catalog = database.open("local").await;
    let ((id, snapshots), (rival, _)) = (begin(&catalog, "a").await, begin(&catalog, "a").await);
    assert_eq!(catalog.seal_checkpoint(&id, 3).await.unwrap(), Sealing::Incomplete);
    assert!(catalog.checkpoints(None, 9).await.unwrap().items.is_empty());
    for _ in 0..2 {
        assert_eq!(catalog.seal_checkpoint(&id, 2).await.unwrap(), Sealing::Sealed);
    }
    assert_eq!(catalog.seal_checkpoint(&rival, 2).await.unwrap(), Sealing::NameTaken);
    assert_eq!(catalog.checkpoints(None, 9).await.unwrap().items, [catalog.checkpoint("a").await.unwrap().unwrap()]);
    assert!(!catalog.is_checkpoint_stored(&id).await.unwrap());

    assert_eq!(catalog.lost_holder_of_checkpoint(&id).await.unwrap(), None);
    database.execute("INSERT INTO nodes VALUES ('n', 'gone', 0, 0, 0, 0, ''); UPDATE unstored SET node = 'n'").await;
    assert_eq!(catalog.lost_holder_of_checkpoint(&id).await.unwrap().as_deref(), Some("n"));

    database.execute("UPDATE checkpoints SET expires_at = 1 WHERE expires_at IS NOT NULL").await;
    assert_eq!(catalog.abandoned_checkpoints().await.unwrap(), std::slice::from_ref(&rival));
    assert_eq!(catalog.delete_checkpoint(&rival).await.unwrap().builds.len(), 2);

    // A member that has been revived keeps its snapshot beyond the checkpoint.
    catalog.revive(&catalog.checkpoint_members(&id).await.unwrap()[0]).await.unwrap();
    assert_eq!(catalog.claim("one").await.unwrap().unwrap().state.snapshot(), Some(snapshots[0].id));
    let _ = catalog.delete_checkpoint(&id).await.unwrap();
    assert!(catalog.checkpoint("a").await.unwrap().is_none());
    assert!(catalog.snapshot(snapshots[0].id).await.unwrap().is_some());
    assert!(catalog.snapshot(snapshots[1].id).await.unwrap().is_none());
}

async fn a_checkpoint_comes_back_from_the_store_with_its_last_member(database: &Empty) {
    let source = Empty::sqlite().await;
    let (old, new) = (source.open("local").await, database.open("local").await);
    let (id, snapshots) = begin(&old, "a").await;
    old.seal_checkpoint(&id, 2).await.unwrap();
    for snapshot in &snapshots {
        assert!(new.checkpoint("a").await.unwrap().is_none());
        let root = serde_json::to_value(old.full_entry(snapshot).await.unwrap()).unwrap();
        assert!(new.import_full(snapshot, &serde_json::from_value::<FullEntry>(root).unwrap()).await.unwrap());
    }
    assert_eq!(new.checkpoint("a").await.unwrap(), old.checkpoint("a").await.unwrap());
    assert!(new.is_checkpoint_stored(&id).await.unwrap());
    let tokens = async |catalog: &Catalog| {
        let members = catalog.checkpoint_members(&id).await.unwrap().into_iter();
        Vec::from_iter(members.map(|member| (member.snapshot, member.sandbox.access_token, member.saved_at)))
    };
    assert_eq!(tokens(&new).await, tokens(&old).await);
}
