//! Clears the host's connection tracking, so that replies meant for one sandbox never reach the next at its address.

use std::collections::HashSet;
use std::io;
use std::net::Ipv4Addr;

use parking_lot::Mutex;

use crate::netlink::{Body, Message, Netlink, attribute, field};

const HEADER: [u8; 4] = [libc::AF_INET as u8, 0, 0, 0];
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const FILTER_BY_SOURCE: u32 = 1;

/// Up to this many addresses, a filtered walk for each is likely to cost less than reading the whole table once.
const FEW: usize = 4;

/// Forgets addresses in groups. The kernel walks its whole table for each request, one request at a time, and a walk takes
/// some 10 ms however empty the table is.
#[derive(Debug, Default)]
pub struct Sweeper {
    waiting: Mutex<HashSet<Ipv4Addr>>,
    turn: Mutex<()>,
}

impl Sweeper {
    /// Returns once the connections that began at `source` are forgotten.
    pub fn forget(&self, source: Ipv4Addr) -> io::Result<()> {
        self.in_a_group(source, |group| match group.len() {
            ..=FEW => group.iter().copied().try_for_each(forget),
            _ => forget_where(|source| group.contains(&source)),
        })
    }

    fn in_a_group(&self, source: Ipv4Addr, sweep: impl Fn(&HashSet<Ipv4Addr>) -> io::Result<()>) -> io::Result<()> {
        self.waiting.lock().insert(source);
        let _turn = self.turn.lock();
        if !self.waiting.lock().contains(&source) {
            return Ok(());
        }
        let group = std::mem::take(&mut *self.waiting.lock());
        // After a failure, each of the others tries again in its own turn.
        sweep(&group).inspect_err(|_| self.waiting.lock().extend(group.iter().filter(|other| **other != source)))
    }
}

fn forget(source: Ipv4Addr) -> io::Result<()> {
    forget_between(source, |_| true)
}

/// Forgets the connections from `source` to the addresses that are `stale`.
pub fn forget_between(source: Ipv4Addr, stale: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    let tuple = Body::default().nested(CTA_TUPLE_IP, Body::default().bytes(CTA_IP_V4_SRC, &source.octets()));
    let filter = Body::default().native(CTA_FILTER_ORIG_FLAGS, FILTER_BY_SOURCE);
    let query = Body::new(&HEADER).nested(CTA_TUPLE_ORIG, tuple).nested(CTA_FILTER, filter);
    delete(query, |ends| ends.source == source && ends.destination.is_some_and(&stale))
}

/// Forgets the connections whose source is `stale`. This reads the whole table.
pub fn forget_where(stale: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    delete(Body::new(&HEADER), |ends| stale(ends.source))
}

/// Like [`forget_where`], but keeps the connections whose source the host translates.
pub fn forget_untranslated(stale: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    delete(Body::new(&HEADER), |ends| stale(ends.source) && ends.replies_to == Some(ends.source))
}

struct Ends {
    source: Ipv4Addr,
    destination: Option<Ipv4Addr>,
    replies_to: Option<Ipv4Addr>,
}

fn delete(query: Body, stale: impl Fn(Ends) -> bool) -> io::Result<()> {
    let mut netlink = Netlink::netfilter()?;
    for entry in netlink.request([Message { kind: GET, flags: libc::NLM_F_DUMP, body: query }])? {
        let attributes = entry.get(HEADER.len()..).unwrap_or_default();
        let replies_to = attribute(attributes, CTA_TUPLE_REPLY).and_then(|tuple| address(tuple, CTA_IP_V4_DST));
        let is_stale = |tuple: &&[u8]| {
            let destination = address(tuple, CTA_IP_V4_DST);
            address(tuple, CTA_IP_V4_SRC).is_some_and(|source| stale(Ends { source, destination, replies_to }))
        };
        let Some(tuple) = attribute(attributes, CTA_TUPLE_ORIG).filter(is_stale) else { continue };
        let mut body = Body::new(&HEADER).nested(CTA_TUPLE_ORIG, Body::new(tuple));
        if let Some(zone) = attribute(attributes, CTA_ZONE) {
            body = body.bytes(CTA_ZONE, zone);
        }
        netlink.request_ignoring(libc::ENOENT, Message { kind: DELETE, flags: libc::NLM_F_ACK, body })?;
    }
    Ok(())
}

fn address(tuple: &[u8], end: u16) -> Option<Ipv4Addr> {
    field(attribute(attribute(tuple, CTA_TUPLE_IP)?, end)?, 0).map(Ipv4Addr::from_octets)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn those_who_wait_share_a_sweep_and_none_takes_a_failed_one_for_its_own() {
        let sweeper = Sweeper::default();
        let sizes = Mutex::new(Vec::new());
        let fail_once = |group: &HashSet<Ipv4Addr>| {
            let mut sizes = sizes.lock();
            sizes.push(group.len());
            if sizes.len() == 1 { Err(io::Error::other("failed")) } else { Ok(()) }
        };
        let turn = sweeper.turn.lock();
        let failures = thread::scope(|scope| {
            let sweeper = &sweeper;
            let start = |number| scope.spawn(move || sweeper.in_a_group(Ipv4Addr::from_bits(number), fail_once));
            let threads: Vec<_> = (0..10).map(start).collect();
            while sweeper.waiting.lock().len() < 10 {
                thread::yield_now();
            }
            drop(turn);
            threads.into_iter().filter_map(|thread| thread.join().unwrap().err()).count()
        });
        assert_eq!((failures, sizes.into_inner()), (1, vec![10, 9]));
    }
}
