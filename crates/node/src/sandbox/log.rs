//! A sandbox's log: its events, its record of what it did, the end of its console, and the output of its services.

use aenv_api::{
    activity::{Activity, Command, Exit, MemoryKill, Refusal, Usage},
    observation::{Level, LogEntry},
    service::{Line, LineKind},
};
use aenv_catalog::{Sandbox as Record, State};
use jiff::Timestamp;

/// Begins the text of an event that its user should hear of.
const WARNING: &str = "warning: ";

pub fn warn(record: &mut Record, text: &str) {
    record.note(format!("{WARNING}{text:.4000}"));
}

/// What the client that has just started a sandbox should be told.
pub fn notice(record: &Record) -> Option<&str> {
    record.history.iter().find_map(|event| event.text.strip_prefix(WARNING).filter(|_| !event.is_console))
}

fn of_service(Line { timestamp, service, kind, text }: Line) -> LogEntry {
    let (level, source) = match kind {
        LineKind::Stdout => (Level::Info, "stdout"),
        LineKind::Stderr => (Level::Info, "stderr"),
        LineKind::Event => (Level::Info, "lifecycle"),
        LineKind::Failure => (Level::Error, "lifecycle"),
    };
    let fields = [("source".to_owned(), source.to_owned()), ("service".to_owned(), service)].into();
    LogEntry { timestamp, level, message: text, fields }
}

fn entry(timestamp: Timestamp, level: Level, source: &str, message: &str) -> LogEntry {
    LogEntry {
        timestamp,
        level,
        message: message.to_owned(),
        fields: [("source".to_owned(), source.to_owned())].into(),
    }
}

fn of_command(Command { started_at, argv, user, service, pid, exit, .. }: &Command) -> LogEntry {
    let quoter = shlex::Quoter::new().allow_nul(true);
    let line = quoter.join(argv.iter().map(String::as_str)).unwrap_or_default();
    let outcome = match exit {
        Some(Exit { code, duration_ms, timed_out, out_of_memory, .. }) => {
            let cause = match (timed_out, out_of_memory) {
                (true, _) => ", past its timeout",
                (_, true) => ", out of memory",
                _ => "",
            };
            format!("exit {code} after {:.3} s{cause}", *duration_ms as f64 / 1000.0)
        }
        None if pid.is_some() => "no exit seen".to_owned(),
        None => "sent, and not confirmed by the guest".to_owned(),
    };
    let user = if user.is_empty() { "the default user" } else { user };
    let mut entry = entry(*started_at, Level::Info, "command", &format!("{line} (as {user}, {outcome})"));
    entry.fields.extend(service.clone().map(|name| ("service".to_owned(), name)));
    entry
}

fn of_refusal(refusal: &Refusal) -> LogEntry {
    let cause = if refusal.by_policy { "its network policy denies it" } else { "the address is closed to sandboxes" };
    let cause = refusal.cause.as_deref().unwrap_or(cause);
    entry(refusal.time, Level::Warn, "network", &format!("{refusal} was refused: {cause}"))
}

fn of_kill(MemoryKill { time, pid, name, bytes, .. }: &MemoryKill) -> LogEntry {
    let message = format!("out of memory: the kernel killed {name} (process {pid}), which had {}", mebibytes(*bytes));
    entry(*time, Level::Warn, "memory", &message)
}

fn describe_usage(Usage { cpu_ms, sent_bytes, received_bytes, memory_bytes, disk_bytes, .. }: Usage) -> String {
    let (sent, received) = (mebibytes(sent_bytes), mebibytes(received_bytes));
    let mut text = format!("it used {:.1} s of CPU, sent {sent} and received {received}", cpu_ms as f64 / 1000.0);
    if let Some((memory, disk)) = memory_bytes.zip(disk_bytes) {
        text += &format!("; it last had {} in memory and {} on disk", mebibytes(memory), mebibytes(disk));
    }
    text
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// Oldest first.
pub fn entries(record: &Record, activity: &Activity, console: &str, services: Vec<Line>) -> Vec<LogEntry> {
    // The console's lines have no times of their own, so they get that of the start or of the end.
    let lines = |time: Timestamp, text: &str| -> Vec<_> {
        let lines = text.lines().filter(|line| !line.trim().is_empty());
        lines.map(|line| entry(time, Level::Debug, "console", line)).collect()
    };
    let mut entries = lines(record.started_at, console);
    for event in &record.history {
        entries.extend(match event.is_console {
            true => lines(event.time, &event.text),
            false if event.text.starts_with(WARNING) => vec![entry(event.time, Level::Warn, "lifecycle", &event.text)],
            false => vec![entry(event.time, Level::Info, "lifecycle", &event.text)],
        });
    }
    if let Some(first) = activity.commands.first().filter(|_| activity.is_truncated) {
        let message = "its record is full, and has only the latest commands and the first refusals and kills";
        entries.push(entry(first.started_at, Level::Warn, "lifecycle", message));
    }
    entries.extend(activity.commands.iter().map(of_command));
    entries.extend(activity.refusals.iter().map(of_refusal));
    entries.extend(activity.memory_kills.iter().map(of_kill));
    if let State::Ended { ending, cause, .. } = &record.state {
        if activity.usage != Usage::default() {
            entries.push(entry(record.end_at, Level::Info, "usage", &describe_usage(activity.usage)));
        }
        let level = if ending.is_intended() { Level::Info } else { Level::Error };
        entries.push(entry(record.end_at, level, "lifecycle", &format!("it ended: {cause}")));
    }
    entries.extend(services.into_iter().map(of_service));
    entries.sort_by_key(|entry| entry.timestamp);
    entries
}
