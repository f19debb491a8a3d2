//! Gives instructions their meaning, as the steps of the stages that the target needs.
//!
//! One translator serves every [`Pass`]. Only the online one knows all variables, so code that needs a value does
//! nothing where it gets none: the offline pass has refused such an instruction before, and a check leaves it for
//! the online pass.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api::{
    build::{BuildStage, BuildStep, SCRATCH, Stage, Step, StepKind, expand, quote},
    image::ImageConfig,
};

use super::{
    Dockerfile, Fault, Outcome, Prepared, at,
    outline::{Outline, Section, find},
    prepare::Online,
    remote::redact,
    scope::{Scope, declarations},
    settings::{self, Settings},
    syntax::{self, Instruction},
};

/// Begins the name of a base that is one of the server's templates. No image's name can.
const TEMPLATE_PREFIX: &str = "template://";
/// Arguments that reach every `RUN` without being declared, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

#[derive(Clone, Copy)]
pub enum Pass<'a> {
    /// Asks nobody, and refuses what a plain plan cannot express.
    Offline,
    /// Asks nobody, and only looks for faults. Its plan is not fit to be built.
    Check,
    Online(&'a Online),
}

/// What a stage passes on to those made from it.
#[derive(Clone, Default)]
struct State {
    scope: Scope,
    settings: Settings,
}

pub struct Translator<'a> {
    pub file: &'a Dockerfile,
    pub pass: Pass<'a>,
    pub prepared: Prepared,
    outline: &'a Outline<'a>,
    /// For each section that has been translated, its place among the plan's stages and its final state.
    done: BTreeMap<usize, (usize, State)>,
    /// The places of the stages that stand for images to copy from or to mount, by name.
    images: BTreeMap<String, usize>,
    /// The places of the stages that stand for parts of the context, by path.
    pub binds: BTreeMap<String, usize>,
    /// The names of the `ARG`s in the file, and in the triggers that have run.
    declared: BTreeSet<String>,
    /// What replaces the first image that a `FROM` leads to. That is the target's, since a stage begins with its base.
    replacement: Option<String>,
}

pub fn translate(file: &Dockerfile, pass: Pass) -> Outcome<Prepared> {
    let outline = Outline::new(&file.source, &file.options)?;
    let declared = file.source.iter().filter(|instruction| instruction.keyword == "ARG").flat_map(declarations);
    let mut translator = Translator {
        file,
        pass,
        prepared: Prepared::default(),
        outline: &outline,
        done: BTreeMap::new(),
        images: BTreeMap::new(),
        binds: BTreeMap::new(),
        declared: declared.flatten().map(|(name, _)| name.to_owned()).collect(),
        replacement: file.base.clone(),
    };
    let (_, state) = translator.stage(outline.target)?;
    let Translator { mut prepared, declared, .. } = translator;
    prepared.plan.docker = true;
    prepared.plan.last = prepared.plan.stages.pop().unwrap_or_default();
    prepared.plan.image_config = Some(state.settings.config);
    for name in file.options.arguments.keys().filter(|name| !declared.contains(*name) && !is_proxy(name)) {
        prepared.notices.push(format!("{} has no ARG {name}, so its value is not used", file.name));
    }
    Ok(prepared)
}

fn is_proxy(name: &str) -> bool {
    PROXIES.contains(&&*name.to_ascii_lowercase())
}

fn external(name: &str) -> Outcome<BuildStage> {
    match name.strip_prefix(TEMPLATE_PREFIX) {
        _ if name.is_empty() => Err("the image's name is empty; give its ARG a value, before the first FROM".into()),
        Some(template) => Ok(Stage { from_template: Some(template.into()), ..Stage::default() }.into()),
        None => Ok(Stage { from_image: Some(name.into()), ..Stage::default() }.into()),
    }
}

pub fn unsupported(instruction: &Instruction, flag: &str) -> Fault {
    let advice = match flag {
        "platform" => "sandboxes are linux/amd64",
        "device" => "sandboxes have none of the host's devices",
        _ => "remove it",
    };
    format!("this use of {} --{flag} is not supported; {advice}", instruction.keyword).into()
}

pub fn step(kind: StepKind, args: Vec<String>) -> BuildStep {
    Step { kind, args, ..Step::default() }.into()
}

impl Translator<'_> {
    /// Adds a section to the plan, after the stages that it needs.
    fn stage(&mut self, index: usize) -> Outcome<(usize, State)> {
        if let Some(done) = self.done.get(&index) {
            return Ok(done.clone());
        }
        let Section { from, body, .. } = self.outline.sections[index];
        let (mut stage, mut state) = at(from, self.base(index))?;
        for (name, value) in self.file.options.arguments.iter().filter(|(name, _)| is_proxy(name)) {
            let mut proxy = step(StepKind::Arg, vec![name.clone(), quote(value)]);
            // The label stands in for the value, which may hold a password.
            proxy.step.label = Some(format!("--build-arg {name}"));
            stage.steps.push(proxy);
            state.scope.set(name, Some(value.clone()));
        }
        for text in state.settings.begin_stage() {
            let steps = self.trigger(index, &text, &mut state).map_err(|fault| match fault.line {
                Some(_) => fault,
                None => from.fault(format!("the base's ONBUILD {}: {}", summary(&text), fault.message)),
            });
            stage.steps.extend(steps?);
        }
        for instruction in body {
            stage.steps.extend(at(instruction, self.labelled_steps(index, instruction, &mut state))?);
        }
        let done = (self.add(stage), state);
        self.done.insert(index, done.clone());
        Ok(done)
    }

    pub fn add(&mut self, stage: BuildStage) -> usize {
        self.prepared.plan.stages.push(stage);
        self.prepared.plan.stages.len() - 1
    }

    fn base(&mut self, index: usize) -> Outcome<(BuildStage, State)> {
        let Outline { sections, globals, .. } = self.outline;
        let Section { from, base, .. } = sections[index];
        for (flag, value) in from.flags().0 {
            let value = expand(&from.word(value), globals)?;
            let is_ours = ["", "linux/amd64", "linux/x86_64", "amd64", "x86_64", "linux"].contains(&&*value);
            if flag != "platform" || !is_ours {
                return Err(unsupported(from, flag));
            }
        }
        let name = expand(&from.word(base), globals)?;
        if let Some(parent) = find(&sections[..index], &name) {
            let (place, state) = self.stage(parent)?;
            // The parent's triggers have an effect after all.
            for trigger in sections[parent].body.iter().filter(|instruction| instruction.keyword == "ONBUILD") {
                let notice = self.notice(trigger, &settings::no_effect(trigger));
                self.prepared.notices.retain(|other| *other != notice);
            }
            return Ok((Stage { from_stage: Some(place), ..Stage::default() }.into(), state));
        }
        let name = self.replacement.take().unwrap_or(name);
        let stage = external(&name)?;
        let config = match self.pass {
            Pass::Check | Pass::Online(_) if name == SCRATCH => ImageConfig::default(),
            Pass::Online(online) => online.config(&stage, from.line)?,
            Pass::Offline | Pass::Check => return Ok((stage, State::default())),
        };
        Ok((stage, State { scope: Scope::of(&config), settings: Settings::of(config) }))
    }

    /// Runs one of the base's `ONBUILD` instructions, as if it stood on the line of the `FROM`.
    fn trigger(&mut self, index: usize, text: &str, state: &mut State) -> Outcome<Vec<BuildStep>> {
        let mut instruction = syntax::trigger(text)?;
        instruction.line = self.outline.sections[index].from.line;
        self.labelled_steps(index, &instruction, state)
    }

    fn labelled_steps(
        &mut self,
        index: usize,
        instruction: &Instruction,
        state: &mut State,
    ) -> Outcome<Vec<BuildStep>> {
        let mut steps = self.steps(index, instruction, state)?;
        for step in &mut steps {
            step.step.label = Some(self.label(instruction));
        }
        Ok(steps)
    }

    pub fn label(&self, instruction: &Instruction) -> String {
        let prefix = if instruction.is_trigger { "ONBUILD " } else { "" };
        self.notice(instruction, &format!("{prefix}{} {}", instruction.keyword, summary(&instruction.text)))
    }

    /// `text`, after the place of the instruction.
    pub fn notice(&self, instruction: &Instruction, text: &str) -> String {
        format!("{}:{}: {text}", self.file.name, instruction.line)
    }

    /// Refuses `what` in the offline pass, whose plan has no way to say it.
    pub fn refuse_offline(&self, what: &str) -> Outcome<()> {
        match self.pass {
            Pass::Offline => Err(format!("{what} is not supported in a plain plan; use Client::prepare_build").into()),
            Pass::Check | Pass::Online(_) => Ok(()),
        }
    }

    fn steps(&mut self, index: usize, instruction: &Instruction, state: &mut State) -> Outcome<Vec<BuildStep>> {
        let Instruction { keyword, text, .. } = instruction;
        let State { scope, settings } = state;
        let single_word = |kind| -> Outcome<BuildStep> {
            scope.value(&instruction.word(text))?;
            Ok(step(kind, vec![instruction.word(text)]))
        };
        Ok(match keyword.as_str() {
            "RUN" => vec![self.run(index, instruction, scope, &settings.config.shell_or_default())?],
            "COPY" | "ADD" => self.copy(index, instruction, scope)?,
            "WORKDIR" => vec![single_word(StepKind::Workdir)?],
            "USER" if instruction.split(text).len() > 1 => return Err("write USER NAME, or USER NAME:GROUP".into()),
            "USER" => vec![single_word(StepKind::User)?],
            "ENV" => vec![step(StepKind::Env, scope.set_environment(instruction)?)],
            "ARG" => self.arguments(instruction, scope)?,
            _ if keyword != "SHELL" && matches!(self.pass, Pass::Offline) => {
                settings.keep_trigger(instruction);
                self.prepared.notices.push(self.notice(instruction, &settings::no_effect(instruction)));
                Vec::new()
            }
            _ => {
                settings.apply(instruction, scope)?;
                Vec::new()
            }
        })
    }

    fn arguments(&mut self, instruction: &Instruction, scope: &mut Scope) -> Outcome<Vec<BuildStep>> {
        let mut steps = Vec::new();
        for (name, default) in declarations(instruction)? {
            self.declared.insert(name.to_owned());
            let given = self.file.options.arguments.get(name).map(|value| quote(value));
            let global = self.outline.globals.get(name).map(|value| quote(value));
            if let Some(word) = given.or(default).or(global)
                && scope.set_argument(name, scope.value(&word)?)
            {
                steps.push(step(StepKind::Arg, vec![name.into(), word]));
            }
        }
        Ok(steps)
    }

    /// The place in the plan of what the `--from` of a copy, or the `from` of a mount, names in section `index`.
    pub fn source_stage(&mut self, index: usize, word: &str) -> Outcome<usize> {
        if word.contains('$') {
            return Err("--from takes no variables; name a stage that begins with FROM $VARIABLE AS NAME".into());
        }
        let name = expand(word, &BTreeMap::new())?;
        match name.parse().ok().or_else(|| find(&self.outline.sections, &name)) {
            Some(source) if source < index => Ok(self.stage(source)?.0),
            Some(_) => Err(format!("--from={name} must name a stage before this one").into()),
            None => {
                if let Some(place) = self.images.get(&name) {
                    return Ok(*place);
                }
                let place = self.add(external(&name)?);
                self.images.insert(name, place);
                Ok(place)
            }
        }
    }
}

/// The beginning of an instruction's text, on one line and with no URL's password.
fn summary(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("{:.200}", redact(&line))
}
