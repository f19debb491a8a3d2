//! `aenv cp`: an upload or a download, written as for `docker cp`.

use anyhow::{Result, bail};
use clap::{Args, ValueHint};

use super::{
    agentenv::Defaults,
    auth::Server,
    sandbox::Target,
    transfer::{Access, Download, Upload},
};

#[derive(Args)]
pub struct Cp {
    /// A file or directory here, or ID:PATH in a sandbox, where a relative path starts at /
    #[arg(value_parser = place, value_hint = ValueHint::AnyPath)]
    source: Place,
    /// A directory to copy it into, or else the copy's own path, written likewise
    #[arg(value_parser = place, value_hint = ValueHint::AnyPath)]
    destination: Place,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    server: Server,
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Local(String),
    Sandbox { id: String, path: String },
}

fn place(text: &str) -> Result<Place, &'static str> {
    match text.split_once(':') {
        _ if text.is_empty() => Err("the path is empty"),
        _ if text == "-" => Err("to stream an archive, run `tar` through `aenv exec`"),
        Some((_, "")) => Err("write a path after the colon, such as ID:/work"),
        // No ID has a slash, so `./a:b` is a file here.
        Some((id, path)) if !id.contains('/') => {
            Ok(Place::Sandbox { id: id.to_owned(), path: format!("/{}", path.trim_start_matches('/')) })
        }
        _ => Ok(Place::Local(text.to_owned())),
    }
}

impl Cp {
    pub async fn run(self) -> Result<()> {
        let Self { source, destination, access, server } = self;
        // AgentENV has no `cp`, so Docker's rules hold whatever AENV_DEFAULTS says.
        let defaults = Defaults::Aenv;
        match (source, destination) {
            (Place::Local(local), Place::Sandbox { id, path }) => {
                let target = Target::new(id, server);
                Upload { access, target, local: local.into(), remote: path }.run(defaults).await
            }
            (Place::Sandbox { id, path }, Place::Local(local)) => {
                let target = Target::new(id, server);
                Download { access, target, remote: path, local: local.into(), no_clobber: false, force: false }
                    .run(defaults)
                    .await
            }
            _ => bail!("write exactly one of the two as ID:PATH; put ./ before a name here that has a colon"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_before_any_slash_names_a_sandbox() {
        let inside = |path: &str| Ok(Place::Sandbox { id: "abc".into(), path: path.into() });
        assert_eq!(place("abc:/a:b"), inside("/a:b"));
        assert_eq!(place("abc:etc/."), inside("/etc/."));
        assert_eq!(place("./abc:/a"), Ok(Place::Local("./abc:/a".into())));
        assert!(["", "-", "abc:"].iter().all(|text| place(text).is_err()));
    }
}
