//! What the node and the proxy say to each other. Each exchange has a connection of its own.

use std::net::SocketAddrV4;

use aenv_api::egress::Reference;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{authority::Authority, trust::Roots};

/// A node replaces a proxy of any other version, which cuts its connections. So change this only if additions cannot serve.
pub const VERSION: u32 = 1;
/// The socket on which the proxy listens for [`Order`]s.
pub const ORDERS: &str = "orders";
/// The socket on which the node listens for [`Question`]s.
pub const QUESTIONS: &str = "questions";

/// Answered with a `Result<_, String>`. A sandbox goes by the name of its machine, which is never used again.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// Gives [`VERSION`]. It is the same in every version.
    Version,
    /// Ends the proxy, and so this connection. It is the same in every version.
    Stop,
    /// The connection stays open. The proxy ends once it has neither such a connection nor a sandbox.
    Watch { roots: Roots },
    /// Begins to serve a sandbox, or replaces its settings. Its listener and its namespace come with this.
    Attach { machine: String, rules: Value, socks: Value, authority: Option<Authority> },
    /// Cuts a sandbox's connections, and lets go of its namespace.
    Detach { machine: String },
    /// Gives the machines that are attached.
    List,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Question {
    /// Answered with [`Answer::Values`].
    Values(Vec<Reference>),
    /// For a sandbox with a SOCKS server. Answered with [`Answer::Route`].
    Route { destination: SocketAddrV4, server_name: Option<String> },
    /// Whether the policy still allows a destination. Answered with [`Answer::Verdict`].
    Admits(SocketAddrV4),
    /// Says why a connection or a request has failed.
    Report { destination: SocketAddrV4, cause: String },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Answer {
    /// In the order of the question, with `None` for a secret that does not exist.
    Values(Vec<Option<String>>),
    Route(Route),
    Verdict(bool),
    Noted,
    /// The node cannot say yet, for this reason.
    Later(String),
    /// The guest is told this.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Route {
    Direct,
    /// Through the first of `servers` that can be reached, which is asked for `name`, or else for the address.
    Socks {
        /// The host and the port whose addresses `servers` are.
        server: (String, u16),
        servers: Vec<SocketAddrV4>,
        name: Option<String>,
    },
}
