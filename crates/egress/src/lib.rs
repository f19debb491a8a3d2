//! The process that adds headers to guests' HTTPS requests, and tunnels their connections through SOCKS5.
