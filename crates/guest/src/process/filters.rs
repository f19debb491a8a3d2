//! Tells a command's filters, which have the last of its output, from the daemons that it leaves behind.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

/// The CPU time, in hundredths of a second, within which a shell's child has set up its streams.
const SETUP_TICKS: u64 = 5;

/// Whether a process is a filter, or may be about to become one. `own_input` is the inode of the command's own input.
pub fn may_be_one(pid: u32, own_input: Option<u64>) -> bool {
    // In this order, so that a process that finishes its setup in between is caught by the second test.
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    is_setting_up(&String::from_utf8_lossy(&stat)).unwrap_or(false) || is_at_end_of_input(pid, own_input)
}

/// Whether a process has forked, has hardly run, and is held up only by a busy CPU or a slow disk.
fn is_setting_up(stat: &str) -> Option<bool> {
    let (_name, fields) = stat.rsplit_once(") ")?;
    let fields = Vec::from_iter(fields.split(' '));
    let [state, _, _, _, _, _, flags, _, _, _, _, user_ticks, system_ticks, ..] = fields[..] else { return None };
    let has_no_program_of_its_own = flags.parse::<u32>().ok()? & libc::PF_FORKNOEXEC as u32 != 0;
    let ticks = user_ticks.parse::<u64>().ok()? + system_ticks.parse::<u64>().ok()?;
    Some(matches!(state, "R" | "D") && has_no_program_of_its_own && ticks < SETUP_TICKS)
}

/// Whether a process reads a pipe that nobody can write to any more, other than the one with the inode `except`.
fn is_at_end_of_input(pid: u32, except: Option<u64>) -> bool {
    let path = format!("/proc/{pid}/fd/0");
    // The link is read first, since opening anything else could block or have effects.
    let link = std::fs::read_link(&path).unwrap_or_default();
    let inode = link.to_str().and_then(|link| link.strip_prefix("pipe:[")?.strip_suffix(']')?.parse().ok());
    if inode.is_none() || inode == except {
        return false;
    }
    let Ok(pipe) = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) else { return false };
    let mut polled = [PollFd::new(&pipe, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fork_that_wants_to_run_and_hardly_has_is_setting_up() {
        let judge = |state, flags, ticks| {
            is_setting_up(&format!("7 (a) S (b) {state} 1 7 7 0 -1 {flags} 9 0 0 0 {ticks} 1 0 0 20 0 1"))
        };
        let (forked, executed) = (0x40_0040, 0x40_0000);
        assert_eq!([judge("R", forked, 0), judge("D", forked, 3)], [Some(true); 2]);
        assert_eq!([judge("S", forked, 0), judge("R", executed, 0), judge("R", forked, 4)], [Some(false); 3]);
        assert_eq!(is_setting_up(""), None);
    }
}
