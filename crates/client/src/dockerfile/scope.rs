//! What the client knows of a stage's variables. Only the server sees the image's own, so only it knows them all.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api::build::{expand, references};

#[derive(Clone, Default)]
pub struct Scope {
    known: BTreeMap<String, String>,
    /// The names that `ENV` has set, which an `ARG` does not override.
    environment: BTreeSet<String>,
}

impl Scope {
    /// The word's value, unless that depends on the image.
    pub fn value(&self, word: &str) -> Result<Option<String>, String> {
        let is_known = references(word, false)?.iter().all(|name| self.known.contains_key(name));
        is_known.then(|| expand(word, &self.known)).transpose()
    }

    /// Says whether the argument has any effect.
    pub fn set_argument(&mut self, name: &str, value: Option<String>) -> bool {
        let is_free = !self.environment.contains(name);
        if is_free {
            self.set(name, value);
        }
        is_free
    }

    pub fn set_environment(&mut self, name: &str, value: Option<String>) {
        self.environment.insert(name.into());
        self.set(name, value);
    }

    fn set(&mut self, name: &str, value: Option<String>) {
        match value {
            Some(value) => self.known.insert(name.into(), value),
            None => self.known.remove(name),
        };
    }
}
