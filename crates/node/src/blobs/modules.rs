//! The guest's modules drive as a layer, which snapshots can keep after `aenv setup` has replaced the file.

use std::{io::Read, path::Path};

use aenv_catalog::Catalog;
use aenv_overlaybd::LayerWriter;
use aenv_store::{Pin, Pins};
use anyhow::{Context, Result};
use uuid::Uuid;

/// The size of every modules drive, so that a machine can be made before it is known which one it gets.
pub const MODULES_SIZE: u64 = 1 << 30;
const PIECE: u64 = 1 << 20;

/// Returns the layer that shows the file `image`. It is made only if that file has changed, and only at start-up, so
/// this may block.
pub async fn import_modules(catalog: &Catalog, pins: &Pins, image: &Path) -> Result<Pin> {
    let mut file = fs_err::File::open(image).context("the guest's modules are missing; run `aenv setup`")?;
    let metadata = file.metadata()?;
    let modified = jiff::Timestamp::try_from(metadata.modified()?)?;
    let input = format!("modules {} {modified} on {}", metadata.len(), catalog.node());
    let known = catalog.conversion(&input).await?.and_then(|blob| pins.pin(blob).ok());
    if let Some(pin) = known.filter(|pin| pin.size().is_some()) {
        return Ok(pin);
    }
    let pin = pins.reserve();
    pins.blobs().create(pin.id(), |layer| {
        // Without an ID inside, every server makes the same bytes, which the store keeps once.
        let mut writer = LayerWriter::create(layer, Uuid::nil(), MODULES_SIZE)?;
        let mut buffer = vec![0; PIECE as usize];
        for offset in (0..metadata.len()).step_by(buffer.len()) {
            let piece = &mut buffer[..(metadata.len() - offset).min(PIECE) as usize];
            file.read_exact(piece)?;
            writer.write_sparse(offset, piece)?;
        }
        writer.finish()
    })?;
    pins.blobs().sync(pin.id())?;
    pins.blobs().sync_names()?;
    catalog.put_conversion(&input, pin.id()).await?;
    Ok(pin)
}
