//! `RUN --mount`.

use std::collections::BTreeMap;

use aenv_api::{
    agent::process::Base64,
    build::{BuildStage, MountKind, RunMount, SCRATCH, Stage, StepKind, quote},
    ignore::components,
    units::bytes,
};

use super::{
    Outcome,
    context::{Selection, escape},
    scope::Scope,
    stages::{Translator, step},
    syntax::Instruction,
    values::{boolean, fields},
};

const SECRETS_DIRECTORY: &str = "/run/secrets";
const MAX_SECRETS_SIZE: usize = 500 << 10;

/// A mount's options, each under its main name and with its variables replaced.
struct MountOptions(BTreeMap<&'static str, String>);

impl MountOptions {
    /// Gives nothing if a value depends on a base that has not been seen.
    fn parse(text: &str, instruction: &Instruction, scope: &Scope) -> Outcome<Option<Self>> {
        let mut options = BTreeMap::new();
        for field in fields(text) {
            let (key, word) = field.split_once('=').unwrap_or((&field, ""));
            let key = key.to_ascii_lowercase();
            let name = main_name(&key).ok_or(format!("a mount has no option {key:?}"))?;
            if !field.contains('=') && !matches!(name, "ro" | "rw" | "required") {
                return Err(format!("write the mount's {key} as {key}=VALUE").into());
            }
            let word = instruction.word(word);
            // Which stages are built may not depend on variables, so `from` stays a word and is checked as one.
            let value = if name == "from" { Some(word) } else { scope.value(&word)? };
            let Some(value) = value else { return Ok(None) };
            // Of `ro` and `rw`, the later counts.
            match name {
                "rw" => options.insert("ro", (!boolean(&key, &value)?).to_string()),
                _ => options.insert(name, value),
            };
        }
        Ok(Some(Self(options)))
    }

    /// An empty value is the same as none.
    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn switch(&self, name: &str) -> Outcome<Option<bool>> {
        Ok(self.0.get(name).map(|value| boolean(name, value)).transpose()?)
    }

    fn number<T>(&self, name: &str, example: &str, read: impl Fn(&str) -> Option<T>) -> Outcome<Option<T>> {
        let number = |text| read(text).ok_or(format!("{name}={text} is not valid; write it like {name}={example}"));
        Ok(self.text(name).map(number).transpose()?)
    }

    /// Refuses the options that this kind of mount has no use for, but for those that Docker passes over.
    fn check(&self, kind: &str) -> Outcome<()> {
        let is_misplaced = |name: &str| match name {
            "required" => !matches!(kind, "secret" | "ssh"),
            "mode" | "uid" | "gid" => !matches!(kind, "secret" | "ssh" | "cache"),
            "size" => kind != "tmpfs",
            "sharing" => kind != "cache",
            "from" => kind == "secret",
            _ => false,
        };
        if let Some(name) = self.0.keys().find(|name| is_misplaced(name)) {
            return Err(format!("a mount of type {kind} has no option {name}").into());
        }
        // Each step has a copy of its own, which satisfies all three.
        match self.text("sharing").map(str::to_ascii_lowercase).as_deref() {
            None | Some("shared" | "private" | "locked") => Ok(()),
            Some(_) => Err("a cache's sharing is shared, private or locked".into()),
        }
    }
}

fn main_name(key: &str) -> Option<&'static str> {
    const NAMES: &str = "type from source target ro rw required size id sharing mode uid gid env";
    match key {
        "src" => Some("source"),
        "dst" | "destination" => Some("target"),
        "readonly" => Some("ro"),
        "readwrite" => Some("rw"),
        _ => NAMES.split(' ').find(|name| *name == key),
    }
}

/// The path with no `.`, `..` or doubled slashes, from the root.
fn rooted(path: &str) -> String {
    format!("/{}", components(path).join("/"))
}

impl Translator<'_> {
    /// Gives nothing for a mount that is left out.
    pub fn mount(
        &mut self,
        index: usize,
        instruction: &Instruction,
        scope: &Scope,
        text: &str,
    ) -> Outcome<Option<RunMount>> {
        let Some(options) = MountOptions::parse(text, instruction, scope)? else { return Ok(None) };
        let kind = options.text("type").unwrap_or("bind").to_ascii_lowercase();
        let mut mount = RunMount::default();
        mount.kind = match kind.as_str() {
            "bind" => MountKind::Bind,
            "cache" => MountKind::Cache,
            "secret" => MountKind::Secret,
            "tmpfs" => MountKind::Tmpfs,
            "ssh" => return self.leave_out_agent(instruction, &options).map(|()| None),
            _ => return Err(format!("a mount's type is bind, cache, secret, tmpfs or ssh, not {kind}").into()),
        };
        options.check(&kind)?;
        mount.target = options.text("target").map(String::from);
        mount.read_only = options.switch("ro")?.unwrap_or(matches!(mount.kind, MountKind::Bind | MountKind::Secret));
        mount.uid = options.number("uid", "1000", |text| text.parse().ok())?.unwrap_or(0);
        mount.gid = options.number("gid", "1000", |text| text.parse().ok())?.unwrap_or(0);
        let octal = |text: &str| u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
        mount.mode = options.number("mode", "0440", octal)?;
        mount.size = options.number("size", "100m", bytes)?.filter(|size| *size > 0);
        if mount.target.as_ref().is_some_and(|target| target.starts_with('/') && rooted(target) == "/") {
            return Err("a mount's target cannot be /".into());
        }
        if mount.kind == MountKind::Secret {
            return self.secret(mount, &options).map(Some);
        }
        let target = options.text("target").ok_or("the mount needs a target; add target=PATH")?;
        if mount.kind == MountKind::Cache {
            let default = if target.starts_with('/') { rooted(target) } else { target.to_owned() };
            mount.id = options.text("id").map_or(default, String::from);
        }
        let source = rooted(options.text("source").unwrap_or("/"));
        mount.from_stage = match (mount.kind, options.text("from")) {
            (MountKind::Bind | MountKind::Cache, Some(from)) => Some(self.source_stage(index, from)?),
            (MountKind::Bind, None) => Some(self.context_stage(instruction, &source)?),
            _ => None,
        };
        mount.source = (mount.from_stage.is_some() && source != "/").then_some(source);
        Ok(Some(mount))
    }

    fn leave_out_agent(&mut self, instruction: &Instruction, options: &MountOptions) -> Outcome<()> {
        let advice = "pass a key with --mount=type=secret";
        options.check("ssh")?;
        if options.switch("required")? == Some(true) {
            return Err(format!("an SSH agent is required, and none can reach a build; {advice}").into());
        }
        let notice = self.notice(instruction, &format!("the step runs without an SSH agent; {advice}"));
        self.prepared.notices.push(notice);
        Ok(())
    }

    fn secret(&mut self, mut mount: RunMount, options: &MountOptions) -> Outcome<RunMount> {
        let last_name = |path| components(path).pop();
        let id = match (options.text("id"), options.text("source")) {
            (Some(_), Some(_)) => return Err("a secret's id and source are the same thing; give only one".into()),
            (id, source) => id.or(source).or(options.text("target").and_then(last_name)),
        };
        let id = id.ok_or("the secret needs an id or a target")?;
        mount.id = id.to_owned();
        mount.env = options.text("env").map(String::from);
        if mount.target.is_none() && mount.env.is_none() {
            let name = last_name(id).ok_or(format!("the secret {id} needs a target"))?;
            mount.target = Some(format!("{SECRETS_DIRECTORY}/{name}"));
        }
        let is_required = options.switch("required")?.unwrap_or(false);
        let secrets = &mut self.prepared.plan.secrets;
        if let Some(value) = self.file.secrets.get(id) {
            secrets.insert(id.to_owned(), Base64(value.clone()));
        } else if is_required {
            return Err(format!("the secret {id} is required; pass it with --secret id={id},src=FILE").into());
        }
        if secrets.values().map(|value| value.0.len()).sum::<usize>() > MAX_SECRETS_SIZE {
            return Err(format!("with {id}, the build's secrets are over {} KiB in all", MAX_SECRETS_SIZE >> 10).into());
        }
        Ok(mount)
    }

    /// The place in the plan of a stage that holds `path` of the context, at that same path.
    fn context_stage(&mut self, instruction: &Instruction, path: &str) -> Outcome<usize> {
        if let Some(place) = self.binds.get(path) {
            return Ok(*place);
        }
        let pattern = escape(path);
        let entries = self.file.context.select(&[&pattern], &Selection::default())?;
        // To the context, a name with an escaped wildcard is a pattern that may miss.
        if entries.is_empty() && path != "/" {
            return Err(format!("{path} is not in the context").into());
        }
        let mut copy = step(StepKind::Copy, vec![quote(&pattern), quote(path)]);
        copy.step.files_hash = self.upload(entries)?;
        copy.step.label = Some(self.notice(instruction, &format!("COPY {path} of the context, to mount it")));
        let mut stage = BuildStage::from(Stage { from_image: Some(SCRATCH.to_owned()), ..Stage::default() });
        stage.steps.push(copy);
        let place = self.add(stage);
        self.binds.insert(path.to_owned(), place);
        Ok(place)
    }
}
