//! A memory cgroup around a benchmark, and so around the server, block server, hypervisors and page cache under it.

use std::path::{Path, PathBuf};

use aenv_vm::Cgroup;
use anyhow::{Context, Result};

pub struct Enclosure {
    pub group: Cgroup,
    outside: Cgroup,
}

impl Enclosure {
    /// This process's memory cgroup, and the nearest directory in which a group with a limit can be made.
    pub fn parent() -> Result<(Cgroup, PathBuf)> {
        let own = Cgroup::own("memory").context("this benchmark needs the memory cgroup controller")?;
        // On v2, a group that has processes cannot have children with memory limits.
        let delegates = |directory: &&Path| {
            let enabled = std::fs::read_to_string(directory.join("cgroup.subtree_control"));
            !own.is_v2 || enabled.is_ok_and(|enabled| enabled.contains("memory"))
        };
        let parent = own.directory.ancestors().find(delegates).context("no cgroup enables the memory controller")?;
        let parent = parent.to_owned();
        Ok((own, parent))
    }

    /// Moves this process into a new group that has `limit` bytes and no swap, until the result is dropped.
    pub fn enter(limit: u64) -> Result<Self> {
        let (outside, parent) = Self::parent()?;
        let group = Cgroup { directory: parent.join(format!("aenv-bench-{}", std::process::id())), ..outside };
        fs_err::create_dir(&group.directory)?;
        let enclosure = Self { group, outside };
        let group = &enclosure.group;
        group.write(if group.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, limit)?;
        // A kernel without swap has no such file.
        let _ = group.write(if group.is_v2 { "memory.swap.max" } else { "memory.swappiness" }, 0);
        group.write("cgroup.procs", std::process::id())?;
        Ok(enclosure)
    }

    /// How many processes the kernel has killed in it for lack of memory.
    pub fn kills(&self) -> Result<f64> {
        let file = if self.group.is_v2 { "memory.events" } else { "memory.oom_control" };
        let events = fs_err::read_to_string(self.group.directory.join(file))?;
        Ok(events.lines().find_map(|line| line.strip_prefix("oom_kill ")).context("no count of kills")?.parse()?)
    }

    /// The MiB of files that the kernel caches for it.
    pub fn cached_mib(&self) -> Result<f64> {
        let counts = fs_err::read_to_string(self.group.directory.join("memory.stat"))?;
        let name = if self.group.is_v2 { "file " } else { "total_cache " };
        let bytes: f64 =
            counts.lines().find_map(|line| line.strip_prefix(name)).context("no count of files")?.parse()?;
        Ok(bytes / f64::from(1 << 20))
    }

    /// The MiB in it that cannot be evicted, the kernel's own included.
    pub fn unevictable_mib(&self) -> Result<f64> {
        Ok(self.group.unevictable_memory().context("cannot read the cgroup's memory")? as f64 / f64::from(1 << 20))
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        // After a failure the server may still be in it.
        let members = std::fs::read_to_string(self.group.directory.join("cgroup.procs")).unwrap_or_default();
        members.lines().for_each(|process| drop(self.outside.write("cgroup.procs", process)));
        let _ = self.group.remove_tree();
    }
}
