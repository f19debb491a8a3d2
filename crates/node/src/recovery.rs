//! Start-up: takes over what an earlier server left running, and clears everything else that it left.

use std::sync::Arc;

use aenv_catalog::{Sandbox as Record, State};
use aenv_vm::Process;
use anyhow::{Result, ensure};

use crate::{
    machine::Lease,
    run::{Remains, Run},
    services::Services,
};

pub async fn recover(services: &Arc<Services>) -> Result<Vec<(Record, Remains)>> {
    let machines = services.home.machines();
    let mut processes = Process::find_rooted_in(&machines)?;
    let mut names = services.block.owners().await?;
    let served = names.clone();
    for entry in fs_err::read_dir(&machines)? {
        names.insert(entry?.file_name().to_string_lossy().into_owned());
    }
    let newer = names.iter().any(|name| Run::is_newer(services, name));
    ensure!(!newer, "a newer aenv has sandboxes running here; run its `aenv stop` first");
    services.pins.blobs().sweep()?;
    let records = services.catalog.running_here().await?;

    // Nothing below returns early, since dropping a run would end its sandbox.
    let mut lease = |name: String| {
        let process = processes.remove(&machines.join(&name)).map(Arc::new);
        let mut lease = Lease::new(services, name);
        process.into_iter().for_each(|process| lease.hold(process));
        lease
    };
    let (mut adopted, mut lost) = (Vec::new(), Vec::new());
    for record in records {
        let State::Running { machine, .. } = &record.state else { continue };
        names.remove(machine);
        match Run::adopt(services, lease(machine.clone()), served.contains(machine)).await {
            Ok(run) => adopted.push((record, run)),
            Err(error) => lost.push((record, format!("it was lost: {error:#}"))),
        }
    }
    names.into_iter().for_each(|name| drop(lease(name)));
    for (record, cause) in lost {
        tracing::warn!(sandbox = record.id, "ended: {cause}");
        let record = record.ended(aenv_api::observation::Ending::NodeLost, cause);
        match services.catalog.put_sandbox(&record, None).await {
            Ok(released) => services.release(released),
            Err(error) => tracing::error!(sandbox = record.id, "cannot record its end: {error}"),
        }
    }
    // Only now are the adopted runs' layers pinned.
    if let Err(error) = crate::collector::suspect_all(services) {
        tracing::warn!("cannot look for unused data: {error}");
    }
    Ok(adopted)
}
