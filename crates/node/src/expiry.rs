//! Ends paused sandboxes as their retention runs out. They have no task that could watch a deadline.

use std::time::Duration;

use aenv_catalog::Catalog;
use jiff::Timestamp;

use crate::{
    error::{ErrorKind, Result},
    sandbox::{Request, Sandboxes},
};

/// The longest time without a look at the catalog, in case the clock was set or the last look failed.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub async fn expire_paused(catalog: Catalog, sandboxes: Sandboxes) {
    loop {
        let wait = expire_due(&catalog, &sandboxes).await.unwrap_or_else(|error| {
            tracing::warn!("cannot delete the paused sandboxes that have expired: {error}");
            LONGEST_WAIT
        });
        let _ = tokio::time::timeout(wait, sandboxes.expiry_changed()).await;
    }
}

/// Returns how long to wait for the next.
async fn expire_due(catalog: &Catalog, sandboxes: &Sandboxes) -> Result<Duration> {
    while let Some((id, time)) = catalog.next_to_expire().await? {
        if let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
            return Ok(left.min(LONGEST_WAIT));
        }
        match sandboxes.ask(&id, Request::Expire).await {
            Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Misdirected) => return Err(error),
            _ => {}
        }
    }
    Ok(LONGEST_WAIT)
}
