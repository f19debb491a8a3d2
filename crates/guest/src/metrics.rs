//! What the guest is using.

use std::cell::Cell;
use std::fs;

use aenv_api::agent::Metrics;

use crate::error::{Context, Result};

/// Clock ticks since boot, over all CPUs.
#[derive(Clone, Copy, Default)]
pub struct CpuTimes {
    busy: u64,
    total: u64,
}

/// Measures now. CPU use is the average since `previous`, so that nothing has to sample an idle guest.
pub fn measure(previous: &Cell<CpuTimes>) -> Result<Metrics> {
    let stat = fs::read_to_string("/proc/stat").or_reply("read /proc/stat")?;
    let meminfo = fs::read_to_string("/proc/meminfo").or_reply("read /proc/meminfo")?;
    let disk = rustix::fs::statvfs("/").or_reply("measure the root filesystem")?;
    let ticks = || stat.split_whitespace().skip(1).take(8).filter_map(|field| field.parse::<u64>().ok());
    let (total, idle_or_waiting) = (ticks().sum::<u64>(), ticks().skip(3).take(2).sum::<u64>());
    let now = CpuTimes { busy: total - idle_or_waiting, total };
    let before = previous.replace(now);
    let share = now.busy.saturating_sub(before.busy) as f64 / now.total.saturating_sub(before.total).max(1) as f64;
    let memory = |name| counter(&meminfo, name).unwrap_or(0) * 1024;
    Ok(Metrics {
        ts: jiff::Timestamp::now().as_second().unsigned_abs(),
        cpu_count: stat.lines().skip(1).filter(|line| line.starts_with("cpu")).count() as u32,
        cpu_used_pct: (share.min(1.0) * 10_000.0).round() / 100.0,
        mem_total: memory("MemTotal:"),
        mem_used: memory("MemTotal:").saturating_sub(memory("MemAvailable:")),
        mem_cache: memory("Cached:"),
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        disk_total: disk.f_blocks * disk.f_frsize,
    })
}

/// The number after `name` in one of the kernel's tables.
pub fn counter(table: &str, name: &str) -> Option<u64> {
    table.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}
