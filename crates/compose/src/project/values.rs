//! The types of scalars, in the notations that Docker takes.

use std::{net::Ipv4Addr, path::Path, str::FromStr, time::Duration};

use aenv_api::units;

use crate::{
    document::{Node, paths},
    error::{Error, Result, fail},
};

pub fn texts(node: &Node) -> Result<Vec<String>> {
    node.items().iter().map(|item| item.text().map(str::to_owned)).collect()
}

pub fn boolean(node: &Node) -> Result<bool> {
    match node.text()?.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Ok(true),
        "false" | "no" | "n" | "off" => Ok(false),
        other => fail(format!("`{other}` is not a boolean; write `true` or `false`")),
    }
}

pub fn integer<T: FromStr>(node: &Node) -> Result<T> {
    let text = node.text()?;
    text.parse().map_err(|_| Error::new(format!("`{text}` is not a whole number in the range that this key takes")))
}

pub fn address(node: &Node) -> Result<Ipv4Addr> {
    let text = node.text()?;
    text.parse().map_err(|_| Error::new(format!("`{text}` is not an IPv4 address; write one like 10.0.0.2")))
}

/// A file's mode, which is octal only if it begins with a zero, as any number in YAML.
pub fn mode(node: &Node) -> Result<u32> {
    let text = node.text()?;
    let radix = if text.starts_with('0') { 8 } else { 10 };
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), radix).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| Error::new(format!("`{text}` is not a file's mode; write one like 0440")))
}

/// Every unit is a power of 1024, however it is spelled. Zero and -1 both stand for no size.
pub fn size(node: &Node) -> Result<Option<u64>> {
    let text = node.text()?;
    if text == "-1" {
        return Ok(None);
    }
    match units::bytes(text) {
        Some(bytes) => Ok(Some(bytes).filter(|bytes| *bytes > 0)),
        None => fail(format!("`{text}` is not a size; write one like 512m or 2gb")),
    }
}

/// As in Go: `1m30s`, `1.5h`, `200ms`.
pub fn duration(node: &Node) -> Result<Duration> {
    let text = node.text()?;
    match units::nanoseconds_with_days(text) {
        Some(nanoseconds) => Ok(Duration::from_nanos(nanoseconds.unsigned_abs())),
        None => fail(format!("`{text}` is not a duration; write one with units, like 10s or 1m30s")),
    }
}

/// The agent makes a directory by the name of each service and volume.
pub fn check_name(name: &str) -> Result<()> {
    const MAX_LENGTH: usize = 63;
    let begins_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !begins_well || name.len() > MAX_LENGTH || !name.chars().all(is_name_character) {
        return fail(format!("a name has at most {MAX_LENGTH} letters, digits and `._-`, the last three not first"));
    }
    Ok(())
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

/// A name that can go into `/etc/hosts` and DNS.
pub fn host_name(text: &str) -> Result<String> {
    if text.is_empty() || text.len() > 253 || !text.chars().all(is_name_character) {
        return fail(format!("`{text}` is not a host's name; use letters, digits and `._-`"));
    }
    Ok(text.to_owned())
}

/// Without `.`, `..` and repeated slashes.
pub fn absolute_path(text: &str) -> Result<String> {
    const MAX_LENGTH: usize = 4095;
    if !text.starts_with('/') || text.len() > MAX_LENGTH {
        return fail(format!("`{text:.200}` must be an absolute path of at most {MAX_LENGTH} bytes"));
    }
    Ok(paths::clean(Path::new(text)).to_string_lossy().into_owned())
}

/// The items of a list whose entries each cost more than their text, such as mounts.
pub fn bounded(node: &Node) -> Result<&[Node]> {
    const MAX_ITEMS: usize = 256;
    if node.items().len() > MAX_ITEMS {
        return fail(format!("it has more than {MAX_ITEMS} entries; combine some of them"));
    }
    Ok(node.items())
}
