//! Learning which process the kernel killed for memory. Only its log names the victim.

use std::io;
use std::rc::Rc;

use aenv_api::activity::MemoryKill;
use jiff::Timestamp;
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use tokio::io::Interest;

use crate::journal::Journal;

/// The kernel refuses to read a record into less room than it needs.
const LONGEST_RECORD: usize = 8192;

/// Starts watching, which costs nothing while the kernel is quiet.
pub fn watch(journal: Rc<Journal>) -> io::Result<()> {
    let log = rustix::fs::open("/dev/kmsg", OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::seek(&log, SeekFrom::End(0))?;
    let log = crate::readiness::register(log, Interest::READABLE)?;
    tokio::task::spawn_local(async move {
        while let Ok(mut ready) = log.readable().await {
            let mut record = [0; LONGEST_RECORD];
            match rustix::io::read(&log, &mut record) {
                Ok(length) => {
                    parse(&String::from_utf8_lossy(&record[..length]))
                        .into_iter()
                        .for_each(|kill| journal.note_kill(kill));
                }
                // Some records were overwritten, and the next read gives the oldest that is left.
                Err(Errno::PIPE) => {}
                Err(_) => ready.clear_ready(),
            }
        }
    });
    Ok(())
}

/// A record is `priority,number,time,flags;text`. The kernel's own have priorities below 8.
fn parse(record: &str) -> Option<MemoryKill> {
    let (priority, _) = record.split_once(',')?;
    priority.parse().ok().filter(|priority: &u32| *priority < 8)?;
    let (_, victim) = record.split_once(": Killed process ")?;
    let (pid, rest) = victim.split_once(" (")?;
    let (name, sizes) = rest.rsplit_once(") total-vm:")?;
    let (_, anonymous) = sizes.split_once("anon-rss:")?;
    let kibibytes: u64 = anonymous.split_once("kB")?.0.parse().ok()?;
    Some(MemoryKill::new(Timestamp::now(), pid.parse().ok()?, name, kibibytes.saturating_mul(1024)))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn only_the_kernels_own_report_of_a_kill_counts() {
        let text =
            "Memory cgroup out of memory: Killed process 212 (a (b) c) total-vm:900kB, anon-rss:640kB, file-rss:4kB";
        let kill = parse(&format!("3,501,7000,-;{text}\n")).unwrap();
        assert_eq!((kill.pid, kill.name.as_str(), kill.bytes), (212, "a (b) c", 640 << 10));
        assert!(parse(&format!("12,501,7000,-;{text}\n")).is_none());
        for length in 0..text.find("640kB").unwrap() {
            assert!(parse(&format!("3,501,7000,-;{}", &text[..length])).is_none());
        }
    }
}
