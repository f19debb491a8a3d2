//! A network namespace per sandbox, with outbound NAT and DNS.
