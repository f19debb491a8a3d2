//! The wildcards in the sources of a `COPY`.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
};

use aenv_api::wildcard::{fits, is_wildcard};
use serde::Serialize;

/// Picks files and whole directories, by one wildcard for each name of their paths. The empty pattern picks the top.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Pattern(pub Vec<String>);

impl Pattern {
    /// Reads Docker's form: `*`, `?`, `[…]` and `\`, none of which reaches past a slash.
    pub fn new(text: &str) -> Self {
        Self(absolute("/", text).split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect())
    }

    /// The SDKs have richer wildcards, but send only what those match. What `**` matches keeps its place below it.
    pub fn from_sdk(text: &str) -> Self {
        let names = Self::new(text).0.into_iter().take_while(|name| name != "**");
        let is_richer = |name: &str| name.contains(['{', '(']) && name.contains([',', '|']);
        Self(names.map(|name| if is_richer(&name) { "*".to_owned() } else { name }).collect())
    }

    pub fn has_wildcard(&self) -> bool {
        self.0.iter().any(|name| is_wildcard(name))
    }

    /// Splits a relative path into the part that is picked and the part below that.
    pub fn split<'a>(&self, path: &'a Path) -> Option<(PathBuf, &'a Path)> {
        let mut names = path.iter();
        let picked = self.0.iter().map(|wanted| names.next().filter(|name| fits(wanted, name)));
        Some((picked.collect::<Option<_>>()?, names.as_path()))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", if self.0.is_empty() { ".".to_owned() } else { self.0.join("/") })
    }
}

/// Resolves `path` by its text alone, as Docker does.
pub fn absolute(base: &str, path: &str) -> String {
    let (joined, mut names) = (Path::new(base).join(path), Vec::new());
    for component in joined.components() {
        match component {
            Component::Normal(name) => names.push(name.to_string_lossy()),
            Component::ParentDir => drop(names.pop()),
            _ => {}
        }
    }
    format!("/{}", names.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_picks_a_leading_part_of_a_path() {
        for (pattern, path, expected) in [
            (Pattern::new("."), "a/b", Some(("", "a/b"))),
            (Pattern::new("./a/"), "a/b/c", Some(("a", "b/c"))),
            (Pattern::new("../../a"), "a", Some(("a", ""))),
            (Pattern::new("a"), "ab", None),
            (Pattern::new("a/b"), "a", None),
            (Pattern::new("*.txt"), ".x.txt", Some((".x.txt", ""))),
            (Pattern::new("*.txt"), "d/x.txt", None),
            (Pattern::new("**/x?"), "d/x1/y", Some(("d/x1", "y"))),
            (Pattern::new("[^a]"), "a", None),
            (Pattern::new("[^a]"), "b", Some(("b", ""))),
            (Pattern::new(r"\*"), "b", None),
            (Pattern::new(r"\*"), "*", Some(("*", ""))),
            (Pattern::new("[id].tsx"), "[id].tsx", Some(("[id].tsx", ""))),
            (Pattern::from_sdk("src/**/*.py"), "src/a/b.py", Some(("src", "a/b.py"))),
            (Pattern::from_sdk("*.{js,ts}"), "a.ts", Some(("a.ts", ""))),
        ] {
            let expected = expected.map(|(picked, below)| (PathBuf::from(picked), Path::new(below)));
            assert_eq!(pattern.split(Path::new(path)), expected, "{pattern} on {path}");
        }
    }
}
