//! Start: from the request to the first command's result, with pools and without.

use anyhow::Result;
use futures::future::try_join_all;

use super::{
    bare::Bare,
    report::Report,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, pooled_percent, profile, profile_burst, totals, until_running},
};

pub async fn start(bed: &Testbed) -> Result<Report> {
    bed.prepare().await?;
    let bare = Bare::of(bed, TEMPLATE, None).await?;
    let mut report = bed.report("start");

    if bed.settings.pool_size == 0 {
        report.not_run("pooled starts", "pool_size is 0");
    } else {
        let (ours, theirs) = in_turns(bed, &bare).await?;
        report.compare("request to first result, pooled", "ms", totals(&ours), ("bare", totals(&theirs)), 1.0);
        let baseline = ("bare", until_running(&theirs));
        report.compare("request to CPUs running, pooled", "ms", until_running(&ours), baseline, 0.5);
        report.figure("pooled: served from a pool", pooled_percent(&ours), "%");
        profile(&mut report, "pooled", &ours);
    }

    let count = 4 * bed.settings.pool_size.max(1);
    let (sandboxes, burst): (Vec<_>, Vec<_>) =
        try_join_all((0..count).map(|_| bed.start(TEMPLATE))).await?.into_iter().unzip();
    bed.delete(sandboxes).await?;
    profile_burst(&mut report, &burst, "starts/s");

    bed.stop().await?;
    bed.serve(&[("AENV_POOL_SIZE", "0")]).await?;
    let (ours, theirs) = in_turns(bed, &bare).await?;
    report.compare("request to first result, pools off", "ms", totals(&ours), ("bare", totals(&theirs)), 1.1);
    profile(&mut report, "pools off", &ours);
    profile(&mut report, "bare", &theirs);
    Ok(report)
}

/// The timings of the server's starts, and of the bare hypervisor's.
async fn in_turns(bed: &Testbed, bare: &Bare<'_>) -> Result<(Vec<Timing>, Vec<Timing>)> {
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..bed.warm_up() + bed.samples {
        theirs.push(bare.time_start().await?);
        bed.settle().await?;
        let (sandbox, timing) = bed.counted_start(TEMPLATE).await?;
        ours.push(timing);
        bed.delete([sandbox]).await?;
    }
    Ok((ours.split_off(bed.warm_up()), theirs.split_off(bed.warm_up())))
}
