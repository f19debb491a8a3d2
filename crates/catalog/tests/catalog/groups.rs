//! Concurrent changes to SQLite, which share commits.

use aenv_api::key::Key;
use aenv_catalog::Catalog;
use futures::{FutureExt, future::join_all};

use crate::databases::Empty;

async fn put_key(catalog: &Catalog, number: usize) -> aenv_catalog::Result<()> {
    let key = Key { id: number.to_string(), name: String::new(), created_at: jiff::Timestamp::now() };
    catalog.put_key(&key, &number.to_string()).await?;
    assert!(stored(catalog).await.contains(&number), "{number} was answered before its commit");
    Ok(())
}

async fn stored(catalog: &Catalog) -> Vec<usize> {
    let mut numbers = Vec::from_iter(catalog.keys().await.unwrap().iter().map(|(key, _)| key.id.parse().unwrap()));
    numbers.sort_unstable();
    numbers
}

/// SQLite's log is a header and then frames. A frame that ends a transaction has a second word that is not zero.
fn commits(database: &Empty) -> usize {
    let log = std::fs::read(database.file().with_file_name("catalog-wal")).unwrap_or_default();
    log.get(32..).unwrap_or_default().chunks(24 + 4096).filter(|frame| frame[4..8] != [0; 4]).count()
}

#[tokio::test]
async fn changes_that_wait_together_share_a_commit() {
    let database = Empty::sqlite().await;
    let catalog = database.open("").await;
    let before = commits(&database);
    let outcomes = join_all((0..100).map(|number| put_key(&catalog, number))).await;
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    assert_eq!(commits(&database) - before, 2);
}

#[tokio::test]
async fn a_change_that_fails_leaves_nothing_and_fails_no_other() {
    let database = Empty::sqlite().await;
    let catalog = database.open("").await;
    // The first keeps the row in the transaction, the second ends the transaction, and the third fails only its commit.
    let traps = "
        CREATE TRIGGER fails AFTER INSERT ON api_keys WHEN new.id = '3' BEGIN SELECT RAISE(FAIL, 'three'); END;
        CREATE TRIGGER ends AFTER INSERT ON api_keys WHEN new.id = '13' BEGIN SELECT RAISE(ROLLBACK, 'thirteen'); END;
        CREATE TABLE orphans (parent TEXT REFERENCES api_keys (id) DEFERRABLE INITIALLY DEFERRED);
        CREATE TRIGGER late AFTER INSERT ON api_keys WHEN new.id = '23' BEGIN INSERT INTO orphans VALUES ('none'); END;";
    database.execute(traps).await;
    for (first, reason) in [(0, "three"), (20, "FOREIGN KEY"), (10, "thirteen")] {
        let mut outcomes = join_all((first..first + 10).map(|number| put_key(&catalog, number))).await;
        let error = outcomes.remove(3).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    }
    assert_eq!(stored(&catalog).await, Vec::from_iter((0..30).filter(|number| number % 10 != 3)));
}

#[tokio::test]
async fn a_caller_that_leaves_at_any_point_fails_no_other() {
    let database = Empty::sqlite().await;
    let catalog = database.open("").await;
    for wakings in 0..8 {
        let mut leaving = put_key(&catalog, 100 + wakings).boxed();
        let mut polls = 0;
        let leaves = std::future::poll_fn(move |context| {
            polls += 1;
            if polls > wakings { std::task::Poll::Ready(()) } else { leaving.poll_unpin(context).map(drop) }
        });
        let start = |number| {
            let catalog = catalog.clone();
            tokio::spawn(async move { put_key(&catalog, number).await })
        };
        let before = start(2 * wakings);
        tokio::task::yield_now().await;
        let after = start(2 * wakings + 1);
        leaves.await;
        before.await.unwrap().unwrap();
        after.await.unwrap().unwrap();
    }
}
