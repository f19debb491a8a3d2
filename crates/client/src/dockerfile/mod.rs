//! From a Dockerfile and its context to a build's plan, refusing beforehand whatever could not be built.
//!
//! [`Client::prepare_build`](crate::Client::prepare_build) translates all of a Dockerfile. [`read`] and [`plan`] need
//! no server, and so see no base's configuration and refuse what a plain [`Plan`] cannot express.

mod context;
mod copy;
mod download;
mod files;
mod git;
mod mount;
mod outline;
mod prepare;
mod remote;
mod run;
mod scope;
mod settings;
mod stages;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Path, PathBuf},
};

use aenv_api::build::{BuildPlan, BuildStage, Plan, Stage};

pub use self::files::Files;
use self::{context::Context, stages::Pass, syntax::Instruction};
use crate::{Error, Result};

const LARGEST_FILE: u64 = 1 << 20;

/// What `docker build` takes besides the Dockerfile.
#[derive(Clone, Default)]
pub struct Options {
    /// Where `COPY` and `ADD` find their files. The default is the Dockerfile's directory.
    pub context: Option<PathBuf>,
    /// Values for `ARG`s.
    pub arguments: BTreeMap<String, String>,
    /// The stage to build. The default is the last.
    pub target: Option<String>,
}

/// All that a server needs to build a Dockerfile.
#[derive(Default)]
pub struct Recipe {
    pub plan: Plan,
    /// What the plan's steps copy, by their hashes.
    pub files: BTreeMap<String, Files>,
    /// What the user should know about instructions and arguments that change nothing.
    pub notices: Vec<String>,
}

/// What [`Client::prepare_build`](crate::Client::prepare_build) takes besides the Dockerfile's path.
#[derive(Default)]
#[non_exhaustive]
pub struct Inputs {
    pub options: Options,
    /// The Dockerfile's text, in place of reading the path. That still gives its name and the default context.
    pub inline: Option<String>,
    /// By ID. Only those that a step mounts are sent.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// Replaces the image that the target stage is built on, directly or through earlier stages.
    pub base: Option<String>,
}

/// Like a [`Recipe`], with all that a Dockerfile can say.
#[derive(Default)]
#[non_exhaustive]
pub struct Prepared {
    pub plan: BuildPlan,
    /// What the plan's steps copy, by their hashes.
    pub files: BTreeMap<String, Files>,
    /// What the user should know about mounts and arguments that change nothing.
    pub notices: Vec<String>,
}

/// What is wrong with a Dockerfile, and on which line.
struct Fault {
    line: Option<usize>,
    message: String,
}

/// A fault in this instruction, or in a stage that it needs.
type Outcome<T> = std::result::Result<T, Fault>;

impl Fault {
    /// Every fault leaves through here, so no message shows a URL's password.
    fn in_file(self, name: &str) -> Error {
        let message = remote::redact(&self.message);
        Error::Argument(match self.line {
            Some(line) => format!("{name}:{line}: {message}"),
            None => format!("{name}: {message}"),
        })
    }
}

impl From<String> for Fault {
    fn from(message: String) -> Self {
        Self { line: None, message }
    }
}

impl From<&str> for Fault {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        error.to_string().into()
    }
}

/// Gives a fault that has no line yet the line of `instruction`.
fn at<T>(instruction: &Instruction, outcome: Outcome<T>) -> Outcome<T> {
    outcome.map_err(|fault| Fault { line: fault.line.or(Some(instruction.line)), ..fault })
}

/// A parsed Dockerfile, with all that it is to be built with.
struct Dockerfile {
    name: String,
    source: Vec<Instruction>,
    context: Context,
    options: Options,
    secrets: BTreeMap<String, Vec<u8>>,
    base: Option<String>,
}

impl Dockerfile {
    fn open(path: &Path, inputs: &Inputs) -> Result<Self> {
        let path = locate(path);
        let bytes = match &inputs.inline {
            Some(text) => load(&path, text.as_bytes())?,
            None => load(&path, fs_err::File::open(&path)?)?,
        };
        Ok(Self {
            secrets: inputs.secrets.clone(),
            base: inputs.base.clone(),
            ..Self::parse(&path, &bytes, &inputs.options)?
        })
    }

    fn parse(path: &Path, bytes: &[u8], options: &Options) -> Result<Self> {
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let context = Context::open(options.context.as_deref().unwrap_or(directory), path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let source = syntax::parse(&decode(bytes)).map_err(|fault| fault.in_file(&name))?;
        Ok(Self { name, source, context, options: options.clone(), secrets: BTreeMap::new(), base: None })
    }

    fn translate(&self, pass: Pass) -> Result<Prepared> {
        stages::translate(self, pass).map_err(|fault| fault.in_file(&self.name))
    }
}

/// Reads the Dockerfile at `path`, or the one in that directory, and every file that it copies.
pub fn read(path: &Path, options: &Options) -> Result<Recipe> {
    let path = locate(path);
    plan(&path, &load(&path, fs_err::File::open(&path)?)?, options)
}

/// Like [`read`], for the contents of the Dockerfile at `path`.
pub fn plan(path: &Path, bytes: &[u8], options: &Options) -> Result<Recipe> {
    let Prepared { plan, files, notices } = Dockerfile::parse(path, bytes, options)?.translate(Pass::Offline)?;
    let stages = plan.stages.into_iter().map(plain).collect();
    let plan = Plan { last: plain(plan.last), stages, docker: plan.docker, ..Plan::default() };
    Ok(Recipe { plan, files, notices })
}

/// Drops the steps' flags, of which the offline pass sets none.
fn plain(BuildStage { from_image, from_image_registry, from_template, from_stage, steps, .. }: BuildStage) -> Stage {
    let steps = steps.into_iter().map(|step| step.step).collect();
    Stage { from_image, from_image_registry, from_template, from_stage, steps }
}

fn locate(path: &Path) -> PathBuf {
    if path.is_dir() { path.join("Dockerfile") } else { path.to_owned() }
}

fn load(path: &Path, contents: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if contents.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64 > LARGEST_FILE {
        let advice = "check that it is the Dockerfile, and move large here-documents into files";
        return Err(Error::Argument(format!("{} is over {} MiB; {advice}", path.display(), LARGEST_FILE >> 20)));
    }
    Ok(bytes)
}

/// Text whose lines end in line feeds, however an editor saved it. What is not valid becomes the replacement character.
fn decode(bytes: &[u8]) -> String {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    // A carriage return before a line feed stays, since it is data in a here-document.
    if text.contains('\n') { text } else { text.replace('\r', "\n") }
}
