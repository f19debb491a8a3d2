//! The HTTP API and the proxy to sandboxes.
