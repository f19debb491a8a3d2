//! The `filesystem.Filesystem` service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Empty;

/// [`PathRequest`] to [`EntryResponse`].
pub const STAT: &str = "/filesystem.Filesystem/Stat";
/// [`PathRequest`] to [`EntryResponse`].
pub const MAKE_DIR: &str = "/filesystem.Filesystem/MakeDir";
/// [`MoveRequest`] to [`EntryResponse`].
pub const MOVE: &str = "/filesystem.Filesystem/Move";
/// [`PathRequest`] to [`Empty`].
pub const REMOVE: &str = "/filesystem.Filesystem/Remove";
/// [`ListDirRequest`] to [`ListDirResponse`].
pub const LIST_DIR: &str = "/filesystem.Filesystem/ListDir";
/// [`WatchRequest`] to a stream of [`WatchResponse`].
pub const WATCH_DIR: &str = "/filesystem.Filesystem/WatchDir";
/// [`WatchRequest`] to [`WatcherId`].
pub const CREATE_WATCHER: &str = "/filesystem.Filesystem/CreateWatcher";
/// [`WatcherId`] to [`WatcherEvents`].
pub const GET_WATCHER_EVENTS: &str = "/filesystem.Filesystem/GetWatcherEvents";
/// [`WatcherId`] to [`Empty`].
pub const REMOVE_WATCHER: &str = "/filesystem.Filesystem/RemoveWatcher";

/// Names one path. A relative one starts at the user's home.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    pub path: String,
}

/// Renames a file or directory.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MoveRequest {
    pub source: String,
    pub destination: String,
}

/// Lists a directory. Depth 0 acts as 1.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListDirRequest {
    pub path: String,
    pub depth: u32,
}

/// The entry that a call looked at or made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EntryResponse {
    pub entry: EntryInfo,
}

/// A directory's entries, each directory before its contents.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListDirResponse {
    pub entries: Vec<EntryInfo>,
}

/// What an entry is. A link has its target's type unless it dangles.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileType {
    #[default]
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Symlink,
}

/// A file, directory or link.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EntryInfo {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FileType,
    pub path: String,
    /// Bytes, in decimal: proto3 sends 64-bit numbers as strings.
    pub size: String,
    /// Permission bits only.
    pub mode: u32,
    /// Such as `-rw-r--r--`.
    pub permissions: String,
    pub owner: String,
    pub group: String,
    pub modified_time: jiff::Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symlink_target: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    pub is_symlink: bool,
}

/// Watches a directory.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchRequest {
    pub path: String,
    pub recursive: bool,
    pub include_entry: bool,
    pub allow_network_mounts: bool,
}

/// One message of a watch's stream. `Start` says that the watch is armed.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WatchResponse {
    Start(Empty),
    Filesystem(Box<FilesystemEvent>),
    Keepalive(Empty),
}

/// Names a polled watch.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatcherId {
    pub watcher_id: String,
}

/// What happened since the previous poll.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WatcherEvents {
    pub events: Vec<FilesystemEvent>,
}

/// A change under a watched directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilesystemEvent {
    /// Relative to the watched directory.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: EventType,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<EntryInfo>,
}

/// The kind of a change. A move is `Rename` for the old name and `Create` for the new.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventType {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

/// One element of the array that answers an upload.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UploadedFile {
    pub name: String,
    /// Always `file`.
    #[serde(rename = "type")]
    pub kind: String,
    pub path: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}
