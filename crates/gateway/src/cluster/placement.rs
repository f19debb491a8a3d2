//! Which node gets a start. The cost does not depend on how many there are.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use aenv_api::{control::WITH_VOLUMES, team::Team};
use aenv_catalog::Whereabouts;
use aenv_node::{Affinity, Room};
use aenv_store::{Manifest, manifest::Host};
use parking_lot::Mutex;

use super::view::{Peer, View};

/// How many are sampled of the nodes that cache what is started, and of all nodes.
const WARM_SAMPLES: usize = 3;
const OTHER_SAMPLES: usize = 2;
/// A node that caches it is preferred until it is this many times as full as one that does not, and this much more.
const WARM_FACTOR: f64 = 1.25;
const WARM_MARGIN: f64 = 0.02;
/// Once this many nodes that suit a snapshot equally well were full, those that suit it less are asked.
const CROWDED: usize = 2;
/// What a start is taken to cost until its node reports: a part of its memory, but no less than a hypervisor.
const MEMORY_DIVISOR: u64 = 8;
const LEAST_COST: u64 = 32 << 20;

/// What a start would like of its node.
#[derive(Default)]
pub struct Needs {
    /// Where the memory that it restores was saved.
    host: Option<Host>,
    memory_bytes: u64,
    has_services: bool,
    /// The node that alone has its data, so that any other would wait for the upload.
    holder: Option<String>,
    /// Sorted.
    warm: Mutex<Vec<String>>,
}

impl Needs {
    pub fn new(manifest: Option<Manifest>, Whereabouts { holder, mut warm }: Whereabouts) -> Self {
        warm.sort();
        Self {
            memory_bytes: manifest.as_ref().map_or(0, |manifest| u64::from(manifest.memory_mib) << 20),
            has_services: manifest.as_ref().is_some_and(is_beyond_the_first_release),
            host: manifest.and_then(|manifest| Some(manifest.memory?.host)),
            holder,
            warm: Mutex::new(warm),
        }
    }

    pub fn warm(&self) -> Vec<String> {
        self.warm.lock().clone()
    }

    pub fn is_cold(&self) -> bool {
        self.holder.is_none() && self.warm.lock().is_empty()
    }
}

/// That release starts no services, and its machines lack the disk for volumes that a later guest has booted with.
fn is_beyond_the_first_release(manifest: &Manifest) -> bool {
    manifest.extension().workload.is_some()
        || manifest.memory.as_ref().is_some_and(|memory| memory.guest.protocol >= WITH_VOLUMES)
}

/// What the earlier attempts at one request have shown.
#[derive(Clone, Default)]
pub struct Attempts {
    /// The nodes that had no room at once.
    pub full: Vec<String>,
    /// Those that cannot take the request at all.
    pub unfit: Vec<String>,
    /// The kinds of host on which the snapshot did not load.
    pub suspect: Vec<Host>,
    /// Whether the request itself needs a node that [has services](Peer::has_services).
    pub needs_services: bool,
    /// The team whose sandbox or template the request names, unless it is the gateway's own.
    pub team: Option<Team>,
}

impl Attempts {
    pub fn allow(&self, peer: &Peer) -> bool {
        !self.unfit.contains(&peer.member.id) && (peer.has_services() || !self.needs_services)
    }
}

/// Picks a ready node to ask for `room`, and counts the start against it.
pub fn place(view: &View, needs: &Needs, attempts: &Attempts, room: Room) -> Option<Arc<Peer>> {
    let fits = |host: &Host| needs.host.as_ref().is_none_or(|origin| host.obstacle(origin).is_none());
    // If none can restore the memory, any can say why, or boot the disk.
    let any_fits = view.ready.iter().any(|(host, _)| fits(host));
    let is_allowed = |peer: &&Arc<Peer>| {
        let has_room = room == Room::Soon || !attempts.full.contains(&peer.member.id);
        attempts.allow(peer) && has_room && (peer.has_services() || !needs.has_services)
    };
    let kinds = view
        .ready
        .iter()
        .filter(|(host, peers)| (!any_fits || fits(host)) && peers.iter().any(|peer| is_allowed(&peer)));
    let affinity = |host: &Host| needs.host.as_ref().map(|origin| Affinity::of(host, origin));
    let full = attempts.full.iter().filter_map(|id| view.live.get(id));
    let full: Vec<_> = full.map(|peer| affinity(&peer.member.report.host)).collect();
    let rank = |host: &Host| {
        let is_crowded = full.iter().filter(|other| **other == affinity(host)).count() >= CROWDED;
        (attempts.suspect.contains(host), is_crowded, affinity(host))
    };
    let best = kinds.clone().map(|(host, _)| rank(host)).min()?;
    let groups: Vec<_> = kinds.filter(|(host, _)| rank(host) == best).map(|(_, peers)| peers).collect();
    let all = || groups.iter().copied().flatten();
    let find =
        |id: &String| view.live.get(id).filter(|peer| peer.is_ready() && (!any_fits || fits(&peer.member.report.host)));

    let mut warm = needs.warm.lock();
    let position = |warm: &[String], peer: &Peer| warm.binary_search_by(|id| id.as_str().cmp(peer.id()));
    let cost = |peer: &Arc<Peer>| match position(&warm, peer) {
        Ok(_) => peer.fullness(),
        Err(_) => peer.fullness() * WARM_FACTOR + WARM_MARGIN,
    };
    let count = groups.iter().map(|peers| peers.len()).sum();
    let sampled = sample(warm.len(), WARM_SAMPLES).filter_map(|index| find(&warm[index]));
    let sampled = sampled.filter(|peer| rank(&peer.member.report.host) == best);
    let sampled = sampled.chain(sample(count, OTHER_SAMPLES).filter_map(|index| all().nth(index)));
    let chosen = (needs.holder.as_ref().and_then(find).filter(is_allowed))
        .or_else(|| sampled.filter(is_allowed).min_by(|one, other| cost(one).total_cmp(&cost(other))))
        .or_else(|| all().find(is_allowed))?;

    chosen.placed.fetch_add((needs.memory_bytes / MEMORY_DIVISOR).max(LEAST_COST), Relaxed);
    if let Err(index) = position(&warm, chosen) {
        warm.insert(index, chosen.id().to_owned());
    }
    Some(chosen.clone())
}

/// Random indices below `count`, or all of them if there are few.
fn sample(count: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..count.min(most)).map(move |index| if count <= most { index } else { fastrand::usize(..count) })
}

#[cfg(test)]
pub mod tests {
    use aenv_api::node::NodeInfo;
    use aenv_catalog::{Member, Report, Standing};

    use super::*;

    pub fn member(id: &str, engine: &str, available_gib: u64) -> Member {
        let info = NodeInfo {
            id: id.to_owned(),
            limit_bytes: 100 << 30,
            available_bytes: available_gib << 30,
            ..NodeInfo::default()
        };
        let host = Host { engine: engine.to_owned(), ..Host::default() };
        let report = Report { info, host, certificate: None, lease_seconds: 10 };
        Member { id: id.to_owned(), standing: Standing::Live, epoch: 0, beats: 0, is_cordoned: false, report }
    }

    fn chosen(members: &[Member], needs: Needs, excluded: &[&str]) -> Option<String> {
        let view = View::default().next(members.to_vec(), "");
        let attempts = Attempts { full: excluded.iter().map(|id| id.to_string()).collect(), ..Attempts::default() };
        place(&view, &needs, &attempts, Room::Now).map(|peer| peer.id().to_owned())
    }

    #[test]
    fn services_go_to_no_node_of_the_first_release() {
        let mut members = [member("old", "", 100), member("new", "", 1)];
        members[0].report.info.version = "0.1.0".to_owned();
        assert_eq!(chosen(&members, cached_by("old"), &[]).unwrap(), "old");
        assert_eq!(chosen(&members, Needs { has_services: true, ..cached_by("old") }, &[]).unwrap(), "new");
        let view = View::default().next(members[..1].to_vec(), "");
        let attempts = Attempts { needs_services: true, ..Attempts::default() };
        assert!(place(&view, &Needs::default(), &attempts, Room::Soon).is_none());
    }

    fn cached_by(id: &str) -> Needs {
        Needs::new(None, Whereabouts { holder: None, warm: vec![id.to_owned()] })
    }

    #[test]
    fn a_cache_outweighs_some_free_memory_but_not_much() {
        let members = |warm_free| [member("cold", "", 60), member("warm", "", warm_free)];
        assert_eq!(chosen(&members(50), cached_by("warm"), &[]).unwrap(), "warm");
        assert_eq!(chosen(&members(45), cached_by("warm"), &[]).unwrap(), "cold");
        assert_eq!(chosen(&members(50), cached_by("warm"), &["warm"]).unwrap(), "cold");
        assert_eq!(chosen(&members(50), cached_by("warm"), &["warm", "cold"]), None);
    }

    #[test]
    fn only_a_ready_node_that_can_restore_the_memory_is_chosen() {
        let mut members: Vec<_> = (0..50).map(|index| member(&index.to_string(), "qemu", 99)).collect();
        members.push(Member { is_cordoned: true, ..member("draining", "firecracker", 99) });
        members.push(Member { standing: Standing::Lost, ..member("lost", "firecracker", 99) });
        members.push(member("fits", "firecracker", 1));
        let needs = |engine: &str, warm| Needs { host: Some(member("", engine, 0).report.host), ..cached_by(warm) };
        for warm in ["7", "draining", "lost"] {
            assert_eq!(chosen(&members, needs("firecracker", warm), &[]).unwrap(), "fits");
        }
        assert!(chosen(&members, needs("emulated", "7"), &[]).is_some());
    }

    #[test]
    fn the_nodes_most_like_the_origin_come_first_and_a_kind_that_failed_comes_last() {
        let on = |id, kernel: &str, available_gib| {
            let mut member = member(id, "", available_gib);
            member.report.host.kernel = kernel.to_owned();
            member
        };
        let members = [on("older", "6.8.0", 99), on("newer", "6.18.0", 90), on("equal", "6.12.9", 10)];
        let needs = || Needs { host: Some(on("", "6.12.1", 0).report.host), ..cached_by("older") };
        assert_eq!(chosen(&members, needs(), &[]).unwrap(), "equal");
        assert_eq!(chosen(&members, needs(), &["equal"]).unwrap(), "newer");
        assert_eq!(chosen(&members, needs(), &["equal", "newer"]).unwrap(), "older");

        let view = View::default().next(members.to_vec(), "");
        let failed = Attempts { suspect: vec![members[2].report.host.clone()], ..Attempts::default() };
        assert_eq!(place(&view, &needs(), &failed, Room::Now).unwrap().id(), "newer");

        let fleet = [on("a", "6.12.9", 0), on("b", "6.12.10", 0), on("c", "6.12.9", 0), on("newer", "6.18.0", 90)];
        let crowded = Attempts { full: vec!["a".to_owned(), "b".to_owned()], ..Attempts::default() };
        for room in [Room::Now, Room::Soon] {
            let view = View::default().next(fleet.to_vec(), "");
            assert_eq!(place(&view, &needs(), &crowded, room).unwrap().id(), "newer");
        }
    }

    #[test]
    fn a_burst_spreads_before_any_node_has_reported_it() {
        fastrand::seed(1);
        let view = View::default().next((0..20).map(|index| member(&index.to_string(), "", 90)).collect(), "");
        let needs = Needs { memory_bytes: 1 << 30, ..cached_by("0") };
        (0..10_000).for_each(|_| drop(place(&view, &needs, &Attempts::default(), Room::Now)));
        let fullness: Vec<_> = view.ready_peers().map(|peer| peer.fullness()).collect();
        assert!(fullness.iter().all(|fullness| (0.70..0.75).contains(fullness)), "{fullness:?}");
    }
}
