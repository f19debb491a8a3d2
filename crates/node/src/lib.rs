//! The lifecycle of sandboxes on one host.
