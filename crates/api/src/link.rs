//! The link between a guest and its host. These values are frozen into snapshots, so they never change.

use std::net::Ipv4Addr;

/// Every guest has this address; its network namespace keeps it apart from the others.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 68, 2);
/// The host's end of the link: the guest's default route and resolver.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 68, 1);
pub const PREFIX_LENGTH: u8 = 30;
pub const GUEST_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 0, 2];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 0, 1];
/// The tap device in the sandbox's namespace.
pub const TAP_NAME: &str = "tap0";
/// Where the agent listens.
pub const AGENT_PORT: u16 = 49983;
