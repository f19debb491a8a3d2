//! The catalog on a real SQLite file and a real PostgreSQL server.
#![cfg(test)]

/// Runs each of a module's functions as a test on SQLite, and as another on PostgreSQL.
macro_rules! on_both {
    ($($test:ident,)*) => {
        on_both!(sqlite: $($test)*);
        on_both!(postgres: $($test)*);
    };
    ($database:ident: $($test:ident)*) => {
        mod $database {$(
            #[tokio::test]
            async fn $test() {
                super::$test(&super::Empty::$database().await).await;
            }
        )*}
    };
}

mod checkpoints;
mod cluster;
mod contention;
mod databases;
mod datasets;
mod either;
mod failover;
mod full_disk;
mod groups;
mod hints;
mod images;
mod managed;
mod rollout;
mod servers;
mod teams;
mod volumes;

use aenv_catalog::{Entry, Snapshot};
use aenv_store::Manifest;
use uuid::Uuid;

/// A root's entry as the first release wrote it.
fn fixture() -> (Snapshot, Entry) {
    let entry: Entry = serde_json::from_str(include_str!("../entry-1.json")).expect("the entry opens");
    let manifest = Manifest::parse(&entry.manifest).expect("its manifest opens");
    (Snapshot { id: Uuid::from_u128(0xa), manifest }, entry)
}
