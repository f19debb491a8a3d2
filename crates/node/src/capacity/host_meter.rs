//! What the host is, and how busy its CPUs and the home's disk are. Only operators look at these.

use std::{
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

use aenv_api::node::{DiskMetrics, MachineInfo};
use parking_lot::Mutex;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, process::Process};

/// The kernel counts in hundredths of a second, so a shorter span would say little.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);

pub struct HostMeter {
    machine: MachineInfo,
    cpu_count: u32,
    directory: PathBuf,
    /// Without its sizes.
    disk: DiskMetrics,
    cpu: Mutex<CpuSample>,
}

struct CpuSample {
    taken_at: Instant,
    ticks: Ticks,
    percent: u32,
}

#[derive(Clone, Copy, Default)]
struct Ticks {
    busy: u64,
    idle: u64,
}

impl HostMeter {
    /// What a host does not reveal stays empty, which is no reason to refuse to serve.
    pub fn new(directory: PathBuf) -> Self {
        let cpus = CpuInfo::current().ok();
        let field = |name| cpus.as_ref().and_then(|cpus| cpus.get_field(0, name)).unwrap_or_default().to_owned();
        let mut machine = MachineInfo::default();
        machine.cpu_family = field("cpu family");
        machine.cpu_model = field("model");
        machine.cpu_model_name = field("model name");
        machine.cpu_architecture = std::env::consts::ARCH.to_owned();

        let directory = directory.canonicalize().unwrap_or(directory);
        let mounts = Process::myself().and_then(|process| process.mountinfo()).into_iter().flatten();
        let above = mounts.filter(|mount| directory.starts_with(&mount.mount_point));
        let mut disk = DiskMetrics::default();
        if let Some(mount) = above.max_by_key(|mount| mount.mount_point.as_os_str().len()) {
            disk.mount_point = mount.mount_point.display().to_string();
            disk.device = mount.mount_source.unwrap_or_default();
            disk.filesystem_type = mount.fs_type;
        }

        let ticks = Ticks::now();
        let cpu = CpuSample { taken_at: Instant::now(), ticks, percent: ticks.percent_since(Ticks::default()) };
        let cpu_count = cpus.map_or(0, |cpus| cpus.num_cores() as u32);
        Self { machine, cpu_count, directory, disk, cpu: Mutex::new(cpu) }
    }

    pub fn machine(&self) -> &MachineInfo {
        &self.machine
    }

    pub fn cpu_count(&self) -> u32 {
        self.cpu_count
    }

    /// Of all CPUs together, since this was last asked.
    pub fn cpu_percent(&self) -> u32 {
        let mut last = self.cpu.lock();
        if last.taken_at.elapsed() >= SHORTEST_SPAN {
            let ticks = Ticks::now();
            *last = CpuSample { taken_at: Instant::now(), ticks, percent: ticks.percent_since(last.ticks) };
        }
        last.percent
    }

    pub fn disk(&self) -> io::Result<DiskMetrics> {
        let space = rustix::fs::statvfs(&self.directory)?;
        let mut disk = self.disk.clone();
        disk.total_bytes = space.f_blocks * space.f_frsize;
        disk.used_bytes = space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize;
        Ok(disk)
    }
}

impl Ticks {
    fn now() -> Self {
        let Ok(KernelStats { total, .. }) = KernelStats::current() else { return Self::default() };
        let interrupts = total.irq.unwrap_or(0) + total.softirq.unwrap_or(0);
        Self { busy: total.user + total.nice + total.system + interrupts, idle: total.idle + total.iowait.unwrap_or(0) }
    }

    fn percent_since(self, earlier: Self) -> u32 {
        let busy = self.busy.saturating_sub(earlier.busy);
        let idle = self.idle.saturating_sub(earlier.idle);
        (100 * busy).checked_div(busy + idle).unwrap_or(0) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_load_is_the_busy_part_of_the_span() {
        let earlier = Ticks { busy: 100, idle: 900 };
        assert_eq!(Ticks { busy: 175, idle: 925 }.percent_since(earlier), 75);
        assert_eq!(earlier.percent_since(earlier), 0);
    }
}
