//! Blobs and the snapshot manifests that refer to them.
