//! Requests and replies of the volume routes.
//!
//! The content routes are `/volumecontent/{volume}/` followed by [`FILE`], [`DIRECTORY`], [`PATH`] or [`ARCHIVE`]. They
//! take a [`ContentQuery`], and the volume's token as a bearer token in place of an API key.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Time, control::VOLUME_STRIDE, storage::Storage, template::RegistryCredentials};

pub const FILE: &str = "file";
pub const DIRECTORY: &str = "dir";
pub const PATH: &str = "path";
/// Merges the tar in the body into a directory. E2B has no such route.
pub const ARCHIVE: &str = "archive";

/// The field of a request for a sandbox that lists its [`VolumeMount`]s.
pub const MOUNTS_FIELD: &str = "volumeMounts";
pub const LONGEST_NAME: usize = 128;
pub const LONGEST_MOUNT_PATH: usize = 1024;
/// The most entries of one sandbox's `volumeMounts`.
pub const MOST_MOUNTS: usize = 8;
pub const LARGEST_SIZE_MIB: u64 = VOLUME_STRIDE.get() >> 20;
/// The most entries of one listing.
pub const MOST_ENTRIES: usize = 100_000;

/// After a volume's name, it asks for a read-only mount. E2B's SDKs can send nothing but a name.
const READ_ONLY_SUFFIX: &str = ":ro";
const WRITABLE_SUFFIX: &str = ":rw";
const SYSTEM_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/sys"];

/// `POST /volumes`, answered with 201 and a [`Volume`]. Without `image` or `fromVolume` it is empty.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewVolume {
    pub name: String,
    /// The most that it may hold. The default is 64 GiB, or the size of `fromVolume`.
    #[serde(default, rename = "sizeMB", skip_serializing_if = "Option::is_none")]
    pub size_mb: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// The name or ID of a volume to copy, as it was last saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_volume: Option<String>,
    /// A template, or an image in a registry, whose files it begins with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// For the image's registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<RegistryCredentials>,
}

/// How sandboxes may mount a volume. Its content routes can change it in either mode.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "VolumeMode")]
#[non_exhaustive]
pub enum Mode {
    /// One sandbox at a time may write it, and any number may read it.
    #[default]
    #[serde(rename = "exclusive")]
    Exclusive,
    /// Every mount is read-only.
    #[serde(rename = "ro")]
    ReadOnly,
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::ReadOnly { "ro" } else { "exclusive" })
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub name: String,
    /// For the content routes. Lists leave it out, and a key that may only read does not get it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    /// Comes with the token. Unless `E2B_VOLUME_API_URL` is set, the SDKs send content calls to `https://api.{domain}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    #[serde(rename = "sizeMB")]
    pub size_mb: u64,
    pub mode: Mode,
    #[serde(default)]
    pub status: Status,
    /// The image that it descends from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[schemars(with = "Time")]
    pub created_at: Timestamp,
    /// When its contents were last saved.
    #[schemars(with = "Time")]
    pub saved_at: Timestamp,
    /// Where those contents are.
    pub storage: Storage,
    /// The running or paused sandbox that writes it.
    #[serde(default)]
    pub writer: Option<String>,
    /// How many running or paused sandboxes read it.
    pub readers: u64,
}

/// AgentENV's clients wait for `ready`. Here a volume exists only once it can be mounted, so there is no other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "VolumeStatus")]
#[non_exhaustive]
pub enum Status {
    #[default]
    Ready,
}

/// An entry of a sandbox's `volumeMounts`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeMount {
    /// The volume's name or ID. `NAME:ro` is the same as `readOnly`.
    pub name: String,
    pub path: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// Only in replies: the sandbox has a copy of its own, whose changes never reach the volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub private_copy: bool,
}

impl VolumeMount {
    pub fn new(name: String, path: String) -> Self {
        Self { name, path, ..Self::default() }
    }

    /// The volume's name without any suffix.
    pub fn volume(&self) -> &str {
        let stem = [READ_ONLY_SUFFIX, WRITABLE_SUFFIX].into_iter().find_map(|suffix| self.name.strip_suffix(suffix));
        stem.unwrap_or(&self.name)
    }

    pub fn asks_to_read(&self) -> bool {
        self.read_only || self.name.ends_with(READ_ONLY_SUFFIX)
    }

    /// Whether it would rather be refused than get a read-only mount.
    pub fn asks_to_write(&self) -> bool {
        self.name.ends_with(WRITABLE_SUFFIX)
    }
}

/// A sandbox's description, and its volumes.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "{T}WithMounts")]
#[non_exhaustive]
pub struct WithMounts<T> {
    #[serde(flatten)]
    pub info: T,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<VolumeMount>,
}

impl<T> WithMounts<T> {
    pub fn new(info: T, volume_mounts: Vec<VolumeMount>) -> Self {
        Self { info, volume_mounts }
    }
}

/// Says what is wrong with a volume's name, if anything.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(LONGEST_NAME).collect();
    Err(format!("{shown:?} cannot name a volume; use from 1 to {LONGEST_NAME} letters, digits, `_` and `-`"))
}

/// Says what is wrong with the path of a mount, if anything.
pub fn check_mount_path(path: &str) -> Result<(), String> {
    if path.len() > LONGEST_MOUNT_PATH {
        return Err(format!("its path has over {LONGEST_MOUNT_PATH} bytes; choose a shorter one"));
    }
    let is_name = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
    if !path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_name)) {
        return Err(format!("{path:?} must be an absolute path below / in its shortest form, such as /mnt/data"));
    }
    if SYSTEM_DIRECTORIES.iter().any(|own| std::path::Path::new(path).starts_with(own)) {
        return Err(format!("{path:?} belongs to the system; choose another path, such as /mnt/data"));
    }
    Ok(())
}

/// The query of the content routes. Numbers are decimal, so the mode 0644 is 420.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ContentQuery {
    /// From the volume's top, which `..` and links cannot leave.
    pub path: String,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
    /// Whether missing parents are made, and what exists already is replaced or accepted.
    pub force: Option<bool>,
    /// How many levels a listing has. The default is 1.
    pub depth: Option<u32>,
}

/// The body of `PATCH /volumecontent/{volume}/path`. What is absent stays as it is.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "VolumeAttributes")]
#[non_exhaustive]
pub struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

/// A file of a volume.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "VolumeEntry")]
#[non_exhaustive]
pub struct Entry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: EntryKind,
    /// From the volume's top.
    pub path: String,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    #[schemars(with = "Time")]
    pub atime: Timestamp,
    #[schemars(with = "Time")]
    pub mtime: Timestamp,
    #[schemars(with = "Time")]
    pub ctime: Timestamp,
    /// What a link says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "VolumeEntryKind")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    #[default]
    Unknown,
}

/// Makes a content route's path absolute, and folds its `.` and `..` without leaving the top.
pub fn shortest_path(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/"))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn names_and_mount_paths_are_checked() {
        assert!(check_name("Data_set-1").is_ok());
        for name in ["", "a b", "a/b", "a:ro", "é", &"a".repeat(LONGEST_NAME + 1)] {
            assert!(check_name(name).is_err(), "{name}");
        }
        for path in ["/a", "/mnt/my data", "/device", "/a/..b"] {
            assert!(check_mount_path(path).is_ok(), "{path}");
        }
        for path in ["", "/", "a", "/a/", "//a", "/a/./b", "/a/../b", "/a\0", "/proc", "/dev/shm"] {
            assert!(check_mount_path(path).is_err(), "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_shortest_path_is_final_and_never_climbs(path in "[ab./]{0,16}") {
            let shortest = shortest_path(&path);
            prop_assert!(shortest == "/" || check_mount_path(&shortest).is_ok());
            prop_assert_eq!(shortest_path(&shortest), shortest);
        }
    }
}
