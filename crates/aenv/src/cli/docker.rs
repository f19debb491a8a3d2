//! Advice for the commands and options that a Docker user types, and that `aenv` does not have.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

const STOP: &str = "`aenv pause ID` stops a sandbox and keeps its state, and `aenv rm ID` deletes it; \
                    `aenv stop` is for the server on this machine";

/// Adds the way to do it here to a usage error, if the command line reads like one for Docker.
pub fn advise(mut error: Error, arguments: impl IntoIterator<Item = OsString>) -> Error {
    let command = arguments.into_iter().nth(1).unwrap_or_default();
    let command = command.to_string_lossy();
    let unknown = error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg));
    let advice = match (error.kind(), unknown) {
        (ErrorKind::InvalidSubcommand, Some(ContextValue::String(word))) if *word == command => for_command(word),
        (ErrorKind::InvalidSubcommand, Some(ContextValue::String(word))) => for_subcommand(&command, word),
        (ErrorKind::UnknownArgument, Some(ContextValue::String(argument))) => for_argument(&command, argument),
        _ => None,
    };
    if let Some(advice) = advice {
        // What clap guesses from the spelling would point elsewhere.
        error.remove(ContextKind::SuggestedSubcommand);
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
    }
    error
}

fn for_command(command: &str) -> Option<&'static str> {
    Some(match command {
        "stop" => STOP,
        "login" | "logout" => {
            "`aenv auth` stores the key of an aenv server; for a registry use `docker login`, whose logins aenv reads"
        }
        "restart" => "`aenv pause --disk-only ID` and then `aenv resume ID` boot a sandbox afresh",
        "create" => "`aenv start -d TEMPLATE` makes a sandbox and prints it",
        "commit" => "`aenv snapshot create ID --name NAME` saves a sandbox, and `aenv start NAME` starts a copy",
        "load" | "import" => "`aenv pull docker-archive:FILE` makes a template of what `docker save` wrote",
        "save" => "`aenv push TEMPLATE IMAGE` publishes a template's files to a registry",
        "export" => "`aenv download ID PATH` copies files out of a sandbox",
        "port" => "`aenv port-forward ID LOCAL:REMOTE` makes a sandbox's port reachable here",
        "events" => "`aenv logs ID` shows a sandbox's events, and `aenv audit` those of the server",
        "wait" => "`aenv exec` and `aenv run` wait for their program, and return its exit code",
        "container" => "leave out `container`, as in `aenv ls` and `aenv rm ID`",
        "network" => "each sandbox has a network of its own; `aenv compose up` runs services that share one",
        "info" | "system" => "`aenv node list` shows the servers, and `aenv store du` what they store",
        "tag" => "a template gets its tag when it is made, with --name NAME:TAG on `aenv pull` or `aenv build`",
        "version" => "write `aenv --version`",
        _ => return None,
    })
}

fn for_subcommand(command: &str, subcommand: &str) -> Option<&'static str> {
    Some(match (command, subcommand) {
        ("image", "pull" | "build" | "push") => "leave out `image`, as in `aenv pull IMAGE`",
        ("image", "prune") => "`aenv template delete --unused-for 30d` deletes the templates that nobody starts",
        ("image", _) => return for_command(subcommand),
        ("compose", "down" | "rm" | "kill") => "a project is one sandbox, which `aenv rm ID` deletes",
        ("compose", "exec" | "run") => "`aenv exec --service NAME ID PROGRAM` runs a program in a service",
        ("compose", "logs") => "`aenv logs ID` shows the output of a project's services",
        _ => return None,
    })
}

fn for_argument(command: &str, argument: &str) -> Option<&'static str> {
    Some(match (command, argument) {
        ("stop", _) if !argument.starts_with("--") => STOP,
        // A signal may also be written as for the shell's `kill`, such as -9 or -HUP.
        ("kill", _) if argument == "--signal" || argument.starts_with('-') && !argument.starts_with("--") => {
            "`aenv kill ID` deletes the sandbox and its files; `aenv exec ID kill -s SIGNAL PID` signals a program in it"
        }
        ("rm", "-v" | "--volumes") => "leave it out; volumes outlive a sandbox, and `aenv volume rm NAME` deletes one",
        ("cp", "-r" | "-R" | "-L" | "--follow-link") => {
            "leave it out, since directories are copied whole and a link that you name is followed"
        }
        ("cp", "-a" | "--archive") => "modes and times are kept without it, and --user chooses the owner in a sandbox",
        ("run", "-d" | "--detach") => "`aenv start -d TEMPLATE` leaves a sandbox running; add --cold for an image",
        ("run" | "start", "-p" | "-P" | "--publish" | "--expose") => {
            "once it runs, `aenv port-forward ID LOCAL:REMOTE` makes its ports reachable here"
        }
        ("run" | "start", "--name") => {
            "a sandbox has an ID and no name; label it with --metadata name=NAME, which `ls` and `rm` take too"
        }
        ("run" | "start", "--network" | "--net") => "each sandbox has a network of its own; --no-internet cuts it off",
        ("run" | "start", "--privileged" | "--cap-add") => "leave it out, since root in a sandbox has every privilege",
        ("run" | "start", "--entrypoint") => {
            "name the program after the image in `aenv run`; the image's own runs only with --run-entrypoint"
        }
        ("run" | "start" | "exec", "--env-file") => "give each variable with -e KEY=VALUE",
        ("run" | "start" | "pull" | "build", "--platform") => "leave it out, since sandboxes are linux/amd64",
        ("exec", "-d" | "--detach") => "put it in the background there: aenv exec ID sh -c 'PROGRAM >/dev/null 2>&1 &'",
        ("ps" | "ls" | "list", "-f" | "--filter") => "select with --state, --metadata KEY=VALUE or --ended",
        ("ps" | "ls" | "list" | "images" | "inspect", "-f" | "--format") => "`--output json` gives every field",
        ("rmi", "-f" | "--force") => "leave it out, since a template can be deleted while its sandboxes run",
        ("logs", "-f" | "--follow" | "-n" | "--tail") => {
            "`aenv logs` prints the log as it is now; `watch 'aenv logs ID -o table | tail'` follows its end"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Cli;

    fn refusal(line: &str) -> Option<String> {
        let arguments = || line.split(' ').map(OsString::from);
        Cli::try_parse_from(arguments()).err().map(|error| advise(error, arguments()).to_string())
    }

    #[test]
    fn what_is_not_here_points_to_what_is() {
        for (line, expected) in [
            ("aenv stop abc", "aenv pause ID"),
            ("aenv stop -t 5 abc", "aenv pause ID"),
            ("aenv login ghcr.io", "docker login"),
            ("aenv commit abc name", "aenv snapshot create"),
            ("aenv run -d nginx", "aenv start -d"),
            ("aenv run --rm -p 80:80 nginx true", "aenv port-forward"),
            ("aenv run --name=web nginx true", "--metadata name=NAME"),
            ("aenv run -v ./src:/src base true", "aenv upload"),
            ("aenv ps --filter status=paused", "--state"),
            ("aenv logs -f abc", "watch"),
            ("aenv kill -s HUP abc", "aenv exec ID kill"),
            ("aenv kill --signal=HUP abc", "aenv exec ID kill"),
            ("aenv kill -9 abc", "aenv exec ID kill"),
            ("aenv cp -r a abc:/", "copied whole"),
            ("aenv image pull nginx", "leave out `image`"),
            ("aenv image tag a b", "--name NAME:TAG"),
            ("aenv compose down", "aenv rm ID"),
            ("aenv run --cpus 0.5 base true", "whole number of CPUs"),
            ("aenv lsit", "list"),
        ] {
            let text = refusal(line).unwrap();
            assert!(text.contains(expected), "{line}: {text}");
        }
    }

    #[test]
    fn habits_that_fit_are_accepted() {
        for line in [
            "aenv run --rm -it -e A=b -w /tmp -m 2g --cpus 2 -v data:/data:ro -l a=b base bash -l",
            "aenv run -it base",
            "aenv exec -it -u root abc bash",
            "aenv build -t app:v1 -f docker/Dockerfile .",
            "aenv ps -aq",
            "aenv rm -f abc",
            "aenv image ls",
            "aenv attach abc",
            "aenv unpause abc",
            "aenv stats",
        ] {
            assert_eq!(refusal(line), None, "{line}");
        }
    }
}
