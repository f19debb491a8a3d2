//! Why a hypervisor's process ended, as its exit status and its console tell.

use std::fmt;

use crate::{
    console::Console,
    process::{Process, Status},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitReason {
    /// The guest's kernel panicked for lack of memory.
    OutOfMemory,
    /// The guest's kernel panicked for another reason.
    Panic,
    /// The guest rebooted or powered off.
    Shutdown,
    /// The hypervisor failed by itself, which a guest can cause.
    Crash,
    /// The hypervisor was killed, or the cause of its end is unknown.
    Killed,
}

/// Programs decide by the reason. The text that it displays is for people, and may be reworded.
#[derive(Debug, Clone)]
pub struct Exit {
    pub reason: ExitReason,
    description: String,
}

impl Exit {
    pub(crate) async fn wait(process: &Process, console: &Console) -> Self {
        let status = process.status().await;
        let output = console.tail();
        let exit = Self::read(status, &output);
        if matches!(exit.reason, ExitReason::OutOfMemory | ExitReason::Panic) {
            // The console goes with the machine, and only it says where the kernel was.
            tracing::warn!(console = ?output, "a guest's kernel panicked");
        }
        exit
    }

    fn read(status: Status, output: &str) -> Self {
        if let Some((_, message)) = output.lines().find_map(|line| line.split_once("Kernel panic - not syncing: ")) {
            let lacked_memory = message.contains("deadlocked on memory") || message.contains("Out of memory");
            let reason = if lacked_memory { ExitReason::OutOfMemory } else { ExitReason::Panic };
            return Self { reason, description: format!("the guest's kernel panicked: {}", message.trim()) };
        }
        if output.contains("Unexpected exit reason on vcpu run: Shutdown") {
            let description = "the guest's kernel panicked: its CPU reset itself on a triple fault".to_owned();
            return Self { reason: ExitReason::Panic, description };
        }
        // QEMU catches SIGTERM, and then exits as it does for a guest that powers off.
        let was_killed = matches!(status, Status::Signal(libc::SIGKILL | libc::SIGTERM) | Status::Unknown)
            || output.contains("terminating on signal");
        let left_by_itself = status == Status::Code(0) && !was_killed;
        if left_by_itself || output.contains("reboot: ") {
            return Self { reason: ExitReason::Shutdown, description: "the guest rebooted or powered off".to_owned() };
        }
        let is_routine =
            |line: &str| line.is_empty() || line.contains("aenv-guest: ready") || line.contains("vmdescription");
        let remarks: Vec<_> = output.lines().map(str::trim).filter(|line| !is_routine(line)).collect();
        let mut description = format!("the hypervisor {status}");
        for remark in &remarks[remarks.len().saturating_sub(3)..] {
            description += &format!("; {remark}");
        }
        let reason = if was_killed { ExitReason::Killed } else { ExitReason::Crash };
        Self { reason, description }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.description)
    }
}

impl std::error::Error for Exit {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_and_the_console_give_the_reason() {
        let clean = Status::Code(0);
        for (status, output, reason) in [
            (clean, "[1.0] Kernel panic - not syncing: System is deadlocked on memory\n", ExitReason::OutOfMemory),
            (clean, "Out of memory: Killed process 7\nKernel panic - not syncing: sysrq\n", ExitReason::Panic),
            (Status::Code(1), "Unexpected exit reason on vcpu run: Shutdown\n", ExitReason::Panic),
            (Status::Unknown, "reboot: Power down\n", ExitReason::Shutdown),
            (clean, "", ExitReason::Shutdown),
            (clean, "qemu: terminating on signal 15\n", ExitReason::Killed),
            (Status::Signal(libc::SIGKILL), "", ExitReason::Killed),
            (Status::Unknown, "", ExitReason::Killed),
            (Status::Signal(libc::SIGSEGV), "Firecracker panicked\n", ExitReason::Crash),
            (Status::Code(1), "", ExitReason::Crash),
        ] {
            assert_eq!(Exit::read(status, output).reason, reason, "{output}");
        }
        let killed = Exit::read(Status::Signal(9), "a\nb\naenv-guest: ready\n\n c \nd\n");
        assert_eq!(killed.to_string(), "the hypervisor was killed by signal 9; b; c; d");
    }
}
