//! Ranges of IPv4 addresses.

use std::fmt;
use std::net::Ipv4Addr;

/// Everything that is not the public internet: private, shared, link-local, loopback, reserved and multicast.
pub const CLOSED: [Range; 10] = [
    Range::new([0, 0, 0, 0], 8),
    Range::new([10, 0, 0, 0], 8),
    Range::new([100, 64, 0, 0], 10),
    Range::new([127, 0, 0, 0], 8),
    Range::new([169, 254, 0, 0], 16),
    Range::new([172, 16, 0, 0], 12),
    Range::new([192, 0, 0, 0], 24),
    Range::new([192, 168, 0, 0], 16),
    Range::new([198, 18, 0, 0], 15),
    Range::new([224, 0, 0, 0], 3),
];

/// The addresses that share their first `length` bits with `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: Ipv4Addr,
    pub length: u8,
}

impl Range {
    pub const fn new(start: [u8; 4], length: u8) -> Self {
        Self { start: Ipv4Addr::from_octets(start), length }
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        (self.start.to_bits() ^ address.to_bits()).leading_zeros() >= self.length.into()
    }

    pub fn covers(self, other: Range) -> bool {
        self.length <= other.length && self.contains(other.start)
    }

    pub fn overlaps(self, other: Range) -> bool {
        self.covers(other) || other.covers(self)
    }

    pub fn address(self, offset: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.start.to_bits() + offset)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.start, self.length)
    }
}
