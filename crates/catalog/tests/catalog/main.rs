//! The catalog on a real SQLite file and a real PostgreSQL server.
#![cfg(test)]

mod cluster;
mod contention;
mod databases;
mod either;
mod failover;
mod full_disk;
mod groups;
mod images;
mod managed;
mod rollout;
mod servers;

use aenv_catalog::{Entry, Snapshot};
use aenv_store::Manifest;
use uuid::Uuid;

/// A root's entry as the first release wrote it.
fn fixture() -> (Snapshot, Entry) {
    let entry: Entry = serde_json::from_str(include_str!("../entry-1.json")).expect("the entry opens");
    let manifest = Manifest::parse(&entry.manifest).expect("its manifest opens");
    (Snapshot { id: Uuid::from_u128(0xa), manifest }, entry)
}
