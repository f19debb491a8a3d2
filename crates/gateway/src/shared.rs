//! What the requests of every role share.

use std::sync::Arc;

use aenv_catalog::Catalog;

use crate::{audit::Audit, auth::Keys, history::History, telemetry::Telemetry, timeouts::Timeouts};

pub struct Shared {
    pub catalog: Catalog,
    pub keys: Keys,
    pub audit: Arc<Audit>,
    pub telemetry: Telemetry,
    /// Empty on a cluster's gateway.
    pub history: Arc<History>,
    pub timeouts: Timeouts,
    /// Whether this is a cluster's node, whose clients are gateways.
    pub is_cluster_node: bool,
    pub domain: Option<String>,
    /// Whether clients connect over TLS.
    pub has_tls: bool,
    pub image_metadata_key: Option<String>,
    /// Held during the search for the sandbox of a signed URL.
    pub signature_search: tokio::sync::Mutex<()>,
}
