//! How each engine's changed memory becomes a layer. [`MemorySaver`] is all that the rest of the node sees of that.

mod choice;
mod dirty_log;
mod page_scan;
mod saver;

pub use self::{
    choice::MemorySavers,
    saver::{MemoryLayers, MemorySaver, Then},
};
