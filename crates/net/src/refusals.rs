//! What one sandbox has been refused, for its record.
//!
//! The kernel notes refused connections in sets of the sandbox's namespace, which costs the server nothing and goes on
//! while none runs. Refused lookups and the egress proxy's failures are noted here.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};

use aenv_api::activity::{MOST_INCIDENTS, Refusal};
use jiff::Timestamp;

use crate::nftables::Attempt;

/// The name of the set, in each table that has one.
pub const SET: &str = "refused";
/// More than a record keeps, so that it can tell when it has lost some.
pub const MOST_NOTED: usize = 2 * MOST_INCIDENTS;
const MOST_NAMES: usize = 64;
const LONGEST_CAUSE: usize = 500;

#[derive(Debug, Default)]
pub struct Refusals {
    noted: Vec<Refusal>,
    /// The latest answers of the resolver, the newest last.
    names: VecDeque<(Ipv4Addr, String)>,
}

impl Refusals {
    pub fn all(&self) -> Vec<Refusal> {
        self.noted.clone()
    }

    pub fn note_lookup(&mut self, name: &str) {
        self.add(Refusal::new(Timestamp::now(), "dns".to_owned(), name.to_owned(), true));
    }

    pub fn note_answer(&mut self, name: &str, addresses: &[Ipv4Addr]) {
        self.names.retain(|(address, _)| !addresses.contains(address));
        self.names.extend(addresses.iter().map(|address| (*address, name.to_owned())));
        self.names.drain(..self.names.len().saturating_sub(MOST_NAMES));
    }

    pub fn note_connection(&mut self, Attempt { address, protocol, port, age }: Attempt, by_policy: bool) {
        let (protocol, destination) = match i32::from(protocol) {
            libc::IPPROTO_TCP => ("tcp".to_owned(), format!("{address}:{port}")),
            libc::IPPROTO_UDP => ("udp".to_owned(), format!("{address}:{port}")),
            libc::IPPROTO_ICMP => ("icmp".to_owned(), address.to_string()),
            other => (other.to_string(), address.to_string()),
        };
        let mut refusal = Refusal::new(Timestamp::now() - age, protocol, destination, by_policy);
        refusal.name = self.name_of(address);
        self.add(refusal);
    }

    /// Without a destination, it was the proxy itself that failed.
    pub fn note_proxy_failure(&mut self, destination: Option<SocketAddrV4>, cause: &str) {
        let shown = destination.map_or_else(|| "the egress proxy".to_owned(), |address| address.to_string());
        let mut refusal = Refusal::new(Timestamp::now(), "tcp".to_owned(), shown, false);
        refusal.name = destination.and_then(|address| self.name_of(*address.ip()));
        refusal.cause = Some(cause.chars().filter(|letter| !letter.is_control()).take(LONGEST_CAUSE).collect());
        self.add(refusal);
    }

    fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        self.names.iter().find(|(known, _)| *known == address).map(|(_, name)| name.clone())
    }

    fn add(&mut self, refusal: Refusal) {
        if self.noted.len() < MOST_NOTED && !self.noted.iter().any(|known| known.is_like(&refusal)) {
            self.noted.push(refusal);
        }
    }
}
