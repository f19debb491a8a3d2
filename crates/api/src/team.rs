//! Teams, their quotas, and what a key may do.

use std::{fmt, str::FromStr};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

/// Header with which an administrator's key acts in another team than its own.
pub const TEAM_HEADER: &str = "aenv-team";

const DEFAULT: &str = "default";
const LONGEST_NAME: usize = 63;

/// A team's name, which is also its ID. The default team has all that was made before there were teams.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct Team(String);

impl Team {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_default(&self) -> bool {
        self.0 == DEFAULT
    }

    /// The key under which a cache keeps this team's result for `input`. The default team's is what it always was.
    pub fn cache_key(&self, input: &str) -> String {
        if self.is_default() { input.to_owned() } else { format!("{input} of team {self}") }
    }

    /// The team that made a [key](Self::cache_key).
    pub fn of_cache_key(key: &str) -> Self {
        key.rsplit_once(" of team ").and_then(|(_, name)| name.parse().ok()).unwrap_or_default()
    }
}

impl Default for Team {
    fn default() -> Self {
        Self(DEFAULT.to_owned())
    }
}

impl fmt::Display for Team {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl FromStr for Team {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if is_plain && name.len() <= LONGEST_NAME && name.starts_with(char::is_alphanumeric) {
            return Ok(Self(name.to_owned()));
        }
        Err(format!(
            "'{name:.70}' cannot be a team's name; use up to {LONGEST_NAME} lower-case letters, digits and hyphens"
        ))
    }
}

impl TryFrom<String> for Team {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

/// What a key may do. Each role may do all that those before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Role {
    /// Sees what its team has, and gets no token.
    ReadOnly,
    /// Makes, uses and deletes what its team has.
    Member,
    /// Also manages teams, keys, nodes and the store, and can act in any team.
    Admin,
}

impl Role {
    /// That of every key from before there were roles.
    pub fn of_earlier_keys() -> Self {
        Self::Admin
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::ReadOnly => "read-only",
            Self::Member => "member",
            Self::Admin => "admin",
        }
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let roles = [Self::ReadOnly, Self::Member, Self::Admin];
        roles.into_iter().find(|role| role.as_str() == name).ok_or("use admin, member or read-only")
    }
}

/// Amounts of what a team can have. As a quota, a field that is null has no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Quota {
    /// Sandboxes that run at once.
    pub max_sandboxes: Option<u64>,
    /// The sum of their CPUs.
    pub max_cpus: Option<u64>,
    /// The sum of their memory.
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mb: Option<u64>,
    /// What the team takes of the store.
    pub max_storage_bytes: Option<u64>,
}

impl Quota {
    pub fn limits_sandboxes(&self) -> bool {
        self.max_sandboxes.or(self.max_cpus).or(self.max_memory_mb).is_some()
    }
}

/// The body of `POST /teams`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct NewTeam {
    pub name: Team,
    #[serde(flatten)]
    pub quota: Quota,
}

impl NewTeam {
    pub fn new(name: Team, quota: Quota) -> Self {
        Self { name, quota }
    }
}

/// The body of `PATCH /teams/{name}`. A field that is left out stays as it is, and null takes its limit away.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct QuotaChanges {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub max_sandboxes: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub max_cpus: Option<Option<u64>>,
    #[serde(rename = "maxMemoryMB", deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub max_storage_bytes: Option<Option<u64>>,
}

/// Tells a null from a field that is left out.
fn given<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<u64>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl QuotaChanges {
    pub fn applied_to(&self, quota: Quota) -> Quota {
        Quota {
            max_sandboxes: self.max_sandboxes.unwrap_or(quota.max_sandboxes),
            max_cpus: self.max_cpus.unwrap_or(quota.max_cpus),
            max_memory_mb: self.max_memory_mb.unwrap_or(quota.max_memory_mb),
            max_storage_bytes: self.max_storage_bytes.unwrap_or(quota.max_storage_bytes),
        }
    }
}

/// An entry of `GET /teams`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct TeamInfo {
    /// The same as its name.
    #[serde(rename = "teamID")]
    pub team_id: Team,
    pub name: Team,
    /// Whether it is the team that the request acts in.
    pub is_default: bool,
    #[schemars(with = "crate::Time")]
    pub created_at: Timestamp,
    #[serde(flatten)]
    pub quota: Quota,
    /// Those that run or are starting.
    pub sandboxes: u64,
    pub cpus: u64,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    /// When it was last measured.
    pub storage_bytes: u64,
}

/// The body of `PATCH /v2/templates/{name}`.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TemplateChanges {
    /// Whether every team can start it, and build on it.
    pub public: Option<bool>,
}

/// The reply to that.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TemplateNames {
    /// As other teams name it: `TEAM/NAME`.
    pub names: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_plain_however_it_arrives() {
        assert_eq!("rl-2".parse::<Team>().unwrap().as_str(), "rl-2");
        for bad in ["", "-a", "A", "a b", "a:b", "a/b", "a.b", "é", &"a".repeat(64)] {
            assert!(bad.parse::<Team>().is_err(), "{bad}");
            assert!(serde_json::from_value::<Team>(bad.into()).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_change_keeps_what_it_leaves_out_and_lifts_what_is_null() {
        let quota = Quota { max_sandboxes: Some(1), max_cpus: Some(2), max_memory_mb: Some(3), ..Quota::default() };
        let changes: QuotaChanges = serde_json::from_str(r#"{"maxCpus": null, "maxMemoryMB": 4}"#).unwrap();
        assert_eq!(changes.applied_to(quota), Quota { max_cpus: None, max_memory_mb: Some(4), ..quota });
        assert_eq!(serde_json::to_string(&changes).unwrap(), r#"{"maxCpus":null,"maxMemoryMB":4}"#);
    }
}
