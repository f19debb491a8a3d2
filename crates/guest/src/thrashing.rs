//! Ending a stall for memory that the kernel would sit out.
//!
//! With memory nearly full the kernel evicts the running programs' own code and reads it back, which counts as
//! progress, so it can take minutes to kill anything. The agent asks for that kill once the stall is plain.

use std::fs::{self, File};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use tokio::io::Interest;

use crate::metrics::counter;

/// Wakes us when tasks wait for memory for a fifth of a two-second window. Nothing runs otherwise.
const TRIGGER: &[u8] = b"some 400000 2000000\0";
/// How many such windows in a row are a stall, and how far apart they may be reported.
const WINDOWS: u32 = 3;
const MAX_GAP: Duration = Duration::from_secs(5);

/// Starts watching. This fails on a kernel without pressure stall information.
pub fn watch() -> io::Result<()> {
    let mut pressure = File::options().read(true).write(true).open("/proc/pressure/memory")?;
    pressure.write_all(TRIGGER)?;
    let pressure = crate::readiness::register(pressure.into(), Interest::PRIORITY)?;
    tokio::task::spawn_local(async move {
        let (mut windows, mut last) = (0, Instant::now());
        while let Ok(mut ready) = pressure.ready(Interest::PRIORITY).await {
            ready.clear_ready();
            let earlier = if last.elapsed() <= MAX_GAP { windows } else { 0 };
            let [meminfo, vmstat] =
                ["/proc/meminfo", "/proc/vmstat"].map(|path| fs::read_to_string(path).unwrap_or_default());
            (windows, last) = (if is_exhausted(&meminfo, &vmstat) { earlier + 1 } else { 0 }, Instant::now());
            if windows == WINDOWS {
                windows = 0;
                let _ = fs::write("/proc/sysrq-trigger", "f");
            }
        }
    });
    Ok(())
}

/// A slow disk stalls too, but leaves cache to reclaim. And memory held by the balloon is the host's to give back.
fn is_exhausted(meminfo: &str, vmstat: &str) -> bool {
    let names = ["MemTotal:", "MemAvailable:", "Active(file):", "Inactive(file):"];
    let [Some(total), Some(available), Some(active), Some(inactive)] = names.map(|name| counter(meminfo, name)) else {
        return false;
    };
    let little = (total / 64).min(32 << 10);
    available.max(active + inactive) < little
        && counter(vmstat, "balloon_inflate") <= counter(vmstat, "balloon_deflate")
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_guest_with_nothing_to_reclaim_is_exhausted() {
        let exhausted = |available: u32, cache: u32, inflated: u32| {
            let meminfo = format!(
                "MemTotal: 500000 kB\nMemAvailable: {available} kB\nActive(file): 8 kB\nInactive(file): {cache} kB"
            );
            super::is_exhausted(&meminfo, &format!("balloon_inflate {inflated}\nballoon_deflate 10\n"))
        };
        assert!(exhausted(0, 900, 10));
        assert!(!exhausted(90_000, 900, 10));
        assert!(!exhausted(0, 90_000, 10));
        assert!(!exhausted(0, 900, 11));
    }
}
