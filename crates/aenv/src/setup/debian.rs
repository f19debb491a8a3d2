//! Downloads Debian's 6.12 cloud kernel on any host that has apt.
//!
//! apt checks the archive's signature and the package's digest, and brings the host's proxy and mirror logins. It works
//! on a state directory of our own, so the host's package lists are untouched and nothing is installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokio::process::Command;

use super::{capture, remove_tree, tool};
use crate::output::note;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const PUBLIC_ARCHIVE: &str = "http://deb.debian.org/debian";

/// The suites that carry 6.12, best first, each with the package that depends on its newest build.
///
/// Security suites have the latest fixes and small indexes. Debian 12's is also signed with Debian 11's key, the newest
/// in Ubuntu 22.04's copy of the keyring.
const SUITES: [(&str, &str); 4] = [
    ("bookworm-security", "linux-image-6.12-cloud-amd64"),
    ("trixie-security", "linux-image-cloud-amd64"),
    ("trixie", "linux-image-cloud-amd64"),
    ("bookworm", "linux-image-6.12-cloud-amd64"),
];

/// Read after the host's configuration, to drop its hooks, its extra indexes and any leniency about signatures.
const OVERRIDES: &str = r#"
#clear APT::Update;
#clear APT::Architectures;
#clear APT::Default-Release;
APT::Architecture "amd64";
APT::Get::AllowUnauthenticated "false";
APT::Update::Error-Mode "any";
Acquire::AllowInsecureRepositories "false";
Acquire::Languages "none";
Acquire::Retries "1";
Acquire::http::Timeout "30";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "/dev/null";
Dir::Etc::SourceParts "/dev/null";
Dir::State::status "/dev/null";
"#;

#[derive(Debug, PartialEq)]
struct Source {
    uri: String,
    suite: &'static str,
    metapackage: &'static str,
}

/// Returns the path of the kernel's `.deb`, somewhere under `staging`.
pub async fn fetch_kernel(staging: &Path) -> Result<PathBuf> {
    ensure!(Path::new(KEYRING).is_file(), "{KEYRING} is missing; run `sudo apt-get install debian-archive-keyring`");
    let format = "$(ORIGIN) $(CODENAME) $(REPO_URI)";
    let targets = capture(tool("apt-get", "apt")?.args(["indextargets", "--format", format])).await.unwrap_or_default();
    let state = staging.join("apt");
    let mut failures = String::new();
    for source in sources(&String::from_utf8_lossy(&targets)) {
        note(&format!("Looking for the guest kernel in Debian's {} suite", source.suite));
        remove_tree(&state)?;
        match download(&source, &state).await {
            Ok(package) => return Ok(package),
            Err(error) => failures += &format!("\n{}: {error:#}", source.suite),
        }
    }
    bail!("cannot get the guest kernel from Debian's archive; check the network and apt's proxy settings{failures}")
}

/// The host's own Debian mirrors, from the lines of `apt-get indextargets`, and then the public archive.
fn sources(targets: &str) -> Vec<Source> {
    let mirrors = SUITES.into_iter().filter_map(|(suite, metapackage)| {
        let uri = targets.lines().find_map(|line| line.strip_prefix(&format!("Debian {suite} ")))?;
        Some(Source { uri: uri.trim_end_matches('/').to_owned(), suite, metapackage })
    });
    let mut sources: Vec<Source> = mirrors.collect();
    for (suite, metapackage) in SUITES {
        let suffix = if suite.ends_with("-security") { "-security" } else { "" };
        let public = Source { uri: format!("{PUBLIC_ARCHIVE}{suffix}"), suite, metapackage };
        if !sources.contains(&public) {
            sources.push(public);
        }
    }
    sources
}

async fn download(source: &Source, state: &Path) -> Result<PathBuf> {
    let downloads = state.join("downloads");
    fs_err::create_dir_all(&downloads)?;
    fs_err::create_dir_all(state.join("lists/partial"))?;
    fs_err::write(state.join("apt.conf"), OVERRIDES)?;
    let line = format!("deb [arch=amd64 target=Packages signed-by={KEYRING}] {} {} main\n", source.uri, source.suite);
    fs_err::write(state.join("sources.list"), line)?;

    capture(apt("apt-get", state)?.arg("update")).await?;
    let relations = capture(apt("apt-cache", state)?.args(["depends", source.metapackage])).await?;
    let relations = String::from_utf8_lossy(&relations);
    let package = relations
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .find(|name| name.starts_with("linux-image-6.12."))
        .with_context(|| format!("{} does not lead to a 6.12 kernel", source.metapackage))?;

    note(&format!("Downloading {package}"));
    crate::progress::during(
        "Downloading",
        capture(apt("apt-get", state)?.args(["download", package]).current_dir(&downloads)),
    )
    .await?;
    Ok(fs_err::read_dir(&downloads)?.next().context("apt-get downloaded nothing")??.path())
}

fn apt(program: &str, state: &Path) -> Result<Command> {
    let mut command = tool(program, "apt")?;
    command.arg("-c").arg(state.join("apt.conf"));
    for (option, name) in
        [("Dir::Etc::SourceList=", "sources.list"), ("Dir::State::Lists=", "lists"), ("Dir::Cache=", "")]
    {
        let mut setting = std::ffi::OsString::from(option);
        setting.push(state.join(name));
        command.arg("-o").arg(setting);
    }
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(targets: &str) -> Vec<String> {
        sources(targets).iter().map(|source| format!("{} {}", source.uri, source.suite)).collect()
    }

    #[test]
    fn the_hosts_debian_mirror_comes_first_and_nobody_elses_is_used() {
        let public = places("");
        assert_eq!(public[0], format!("{PUBLIC_ARCHIVE}-security bookworm-security"));
        assert_eq!(places("Ubuntu noble http://mirror.test/ubuntu/\nVendor trixie http://vendor.test/\n"), public);
        assert_eq!(places(&format!("Debian bookworm-security {PUBLIC_ARCHIVE}-security/")), public);

        let mirrored = places("Debian trixie-updates http://other.test/\nDebian trixie http://mirror.test/debian/\n");
        assert_eq!(mirrored[0], "http://mirror.test/debian trixie");
        assert_eq!(mirrored[1..], public);
    }
}
