//! Firecracker and QEMU behind one interface.

mod engine;

pub use engine::Engine;
