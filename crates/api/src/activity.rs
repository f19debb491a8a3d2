//! A sandbox's record: what it ran, what it was refused, what its kernel killed, and what it used.
//!
//! The catalog keeps these types as JSON, so fields are only ever added, with defaults.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

/// `GET` answers a [`Journal`] of what has changed since the query's `after`. Older agents answer 404.
pub const JOURNAL_PATH: &str = "/journal";
/// A record keeps this many of the latest commands.
pub const MOST_COMMANDS: usize = 500;
/// A record keeps this many of the first refusals, and as many of the first kills.
pub const MOST_INCIDENTS: usize = 100;
/// The bytes that are kept of one command's program and arguments.
pub const LONGEST_COMMAND: usize = 500;
/// The bytes that are kept of any other text that a guest chooses.
const LONGEST_NAME: usize = 100;

/// The reply to `GET /sandboxes/{id}/record`. Each list has the oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Activity {
    pub commands: Vec<Command>,
    /// Each destination appears once, at its first refusal.
    pub refusals: Vec<Refusal>,
    pub memory_kills: Vec<MemoryKill>,
    pub usage: Usage,
    /// Whether a list has lost entries to its limit.
    pub is_truncated: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Command {
    #[schemars(with = "crate::Time")]
    pub started_at: Timestamp,
    /// The program and its arguments. If they were cut short, the last ends in `…`.
    #[serde(deserialize_with = "at_most::<_, _, { LONGEST_COMMAND + 1 }>")]
    pub argv: Vec<String>,
    /// Empty if the guest never said, and the client named none.
    pub user: String,
    pub service: Option<String>,
    /// Absent if the guest never confirmed that it started.
    pub pid: Option<u32>,
    /// Absent while it runs, and if its sandbox ended first.
    pub exit: Option<Exit>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Exit {
    /// For a signal, 128 and its number.
    pub code: i32,
    pub duration_ms: u64,
    pub timed_out: bool,
    /// Whether the kernel killed one of its processes to free memory.
    pub out_of_memory: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Refusal {
    #[schemars(with = "crate::Time")]
    pub time: Timestamp,
    /// `dns` for a lookup, else `tcp`, `udp`, `icmp` or a protocol's number.
    pub protocol: String,
    /// The name that was looked up, or the address with any port.
    pub destination: String,
    /// The name by which the guest had found the address.
    pub name: Option<String>,
    /// False if the address is closed to every sandbox, so that only the operator can open it.
    pub by_policy: bool,
    /// Why the egress proxy did not carry it. `by_policy` then says nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct MemoryKill {
    #[schemars(with = "crate::Time")]
    pub time: Timestamp,
    pub pid: u32,
    /// The victim's name, of which the kernel keeps 15 bytes.
    pub name: String,
    /// Its anonymous memory.
    pub bytes: u64,
}

/// Over all of the sandbox's life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Usage {
    /// The hypervisor's, measured on the host.
    pub cpu_ms: u64,
    /// To the outside, which leaves out commands, files and ports.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// When the guest was last asked.
    pub memory_bytes: Option<u64>,
    /// With the image's own files.
    pub disk_bytes: Option<u64>,
}

/// What an agent remembers of its sandbox.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Journal {
    /// The `after` of the next request.
    pub position: u64,
    /// A command appears again once it has ended.
    #[serde(deserialize_with = "at_most::<_, _, MOST_COMMANDS>")]
    pub commands: Vec<Command>,
    #[serde(deserialize_with = "at_most::<_, _, MOST_INCIDENTS>")]
    pub memory_kills: Vec<MemoryKill>,
    pub is_truncated: bool,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl Command {
    /// Keeps a bounded part of each text.
    pub fn new<'a>(
        started_at: Timestamp,
        words: impl IntoIterator<Item = &'a String>,
        user: &str,
        service: Option<&str>,
    ) -> Self {
        let mut argv = Vec::new();
        let mut room = LONGEST_COMMAND;
        for word in words {
            // Each word also costs a separator, or empty ones would be free.
            let Some(left) = room.checked_sub(word.len() + 1) else {
                argv.push(format!("{}…", head(word.trim_end_matches('…'), room.saturating_sub(1))));
                break;
            };
            argv.push(word.clone());
            room = left;
        }
        let service = service.map(|name| head(name, LONGEST_NAME).to_owned());
        Self { started_at, argv, user: head(user, LONGEST_NAME).to_owned(), service, pid: None, exit: None }
    }

    /// The same within the limits, which a guest need not have kept to.
    pub fn bounded(self) -> Self {
        let texts = Self::new(self.started_at, &self.argv, &self.user, self.service.as_deref());
        Self { pid: self.pid, exit: self.exit, ..texts }
    }
}

impl MemoryKill {
    pub fn new(time: Timestamp, pid: u32, name: &str, bytes: u64) -> Self {
        Self { time, pid, name: head(name, LONGEST_NAME).to_owned(), bytes }
    }
}

impl Refusal {
    pub fn new(time: Timestamp, protocol: String, destination: String, by_policy: bool) -> Self {
        Self { time, protocol, destination, name: None, by_policy, cause: None }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (&self.protocol, &self.destination, self.by_policy) == (&other.protocol, &other.destination, other.by_policy)
            && self.cause == other.cause
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.protocol.as_str(), &self.name) {
            ("dns", _) => write!(formatter, "a lookup of {}", self.destination),
            (protocol, None) => write!(formatter, "a connection to {} ({protocol})", self.destination),
            (protocol, Some(name)) => write!(formatter, "a connection to {name} at {} ({protocol})", self.destination),
        }
    }
}

impl Activity {
    /// Takes in the lists of `news`. Entries that it has already, or has dropped for its limits, change nothing.
    pub fn merge_lists(&mut self, news: Self) {
        self.commands.extend(news.commands);
        // Of two reports of one command the one with its end comes first, and stays.
        self.commands.sort_by_key(|command| (command.started_at, command.pid, command.exit.is_none()));
        self.commands.dedup_by_key(|command| (command.started_at, command.pid));
        let surplus = self.commands.len().saturating_sub(MOST_COMMANDS);
        self.commands.drain(..surplus);

        for refusal in news.refusals {
            if !self.refusals.iter().any(|known| known.is_like(&refusal)) {
                self.refusals.push(refusal);
            }
        }
        self.refusals.sort_by_key(|refusal| refusal.time);
        self.memory_kills.extend(news.memory_kills);
        self.memory_kills.sort_by_key(|kill| (kill.time, kill.pid));
        self.memory_kills.dedup();

        let has_many_incidents = self.refusals.len().max(self.memory_kills.len()) > MOST_INCIDENTS;
        self.is_truncated |= news.is_truncated || surplus > 0 || has_many_incidents;
        self.refusals.truncate(MOST_INCIDENTS);
        self.memory_kills.truncate(MOST_INCIDENTS);
    }
}

/// Stops at the first entry too many. An empty entry takes far more memory than JSON, and a guest may send any number.
fn at_most<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MOST: usize>(input: D) -> Result<Vec<T>, D::Error> {
    struct List<T>(usize, Vec<T>);
    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(formatter, "a list of at most {} entries", self.0)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut entries: A) -> Result<Vec<T>, A::Error> {
            while let Some(entry) = entries.next_element()? {
                if self.1.len() == self.0 {
                    return Err(de::Error::invalid_length(self.0 + 1, &self));
                }
                self.1.push(entry);
            }
            Ok(self.1)
        }
    }
    input.deserialize_seq(List(MOST, Vec::new()))
}

fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn report(second: i64, has_ended: bool) -> Activity {
        let command = Command {
            started_at: Timestamp::from_second(second).unwrap(),
            pid: Some(7),
            exit: has_ended.then(Exit::default),
            ..Command::default()
        };
        Activity { commands: vec![command], ..Activity::default() }
    }

    #[test]
    fn a_journal_with_more_entries_than_an_agent_keeps_is_refused() {
        let journal = |commands| serde_json::from_value::<Journal>(serde_json::json!({"commands": commands}));
        let longest = Command::new(Timestamp::UNIX_EPOCH, &vec![String::new(); 9999], "", None);
        assert!(journal(vec![longest; MOST_COMMANDS]).is_ok());
        assert!(journal(vec![Command::default(); MOST_COMMANDS + 1]).is_err());
        assert!(journal(vec![Command { argv: vec![String::new(); 9999], ..Command::default() }]).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..ProptestConfig::default()
        })]

        #[test]
        fn a_long_command_is_cut_once(words in prop::collection::vec("[a…é]{0,200}", 0..8)) {
            let command = Command::new(Timestamp::UNIX_EPOCH, &words, "", None);
            prop_assert!(command.argv.join(" ").len() <= LONGEST_COMMAND + "…".len());
            let is_short = words.iter().map(|word| word.len() + 1).sum::<usize>() <= LONGEST_COMMAND;
            let is_right = if is_short { command.argv == words } else { command.argv.concat().ends_with('…') };
            prop_assert!(is_right);
            prop_assert!(command.clone().bounded().argv.join(" ").len() <= LONGEST_COMMAND + "…".len());
        }

        #[test]
        fn reports_in_any_order_give_the_latest_commands_with_their_ends(
            reports in prop::collection::vec((0..700_i64, any::<bool>()), 0..1500),
        ) {
            let mut record = Activity::default();
            let mut expected = std::collections::BTreeMap::<i64, bool>::new();
            for (second, has_ended) in reports {
                record.merge_lists(report(second, has_ended));
                *expected.entry(second).or_default() |= has_ended;
            }
            prop_assert_eq!(record.is_truncated, expected.len() > MOST_COMMANDS);
            let surplus = expected.len().saturating_sub(MOST_COMMANDS);
            let kept = record.commands.iter().map(|command| (command.started_at.as_second(), command.exit.is_some()));
            prop_assert_eq!(Vec::from_iter(kept), Vec::from_iter(expected.into_iter().skip(surplus)));
        }
    }
}
