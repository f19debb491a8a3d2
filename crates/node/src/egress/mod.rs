//! The proxy that adds headers to sandboxes' requests, and tunnels their connections.
