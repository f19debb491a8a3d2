//! Completion in a shell. Its script calls `aenv` back for the candidates, so they can come from the server.

use std::{env, time::Duration};

use aenv_api::{sandbox::State, template::TemplateQuery};
use aenv_client::Client;
use anyhow::{Context, Result};
use clap::{Arg, Command};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell, env::Shells};

use super::auth::Server;
use crate::output::print_line;

/// The script sets this to its shell's name. The scripts that AgentENV has installed use the same one.
const VARIABLE: &str = "COMPLETE";
/// The user cannot type while the shell waits.
const PATIENCE: Duration = Duration::from_secs(1);

pub fn print_script(shell: Shell) -> Result<()> {
    let shells = Shells::builtins();
    let completer = shells.completer(&shell.to_string()).context("that shell has only `aenv completions`")?;
    let mut script = Vec::new();
    completer.write_registration(VARIABLE, "aenv", "aenv", "aenv", &mut script)?;
    let addition = match shell {
        // Bash splits a word at a colon, which hides the paths of `cp ID:/a b` and `pull oci:b` from the parser.
        Shell::Bash => "compopt -o default aenv",
        // As a file in $fpath, the script is first run by a Tab, which it has to answer too.
        Shell::Zsh => r#"if [[ $funcstack[1] == _aenv ]]; then $_comps[aenv] "$@"; fi"#,
        _ => "",
    };
    print_line(&format!("{}{addition}", String::from_utf8_lossy(&script)))
}

/// Prints the candidates and exits, if the script is what has started this process.
pub fn answer_shell(command: fn() -> Command) {
    // The variable's name is so plain that it may be set for another reason.
    if env::args_os().nth(1).is_some_and(|argument| argument == "--") {
        CompleteEnv::with_factory(command).var(VARIABLE).complete();
    }
}

/// The IDs of the sandboxes in a state, or of all.
pub fn sandboxes(state: Option<State>) -> ArgValueCandidates {
    ArgValueCandidates::new(move || {
        let listed = ask(async |client| client.list_with(&[]).await).into_iter();
        let wanted = listed.filter(|info| state.is_none_or(|state| info.state == state));
        let candidates = wanted.map(|info| {
            let template = info.sandbox.alias.unwrap_or(info.sandbox.template_id);
            let help = format!("{template}, {}", super::sandbox::state_name(info.state));
            CompletionCandidate::new(info.sandbox.sandbox_id).help(Some(help.into()))
        });
        candidates.collect::<Vec<_>>()
    })
}

/// For `mut_args`: narrows the candidates of a command's [`super::sandbox::Target`].
pub fn only(state: State) -> impl FnMut(Arg) -> Arg {
    move |argument| if argument.get_id() == "id" { argument.add(sandboxes(Some(state))) } else { argument }
}

pub fn templates() -> ArgValueCandidates {
    ArgValueCandidates::new(|| {
        let listed = ask(async |client| client.templates(&TemplateQuery::default()).await);
        listed.into_iter().flat_map(|template| template.names).map(CompletionCandidate::new).collect::<Vec<_>>()
    })
}

/// Any failure gives no candidates, since a message would land in the middle of the user's command line.
fn ask<T>(question: impl AsyncFnOnce(Client) -> aenv_client::Result<Vec<T>>) -> Vec<T> {
    let answer = super::block_on(async {
        let client = Server::from_environment().client()?;
        Ok(tokio::time::timeout(PATIENCE, question(client)).await??)
    });
    answer.unwrap_or_default()
}
