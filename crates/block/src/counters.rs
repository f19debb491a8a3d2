//! Counts of a worker's work, which mean the same on any hardware.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// Threads take these in turn, so that few of them write to one cache line.
static SHARDS: [Shard; 256] = [const { Shard::new() }; _];

/// What the running worker has been asked since it started. A new worker starts from zero.
///
/// A request is counted before it is answered, whether or not it succeeds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counters {
    /// Round trips through FUSE: lookups, attributes, opens, reads, writes, discards and syncs.
    pub fuse_requests: u64,
    pub ublk_requests: u64,
    /// From disks and memory, through either transport.
    pub bytes_read: u64,
    /// To disks and sinks, through either transport.
    pub bytes_written: u64,
}

/// Processors fetch cache lines in pairs.
#[repr(align(128))]
struct Shard {
    fuse_requests: AtomicU64,
    ublk_requests: AtomicU64,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
}

impl Shard {
    const fn new() -> Self {
        Self {
            fuse_requests: AtomicU64::new(0),
            ublk_requests: AtomicU64::new(0),
            bytes_read: AtomicU64::new(0),
            bytes_written: AtomicU64::new(0),
        }
    }

    fn of_this_thread() -> &'static Self {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % SHARDS.len());
        &SHARDS[INDEX.with(|index| *index)]
    }
}

pub fn count_fuse_request() {
    Shard::of_this_thread().fuse_requests.fetch_add(1, Relaxed);
}

pub fn count_ublk_request() {
    Shard::of_this_thread().ublk_requests.fetch_add(1, Relaxed);
}

pub fn count_read(bytes: usize) {
    Shard::of_this_thread().bytes_read.fetch_add(bytes as u64, Relaxed);
}

pub fn count_written(bytes: usize) {
    Shard::of_this_thread().bytes_written.fetch_add(bytes as u64, Relaxed);
}

pub fn total() -> Counters {
    let sum = |counter: fn(&Shard) -> &AtomicU64| SHARDS.iter().map(|shard| counter(shard).load(Relaxed)).sum();
    Counters {
        fuse_requests: sum(|shard| &shard.fuse_requests),
        ublk_requests: sum(|shard| &shard.ublk_requests),
        bytes_read: sum(|shard| &shard.bytes_read),
        bytes_written: sum(|shard| &shard.bytes_written),
    }
}
