//! Gives instructions their meaning, as the steps of the stages that the target needs.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api::build::{DOCUMENTS_DIRECTORY, Document, Stage, Step, StepKind, expand, quote, references};

use super::{
    Fault, Options, Recipe,
    context::Context,
    scope::Scope,
    syntax::{Instruction, json},
};

/// Begins the name of a base that is one of the server's templates. No image's name can.
const TEMPLATE_PREFIX: &str = "template://";
/// Arguments that reach every `RUN` without being declared, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];
const PLATFORM: [(&str, &str); 4] = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
const MAX_STAGES: usize = 128;

/// A `FROM` and what follows it.
struct Section<'a> {
    from: &'a Instruction,
    base: &'a str,
    name: Option<String>,
    body: &'a [Instruction],
}

/// What a stage passes on to those made from it.
#[derive(Clone)]
struct State {
    scope: Scope,
    shell: Vec<String>,
}

struct Translator<'a> {
    file_name: &'a str,
    context: &'a Context,
    options: &'a Options,
    sections: &'a [Section<'a>],
    /// The `ARG`s before the first `FROM`.
    globals: BTreeMap<String, String>,
    /// For each section that has been translated, its place among the plan's stages and its final state.
    done: BTreeMap<usize, (usize, State)>,
    recipe: Recipe,
}

/// A fault in this instruction, or in a stage that it needs.
type Outcome<T> = Result<T, Fault>;

impl<T: Into<String>> From<T> for Fault {
    fn from(message: T) -> Self {
        Self { line: None, message: message.into() }
    }
}

fn at<T>(instruction: &Instruction, outcome: Outcome<T>) -> Outcome<T> {
    outcome.map_err(|fault| Fault { line: fault.line.or(Some(instruction.line)), ..fault })
}

pub fn translate(file_name: &str, source: &[Instruction], context: &Context, options: &Options) -> Outcome<Recipe> {
    let (head, body) = source.split_at(source.iter().take_while(|instruction| instruction.keyword == "ARG").count());
    let mut sections = Vec::new();
    for instructions in body.chunk_by(|_, next| next.keyword != "FROM") {
        sections.push(at(&instructions[0], section(instructions, &sections))?);
    }
    let target = match &options.target {
        None => sections.len().checked_sub(1).ok_or("there is no FROM")?,
        Some(name) => find(&sections, name).ok_or_else(|| {
            let names: Vec<_> = sections.iter().filter_map(|section| section.name.as_deref()).collect();
            format!("no stage is called {name}; the named stages are [{}]", names.join(", "))
        })?,
    };
    let mut globals = BTreeMap::new();
    for side in ["BUILD", "TARGET"] {
        globals.extend(PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.to_owned())));
    }
    for instruction in head {
        for (name, default) in at(instruction, declarations(instruction))? {
            let value = options.arguments.get(name).map(|value| quote(value)).or(default);
            let value = value.map(|word| expand(&word, &globals).map_err(|message| instruction.fault(message)));
            globals.extend(value.transpose()?.map(|value| (name.to_owned(), value)));
        }
    }
    let (done, recipe) = Default::default();
    let mut translator = Translator { file_name, context, options, sections: &sections, globals, done, recipe };
    translator.stage(target)?;
    let mut recipe = translator.recipe;
    recipe.plan.docker = true;
    recipe.plan.last = recipe.plan.stages.pop().unwrap_or_default();

    let declared = source.iter().filter(|instruction| instruction.keyword == "ARG").flat_map(declarations);
    let declared: BTreeSet<_> = declared.flatten().map(|(name, _)| name).collect();
    let unused = options.arguments.keys().filter(|name| !declared.contains(name.as_str()) && !is_proxy(name));
    recipe.notices.extend(unused.map(|name| format!("{file_name} has no ARG {name}, so its value is not used")));
    Ok(recipe)
}

fn section<'a>(instructions: &'a [Instruction], earlier: &[Section]) -> Outcome<Section<'a>> {
    let (from, body) = (&instructions[0], &instructions[1..]);
    let (base, name) = match from.split(from.flags().1)[..] {
        _ if from.keyword != "FROM" => return Err("only ARG may come before the first FROM".into()),
        _ if earlier.len() == MAX_STAGES => return Err(format!("there may be only {MAX_STAGES} stages").into()),
        [base] => (base, None),
        [base, keyword, name] if keyword.eq_ignore_ascii_case("AS") => (base, Some(name.to_lowercase())),
        _ => return Err("write FROM IMAGE, or FROM IMAGE AS NAME".into()),
    };
    match &name {
        Some(name) if !name.starts_with(char::is_alphabetic) => Err("a stage's name must begin with a letter".into()),
        Some(name) if find(earlier, name).is_some() => Err(format!("an earlier stage is called {name} too").into()),
        _ => Ok(Section { from, base, name, body }),
    }
}

fn find(sections: &[Section], name: &str) -> Option<usize> {
    sections.iter().position(|section| section.name == Some(name.to_lowercase()))
}

fn is_proxy(name: &str) -> bool {
    PROXIES.contains(&&*name.to_ascii_lowercase())
}

/// The names in an `ARG`, with the words that give their defaults.
fn declarations(instruction: &Instruction) -> Outcome<Vec<(&str, Option<String>)>> {
    let words = instruction.split(&instruction.text).into_iter();
    let declarations = words.map(|word| match word.split_once('=') {
        Some(("", _)) => Err("write ARG NAME or ARG NAME=VALUE, with no space around the =".into()),
        Some((name, default)) => Ok((name, Some(instruction.word(default)))),
        None => Ok((word, None)),
    });
    declarations.collect()
}

fn external(name: &str) -> Outcome<Stage> {
    match name.strip_prefix(TEMPLATE_PREFIX) {
        _ if name.is_empty() => Err("the image's name is empty; give its ARG a value, before the first FROM".into()),
        Some(template) => Ok(Stage { from_template: Some(template.into()), ..Stage::default() }),
        None => Ok(Stage { from_image: Some(name.into()), ..Stage::default() }),
    }
}

fn unsupported(instruction: &Instruction, flag: &str) -> Fault {
    let advice = match flag {
        "mount" => "remove it, and COPY any files that the command needs",
        "platform" => "sandboxes are linux/amd64",
        "exclude" => "list the files in .dockerignore",
        _ => "remove it",
    };
    format!("this use of {} --{flag} is not supported; {advice}", instruction.keyword).into()
}

fn step(kind: StepKind, args: Vec<String>) -> Step {
    Step { kind, args, ..Step::default() }
}

impl Translator<'_> {
    /// Adds a section to the plan, after the stages that it needs.
    fn stage(&mut self, index: usize) -> Outcome<(usize, State)> {
        if let Some(done) = self.done.get(&index) {
            return Ok(done.clone());
        }
        let section = &self.sections[index];
        let (mut stage, mut state) = at(section.from, self.base(index))?;
        for (name, value) in self.options.arguments.iter().filter(|(name, _)| is_proxy(name)) {
            // The label stands in for the value, which may hold a password.
            let label = Some(format!("--build-arg {name}"));
            stage.steps.push(Step { label, ..step(StepKind::Arg, vec![name.clone(), quote(value)]) });
        }
        for instruction in section.body {
            let Instruction { line, keyword, text, .. } = instruction;
            let summary = text.split_whitespace().collect::<Vec<_>>().join(" ");
            let label = format!("{}:{line}: {keyword} {summary:.200}", self.file_name);
            let steps = at(instruction, self.steps(index, instruction, &mut state))?;
            stage.steps.extend(steps.into_iter().map(|step| Step { label: Some(label.clone()), ..step }));
        }
        let done = (self.add(stage), state);
        self.done.insert(index, done.clone());
        Ok(done)
    }

    fn add(&mut self, stage: Stage) -> usize {
        self.recipe.plan.stages.push(stage);
        self.recipe.plan.stages.len() - 1
    }

    fn base(&mut self, index: usize) -> Outcome<(Stage, State)> {
        let Section { from, base, .. } = self.sections[index];
        for (flag, value) in from.flags().0 {
            let value = expand(&from.word(value), &self.globals)?;
            let is_ours = ["", "linux/amd64", "linux/x86_64", "amd64", "x86_64", "linux"].contains(&&*value);
            if flag != "platform" || !is_ours {
                return Err(unsupported(from, flag));
            }
        }
        let name = expand(&from.word(base), &self.globals)?;
        let Some(parent) = find(&self.sections[..index], &name) else {
            let shell = vec!["/bin/sh".into(), "-c".into()];
            return Ok((external(&name)?, State { scope: Scope::default(), shell }));
        };
        if let Some(trigger) = self.sections[parent].body.iter().find(|instruction| instruction.keyword == "ONBUILD") {
            return Err(
                trigger.fault(format!("ONBUILD is not supported; move the instruction below line {}", from.line))
            );
        }
        let (place, state) = self.stage(parent)?;
        Ok((Stage { from_stage: Some(place), ..Stage::default() }, state))
    }

    fn steps(&mut self, index: usize, instruction: &Instruction, state: &mut State) -> Outcome<Vec<Step>> {
        let Instruction { line, keyword, text, .. } = instruction;
        let single_word = |kind| -> Outcome<Step> {
            state.scope.value(&instruction.word(text))?;
            Ok(step(kind, vec![instruction.word(text)]))
        };
        Ok(match keyword.as_str() {
            "RUN" => vec![run(instruction, &state.shell)?],
            "COPY" => vec![self.copy(index, instruction, StepKind::Copy, &state.scope)?],
            "ADD" => vec![self.copy(index, instruction, StepKind::Add, &state.scope)?],
            "WORKDIR" => vec![single_word(StepKind::Workdir)?],
            "USER" if instruction.split(text).len() > 1 => return Err("write USER NAME, or USER NAME:GROUP".into()),
            "USER" => vec![single_word(StepKind::User)?],
            "ENV" => vec![environment(instruction, &mut state.scope)?],
            "ARG" => self.arguments(instruction, &mut state.scope)?,
            "SHELL" => {
                let shell = json(text).filter(|shell| !shell.is_empty());
                state.shell = shell.ok_or(r#"write SHELL as a JSON array, such as ["/bin/bash", "-c"]"#)?;
                Vec::new()
            }
            _ => {
                let advice = match keyword.as_str() {
                    "CMD" | "ENTRYPOINT" => "; --start-cmd leaves a program running",
                    "HEALTHCHECK" => "; --ready-cmd and --probe wait for a program to be ready",
                    "EXPOSE" => ", where every port can be reached",
                    _ => "",
                };
                let notice = format!("{}:{line}: {keyword} has no effect on a sandbox{advice}", self.file_name);
                self.recipe.notices.push(notice);
                Vec::new()
            }
        })
    }

    fn arguments(&self, instruction: &Instruction, scope: &mut Scope) -> Outcome<Vec<Step>> {
        let mut steps = Vec::new();
        for (name, default) in declarations(instruction)? {
            let given = self.options.arguments.get(name).map(|value| quote(value));
            if let Some(word) = given.or(default).or_else(|| self.globals.get(name).map(|value| quote(value)))
                && scope.set_argument(name, scope.value(&word)?)
            {
                steps.push(step(StepKind::Arg, vec![name.into(), word]));
            }
        }
        Ok(steps)
    }

    fn copy(&mut self, index: usize, instruction: &Instruction, kind: StepKind, scope: &Scope) -> Outcome<Step> {
        let (flags, text) = instruction.flags();
        let mut step = step(kind, Vec::new());
        for (flag, value) in flags {
            let word = instruction.word(value);
            match (flag, scope.value(&word)?) {
                ("from" | "chown" | "chmod", _) if value.is_empty() => {
                    return Err(format!("write --{flag}=VALUE").into());
                }
                ("from", _) if kind == StepKind::Copy => step.from_stage = Some(self.source_stage(index, &word)?),
                ("chown", _) => step.chown = Some(word),
                ("chmod", Some(mode)) if !u32::from_str_radix(&mode, 8).is_ok_and(|mode| mode <= 0o7777) => {
                    return Err(format!("--chmod={mode} is not supported; write the mode in octal, such as 755").into());
                }
                ("chmod", _) => step.chmod = Some(word),
                // It changes how Docker caches, not what is copied.
                ("link", _) => {}
                _ => return Err(unsupported(instruction, flag)),
            }
        }
        let mut text = instruction.split(text).join(" ");
        for document in &instruction.documents {
            text = text.replacen(&document.marker, "", 1);
            let (name, text, expand) = (document.name.clone(), document.text(), !document.is_quoted());
            if expand {
                references(&text, true)?;
            }
            step.documents.push(Document { name, text, expand });
        }
        let words = json(&text).unwrap_or_else(|| instruction.split(&text).into_iter().map(String::from).collect());
        step.args = words.iter().map(|word| instruction.word(word)).collect();
        let mut sources = step.args.iter().map(|word| scope.value(word)).collect::<Result<Vec<_>, _>>()?;
        if sources.pop().is_none() || sources.len() + step.documents.len() == 0 {
            return Err(format!("{} needs a source and a destination", instruction.keyword).into());
        }
        if sources.iter().flatten().any(|source| source.contains("://") || source.starts_with("git@")) {
            return Err("a URL as a source is not supported; fetch it in a RUN, with curl or git".into());
        }
        if step.from_stage.is_none() && !sources.is_empty() {
            let files = self.context.select(&sources).map_err(|error| error.to_string())?;
            step.files_hash = Some(files.hash.clone());
            self.recipe.files.insert(files.hash.clone(), files);
        }
        Ok(step)
    }

    /// The place in the plan of what `COPY --from` names.
    fn source_stage(&mut self, index: usize, word: &str) -> Outcome<usize> {
        if word.contains('$') {
            return Err("--from takes no variables; name a stage that begins with FROM $VARIABLE AS NAME".into());
        }
        let name = expand(word, &BTreeMap::new())?;
        match name.parse().ok().or_else(|| find(self.sections, &name)) {
            Some(source) if source < index => Ok(self.stage(source)?.0),
            Some(_) => Err(format!("--from={name} must name a stage before this one").into()),
            None => Ok(self.add(external(&name)?)),
        }
    }
}

fn run(instruction: &Instruction, shell: &[String]) -> Outcome<Step> {
    let (flags, text) = instruction.flags();
    let is_default = |flag: &&(&str, &str)| matches!(flag, ("network", "default") | ("security", "sandbox"));
    if let Some((flag, _)) = flags.iter().find(|flag| !is_default(flag)) {
        return Err(unsupported(instruction, flag));
    }
    match json(text) {
        Some(arguments) if !arguments.is_empty() => return Ok(step(StepKind::Run, arguments)),
        None if !text.is_empty() => {}
        _ => return Err("RUN needs a command".into()),
    }
    let mut step = step(StepKind::Run, shell.to_vec());
    let script = match &instruction.documents[..] {
        [only] if only.marker == instruction.split(text).join(" ") => match only.text() {
            text if text.starts_with("#!") => {
                step.documents.push(Document { name: only.name.clone(), text, expand: false });
                quote(&format!("{DOCUMENTS_DIRECTORY}/{}", only.name))
            }
            text => text,
        },
        // The shell reads these itself.
        documents => documents.iter().fold(text.to_owned(), |script, it| format!("{script}\n{}{}", it.body, it.name)),
    };
    step.args.push(script);
    Ok(step)
}

fn environment(instruction: &Instruction, scope: &mut Scope) -> Outcome<Step> {
    let words = instruction.split(&instruction.text);
    let pairs = match words[..] {
        [name, _, ..] if !name.contains('=') => Some(vec![(name, instruction.text[name.len()..].trim_start())]),
        _ => words.iter().map(|word| word.split_once('=').filter(|(name, _)| !name.is_empty())).collect(),
    };
    let pairs = pairs.ok_or("write ENV NAME=VALUE, with quotes around a value that has spaces")?;
    // Every value sees the variables as they were before the instruction.
    let (before, mut args) = (scope.clone(), Vec::new());
    for (name, value) in pairs {
        let (name, value) = (instruction.word(name), instruction.word(value));
        let known_value = before.value(&value)?;
        if let Some(name) = before.value(&name)? {
            scope.set_environment(&name, known_value);
        }
        args.extend([name, value]);
    }
    Ok(step(StepKind::Env, args))
}
