//! What a sandbox may reach, and what may reach it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Header that carries the token of a sandbox whose ports are private.
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
/// The protocol that `GET /sandboxes/{id}/ports/{port}` upgrades to: the bytes of a TCP connection.
pub const TUNNEL_PROTOCOL: &str = "tcp";

/// The `network` of a new sandbox, and of its details.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    #[serde(flatten)]
    pub egress: Egress,
    /// `false` demands [`TRAFFIC_TOKEN_HEADER`] on every port but the agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    /// `false` keeps the proxy from listeners that are on the guest's loopback only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    /// The `Host` that the guest sees, in which `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// Ports on which the guest speaks TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Egress {
    /// Addresses, CIDR blocks, domains and `*.domain`. These win over `deny_out`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    /// Addresses and CIDR blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// Addresses that are allowed too when `allow_out` has a domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    /// The headers that the host sets in HTTPS requests: `{DOMAIN: [{transform: {headers: {NAME: VALUE}}}]}`. A value
    /// may have `${e2b.secrets.NAME}`. Details leave out the headers that have a random placeholder.
    #[serde(skip_serializing_if = "asks_for_nothing")]
    pub rules: Value,
    /// A SOCKS5 server for all outbound TCP: `{address, username?, password?, tls?: {enabled, serverName?, caCert?}}`.
    /// Details leave out `password` and `caCert`.
    #[serde(skip_serializing_if = "asks_for_nothing")]
    pub egress_proxy: Value,
}

/// The first release took these shapes, and left them out of a request's digest.
pub(crate) fn asks_for_nothing(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(asks_for_nothing),
        _ => value.is_null(),
    }
}

/// `PUT /sandboxes/{id}/network`, answered with 204. What it leaves out is cleared.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetworkUpdate {
    #[serde(flatten)]
    pub egress: Egress,
    #[serde(alias = "allowInternetAccess", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
}
