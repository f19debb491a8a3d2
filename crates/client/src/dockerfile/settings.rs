//! The instructions that change the image's configuration, and not its files.

use aenv_api::{
    image::{Healthcheck, ImageConfig},
    service::signal_number,
    units::nanoseconds,
};
use serde_json::Value;

use super::{
    Outcome,
    scope::{Scope, pairs},
    stages::unsupported,
    syntax::{self, Instruction, json},
    values::unquote,
};

/// Holds `MAINTAINER`, for which an image's configuration has no field.
const AUTHORS_LABEL: &str = "org.opencontainers.image.authors";
const MILLISECOND: i64 = 1_000_000;

#[derive(Clone, Default)]
pub struct Settings {
    pub config: ImageConfig,
    /// Whether this stage has set `CMD`, which an `ENTRYPOINT` then leaves alone.
    has_own_command: bool,
}

impl Settings {
    /// The server works out the variables, the user and the directory from the steps, so none are kept here.
    pub fn of(mut config: ImageConfig) -> Self {
        config.env.clear();
        config.user.clear();
        config.working_dir.clear();
        Self { config, has_own_command: false }
    }

    /// Makes the base's settings those of a new stage, and returns the triggers to run, which are not passed on.
    pub fn begin_stage(&mut self) -> Vec<String> {
        self.has_own_command = false;
        std::mem::take(&mut self.config.on_build)
    }

    /// Remembers an `ONBUILD`, unchecked, and passes over any other instruction.
    pub fn keep_trigger(&mut self, instruction: &Instruction) {
        if instruction.keyword == "ONBUILD" {
            self.config.on_build.push(instruction.with_documents(&instruction.text));
        }
    }

    pub fn apply(&mut self, instruction: &Instruction, scope: &Scope) -> Outcome<()> {
        let Instruction { keyword, text, .. } = instruction;
        let config = &mut self.config;
        match keyword.as_str() {
            "SHELL" => {
                let shell = json(text).filter(|shell| !shell.is_empty());
                config.shell = shell.ok_or(r#"write SHELL as a JSON array, such as ["/bin/bash", "-c"]"#)?;
            }
            "CMD" => {
                config.cmd = command(text, config);
                self.has_own_command = true;
            }
            "ENTRYPOINT" => {
                config.entrypoint = command(text, config);
                // Docker runs this as no entrypoint at all.
                if config.entrypoint == [""] {
                    config.entrypoint.clear();
                }
                if !self.has_own_command {
                    config.cmd.clear();
                }
            }
            "HEALTHCHECK" => config.healthcheck = Some(healthcheck(instruction)?),
            "LABEL" => {
                for (name, value) in pairs(instruction)? {
                    config.labels.extend(scope.value(&name)?.zip(scope.value(&value)?));
                }
            }
            "MAINTAINER" => {
                config.labels.insert(AUTHORS_LABEL.to_owned(), text.clone());
            }
            "EXPOSE" => {
                // One variable may hold several ports.
                for port in scope.value(&instruction.word(text))?.unwrap_or_default().split_whitespace() {
                    let ports = ports(port).ok_or(format!("{port} is not a port; write it like 80 or 53-55/udp"))?;
                    config.exposed_ports.extend(ports.into_iter().map(member));
                }
            }
            "VOLUME" => {
                for word in instruction.list(text) {
                    match scope.value(&word)? {
                        Some(path) if path.trim().is_empty() => return Err("a volume's path is empty".into()),
                        path => config.volumes.extend(path.map(|path| member(path.trim().to_owned()))),
                    }
                }
            }
            "STOPSIGNAL" => {
                if let Some(signal) = scope.value(&instruction.word(text))? {
                    signal_number(&signal).ok_or(format!("{signal:?} is not a signal; write it like SIGTERM or 15"))?;
                    config.stop_signal = signal;
                }
            }
            "ONBUILD" => {
                syntax::trigger(&instruction.with_documents(text))?;
                self.keep_trigger(instruction);
            }
            _ => return Err(format!("{keyword} cannot be used here").into()),
        }
        Ok(())
    }
}

/// What to say of such an instruction where the plan keeps no configuration.
pub fn no_effect(Instruction { keyword, .. }: &Instruction) -> String {
    let advice = match keyword.as_str() {
        "CMD" | "ENTRYPOINT" => "; --start-cmd leaves a program running",
        "HEALTHCHECK" => "; --ready-cmd and --probe wait for a program to be ready",
        "EXPOSE" => ", where every port can be reached",
        _ => "",
    };
    format!("{keyword} has no effect on a sandbox{advice}")
}

/// A configuration writes a set as a map to empty objects.
fn member(key: String) -> (String, Value) {
    (key, Value::Object(Default::default()))
}

fn command(text: &str, config: &ImageConfig) -> Vec<String> {
    json(text).unwrap_or_else(|| [config.shell_or_default(), vec![text.to_owned()]].concat())
}

/// Each port of `[HOST:]FIRST[-LAST][/PROTOCOL]`. Docker accepts the host's part, and drops it.
fn ports(text: &str) -> Option<Vec<String>> {
    let own = text.rsplit(':').next()?;
    let (range, protocol) = own.split_once('/').unwrap_or((own, ""));
    let protocol = if protocol.is_empty() { "tcp".to_owned() } else { protocol.to_ascii_lowercase() };
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let range = first.parse::<u16>().ok()?..=last.parse().ok()?;
    let is_valid = !range.is_empty() && matches!(&*protocol, "tcp" | "udp" | "sctp");
    is_valid.then(|| range.map(|port| format!("{port}/{protocol}")).collect())
}

fn healthcheck(instruction: &Instruction) -> Outcome<Healthcheck> {
    let (flags, text) = instruction.flags();
    let mut check = Healthcheck::default();
    for (flag, value) in flags {
        let value = unquote(value);
        let time = || {
            let time = nanoseconds(&value).filter(|time| *time == 0 || *time >= MILLISECOND);
            time.ok_or(format!("--{flag}={value} is not a time of at least 1ms; write it like 30s or 1m30s"))
        };
        match flag {
            "interval" => check.interval = time()?,
            "timeout" => check.timeout = time()?,
            "start-period" => check.start_period = time()?,
            "start-interval" => check.start_interval = time()?,
            "retries" => check.retries = value.parse::<u32>().map_err(|_| "--retries takes a whole number")?.into(),
            _ => return Err(unsupported(instruction, flag)),
        }
    }
    let (kind, command) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let command = command.trim_start();
    check.test = match (&*kind.to_ascii_uppercase(), json(command)) {
        ("NONE", _) if command.is_empty() => vec!["NONE".to_owned()],
        ("CMD", Some(words)) if !words.is_empty() => [vec!["CMD".to_owned()], words].concat(),
        ("CMD", None) if !command.is_empty() => vec!["CMD-SHELL".to_owned(), command.to_owned()],
        _ => return Err("write HEALTHCHECK [OPTIONS] CMD COMMAND, or HEALTHCHECK NONE".into()),
    };
    Ok(check)
}
