//! Bounds on each hypervisor's CPU time and threads, on cgroup v1 and v2.
//!
//! The groups lie inside the server's own, so that whatever bounds the server bounds its sandboxes too. On v2 they are
//! threaded, which is the one kind that may lie under a group with processes.
//!
//! Moving a process takes a lock that waits for every CPU, and that holds up every fork on the host. The kernel does
//! without it when a thread moves itself. So the thread that starts a hypervisor joins the groups, and its child is born
//! in them.

use std::{
    fs::File,
    io::{self, Write},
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

    /// Makes its directory, unless that exists.
    fn create(&self) -> io::Result<()> {
        fs_err::create_dir_all(&self.directory)?;
        if self.is_v2 { self.write("cgroup.type", "threaded") } else { Ok(()) }
    }

    fn child(&self, name: &str) -> Self {
        Self { directory: self.directory.join(name), ..*self }
    }

    /// Lets its children use `controller`. The kernel walks all of them for this, even if nothing changes.
    fn hand_down(&self, controller: &str) -> io::Result<()> {
        if self.is_v2 { self.write("cgroup.subtree_control", format_args!("+{controller}")) } else { Ok(()) }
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
            let Some(parent) = parent else { continue };
            let own = Cgroup { directory: parent.directory.parent().unwrap_or(&parent.directory).into(), ..*parent };
            parent.create()?;
            own.hand_down(controller)?;
            parent.hand_down(controller)?;
        }
        // However many guests are busy, together they weigh as one thread on each CPU, which leaves the server its turn.
        let cpus = std::thread::available_parallelism()?.get() as u32;
        self.cpu.iter().try_for_each(|parent| parent.weigh(cpus))
    }

    /// Makes one hypervisor's groups, which may exist.
    pub(crate) fn groups(&self, name: &str, cpus: u32) -> io::Result<Groups> {
        let cpu = self.cpu.as_ref().map(|parent| parent.child(name));
        let pids = self.pids.as_ref().map(|parent| parent.child(name));
        let mut groups = Vec::from_iter(cpu.iter().chain(&pids).cloned());
        groups.dedup();
        groups.iter().try_for_each(Cgroup::create)?;
        if let Some(group) = cpu {
            group.weigh(cpus)?;
            // Half a CPU is for the hypervisor's devices. A kernel may lack quotas, or v1 refuse one above its parent's.
            let quota = cpus * PERIOD_MICROSECONDS + PERIOD_MICROSECONDS / 2;
            let _ = group.write(if group.is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }, quota);
        }
        if let Some(group) = pids {
            group.write("pids.max", MOST_THREADS)?;
        }
        Groups::open(groups)
    }

    /// Removes the groups of a process that has ended.
    pub async fn release(&self, name: &str) {
        for parent in self.cpu.iter().chain(&self.pids) {
            remove(&parent.child(name)).await;
        }
    }

    /// Removes the parents, once every hypervisor has ended.
    pub async fn remove(&self) {
        for parent in self.cpu.iter().chain(&self.pids) {
            remove(parent).await;
        }
    }
}

/// Groups of one hypervisor, each with its list of threads open, so that a thread with another root can join it.
#[derive(Default)]
pub(crate) struct Groups(Vec<(Cgroup, File)>);

impl Groups {
    fn open(groups: Vec<Cgroup>) -> io::Result<Self> {
        let open = |group: Cgroup| {
            let list = group.directory.join(if group.is_v2 { "cgroup.threads" } else { "tasks" });
            Ok((group, fs_err::OpenOptions::new().write(true).open(list)?.into_file()))
        };
        groups.into_iter().map(open).collect::<io::Result<_>>().map(Self)
    }

    /// Moves the calling thread, and returns the groups that take only whole processes from it.
    ///
    /// On v2 a thread cannot leave its process's domain, and an earlier server may have made the parents in another.
    pub fn join(self) -> io::Result<Self> {
        let mut refused = Vec::new();
        for (group, mut threads) in self.0 {
            // With the thread's own ID in place of 0, the kernel would take the lock.
            match threads.write_all(b"0") {
                Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => refused.push((group, threads)),
                result => result?,
            }
        }
        Ok(Self(refused))
    }

    /// The slow way in.
    pub async fn admit(self, process: Pid) -> io::Result<()> {
        for (group, _) in self.0 {
            tokio::task::spawn_blocking(move || group.write("cgroup.procs", process.as_raw_nonzero())).await??;
        }
        Ok(())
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
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// Starts a process from a thread that has joined `groups`. It ends when it is waited for.
    fn start_in(groups: Groups) -> (Child, Groups) {
        let start = || {
            let refused = groups.join().unwrap();
            (Command::new("cat").stdin(Stdio::piped()).spawn().unwrap(), refused)
        };
        std::thread::spawn(start).join().unwrap()
    }

    fn is_in(process: u32, name: &str, controller: &str) -> bool {
        let read = |path: String| std::fs::read_to_string(path).unwrap();
        let membership = read(format!("/proc/{process}/cgroup"));
        Cgroup::find(controller, &membership, &read("/proc/self/mountinfo".into())).unwrap().directory.ends_with(name)
    }

    /// One test, since a group cannot have a threaded child and a populated domain at once.
    #[tokio::test]
    async fn a_process_gets_into_its_groups_and_they_go_when_it_has_ended() {
        let name = format!("aenv-test-{}", std::process::id());
        another_domain_takes_only_the_process(&name).await;
        a_child_is_born_in_its_groups(&name).await;
    }

    async fn another_domain_takes_only_the_process(name: &str) {
        // No hierarchy of v1 has this controller.
        let domain = Cgroup::own("unified").map(|own| own.child(name));
        let Some(domain) = domain.filter(|domain| std::fs::create_dir(&domain.directory).is_ok()) else {
            return eprintln!("skipped: needs root and cgroup v2");
        };
        if std::fs::read_to_string(domain.directory.join("cgroup.type")).unwrap() == "domain\n" {
            let (mut child, refused) = start_in(Groups::open(vec![domain.clone()]).unwrap());
            assert!(!is_in(child.id(), name, "unified"));
            refused.admit(Pid::from_child(&child)).await.unwrap();
            assert!(is_in(child.id(), name, "unified"));
            child.wait().unwrap();
        }
        remove(&domain).await;
    }

    async fn a_child_is_born_in_its_groups(name: &str) {
        let bounds = Bounds::named(name);
        if bounds.cpu.is_none() || bounds.pids.is_none() || bounds.create().is_err() {
            bounds.remove().await;
            return eprintln!("skipped: needs root and the controllers cpu and pids");
        }
        let (mut child, refused) = start_in(bounds.groups("machine", 1).unwrap());
        assert!(refused.0.is_empty());
        for controller in ["cpu", "pids"] {
            assert!(is_in(child.id(), "machine", controller));
            assert!(!is_in(std::process::id(), "machine", controller));
        }
        child.wait().unwrap();
        bounds.release("machine").await;
        let remains = bounds.cpu.iter().chain(&bounds.pids).any(|parent| parent.child("machine").directory.exists());
        bounds.remove().await;
        assert!(!remains);
    }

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
