//! Copying a stack of layers into one file.

use std::{collections::BTreeMap, io, os::unix::fs::FileExt, path::Path, sync::Arc};

use aenv_overlaybd::{LayerWriter, Stack};
use anyhow::{Context, Result, anyhow};
use uuid::Uuid;

use crate::blobs::Blobs;

pub fn merge(blobs: &Arc<Blobs>, layers: &[Uuid], size: u64, into: Uuid) -> Result<()> {
    // A repeated request finds the work done.
    if !blobs.local.path(into).exists() {
        let layers = blobs.resolve(layers, &BTreeMap::new())?.open()?;
        blobs.headroom.claim(Stack::new(layers.clone())?.data_ranges().map(|range| range.end - range.start).sum())?;
        let write = |file| aenv_overlaybd::merge(&layers, LayerWriter::create(file, into, size)?)?.sync_data();
        at_low_priority(|| blobs.local.create(into, write))?;
    }
    Ok(blobs.local.sync_names()?)
}

pub fn flatten(blobs: &Arc<Blobs>, layers: &[Uuid], size: u64, out: &Path) -> Result<()> {
    const PIECE: u64 = 1 << 20;
    let stack = Stack::new(blobs.resolve(layers, &BTreeMap::new())?.open()?)?;
    let file = std::fs::File::create(out).with_context(|| format!("cannot create {}", out.display()))?;
    let write = || {
        file.set_len(size)?;
        let mut buffer = vec![0; PIECE as usize];
        for range in stack.data_ranges().map(|range| range.start..range.end.min(size)) {
            for offset in range.clone().step_by(PIECE as usize) {
                let piece = &mut buffer[..(range.end - offset).min(PIECE) as usize];
                stack.read_at(piece, offset)?;
                file.write_all_at(piece, offset)?;
            }
        }
        io::Result::Ok(())
    };
    Ok(write().inspect_err(|_| drop(std::fs::remove_file(out)))?)
}

/// On a thread of its own, since niceness belongs to a thread and cannot always be taken back. The kernel derives the
/// priority of its I/O from it too.
fn at_low_priority(work: impl FnOnce() -> io::Result<()> + Send) -> Result<()> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("merge".into()).spawn_scoped(scope, || {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
            work()
        })?;
        Ok(thread.join().map_err(|_| anyhow!("the merge panicked"))??)
    })
}
