//! Makes `docs/reference/commands.md` of the commands' own help, and fails while the file differs.

use std::fmt::Write;

use clap::{Arg, Args, Command, CommandFactory};

use crate::{Cli, settings::SettingsArgs};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/commands.md");
const INTRODUCTION: &str = "# Commands and settings

This page is made from `aenv`'s own help, by `AENV_WRITE_REFERENCE=1 scripts/test unit --workspace --bin aenv reference`.
Every command that talks to a server also takes [`--url` and `--api-key`](cli.md#server-and-key).

## Settings

`serve`, `gateway`, `node`, `migrate`, `stop`, `setup` and `doctor` take these. Each is a flag, a variable
and, but for `home`, a key of `config.toml` in the home, in that precedence. A relative path in the file starts at the home.

| Key | Flag | Variable | Meaning |
|---|---|---|---|
";

fn row(argument: &Arg) -> (String, String) {
    let mut meaning = argument.get_help().map(ToString::to_string).unwrap_or_default();
    if argument.get_action().takes_values() {
        let choices: Vec<_> =
            argument.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
        meaning.extend((!choices.is_empty()).then(|| format!(" ({})", choices.join(", "))));
        meaning.extend(argument.get_default_values().iter().map(|value| format!(" [default: {}]", value.display())));
    }
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    (format!("`{short}{argument}`").replace('|', "\\|"), meaning.trim().replace('|', "\\|"))
}

fn describe(text: &mut String, path: &str, command: &Command, settings: &Command) -> std::fmt::Result {
    for command in command.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help") {
        let path = format!("{path} {}", command.get_name());
        writeln!(text, "\n### `{path}`\n\n{}.", command.get_about().unwrap_or_default())?;
        let is_setting =
            |argument: &Arg| settings.get_arguments().any(|setting| setting.get_env() == argument.get_env());
        let is_own = |argument: &&Arg| {
            let is_common = ["help", "url", "api_key"].contains(&argument.get_id().as_str());
            !(is_common || argument.get_env().is_some() && is_setting(argument))
        };
        for (index, (name, meaning)) in command.get_arguments().filter(is_own).map(row).enumerate() {
            writeln!(
                text,
                "{}| {name} | {meaning} |",
                if index == 0 { "\n| Argument | Meaning |\n|---|---|\n" } else { "" }
            )?;
        }
        describe(text, &path, command, settings)?;
    }
    Ok(())
}

#[test]
fn the_reference_is_up_to_date() {
    let (mut text, mut cli) = (INTRODUCTION.to_owned(), Cli::command());
    let mut settings = SettingsArgs::augment_args(Command::new("").disable_help_flag(true));
    cli.build();
    settings.build();
    for setting in settings.get_arguments() {
        let ((flag, meaning), variable) = (row(setting), setting.get_env().unwrap().display());
        writeln!(text, "| `{}` | {flag} | `{variable}` | {meaning} |", setting.get_id()).unwrap();
    }
    text += "\n## Commands\n";
    describe(&mut text, "aenv", &cli, &settings).unwrap();
    if std::env::var_os("AENV_WRITE_REFERENCE").is_some() {
        std::fs::write(PATH, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(PATH).unwrap() == text,
        "docs/reference/commands.md is behind; its first lines say how to make it"
    );
}
