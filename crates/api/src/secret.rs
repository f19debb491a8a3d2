//! Secrets: named values that can be written, and never read back.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Begins every secret's ID, and no name.
pub const ID_PREFIX: &str = "sec_";
/// Longer than servers take a header to be.
pub const LONGEST_VALUE: usize = 16 << 10;
const LONGEST_NAME: usize = 128;

pub type Metadata = BTreeMap<String, String>;

/// The body of `POST /secrets`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewSecret {
    pub name: String,
    pub value: String,
    pub metadata: Option<Metadata>,
    /// Gives it a placeholder that cannot be guessed, and that is then the only way to use it.
    pub randomized_placeholder: Option<bool>,
}

/// The body of `POST /secrets/{id}`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SecretUpdate {
    pub value: String,
    /// Replaces all that it has.
    pub metadata: Option<Metadata>,
}

/// A secret, without its value.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Secret {
    #[serde(rename = "secretID")]
    pub secret_id: String,
    pub name: String,
    /// 1 at first, and one more with each update.
    pub current_version: u64,
    pub metadata: Metadata,
    #[schemars(with = "crate::Time")]
    pub created_at: Timestamp,
    #[schemars(with = "crate::Time")]
    pub updated_at: Timestamp,
    /// What stands for its value in a header rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
    pub randomized_placeholder: bool,
}

/// The name as it is stored, which is in lower case.
pub fn checked_name(name: &str) -> Result<String, String> {
    let lower = name.to_ascii_lowercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_plain && (1..=LONGEST_NAME).contains(&name.len()) && !lower.starts_with(ID_PREFIX) {
        return Ok(lower);
    }
    Err(format!(
        "'{name:.130}' cannot be a secret's name; use up to {LONGEST_NAME} letters, digits, hyphens and underscores, and \
         do not begin with {ID_PREFIX}"
    ))
}

/// The error never quotes the value.
pub fn check_value(value: &str) -> Result<(), String> {
    if value.len() > LONGEST_VALUE {
        return Err(format!("a secret's value can have at most {LONGEST_VALUE} bytes; give a shorter one"));
    }
    if value.bytes().any(|byte| byte.is_ascii_control() && byte != b'\t') {
        return Err(
            "a secret's value goes into a header, so it cannot have a line break or another control character; \
                    remove that, or encode the value"
                .to_owned(),
        );
    }
    Ok(())
}

pub fn check_metadata(metadata: &Metadata) -> Result<(), String> {
    let size: usize = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    let has_long_part = metadata.iter().any(|(key, value)| key.len() > 128 || value.len() > 1024);
    if metadata.len() > 32 || has_long_part || size > 8192 {
        return Err(
            "a secret's metadata can have 32 pairs, with 128 bytes in a key, 1024 in a value and 8192 in all; \
                    shorten it"
                .to_owned(),
        );
    }
    Ok(())
}
