//! Docker's patterns, and `.dockerignore`. Unlike Git's, a pattern is always anchored at the root.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};

pub const WILDCARDS: [char; 4] = ['*', '?', '[', '\\'];

#[derive(Default)]
pub struct Ignore {
    rules: Vec<Rule>,
}

struct Rule {
    matcher: GlobMatcher,
    is_exception: bool,
    /// The leading components that have no wildcards.
    stem: String,
}

impl Ignore {
    /// An error begins with its line's number.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.starts_with('#')) {
            let exception = line.trim().strip_prefix('!');
            let parts = components(exception.unwrap_or(line).trim());
            if parts.is_empty() {
                continue;
            }
            let stem: Vec<_> = parts.iter().copied().take_while(|part| !part.contains(WILDCARDS)).collect();
            // Docker lets `**.log` reach any depth, where globset wants `**` to stand alone.
            let parts = parts.iter().map(|part| match part.strip_prefix("**") {
                Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
                _ => (*part).to_owned(),
            });
            let matcher =
                matcher(&parts.collect::<Vec<_>>().join("/")).map_err(|error| format!("{number}: {error}"))?;
            rules.push(Rule { matcher, is_exception: exception.is_some(), stem: stem.join("/") });
        }
        Ok(Self { rules })
    }

    /// The last rule that matches the path, or a directory above it, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let paths = || path.ancestors().filter(|path| !path.as_os_str().is_empty());
        let rule = self.rules.iter().rfind(|rule| paths().any(|path| rule.matcher.is_match(path)));
        rule.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could bring back something in an excluded directory.
    pub fn may_spare_within(&self, directory: &Path) -> bool {
        let mut exceptions = self.rules.iter().filter(|rule| rule.is_exception);
        exceptions.any(|rule| {
            let has_wildcards = rule.matcher.glob().glob() != rule.stem;
            Path::new(&rule.stem).starts_with(directory) || (has_wildcards && directory.starts_with(&rule.stem))
        })
    }
}

/// The names in a path, of which none leads above the root.
pub fn components(path: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts
}

pub fn matcher(pattern: &str) -> Result<GlobMatcher, String> {
    // Braces are ordinary letters to Docker.
    let escaped = pattern.replace(r"\{", "{").replace(r"\}", "}").replace('{', r"\{").replace('}', r"\}");
    let glob = GlobBuilder::new(&escaped).literal_separator(true).backslash_escape(true).build();
    Ok(glob.map_err(|error| format!("{pattern} is not a valid pattern: {}", error.kind()))?.compile_matcher())
}
