//! A template or snapshot of the server's, as its catalog has it.

use std::collections::BTreeMap;

use aenv_catalog::{Catalog, Database, Reference};
use aenv_node::Home;
use aenv_store::{Location, Manifest};
use anyhow::{Context, Result, bail};
use uuid::Uuid;

use super::testbed::Testbed;

pub struct SavedSnapshot {
    pub manifest: Manifest,
    locations: BTreeMap<Uuid, Location>,
}

impl SavedSnapshot {
    pub async fn find(bed: &Testbed, name: &str) -> Result<Self> {
        bed.settle().await?;
        let catalog = Catalog::open(&Database::Sqlite(Home::catalog_file(bed.home()))).await?;
        let manifest = catalog.build(Reference::parse(name)).await?.context("the template is gone")?.snapshot.manifest;
        let locations = catalog.locations(&manifest.blobs().collect::<Vec<_>>()).await?;
        catalog.close().await;
        Ok(Self { manifest, locations })
    }

    /// A client of the block server that can read the snapshot's blobs.
    pub async fn reader(&self, bed: &Testbed) -> Result<aenv_block::Client> {
        let block = bed.block_server().await?;
        block.locate(self.locations.iter().map(|(blob, location)| (*blob, location.clone(), None)).collect()).await?;
        Ok(block)
    }

    /// The size of one of its blobs in the store, where it is compressed.
    pub fn stored_bytes(&self, blob: Uuid) -> Result<u64> {
        match self.locations.get(&blob) {
            Some(Location::Stored { size, .. }) => Ok(*size),
            _ => bail!("the store does not have the blob {blob}"),
        }
    }
}
