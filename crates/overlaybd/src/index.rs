//! The merged index of a stack.

use std::sync::Arc;

use crate::Layer;
use crate::extent::Extent;

/// Keys in a node of the search tree: one cache line.
const FANOUT: usize = 8;

#[repr(align(64))]
struct Node([u64; FANOUT]);

/// Sorted, disjoint extents under a static search tree. A binary search of a million extents misses the cache at
/// most of its twenty steps; this touches one line for every three of them.
pub(crate) struct Index {
    extents: Vec<Extent>,
    /// Root first. A key is the end of the last extent under it.
    levels: Vec<Vec<Node>>,
}

impl Index {
    pub fn new(mut extents: Vec<Extent>) -> Self {
        extents.shrink_to_fit();
        let mut levels = Vec::new();
        let mut keys: Vec<u64> = extents.iter().map(Extent::end).collect();
        // Keeps every search inside the tree.
        keys.push(u64::MAX);
        while keys.len() > 1 {
            let node = |keys: &[u64]| Node(std::array::from_fn(|slot| keys.get(slot).copied().unwrap_or(u64::MAX)));
            let level: Vec<Node> = keys.chunks(FANOUT).map(node).collect();
            keys = level.iter().map(|node| node.0[FANOUT - 1]).collect();
            levels.insert(0, level);
        }
        Self { extents, levels }
    }

    /// The extents that end after `offset`.
    pub fn after(&self, offset: u64) -> &[Extent] {
        let offset = offset.min(u64::MAX - 1);
        let first = self
            .levels
            .iter()
            .fold(0, |node: usize, level| node * FANOUT + level[node].0.iter().filter(|&&end| end <= offset).count());
        &self.extents[first..]
    }
}

/// The extents that show when `layers` are stacked, with the layers numbered from `first`. Halving keeps the cost
/// at the number of extents times the logarithm of the number of layers.
pub(crate) fn visible(layers: &[Arc<Layer>], first: u16) -> Vec<Extent> {
    match layers {
        [] => Vec::new(),
        [layer] => layer.extents().iter().map(|extent| Extent { layer: first, ..*extent }).collect(),
        _ => {
            let (lower, upper) = layers.split_at(layers.len() / 2);
            overlay(visible(lower, first), visible(upper, first + lower.len() as u16))
        }
    }
}

fn overlay(lower: Vec<Extent>, upper: Vec<Extent>) -> Vec<Extent> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut lower = lower.into_iter().peekable();
    let mut covered = 0;
    for top in upper {
        while let Some(below) = lower.next_if(|below| below.end() <= top.start) {
            merged.extend(below.clip(covered..top.start));
        }
        merged.extend(lower.peek().and_then(|below| below.clip(covered..top.start)));
        merged.push(top);
        covered = top.end();
    }
    merged.extend(lower.filter_map(|below| below.clip(covered..u64::MAX)));
    merged
}
