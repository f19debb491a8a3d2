//! Bounds on each hypervisor's CPU time and threads, on cgroup v1 and v2.
//!
//! The groups lie inside the server's own, so that whatever bounds the server bounds its sandboxes too. On v2 they are
//! threaded, which is the one kind that may lie under a group with processes.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::counter;

const PERIOD_MICROSECONDS: u32 = 100_000;
/// Above the guest's CPUs and QEMU's 64 threads for I/O.
const MOST_THREADS: u32 = 256;

/// This process's place in one hierarchy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    pub directory: PathBuf,
    pub is_v2: bool,
}

impl Cgroup {
    /// The group of this process that has `controller`, or would have it if its parent enabled it.
    pub fn own(controller: &str) -> Option<Self> {
        let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).ok();
        Self::find(controller, &read("cgroup")?, &read("mountinfo")?)
    }

    fn find(controller: &str, membership: &str, mounts: &str) -> Option<Self> {
        let names = |list: &str| list.split(',').any(|name| name == controller);
        let groups = || membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (list, path) = groups().find(|(list, _)| names(list)).or_else(|| groups().find(|it| it.0.is_empty()))?;
        let is_v2 = list.is_empty();
        mounts.lines().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let (mount, filesystem): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), filesystem.split(' ').collect());
            let fits =
                if is_v2 { filesystem[0] == "cgroup2" } else { filesystem[0] == "cgroup" && names(filesystem.get(2)?) };
            // A container may see only its own part of the hierarchy.
            let inside = Path::new(path).strip_prefix(mount.get(3)?).ok().filter(|_| fits)?;
            Some(Self { directory: Path::new(mount.get(4)?).join(inside), is_v2 })
        })
    }

    /// Says whether groups made in here can use `controller`.
    pub fn offers(&self, controller: &str) -> bool {
        let available = std::fs::read_to_string(self.directory.join("cgroup.controllers")).unwrap_or_default();
        let is_writable = rustix::fs::access(&self.directory, rustix::fs::Access::WRITE_OK).is_ok();
        is_writable && (!self.is_v2 || available.split_whitespace().any(|name| name == controller))
    }

    /// The bytes charged to a memory group, less its page cache.
    pub fn unevictable_memory(&self) -> Option<u64> {
        let (usage, prefix) = if self.is_v2 { ("memory.current", "") } else { ("memory.usage_in_bytes", "total_") };
        let read = |file| std::fs::read_to_string(self.directory.join(file)).ok();
        let (table, usage) = (read("memory.stat")?, read(usage)?.trim().parse::<u64>().ok()?);
        let both = |kind| ["active", "inactive"].map(|list| counter(&table, &format!("{prefix}{list}_{kind}")));
        let [file, anonymous] = ["file", "anon"].map(|kind| both(kind).into_iter().flatten().sum());
        // The table lags behind the total, which would make cache that was just evicted look like room.
        Some(usage.saturating_sub(file).max(anonymous))
    }

    /// Removes it and the groups under it, none of which may have a process.
    pub fn remove_tree(&self) -> io::Result<()> {
        for child in std::fs::read_dir(&self.directory)?.flatten().filter(|entry| entry.path().is_dir()) {
            Self { directory: child.path(), ..*self }.remove_tree()?;
        }
        std::fs::remove_dir(&self.directory)
    }

    pub fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        fs_err::write(self.directory.join(file), value.to_string())
    }

    fn child(&self, name: &str, controller: &str) -> io::Result<Self> {
        let child = Self { directory: self.directory.join(name), ..*self };
        fs_err::create_dir_all(&child.directory)?;
        if self.is_v2 {
            child.write("cgroup.type", "threaded")?;
            self.write("cgroup.subtree_control", format_args!("+{controller}"))?;
        }
        Ok(child)
    }

    /// Gives it the share of `count` ordinary threads.
    fn weigh(&self, count: u32) -> io::Result<()> {
        let count = count.min(100);
        if self.is_v2 { self.write("cpu.weight", 100 * count) } else { self.write("cpu.shares", 1024 * count) }
    }
}

/// The parents of one server's hypervisors. Each is absent where the host does not offer its controller.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Bounds {
    cpu: Option<Cgroup>,
    pids: Option<Cgroup>,
}

impl Bounds {
    /// Chooses the parents' places, and makes nothing yet.
    pub fn named(name: &str) -> Self {
        let parent = |controller| {
            let own = Cgroup::own(controller).filter(|own| own.offers(controller))?;
            Some(Cgroup { directory: own.directory.join(name), ..own })
        };
        Self { cpu: parent("cpu"), pids: parent("pids") }
    }

    /// Makes the parents, unless they exist.
    pub fn create(&self) -> io::Result<()> {
        for (parent, controller) in [(&self.cpu, "cpu"), (&self.pids, "pids")] {
            let Some(Cgroup { directory, is_v2 }) = parent else { continue };
            let own = Cgroup { directory: directory.parent().unwrap_or(directory).to_owned(), is_v2: *is_v2 };
            own.child(&directory.file_name().unwrap_or_default().to_string_lossy(), controller)?;
        }
        // However many guests are busy, together they weigh as one thread on each CPU, which leaves the server its turn.
        let cpus = std::thread::available_parallelism()?.get() as u32;
        self.cpu.iter().try_for_each(|parent| parent.weigh(cpus))
    }

    /// Puts a process in groups of its own, which may exist.
    pub(crate) fn confine(&self, name: &str, process: Pid, cpus: u32) -> io::Result<()> {
        let mut groups = Vec::new();
        if let Some(parent) = &self.cpu {
            let group = parent.child(name, "cpu")?;
            group.weigh(cpus)?;
            // Half a CPU is for the hypervisor's devices. A kernel may lack quotas, or v1 refuse one above its parent's.
            let quota = cpus * PERIOD_MICROSECONDS + PERIOD_MICROSECONDS / 2;
            let _ = group.write(if group.is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }, quota);
            groups.push(group);
        }
        if let Some(parent) = &self.pids {
            let group = parent.child(name, "pids")?;
            group.write("pids.max", MOST_THREADS)?;
            groups.push(group);
        }
        groups.dedup();
        groups.iter().try_for_each(|group| group.write("cgroup.procs", process.as_raw_nonzero()))
    }

    /// Removes the groups of a process that has ended.
    pub async fn release(&self, name: &str) {
        for parent in self.cpu.iter().chain(&self.pids) {
            remove(&Cgroup { directory: parent.directory.join(name), ..*parent }).await;
        }
    }

    /// Removes the parents, once every hypervisor has ended.
    pub async fn remove(&self) {
        for parent in self.cpu.iter().chain(&self.pids) {
            remove(parent).await;
        }
    }
}

/// A group stays busy for a moment after its last process has ended.
async fn remove(group: &Cgroup) {
    for _ in 0..100 {
        match group.remove_tree() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            _ => return,
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_found_on_both_versions_and_in_containers() {
        let mounts = "30 1 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                      31 1 0:2 /docker/a /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
                      32 1 0:3 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset";
        let find = |controller| Cgroup::find(controller, "3:cpuset:/\n2:cpu,cpuacct:/docker/a/b\n0::/a:b", mounts);
        assert_eq!(find("cpu"), Some(Cgroup { directory: "/sys/fs/cgroup/cpu,cpuacct/b".into(), is_v2: false }));
        assert_eq!(find("pids"), Some(Cgroup { directory: "/sys/fs/cgroup/unified/a:b".into(), is_v2: true }));
        assert_eq!(Cgroup::find("pids", "2:cpu:/", mounts), None);
    }
}
