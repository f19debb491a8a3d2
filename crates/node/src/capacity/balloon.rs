//! How far a busy guest's balloon is inflated while the host is short of memory.

use aenv_api::agent::Metrics;

use super::limits::MIB;

/// The most that one round adds. The guest may still be catching up with the round before.
const STEP: u64 = 128 * MIB;

/// The next size in MiB, or none if the guest needs its memory. The figures are the guest's word, so they can only
/// choose a size within its own memory.
pub fn next_size(present_mib: u32, memory_mib: u32, guest: &Metrics) -> Option<u32> {
    let (present, memory) = (u64::from(present_mib) * MIB, u64::from(memory_mib) * MIB);
    let (floor, available) = ((memory / 8).max(96 * MIB), guest.mem_total.saturating_sub(guest.mem_used));
    if available < floor / 2 {
        return None;
    }
    // Free pages have gone back to the host already, so only a large cache is worth pressing on.
    let step = if guest.mem_cache > floor { (available.saturating_sub(floor) / 2).min(STEP) } else { 0 };
    Some(((present + step).min(memory.saturating_sub(2 * floor)) / MIB) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_presses_on_a_cache_keeps_a_floor_and_backs_off() {
        let next = |present, used: u64, cache: u64| {
            let (mem_total, mem_used, mem_cache) = (1000 * MIB, used * MIB, cache * MIB);
            let (ts, cpu_count, cpu_used_pct, disk_used, disk_total) = Default::default();
            let guest = Metrics { mem_total, mem_used, mem_cache, ts, cpu_count, cpu_used_pct, disk_used, disk_total };
            next_size(present, 1024, &guest)
        };
        assert_eq!(next(0, 100, 50), Some(0));
        assert_eq!(next(0, 100, 800), Some(128));
        assert_eq!(next(700, 800, 190), Some(736));
        assert_eq!(next(760, 0, 1000), Some(768));
        assert_eq!(next(500, 950, 40), None);
    }
}
