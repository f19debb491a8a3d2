//! What the host does during a sample. These figures depend less on the hardware than times do.
//!
//! Both sides are counted alike, over the same processes: this one, which is the client and launches the bare
//! hypervisor, the server's roles, and the children of all those.

use std::{collections::BTreeSet, path::Path};

use aenv_vm::{Engine, Usage};
use anyhow::{Context, Result};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::{
    report::{Spread, milliseconds},
    testbed::Testbed,
};

// Fields of /proc/PID/stat, numbered as in proc_pid_stat(5). "Reaped" are the totals of the children that have ended.
const PARENT: usize = 4;
const USER_TIME: usize = 14;
const REAPED_USER_TIME: usize = 16;
const REAPED_SYSTEM_TIME: usize = 17;
const GUEST_TIME: usize = 43;
const REAPED_GUEST_TIME: usize = 44;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub fuse_round_trips: f64,
    pub ublk_requests: f64,
    /// Read from the block server and written to it, through either transport.
    pub bytes_served: f64,
    /// By `write` and its relatives, to files, sockets and FUSE alike. It lacks copies through mappings and io_uring.
    pub bytes_copied: f64,
    /// The kernel counts a guest's time in ticks, so this may be off by about 10 ms for each hypervisor.
    pub host_cpu_ms: f64,
}

impl Counts {
    pub fn median(samples: &[Self]) -> Self {
        Self::from_each(|field| Spread::of(samples.iter().map(field)).p50)
    }

    fn since(&self, before: &Self) -> Self {
        Self::from_each(|field| field(self) - field(before))
    }

    /// Calls `value` for each field, with the way to read that field.
    fn from_each(value: impl Fn(fn(&Self) -> f64) -> f64) -> Self {
        Self {
            fuse_round_trips: value(|counts| counts.fuse_round_trips),
            ublk_requests: value(|counts| counts.ublk_requests),
            bytes_served: value(|counts| counts.bytes_served),
            bytes_copied: value(|counts| counts.bytes_copied),
            host_cpu_ms: value(|counts| counts.host_cpu_ms),
        }
    }
}

pub struct Meter {
    block: aenv_block::Client,
    is_emulated: bool,
    processes: Processes,
    before: Counts,
}

/// Those that are counted, besides this one.
struct Processes {
    servers: BTreeSet<u32>,
    /// The children of this process and of the servers. All but a few short-lived helpers are hypervisors.
    hypervisors: Vec<u32>,
}

impl Meter {
    pub async fn start(bed: &Testbed) -> Result<Self> {
        let mut meter = Self {
            block: bed.block_server().await?,
            is_emulated: bed.hypervisor.engine() == Engine::Emulated,
            processes: Processes::find()?,
            before: Counts::default(),
        };
        meter.reset().await?;
        Ok(meter)
    }

    /// Counts from now on. It is far quicker than [`Self::start`], but no process may have been started since that.
    pub async fn reset(&mut self) -> Result<()> {
        let block = self.block_counts().await?;
        let mut counts = self.with_others(block);
        // This process comes last here and first in `stop`, which leaves out the meter's own work.
        self.add_process(&mut counts, std::process::id(), false);
        self.before = counts;
        Ok(())
    }

    pub async fn stop(mut self) -> Result<Counts> {
        let mut own = Counts::default();
        self.add_process(&mut own, std::process::id(), false);
        let counts =
            Counts { bytes_copied: own.bytes_copied, host_cpu_ms: own.host_cpu_ms, ..self.block_counts().await? };
        self.processes = Processes::find()?;
        Ok(self.with_others(counts).since(&self.before))
    }

    async fn block_counts(&self) -> Result<Counts> {
        let counters = self.block.counters().await?.context("the block server keeps no counts")?;
        Ok(Counts {
            fuse_round_trips: counters.fuse_requests as f64,
            ublk_requests: counters.ublk_requests as f64,
            bytes_served: (counters.bytes_read + counters.bytes_written) as f64,
            ..Counts::default()
        })
    }

    /// Adds the totals of the servers and the hypervisors to `start`.
    fn with_others(&mut self, start: Counts) -> Counts {
        loop {
            let mut counts = start;
            for &server in &self.processes.servers {
                self.add_process(&mut counts, server, false);
            }
            for &hypervisor in &self.processes.hypervisors {
                self.add_process(&mut counts, hypervisor, true);
            }
            // One that was reaped meanwhile may be in neither its own totals nor its parent's.
            if !self.processes.forget_reaped() {
                return counts;
            }
        }
    }

    /// Adds a process's totals. They include its reaped children's, so a hypervisor that ends still counts.
    fn add_process(&self, counts: &mut Counts, process: u32, is_hypervisor: bool) {
        let Some(id) = process.try_into().ok().and_then(Pid::from_raw) else { return };
        let stat = Stat::of(process);
        let time = |field| stat.field(field) as f64 * 1e3 / rustix::param::clock_ticks_per_second() as f64;
        // An emulated guest runs as its hypervisor's user time. On KVM the guest's time is a part of that.
        let (guest, reaped_guest) =
            if self.is_emulated { (USER_TIME, REAPED_USER_TIME) } else { (GUEST_TIME, REAPED_GUEST_TIME) };
        counts.host_cpu_ms += milliseconds(Usage::of(id).cpu);
        counts.host_cpu_ms += time(REAPED_USER_TIME) + time(REAPED_SYSTEM_TIME) - time(reaped_guest);
        if is_hypervisor {
            counts.host_cpu_ms -= time(guest);
        }
        let io = std::fs::read_to_string(format!("/proc/{process}/io")).unwrap_or_default();
        counts.bytes_copied += aenv_vm::counter(&io, "wchar:").unwrap_or_default() as f64;
    }
}

impl Processes {
    fn find() -> Result<Self> {
        let servers = server_processes()?;
        let is_hypervisor = |process: &u32| {
            let parent = u32::try_from(Stat::of(*process).field(PARENT)).unwrap_or_default();
            !servers.contains(process) && (parent == std::process::id() || servers.contains(&parent))
        };
        let hypervisors = all_processes()?.filter(is_hypervisor).collect();
        Ok(Self { servers, hypervisors })
    }

    /// Returns whether there were any.
    fn forget_reaped(&mut self) -> bool {
        let exists = |process: &u32| Path::new("/proc").join(process.to_string()).exists();
        let count = self.servers.len() + self.hypervisors.len();
        self.servers.retain(exists);
        self.hypervisors.retain(exists);
        self.servers.len() + self.hypervisors.len() < count
    }
}

/// The server and the other roles of `aenv` that it has started: this program, in this network namespace.
pub fn server_processes() -> Result<BTreeSet<u32>> {
    let identity = |process: u32| {
        ["ns/net", "exe"].map(|link| std::fs::read_link(Path::new("/proc").join(process.to_string()).join(link)).ok())
    };
    let own = identity(std::process::id());
    Ok(all_processes()?.filter(|&process| process != std::process::id() && identity(process) == own).collect())
}

fn all_processes() -> Result<impl Iterator<Item = u32>> {
    Ok(fs_err::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// A process's line in `/proc`. Every field is zero once the process is gone.
struct Stat(String);

impl Stat {
    fn of(process: u32) -> Self {
        Self(std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default())
    }

    fn field(&self, number: usize) -> u64 {
        // The second is the program's name, which may hold spaces and parentheses.
        let from_third = self.0.rsplit_once(") ").map_or("", |(_, rest)| rest);
        from_third.split_whitespace().nth(number - 3).and_then(|field| field.parse().ok()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_counted_past_any_name() {
        let stat = Stat("7 (a) b c) S 6 7 7 0 -1 0 0 0 0 0 140 150 160 170\n".to_owned());
        assert_eq!([PARENT, USER_TIME, REAPED_SYSTEM_TIME].map(|field| stat.field(field)), [6, 140, 170]);
    }
}
