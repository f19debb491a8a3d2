//! The overlaybd layer format.
//!
//! A layer file nests up to three formats: an optional tar wrapper, optional [`zfile`] compression, and an LSMT
//! layer, which maps ranges of a virtual disk to data. A [`Stack`] reads several [`Layer`]s as one disk, a [`Disk`]
//! puts a writable layer on top, and a [`LayerWriter`] makes a layer in one pass. Offsets and sizes are in bytes.

mod contents;
mod disk;
mod error;
mod extent;
mod index;
mod journal;
mod layer;
mod lsmt;
mod source;
mod stack;
mod writable;
mod writer;

pub mod page_cache;
pub mod wrapper;
pub mod zfile;

pub use contents::{contents, index_position};
pub use disk::Disk;
pub use error::Error;
pub use layer::{Layer, LayerInfo};
pub use source::{FileSource, ReadAt};
pub use stack::Stack;
pub use writer::{LayerWriter, merge};

/// The unit in which layers map data.
pub const SECTOR: u64 = 512;

/// The unit of guest memory, and of the host's page cache.
pub const PAGE: u64 = 4096;

/// The most index entries in one layer, which bounds its index to 384 MiB of memory. The C++ overlaybd reader
/// stops at a million.
pub const MAX_ENTRIES: u64 = 1 << 24;

/// The most layers in one stack. Other overlaybd readers stop at 255.
pub const MAX_LAYERS: usize = 4096;
