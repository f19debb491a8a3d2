//! What an operator can choose about a home's networking.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::audience::NamedEndpoint;
use crate::endpoints::Endpoint;
use crate::range::{CLOSED, CLOUD_INTERNAL, Range, Ranges};

/// More may be added, so start from [`Options::default`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Options {
    /// Closed to every sandbox, as the private ranges are.
    pub denied: Vec<Cidr>,
    /// Where the addresses of the sandboxes' links must lie.
    pub link_range: Option<Cidr>,
    /// Whether other programs' firewalls are made to let sandboxes' traffic through.
    pub opens_firewalls: bool,
    /// The most connections that one sandbox may have open to the outside. Zero is no limit.
    pub connection_limit: u32,
    /// Open to the guests of builds, and to no sandbox.
    #[serde(skip)]
    pub build_endpoints: Vec<Endpoint>,
    #[serde(skip)]
    pub named_endpoints: Vec<NamedEndpoint>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            denied: Vec::new(),
            link_range: None,
            opens_firewalls: true,
            connection_limit: 16_384,
            build_endpoints: Vec::new(),
            named_endpoints: Vec::new(),
        }
    }
}

impl Options {
    /// All that sandboxes may not reach, unless it is an endpoint.
    pub(crate) fn closed(&self) -> Ranges {
        Ranges::new(CLOSED.into_iter().chain(CLOUD_INTERNAL).chain(self.denied.iter().map(|cidr| cidr.0)).collect())
    }
}

/// An IPv4 address or CIDR block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cidr(pub(crate) Range);

impl FromStr for Cidr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let advice = || format!("{text:?} is not an IPv4 address or CIDR block, such as 203.0.113.0/24");
        Range::parse(text.trim()).map(Self).with_context(advice)
    }
}

impl TryFrom<String> for Cidr {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Cidr> for String {
    fn from(cidr: Cidr) -> Self {
        cidr.to_string()
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
