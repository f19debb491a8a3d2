//! The `process.Process` service.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Empty;

/// What a command gets if neither it nor its image sets `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// [`StartRequest`] to a stream of [`EventResponse`].
pub const START: &str = "/process.Process/Start";
/// [`ConnectRequest`] to a stream of [`EventResponse`].
pub const CONNECT: &str = "/process.Process/Connect";
/// [`Empty`] to [`ListResponse`].
pub const LIST: &str = "/process.Process/List";
/// [`SendInputRequest`] to [`Empty`].
pub const SEND_INPUT: &str = "/process.Process/SendInput";
/// A stream of [`StreamInputRequest`] to one framed [`Empty`].
pub const STREAM_INPUT: &str = "/process.Process/StreamInput";
/// [`SelectRequest`] to [`Empty`].
pub const CLOSE_STDIN: &str = "/process.Process/CloseStdin";
/// [`SendSignalRequest`] to [`Empty`].
pub const SEND_SIGNAL: &str = "/process.Process/SendSignal";
/// [`UpdateRequest`] to [`Empty`].
pub const UPDATE: &str = "/process.Process/Update";

/// Bytes, which travel as base64.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Base64(pub Vec<u8>);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Proto3 allows either alphabet, padded or not.
        let text = String::deserialize(deserializer)?.replace('-', "+").replace('_', "/");
        BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).map(Self).map_err(serde::de::Error::custom)
    }
}

/// What to run. `cmd` is looked up in `PATH` unless it has a slash.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessConfig {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

/// A terminal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: PtySize,
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PtySize {
    pub cols: u16,
    pub rows: u16,
}

/// Names a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// Bytes for a process, of the kind it was started with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(Base64),
    Pty(Base64),
}

/// Starts a process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StartRequest {
    pub process: ProcessConfig,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Whether standard input stays open, as it does when this is absent.
    pub stdin: Option<bool>,
}

/// Attaches to a process that is running or ended recently.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConnectRequest {
    pub process: Selector,
    /// Extension: where to resume, usually [`DataEvent::end_offset`] of the last event received. When absent, the
    /// stream resumes after the last output that any listener was sent.
    pub offset: Option<u64>,
}

/// A request that only names a process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SelectRequest {
    pub process: Selector,
}

/// Writes to a process. The reply comes once the process has room for all of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendInputRequest {
    pub process: Selector,
    pub input: Input,
    /// Extension: the position of the first byte, counted over all input that was sent with an offset. What the
    /// process has had already is skipped, so a request whose fate is unknown can be repeated.
    pub offset: Option<u64>,
}

/// One message of an input stream, which opens with `Start`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInputRequest {
    Start { process: Selector },
    Data { input: Input },
    Keepalive(Empty),
}

/// Signals a process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendSignalRequest {
    pub process: Selector,
    pub signal: Signal,
}

/// `Kill` ends the process and all its descendants; the others go to its process group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
    /// Extension.
    #[serde(rename = "SIGNAL_SIGINT")]
    Interrupt,
    /// Extension.
    #[serde(rename = "SIGNAL_SIGHUP")]
    Hangup,
}

/// Resizes a terminal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UpdateRequest {
    pub process: Selector,
    pub pty: Option<Pty>,
}

/// The running processes that were started through the agent.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListResponse {
    pub processes: Vec<ProcessInfo>,
}

/// A running process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    pub config: ProcessConfig,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

/// One message of a process's stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventResponse {
    pub event: Event,
}

/// A stream has `Start` first and `End` last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Start { pid: u32 },
    Data(DataEvent),
    End(EndEvent),
    Keepalive(Empty),
}

/// Output, in exactly one of `stdout`, `stderr` and `pty`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DataEvent {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Base64>,
    /// Extension: the position of the first byte, counted over all of the process's output.
    pub offset: u64,
    /// Extension: this many bytes from `offset` on overflowed while nobody listened, and the event's text is the
    /// agent's notice of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
}

impl DataEvent {
    /// The offset from which to resume after this event.
    pub fn end_offset(&self) -> u64 {
        let bytes = [&self.stdout, &self.stderr, &self.pty].into_iter().flatten();
        self.offset.saturating_add(self.lost.unwrap_or_else(|| bytes.map(|bytes| bytes.0.len() as u64).sum()))
    }
}

/// How a process ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndEvent {
    /// -1 after a signal.
    pub exit_code: i32,
    /// False after a signal.
    pub exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Extension: the number of the signal that ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
}
