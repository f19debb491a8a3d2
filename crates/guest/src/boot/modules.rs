//! Loading kernel modules: the initramfs's at boot, and any other when the kernel asks for it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::error::Context;

const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

/// Where the running kernel's modules are mounted.
pub fn directory() -> PathBuf {
    Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy())
}

/// Loads the initramfs's modules. Returns the failures as text, which matters only if a device is then missing.
pub fn load_initial() -> io::Result<String> {
    let mut paths = fs::read_dir("/modules")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let mut failures = String::new();
    for path in paths {
        if let Err(error) = load(&path) {
            failures += &format!("; {error}");
        }
        // The initramfs stays in memory, and so in every snapshot.
        let _ = fs::remove_file(path);
    }
    Ok(failures)
}

/// Loads the module with this name or alias, after those it depends on.
pub fn load_on_demand(name: &str) -> io::Result<()> {
    let directory = directory();
    let read = |file| fs::read_to_string(directory.join(file)).context(format_args!("read {file}"));
    let dependencies = read("modules.dep")?;
    // The aliases are many, and reading them at boot would leave them in every snapshot.
    let mut modules = resolve(name, &dependencies, "");
    if modules.is_empty() {
        modules = resolve(name, &dependencies, &read("modules.alias")?);
    }
    // An alias can name several modules, of which some may not suit this CPU.
    let mut result = Err(io::Error::other(format!("no module is called {name}")));
    for files in modules {
        result = result.or(files.into_iter().try_for_each(|file| load(&directory.join(file))));
    }
    result
}

/// For each module that answers to `name`, the files to load in order.
fn resolve<'a>(name: &str, dependencies: &'a str, aliases: &str) -> Vec<Vec<&'a str>> {
    let files = |module: &str| {
        let module = module.replace('-', "_");
        let stem = |file: &str| file.rsplit('/').next()?.split('.').next().map(|stem| stem.replace('-', "_"));
        let mut lines = dependencies.lines().filter_map(|line| line.split_once(':'));
        let (file, needed) = lines.find(|(file, _)| stem(file).as_ref() == Some(&module))?;
        Some(needed.split_whitespace().rev().chain([file]).collect())
    };
    if let Some(files) = files(name) {
        return vec![files];
    }
    let aliases = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    aliases.filter(|(pattern, _)| matches(pattern, name)).filter_map(|(_, module)| files(module)).collect()
}

fn matches(pattern: &str, name: &str) -> bool {
    // Dashes and underscores are the same in names, but not in a pattern's ranges.
    [name.to_owned(), name.replace('-', "_"), name.replace('_', "-")].into_iter().any(|name| {
        let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else { return false };
        // SAFETY: both strings end in a NUL.
        unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
    })
}

fn load(path: &Path) -> io::Result<()> {
    let file = File::open(path).context(format_args!("open {}", path.display()))?;
    let flags = if path.extension().is_some_and(|ending| ending == "ko") { 0 } else { MODULE_INIT_COMPRESSED_FILE };
    match rustix::system::finit_module(file, c"", flags) {
        Err(Errno::EXIST) => Ok(()),
        result => result.context(format_args!("load {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_aliases_resolve_with_dependencies_first() {
        let dependencies = "k/br-filter.ko.xz: k/bridge.ko.xz k/llc.ko.xz\nk/bridge.ko.xz: k/llc.ko.xz\nk/llc.ko.xz:\n";
        let aliases = "# Aliases\nalias rtnl-link-bridge bridge\nalias dev:v[0-3]* llc\nalias dev:v1x bridge\n";
        let resolve = |name| resolve(name, dependencies, aliases);
        assert_eq!(resolve("br_filter"), [["k/llc.ko.xz", "k/bridge.ko.xz", "k/br-filter.ko.xz"]]);
        assert_eq!(resolve("rtnl-link-bridge"), [["k/llc.ko.xz", "k/bridge.ko.xz"]]);
        assert_eq!(resolve("dev:v1x"), [vec!["k/llc.ko.xz"], vec!["k/llc.ko.xz", "k/bridge.ko.xz"]]);
        assert!(resolve("dev:v4").is_empty());
    }
}
