//! Reads a mapping so that no key can be dropped silently.

use std::collections::BTreeMap;

use super::values;
use crate::{
    document::Node,
    error::{Locate, Result, fail},
};

pub const NEEDS_FILES: &str = "it needs a file of the client's, which the server cannot read; use `aenv compose up`";

/// The keys that nothing has taken yet. A key whose value is null counts as absent.
pub struct Fields<'a>(BTreeMap<&'a str, &'a Node>);

/// Refuses any key that `take` leaves, unless it begins with `x-`.
pub fn read<'a, T>(node: &'a Node, take: impl FnOnce(&mut Fields<'a>) -> Result<T>) -> Result<T> {
    let mut fields = Fields(node.entries()?.iter().map(|(key, value)| (key.as_str(), value)).collect());
    let value = take(&mut fields)?;
    match fields.0.keys().find(|key| !key.starts_with("x-")) {
        Some(key) => fail("this key is unknown; check its spelling and indentation, or remove it").under(&[key]),
        None => Ok(value),
    }
}

impl<'a> Fields<'a> {
    pub fn optional<T>(&mut self, key: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<Option<T>> {
        self.0.remove(key).filter(|node| !node.is_null()).map(read).transpose().under(&[key])
    }

    pub fn required<T>(&mut self, key: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<T> {
        self.optional(key, read)?.map_or_else(|| fail("it is missing; add it").under(&[key]), Ok)
    }

    pub fn or_default<T: Default>(&mut self, key: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<T> {
        Ok(self.optional(key, read)?.unwrap_or_default())
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        self.or_default(key, values::boolean)
    }

    /// An empty text counts as absent, since that is what an unset variable leaves.
    pub fn text(&mut self, key: &str) -> Result<Option<&'a str>> {
        Ok(self.optional(key, Node::text)?.filter(|text| !text.is_empty()))
    }

    pub fn list<T>(&mut self, key: &str, read: impl FnMut(&'a Node) -> Result<T>) -> Result<Vec<T>> {
        self.or_default(key, |node| node.items().iter().map(read).collect())
    }

    /// Reads a mapping whose keys are names that the user chose.
    pub fn named<T>(&mut self, key: &str, mut read: impl FnMut(&'a str, &'a Node) -> Result<T>) -> Result<Vec<T>> {
        self.or_default(key, |node| {
            node.entries()?.iter().map(|(name, node)| read(name, node).under(&[name])).collect()
        })
    }

    /// Reads a mapping of further keys, which may be absent.
    pub fn nested<T: Default>(&mut self, key: &str, take: impl FnOnce(&mut Fields<'a>) -> Result<T>) -> Result<T> {
        self.or_default(key, |node| read(node, take))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|node| !asks_nothing(node))
    }

    /// Accepts keys that have no effect here. `docs/reference/compose-files.md` gives the reason for each.
    pub fn ignore(&mut self, keys: &[&str]) {
        for key in keys {
            self.0.remove(*key);
        }
    }

    /// Refuses each key, unless it is empty or false.
    pub fn refuse(&mut self, keys: &[&str], reason: &str) -> Result<()> {
        if let Some(key) = keys.iter().find(|key| self.has(key)) {
            return fail(reason).under(&[key]);
        }
        self.ignore(keys);
        Ok(())
    }

    /// Refuses any value but those that describe what happens here anyway.
    pub fn only(&mut self, key: &str, accepted: &[&str], reason: &str) -> Result<()> {
        self.list(key, |node| match node.text()? {
            text if text.is_empty() || accepted.contains(&text) => Ok(()),
            text => {
                fail(format!("`{text}` is not supported: {reason}; write `{}` or remove it", accepted.join("` or `")))
            }
        })?;
        Ok(())
    }
}

fn asks_nothing(node: &Node) -> bool {
    match node {
        Node::Text(text) => text.is_empty() || values::boolean(node) == Ok(false),
        Node::List(items) => items.is_empty(),
        Node::Map(map) => map.is_empty(),
        Node::Null | Node::Replacing(_) => true,
    }
}
