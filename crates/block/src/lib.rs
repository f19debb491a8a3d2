//! The block server, which serves disks and memory images through FUSE.
