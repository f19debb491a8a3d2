//! OCI images, and their conversion to ext4.
