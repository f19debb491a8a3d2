//! Features that wait until a cluster has no node of the first release.

use aenv_catalog::Catalog;

use crate::error::{Error, Result};

/// Must come before the first use of teams, volumes or header rules, which the first release would drop unnoticed.
pub async fn require_rollout(catalog: &Catalog) -> Result<()> {
    match catalog.close_to_first_release().await? {
        None => Ok(()),
        Some(node) => {
            let message = format!("node {node} still runs version 0.1.0, which lacks this feature; upgrade it first");
            Err(Error::conflict(message).with_code("rollout_unfinished"))
        }
    }
}
