//! Checks on the names and sizes that users choose.

use std::collections::BTreeMap;

use aenv_api::template::DEFAULT_TAG;
use aenv_catalog::Reference;
use aenv_store::manifest::EXTENSION_VARIABLE;
use aenv_vm::Shape;

use crate::error::{Error, Result};

/// The size of a guest for which nobody has chosen one.
pub const DEFAULT_SHAPE: Shape = Shape { cpus: 1, memory_mib: 1024 };
const LARGEST_METADATA: usize = 64 << 10;
/// The kernel's command line holds 2048 bytes, ours included.
const LONGEST_BOOT_ARGUMENTS: usize = 1024;

pub fn check_boot_arguments(arguments: &str) -> Result<()> {
    if arguments.len() > LONGEST_BOOT_ARGUMENTS || !arguments.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        let message = format!("extraBootArgs must be at most {LONGEST_BOOT_ARGUMENTS} printable ASCII characters");
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// Splits `name[:tag]` into both.
pub fn template(text: &str) -> Result<(String, String)> {
    let fits = |part: &str, allowed: fn(char) -> bool| (1..=128).contains(&part.len()) && part.chars().all(allowed);
    match Reference::parse(text) {
        Reference::Template(name, tag)
            if fits(name, |letter| matches!(letter, 'a'..='z' | '0'..='9' | '.' | '_' | '-' | '/'))
                && name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && Reference::parse(name) == Reference::Template(name, None)
                && tag
                    .is_none_or(|tag| fits(tag, |letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))) =>
        {
            Ok((name.to_owned(), tag.unwrap_or(DEFAULT_TAG).to_owned()))
        }
        _ => Err(Error::invalid(format!(
            "'{text}' cannot be a name; use NAME or NAME:TAG, each up to 128 lower-case letters, digits, dots, \
             hyphens and underscores, and not a UUID"
        ))),
    }
}

/// The size that a client asked for, with whatever it left out taken from `default`.
pub fn shape_or(cpus: Option<u32>, memory_mib: Option<u32>, default: Shape) -> Result<Shape> {
    shape(cpus.unwrap_or(default.cpus), memory_mib.unwrap_or(default.memory_mib))
}

pub fn shape(cpus: u32, memory_mib: u32) -> Result<Shape> {
    if !(1..=32).contains(&cpus) {
        return Err(Error::invalid(format!("a sandbox cannot have {cpus} CPUs; choose from 1 to 32")));
    }
    // The kernel alone does not boot in much less. More than the host has could never be used.
    let most = host_memory_mib();
    if !(128..=most).contains(&memory_mib.into()) {
        return Err(Error::invalid(format!(
            "a sandbox cannot have {memory_mib} MiB of memory; choose from 128 to {most}"
        )));
    }
    Ok(Shape { cpus, memory_mib })
}

/// As much of a size as this host can use.
pub fn shape_within_host(cpus: u32, memory_mib: u32) -> Shape {
    let host_cpus = std::thread::available_parallelism().map_or(1, usize::from).min(32) as u32;
    Shape { cpus: cpus.min(host_cpus), memory_mib: host_memory_mib().min(memory_mib.into()) as u32 }
}

fn host_memory_mib() -> u64 {
    let host = rustix::system::sysinfo();
    (host.totalram * u64::from(host.mem_unit)) >> 20
}

/// Every entry of a list carries it.
pub fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    match metadata.iter().map(|(key, value)| key.len() + value.len()).sum() {
        ..=LARGEST_METADATA => Ok(()),
        size => Err(Error::invalid(format!(
            "the metadata has {size} bytes and the limit is {LARGEST_METADATA}; put the rest in a file in the sandbox"
        ))),
    }
}

pub fn check_environment(variables: &BTreeMap<String, String>) -> Result<()> {
    if variables.contains_key(EXTENSION_VARIABLE) {
        return Err(Error::invalid(format!("the variable {EXTENSION_VARIABLE} is reserved; give yours another name")));
    }
    match variables.iter().find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')) {
        Some((name, _)) => Err(Error::invalid(format!(
            "the variable {name:?} cannot be set; give it a name without '=', and leave out NUL characters"
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_never_reads_as_a_snapshot_id() {
        assert_eq!(template("team/task-1").unwrap(), ("team/task-1".to_owned(), "default".to_owned()));
        assert_eq!(template("ubuntu:22.04").unwrap(), ("ubuntu".to_owned(), "22.04".to_owned()));
        let id = uuid::Uuid::new_v4();
        assert!(template(&id.simple().to_string()).is_ok());
        for bad in
            ["", ":x", "x:", "a b", "Upper", "-x", "a:b:c", &format!("{id}"), &format!("x:{id}"), &format!("{id}:x")]
        {
            assert!(template(bad).is_err(), "{bad}");
        }
    }
}
