//! Docker's wildcards. The client picks a build's files with them and the server picks again, so both must agree.

use std::{ffi::OsStr, path::Path};

use glob::{MatchOptions, Pattern};

/// `*`, `?`, `[…]` and `\`, none of which reaches past a slash. Only `**`, as a whole name, does.
pub struct Wildcard(Pattern);

impl Wildcard {
    pub fn new(text: &str) -> Result<Self, String> {
        let names: Vec<_> = text.split('/').map(translate).collect();
        let pattern = Pattern::new(&names.join("/"));
        pattern.map(Self).map_err(|error| format!("{text} is not a valid pattern: {}", error.msg))
    }

    pub fn matches(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        self.0.matches_with(&path.to_string_lossy(), options)
    }
}

pub fn is_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '[', '\\'])
}

/// Whether one name fits. It always fits itself, since names such as `[id].tsx` are common.
pub fn fits(wanted: &str, name: &OsStr) -> bool {
    name == wanted || is_wildcard(wanted) && Wildcard::new(wanted).is_ok_and(|it| it.matches(name.as_ref()))
}

/// One name, as the `glob` crate writes it.
fn translate(name: &str) -> String {
    let (mut letters, mut glob, mut is_in_class) = (name.chars().peekable(), String::new(), false);
    while let Some(letter) = letters.next() {
        match letter {
            '\\' if is_in_class => glob.extend(letters.next()),
            '\\' => glob += &Pattern::escape(&String::from(letters.next().unwrap_or(letter))),
            '[' if !is_in_class => {
                is_in_class = true;
                glob += if letters.next_if_eq(&'^').is_some() { "[!" } else { "[" };
            }
            '*' if glob.ends_with('*') && name != "**" => {}
            _ => {
                is_in_class &= letter != ']';
                glob.push(letter);
            }
        }
    }
    glob
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_are_read_as_docker_reads_them() {
        for (pattern, matching, other) in [
            ("?.txt", "é.txt", "ab.txt"),
            ("[à-é]", "è", "e"),
            ("*", ".hidden", "a/b"),
            ("a**b", "a-b", "a-c"),
            ("a/**/z", "a/b/c/z", "b/z"),
            ("**/z", "z", "az"),
            ("[^a]", "b", "a"),
            (r"[\^a]", "^", "b"),
            (r"[\]]", "]", "a"),
            ("[[]^", "[^", "[!"),
            (r"\**", "*a", "a"),
            ("{a,b}", "{a,b}", "a"),
        ] {
            let wildcard = Wildcard::new(pattern).unwrap();
            assert!(wildcard.matches(matching.as_ref()) && !wildcard.matches(other.as_ref()), "{pattern}");
        }
        assert!(Wildcard::new("[a").is_err() && fits("[a", "[a".as_ref()));
    }
}
