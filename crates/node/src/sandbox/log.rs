//! A sandbox's log: the events in its record, and the end of its console.

use aenv_api::observation::{Level, LogEntry};
use aenv_catalog::{Sandbox as Record, State};
use jiff::Timestamp;

/// Oldest first.
pub fn entries(record: &Record, console: &str) -> Vec<LogEntry> {
    let entry = |timestamp, level, source: &str, message: &str| LogEntry {
        timestamp,
        level,
        message: message.to_owned(),
        fields: [("source".to_owned(), source.to_owned())].into(),
    };
    // The console's lines have no times of their own, so they get that of the start or of the end.
    let lines = |time: Timestamp, text: &str| -> Vec<_> {
        let lines = text.lines().filter(|line| !line.trim().is_empty());
        lines.map(|line| entry(time, Level::Debug, "console", line)).collect()
    };
    let mut entries = lines(record.started_at, console);
    for event in &record.history {
        entries.extend(match event.is_console {
            true => lines(event.time, &event.text),
            false => vec![entry(event.time, Level::Info, "lifecycle", &event.text)],
        });
    }
    if let State::Ended { ending, cause, .. } = &record.state {
        let level = if ending.is_intended() { Level::Info } else { Level::Error };
        entries.push(entry(record.end_at, level, "lifecycle", &format!("it ended: {cause}")));
    }
    entries.sort_by_key(|entry| entry.timestamp);
    entries
}
