//! Identifiers and wire types shared by the server, its clients and the guest agent.

pub mod activity;
pub mod agent;
pub mod build;
pub mod checkpoint;
pub mod compose;
pub mod control;
pub mod dataset;
pub mod egress;
mod expand;
pub mod history;
pub mod id;
pub mod ignore;
pub mod image;
pub mod key;
pub mod link;
pub mod mode;
pub mod network;
pub mod node;
pub mod observation;
pub mod sandbox;
pub mod secret;
pub mod service;
pub mod storage;
pub mod team;
pub mod template;
pub mod units;
pub mod volume;
pub mod wildcard;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Header that carries the API key.
pub const API_KEY_HEADER: &str = "x-api-key";
/// Header that carries a sandbox's access token to its agent.
pub const ACCESS_TOKEN_HEADER: &str = "x-access-token";
/// Header that routes a request to a sandbox instead of the API.
pub const SANDBOX_ID_HEADER: &str = "e2b-sandbox-id";
/// Header that names the guest port of a routed request.
pub const SANDBOX_PORT_HEADER: &str = "e2b-sandbox-port";
/// Response header with the cursor of a list's next page.
pub const NEXT_TOKEN_HEADER: &str = "x-next-token";
/// Response header with the ID of the sandbox that a request has made.
pub const CREATED_SANDBOX_HEADER: &str = "x-agentenv-sandbox-id";
/// Response header with the number of running sandboxes that match a list's filters, on all its pages.
pub const TOTAL_RUNNING_HEADER: &str = "x-total-running";

/// The body of every error reply outside Connect RPC.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    /// The HTTP status.
    pub code: u16,
    pub message: String,
}

/// How a `Timestamp` appears in a schema.
#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("format" = "date-time"))]
struct Time(#[expect(dead_code, reason = "only its type is read")] String);
