//! Rebuilding the catalog from the roots in the store.

use std::time::Duration;

use aenv_api::storage::Imported;
use aenv_catalog::{Catalog, Snapshot};
use aenv_store::{Manifest, Root, Store};
use futures::StreamExt;

use super::{
    locator::Blobs,
    pinned::Pinned,
    publisher::{Body, ROOTS},
};
use crate::error::{Context, Error, Result};

/// Adds what the store holds to the catalog. No blob is read, and a root that cannot be used stops no other.
pub async fn import(catalog: &Catalog, store: &Store, blobs: &Blobs) -> Result<Imported> {
    store.check().await?;
    let mut roots = store.list_roots(ROOTS);
    let mut imported = Imported::default();
    while let Some(root) = roots.next().await {
        let result = match root {
            Ok((name, root)) => import_root(catalog, blobs, &name, root, &mut imported).await.context(name),
            Err(error) => Err(error.into()),
        };
        if let Err(error) = result {
            imported.errors.push(error.message);
        }
    }
    blobs.note_catalog_change();
    Ok(imported)
}

async fn import_root(catalog: &Catalog, blobs: &Blobs, name: &str, root: Root, imported: &mut Imported) -> Result<()> {
    let id = name.rsplit('/').next().and_then(|id| id.parse().ok());
    let id = id.ok_or_else(|| Error::damaged("its name is not a snapshot's ID"))?;
    let Body::Entry(full) = Body::of(root)? else {
        // The publisher removes what is left of a deleted snapshot, once it hears of it.
        return Ok(catalog.mark_unstored(id).await?);
    };
    let entry = &full.entry;
    let manifest = Manifest::parse(&entry.manifest).map_err(anyhow::Error::from)?;
    let snapshot = pin_when_possible(blobs, Snapshot { id, manifest }).await;
    if catalog.import_full(&snapshot, &full).await? {
        imported.paused_sandboxes += entry.paused.len() as u64;
        match &entry.build {
            Some(build) if build.sandbox_id.is_some() => imported.snapshots += 1,
            Some(build) if build.template.is_some() => imported.templates += 1,
            _ => {}
        }
    }
    Ok(())
}

/// An earlier root that nothing needs may share a blob with this one. While the collector forgets that blob it cannot be
/// pinned, but it is still in the store, and this root says where.
async fn pin_when_possible(blobs: &Blobs, snapshot: Snapshot) -> Pinned {
    loop {
        if let Ok(pinned) = Pinned::new(blobs.pins(), snapshot.clone()) {
            return pinned;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
