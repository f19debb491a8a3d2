//! The log of a process that runs for long, on standard error.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io,
    panic::PanicHookInfo,
    str::FromStr,
};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// What the names of all our crates begin with.
const OURS: &str = "aenv";

#[derive(Debug, Clone, Copy, Default, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Which events are logged. A level by itself is for our own crates; libraries log only errors unless they are named.
#[derive(Clone)]
pub struct LogFilter(Targets);

impl Default for LogFilter {
    fn default() -> Self {
        Self(Targets::new().with_target(OURS, LevelFilter::INFO).with_default(LevelFilter::ERROR))
    }
}

impl FromStr for LogFilter {
    type Err = anyhow::Error;

    /// `Targets` has a parser too, but it takes a misspelt level for the name of a module.
    fn from_str(text: &str) -> Result<Self> {
        let mut targets = Self::default().0;
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (module, level) = part.split_once('=').unwrap_or((OURS, part));
            let module = module.trim().replace('-', "_");
            let is_path = |letter: char| letter.is_ascii_alphanumeric() || "_:".contains(letter);
            ensure!(
                !module.is_empty() && module.chars().all(is_path),
                "{part:?} names no module, as in aenv_node=debug"
            );
            targets = targets.with_target(module, parse_level(level.trim())?);
        }
        Ok(Self(targets))
    }
}

fn parse_level(text: &str) -> Result<LevelFilter> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "error" => LevelFilter::ERROR,
        "warn" | "warning" => LevelFilter::WARN,
        "info" => LevelFilter::INFO,
        "debug" => LevelFilter::DEBUG,
        "trace" => LevelFilter::TRACE,
        _ => bail!("{text:?} is not a level; use error, warn, info, debug or trace"),
    })
}

/// From now on a panic is logged too, as an error, which no filter leaves out.
pub fn init(format: LogFormat, filter: &LogFilter) {
    // A log that nobody reads any more must not end the process.
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    let log = tracing_subscriber::registry().with(filter.0.clone());
    match format {
        LogFormat::Text => log.with(lines).init(),
        LogFormat::Json => log.with(lines.json().flatten_event(true).with_span_list(false)).init(),
    }
    std::panic::set_hook(Box::new(log_panic));
}

fn log_panic(panic: &PanicHookInfo) {
    let thread = std::thread::current();
    let thread = thread.name().unwrap_or("unnamed");
    let location = panic.location().map(ToString::to_string).unwrap_or_default();
    let message = panic.payload_as_str().unwrap_or("no message");
    let backtrace = Backtrace::capture();
    let backtrace = (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string());
    tracing::error!(backtrace, "thread '{thread}' panicked at {location}: {message}");
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tracing::Level;

    use super::*;

    #[test]
    fn a_level_is_for_our_crates_and_a_module_can_have_its_own() {
        for (text, module, most) in [
            ("", "aenv_node::pool", Level::INFO),
            ("debug", "aenv_node::pool", Level::DEBUG),
            ("debug", "hyper", Level::ERROR),
            (" WARN , aenv-node = debug,", "aenv_node::pool", Level::DEBUG),
            ("aenv_node=debug,warn", "aenv_gateway", Level::WARN),
            ("sqlx=info", "sqlx::query", Level::INFO),
        ] {
            let LogFilter(targets) = text.parse().unwrap();
            for level in [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE] {
                assert_eq!(targets.would_enable(module, &level), level <= most, "{text:?} for {module} at {level}");
            }
        }
        for bad in ["verbose", "aenv_node", "aenv_node=loud", "=debug", "a b=debug", "off"] {
            assert!(bad.parse::<LogFilter>().is_err(), "{bad}");
        }
    }

    /// The log and the hook belong to the whole process, so the test starts itself again to panic.
    #[test]
    fn a_panic_is_one_error_in_the_log() {
        if std::env::var_os("AENV_TEST_PANIC").is_some() {
            init(LogFormat::Json, &"error".parse().unwrap());
            assert!(std::thread::spawn(|| panic!("on {}", "purpose")).join().is_err());
            return;
        }
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", "logging::tests::a_panic_is_one_error_in_the_log", "--nocapture"]);
        let output = again.env("AENV_TEST_PANIC", "1").output().unwrap();
        let line: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
        assert_eq!(line["level"], "ERROR");
        let message = line["message"].as_str().unwrap();
        assert!(
            message.contains("panicked at crates/aenv/src/logging.rs") && message.ends_with("on purpose"),
            "{message}"
        );
    }
}
