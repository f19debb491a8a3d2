//! Who sent a request, and who may use a route.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Gateways send this to nodes of other releases, so fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Caller {
    /// The holder of the API key with this ID.
    Key { id: String },
    /// A gateway, on its own account. So is any client of a gateway too old to name callers, which has checked its key.
    #[default]
    Gateway,
    /// Someone who was asked for no key. A kind of caller from a later release gets no more rights than this.
    #[serde(other)]
    Anonymous,
}

impl fmt::Display for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key { id } => write!(formatter, "key:{id}"),
            Self::Gateway => formatter.write_str("gateway"),
            Self::Anonymous => formatter.write_str("anonymous"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permission {
    /// Anyone, and also at a cluster's node, as health checks need.
    Probe,
    /// Anyone. The route holds no data, or its URL carries its own authority.
    Public,
    /// An API key, and also at a cluster's node, since each process is scraped by itself.
    Scrape,
    /// An API key.
    Key,
    /// Only a gateway, of a cluster's node.
    Peer,
}

impl Permission {
    pub fn allows(self, caller: &Caller) -> bool {
        match self {
            Self::Probe | Self::Public => true,
            Self::Scrape | Self::Key => *caller != Caller::Anonymous,
            Self::Peer => *caller == Caller::Gateway,
        }
    }

    pub fn is_keyless(self) -> bool {
        self.allows(&Caller::Anonymous)
    }

    /// Whether a cluster's node takes the request from others than its gateways.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Probe | Self::Scrape)
    }
}
