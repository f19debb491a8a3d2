//! Which guests may reach an endpoint that is not open to all.
//!
//! Builds have one bit and each name has another. A slot's bits are the group of its link on the host, which no guest can
//! change, and which outlives both the server and the host's table. A new link has none.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::Deserialize;

use crate::endpoints::Endpoint;
use crate::options::Options;
use crate::policy::Policy;

/// What a sandbox puts before an endpoint's name in its `allowOut`.
pub const PREFIX: &str = "endpoint:";
pub const BUILDS: u32 = 1;
const MOST_NAMES: usize = u32::BITS as usize - 1;

/// `NAME=HOST[:PORT]`: an endpoint for the sandboxes that ask for it by this name. Several may share one.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct NamedEndpoint {
    name: String,
    endpoint: Endpoint,
}

impl FromStr for NamedEndpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, endpoint) = text.split_once('=').filter(|(name, _)| is_name(name.trim())).with_context(|| {
            format!("{text:?} is not NAME=HOST[:PORT], with a name of lower-case letters, digits and hyphens")
        })?;
        Ok(Self { name: name.trim().to_owned(), endpoint: endpoint.parse()? })
    }
}

impl TryFrom<String> for NamedEndpoint {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

pub fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

/// The operator's names, in the order of their bits.
#[derive(Debug)]
pub struct Audiences(Vec<String>);

impl Audiences {
    pub fn new(options: &Options) -> Result<Self> {
        let names = BTreeSet::from_iter(options.named_endpoints.iter().map(|named| named.name.clone()));
        ensure!(names.len() <= MOST_NAMES, "named_endpoints has {} names; use at most {MOST_NAMES}", names.len());
        Ok(Self(names.into_iter().collect()))
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// The endpoints that are not open to all, each with the bit that opens it.
    pub fn endpoints<'a>(&'a self, options: &'a Options) -> impl Iterator<Item = (Endpoint, u32)> + 'a {
        let of_builds = options.build_endpoints.iter().map(|endpoint| (endpoint.clone(), BUILDS));
        of_builds.chain(options.named_endpoints.iter().map(|named| (named.endpoint.clone(), self.bit(&named.name))))
    }

    /// A name that the operator no longer has opens nothing.
    pub fn bits(&self, policy: &Policy) -> u32 {
        let own = if policy.is_for_build { BUILDS } else { 0 };
        policy.endpoints.iter().fold(own, |bits, name| bits | self.bit(name))
    }

    fn bit(&self, name: &str) -> u32 {
        self.0.iter().position(|known| known == name).map_or(0, |index| BUILDS << (index + 1))
    }
}
