//! Who sent a request, and who may use a route.

use std::fmt;

use aenv_api::team::{Role, Team};
use serde::{Deserialize, Serialize};

/// Gateways send this to nodes of other releases, so fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Caller {
    /// The holder of the API key with this ID. A gateway that sends no rights knows only the default team's administrators.
    Key {
        id: String,
        /// The team that the request acts in. Only for an administrator can it be another than the key's.
        #[serde(default)]
        team: Team,
        #[serde(default = "Role::of_earlier_keys")]
        role: Role,
    },
    /// A gateway, on its own account. So is any client of a gateway too old to name callers, which has checked its key.
    #[default]
    Gateway,
    /// Someone who was asked for no key. A kind of caller from a later release gets no more rights than this.
    #[serde(other)]
    Anonymous,
}

impl Caller {
    /// The team whose things the request is confined to.
    pub fn team(&self) -> Option<&Team> {
        match self {
            Self::Key { team, .. } => Some(team),
            Self::Gateway | Self::Anonymous => None,
        }
    }

    pub fn is_at_least(&self, needed: Role) -> bool {
        match self {
            Self::Key { role, .. } => *role >= needed,
            Self::Gateway => true,
            Self::Anonymous => false,
        }
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key { id, .. } => write!(formatter, "key:{id}"),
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
    /// Any API key, and also at a cluster's node, since each process is scraped by itself.
    Scrape,
    /// Any API key.
    Read,
    /// A member's key, or an administrator's. The route changes something, or gives the means to.
    Write,
    /// An administrator's key.
    Admin,
    /// Only a gateway, of a cluster's node.
    Peer,
}

impl Permission {
    /// The least role that a key needs.
    pub fn role(self) -> Option<Role> {
        match self {
            Self::Scrape | Self::Read => Some(Role::ReadOnly),
            Self::Write => Some(Role::Member),
            Self::Admin => Some(Role::Admin),
            Self::Probe | Self::Public | Self::Peer => None,
        }
    }

    pub fn allows(self, caller: &Caller) -> bool {
        match self {
            Self::Peer => *caller == Caller::Gateway,
            _ => self.role().is_none_or(|role| caller.is_at_least(role)),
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
