//! The layers of a running guest's disk or memory, and the merging that keeps them few.
//!
//! Merging changes no snapshot. It makes a new layer, which the chain's later snapshots use in place of several.

use std::{ops::Range, sync::Arc};

use aenv_store::{Pin, Pins, manifest::BlobRef};
use tokio::sync::{Semaphore, oneshot};
use uuid::Uuid;

use super::pinned::reference;
use crate::{
    background::Background,
    error::Result,
    interrupt::{Interrupt, Wait},
};

const MERGES_AT_ONCE: usize = 4;
/// The fewest layers worth merging.
const MERGE_FROM: usize = 8;
/// The number of a chain's own layers at which a snapshot waits for a merge.
const DEPTH_LIMIT: usize = 32;

/// Has the block server merge layers, in the background and a few at a time.
pub struct Merger {
    block: Arc<aenv_block::Client>,
    pins: Pins,
    background: Background,
    turns: Arc<Semaphore>,
}

impl Merger {
    pub fn new(block: Arc<aenv_block::Client>, pins: Pins, background: Background) -> Self {
        Self { block, pins, background, turns: Arc::new(Semaphore::new(MERGES_AT_ONCE)) }
    }

    /// A merge whose receiver is dropped before its turn comes is skipped.
    fn start(&self, layers: Vec<Pin>, size: u64) -> oneshot::Receiver<Result<Pin>> {
        let (sender, receiver) = oneshot::channel();
        let block = self.block.clone();
        let turns = self.turns.clone();
        let merged = self.pins.reserve();
        self.background.spawn_until_closing(async move {
            let _turn = turns.acquire().await;
            if !sender.is_closed() {
                let result = block.merge(layers.iter().map(Pin::id).collect(), size, merged.id()).await;
                let _ = sender.send(result.map(|()| merged).map_err(Into::into));
            }
        });
        receiver
    }
}

pub struct Chain {
    layers: Vec<Pin>,
    /// How many of the bottom layers are shared widely, and so are left as they are.
    floor: usize,
    size: u64,
    merge: Option<(Range<usize>, oneshot::Receiver<Result<Pin>>)>,
}

impl Chain {
    pub fn new(layers: Vec<Pin>, floor: usize, size: u64) -> Self {
        Self { layers, floor, size, merge: None }
    }

    pub fn push(&mut self, layer: Pin) {
        self.layers.push(layer);
    }

    pub fn ids(&self) -> Vec<Uuid> {
        self.layers.iter().map(Pin::id).collect()
    }

    pub fn references(&self) -> Vec<BlobRef> {
        self.layers.iter().map(reference).collect()
    }

    /// Starts a merge in the background, if one is due and none is under way.
    pub fn tidy(&mut self, merger: &Merger) {
        let own = self.layers.get(self.floor..).unwrap_or_default();
        if self.merge.is_some() || own.len() < MERGE_FROM {
            return;
        }
        let size = |layer: &Pin| layer.size().unwrap_or_default();
        let Some(count) = top_layers_to_merge(&own.iter().map(size).collect::<Vec<_>>()) else { return };
        let range = self.layers.len() - count..self.layers.len();
        let merged = merger.start(self.layers[range.clone()].to_vec(), self.size);
        self.merge = Some((range, merged));
    }

    /// The same contents in fewer layers, if a merge has finished. Waits for one if the chain is at its limit.
    pub async fn shortened(&mut self, merger: &Merger, interrupt: &Interrupt) -> Result<Option<Self>> {
        let must_wait = self.layers.len() >= self.floor + DEPTH_LIMIT;
        if must_wait {
            self.tidy(merger);
        }
        let due = self.merge.take_if(|(_, merged)| must_wait || !merged.is_empty());
        let Some((range, merged)) = due else { return Ok(None) };
        match interrupt.wait(Wait::Transfer, merged).await? {
            Ok(Ok(merged)) => {
                let mut layers = self.layers.clone();
                layers.splice(range, [merged]);
                return Ok(Some(Self::new(layers, self.floor, self.size)));
            }
            Ok(Err(error)) => tracing::warn!("cannot merge layers: {error}"),
            // The node is closing.
            Err(_) => {}
        }
        Ok(None)
    }
}

/// A layer joins a merge only if those above it are at least half its size. So a byte is rewritten a logarithmic number
/// of times, and a large layer is left alone by small changes.
fn top_layers_to_merge(sizes: &[u64]) -> Option<usize> {
    const NEGLIGIBLE: u64 = 1 << 20;
    let mut count = 0;
    let mut total = 0;
    for size in sizes.iter().rev().map(|size| NEGLIGIBLE.max(*size)) {
        // At the limit, as many as it takes to get well below it.
        let needed = sizes.len() >= DEPTH_LIMIT && sizes.len() - count > DEPTH_LIMIT - MERGE_FROM;
        if count > 0 && size > 2 * total && !needed {
            break;
        }
        count += 1;
        total += size;
    }
    (count >= MERGE_FROM).then_some(count)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Returns the greatest depth, and the bytes that merges wrote.
    fn grow(changes: impl IntoIterator<Item = u64>, mut sizes: Vec<u64>) -> (usize, u64) {
        let (mut deepest, mut rewritten) = (0, 0);
        for change in changes {
            sizes.push(change);
            deepest = deepest.max(sizes.len());
            if let Some(count) = top_layers_to_merge(&sizes) {
                let merged = sizes.drain(sizes.len() - count..).sum();
                sizes.push(merged);
                rewritten += merged;
            }
        }
        (deepest, rewritten)
    }

    #[test]
    fn small_changes_leave_a_large_layer_alone() {
        let (deepest, rewritten) = grow([1 << 20; 500], vec![10 << 30]);
        assert!(deepest <= 16 && rewritten < 8 * (500 << 20), "{deepest} {rewritten}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn depth_is_bounded_and_rewriting_follows_the_changes(powers in prop::collection::vec(20_u32..36, 1..600)) {
            let changes = powers.iter().map(|power| 1 << power);
            let (deepest, rewritten) = grow(changes.clone(), Vec::new());
            prop_assert!(deepest <= DEPTH_LIMIT);
            prop_assert!(rewritten <= 16 * changes.sum::<u64>());
        }
    }
}
