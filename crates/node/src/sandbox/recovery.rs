//! Start-up: finds what an earlier server left running, and clears everything else that it left.
//!
//! No hypervisor is asked anything here, so this takes no longer for one that is stuck.

use std::collections::BTreeSet;

use aenv_catalog::{Sandbox as Record, State};

use super::{adoption::lost, records::Records};
use crate::{
    error::Result,
    run::{Death, Orphan, Orphanage},
};

/// Returns the sandboxes whose guests may still be there, and records the end of the others. From then on, every layer
/// that a guest needs has a pin.
pub async fn recover(records: &Records, orphanage: &Orphanage) -> Result<Vec<(Record, Orphan)>> {
    let running = records.running_here().await?;
    let wanted: BTreeSet<_> = running.iter().filter_map(machine).cloned().collect();
    let mut orphans = orphanage.collect(&wanted).await?;

    // Nothing below may fail, since dropping an orphan kills its guest.
    let mut found = Vec::new();
    for record in running {
        match machine(&record).and_then(|machine| orphans.remove(machine)) {
            Some(Ok(orphan)) => found.push((record, orphan)),
            Some(Err(cause)) => record_loss(records, &record, lost(cause)).await,
            None => {}
        }
    }
    Ok(found)
}

fn machine(record: &Record) -> Option<&String> {
    match &record.state {
        State::Running { machine, .. } => Some(machine),
        State::Paused { .. } | State::Ended { .. } => None,
    }
}

async fn record_loss(records: &Records, record: &Record, Death { ending, cause }: Death) {
    tracing::warn!(sandbox = record.id, "ended: {cause}");
    if let Err(error) = records.store(&record.ended(ending, cause), None).await {
        tracing::error!(sandbox = record.id, "cannot record its end: {error}");
    }
}
