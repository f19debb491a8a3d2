//! Firecracker and QEMU behind one interface.
