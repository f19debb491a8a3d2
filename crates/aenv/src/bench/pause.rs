//! Pause and snapshot: from the request until the data is safe on disk.

use std::time::Instant;

use aenv_api::template::Snapshot;
use anyhow::Result;

use super::{
    bare::Bare,
    report::{Report, Spread},
    testbed::{TEMPLATE, Testbed, shell},
    timing::{Timing, profile, totals},
};

const LARGE: &str = "bench-large";
const CHANGE_MEMORY: &str = "yes changed | head -c 32M >/dev/shm/changed";
const WRITE_DISK: &str = "dd if=/dev/zero of=/var/tmp/written bs=1M count=1024 oflag=direct status=none";

pub async fn pause(bed: &Testbed) -> Result<Report> {
    bed.prepare().await?;
    bed.pull(LARGE, &bed.image, 4096).await?;
    let mut bare = Bare::of(bed, TEMPLATE, None).await?;
    let [mut theirs, mut pauses, mut snapshots, mut large, mut written] = [(); 5].map(|()| Vec::new());
    let mut throughput = Vec::new();
    for round in 0..bed.samples {
        let (mut guest, _) = bare.start().await?;
        shell(&guest.agent, CHANGE_MEMORY).await?;
        theirs.push(guest.pause(bed.hypervisor.engine().tracks_changes()).await?);
        guest.end().await;
        pauses.push(measure(bed, TEMPLATE, "pause", None).await?);
        snapshots.push(measure(bed, TEMPLATE, "snapshots", None).await?);
        large.push(measure(bed, LARGE, "pause", None).await?);
        // These take far longer.
        if round % 3 == 0 {
            written.push(measure(bed, TEMPLATE, "pause", Some(&mut throughput)).await?);
        }
    }
    let mut report = bed.report("pause");
    report.compare("pause", "ms", totals(&pauses), ("bare", totals(&theirs)), 1.25);
    report.compare("snapshot", "ms", totals(&snapshots), ("bare", totals(&theirs)), 1.25);
    report.compare("pause after writing 1 GiB", "ms", totals(&written), ("without", totals(&pauses)), 1.25);
    report.compare("pause of 4 GiB", "ms", totals(&large), ("512 MiB", totals(&pauses)), 1.5);
    report.figure("direct writes in the guest", Spread::of(throughput).p50, "MiB/s");
    for (what, timings) in
        [("pause", pauses), ("snapshot", snapshots), ("after writing", written), ("4 GiB", large), ("bare", theirs)]
    {
        profile(&mut report, what, &timings);
    }
    Ok(report)
}

/// With `throughput`, the guest writes to its disk right up to the request.
async fn measure(bed: &Testbed, template: &str, action: &str, throughput: Option<&mut Vec<f64>>) -> Result<Timing> {
    let (sandbox, _) = bed.start(template).await?;
    bed.settle().await?;
    bed.shell(&sandbox, CHANGE_MEMORY).await?;
    if let Some(throughput) = throughput {
        let started = Instant::now();
        bed.shell(&sandbox, WRITE_DISK).await?;
        throughput.push(1024.0 / started.elapsed().as_secs_f64());
    }
    let mut timing = Timing::start();
    if let Some(snapshot) = bed.act::<Option<Snapshot>>(&sandbox, action, &mut timing).await? {
        bed.client.delete_template(&snapshot.snapshot_id).await?;
    }
    bed.delete([sandbox]).await?;
    Ok(timing)
}
