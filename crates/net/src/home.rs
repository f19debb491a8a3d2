//! A home's share of the host: a table, a prefix for link names and a range of addresses, all given by one number.

use std::net::{IpAddr, Ipv4Addr};

use crate::range::Range;
use crate::route::Route;

/// Every home's table and links have names that start with this.
pub const NAME: &str = "aenv";
/// Slots in a home. Each has two addresses, one for either end of its veth.
pub const SLOTS: u32 = 4096;
const RANGE_LENGTH: u8 = 19;
const HOMES_PER_AREA: u32 = 8;
/// Little-used corners of four different closed ranges, since a host's routes may cover any one range entirely.
pub const AREAS: [Range; 4] = [
    Range::new([10, 174, 0, 0], 16),
    Range::new([172, 29, 0, 0], 16),
    Range::new([198, 19, 0, 0], 16),
    Range::new([100, 110, 0, 0], 16),
];

/// One of the shares that a host has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home(u32);

impl Home {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..AREAS.len() as u32 * HOMES_PER_AREA).map(Self)
    }

    pub fn table(self) -> String {
        format!("{NAME}{}", self.0)
    }

    pub fn link_prefix(self) -> String {
        format!("{NAME}{}s", self.0)
    }

    pub fn link(self, index: u32) -> String {
        format!("{}{index}", self.link_prefix())
    }

    pub fn index_of_link(self, name: &str) -> Option<u32> {
        name.strip_prefix(&self.link_prefix())?.parse().ok()
    }

    pub fn range(self) -> Range {
        let start = AREAS[(self.0 / HOMES_PER_AREA) as usize].address(self.0 % HOMES_PER_AREA * 2 * SLOTS);
        Range { start, length: RANGE_LENGTH }
    }

    pub fn host_address(self, index: u32) -> Ipv4Addr {
        self.range().address(2 * index)
    }

    /// What the host sees as the source of this slot's traffic.
    pub fn slot_address(self, index: u32) -> Ipv4Addr {
        self.range().address(2 * index + 1)
    }

    pub fn index_of_address(self, address: Ipv4Addr) -> Option<u32> {
        self.range().contains(address).then(|| (address.to_bits() - self.range().start.to_bits()) / 2)
    }

    /// Who has claimed this share, if anyone.
    pub fn owner(self, routes: &[Route]) -> Option<u32> {
        routes.iter().filter(|route| route.destination == self.range()).find_map(|route| route.claimed_by)
    }

    pub fn is_free(self, routes: &[Route], resolvers: &[IpAddr]) -> bool {
        // Anything wider than a /8 is a default route, or one of the pieces that VPNs cut it into.
        let routed = |route: &Route| route.destination.length >= 8 && route.destination.overlaps(self.range());
        let inside = |resolver: &IpAddr| matches!(resolver, IpAddr::V4(address) if self.range().contains(*address));
        !routes.iter().any(routed) && !resolvers.iter().any(inside)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::range::CLOSED;

    #[test]
    fn shares_are_disjoint_closed_to_guests_and_nameable() {
        for home in Home::all() {
            let last = SLOTS - 1;
            assert!(CLOSED.iter().any(|closed| closed.covers(home.range())));
            assert!(home.link(last).len() < libc::IFNAMSIZ);
            for other in Home::all() {
                let expected = (other == home).then_some(last);
                assert_eq!(other.index_of_link(&home.link(last)), expected);
                assert_eq!(other.index_of_address(home.slot_address(last)), expected);
            }
        }
    }
}
