//! Converting an image, against `umoci unpack` of the same one.

use std::{
    cell::Cell,
    path::Path,
    time::{Duration, Instant},
};

use aenv_api::template::{NewTemplate, PullEvent};
use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::{
    archives,
    report::{Report, Spread, milliseconds},
    testbed::{TEMPLATE, Testbed},
};

pub async fn convert(bed: &Testbed) -> Result<Report> {
    bed.serve(&[("AENV_POOL_SIZE", "0")]).await?;
    let path = |name: &str| bed.home().join(name).display().to_string();
    let (layout, archive, bundle) = (path("layout"), path("layout.tar"), path("bundle"));
    let source = format!("docker-archive:{}", bed.image.display());
    run("skopeo", &["--insecure-policy", "copy", "--quiet", &source, &format!("oci:{layout}:image")]).await?;
    run("tar", &["-C", &layout, "-cf", &archive, "."]).await?;

    let (mut ours, mut theirs, mut memory) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..bed.samples {
        let (time, peak) = measure(bed, Path::new(&archive)).await?;
        ours.push(time);
        memory.push(peak);
        let started = Instant::now();
        run("umoci", &["raw", "unpack", "--image", &format!("{layout}:image"), &bundle]).await?;
        // Our layers are synced before they count as converted.
        rustix::fs::syncfs(fs_err::File::open(&bundle)?)?;
        theirs.push(milliseconds(started.elapsed()));
        fs_err::remove_dir_all(&bundle)?;
    }
    let (_, large) = measure(bed, &archives::enlarged(&bed.image, 10, bed.home())?).await?;
    let mut report =
        Report::new("convert", format!("an image of {} MiB, gzipped", fs_err::metadata(&bed.image)?.len() >> 20));
    report.compare(
        "upload and conversion",
        "ms",
        Spread::of(ours),
        ("umoci raw unpack and a sync", Spread::of(theirs)),
        1.5,
    );
    report.figure("peak memory of server, block server and converter", Spread::of(memory).p50, "MiB");
    report.figure("the same with a ten times larger image", large, "MiB");
    Ok(report)
}

/// The milliseconds from sending the image to having its last layer synced, and the most MiB of heap meanwhile.
async fn measure(bed: &Testbed, archive: &Path) -> Result<(f64, f64)> {
    bed.settle().await?;
    let template = NewTemplate { name: Some(TEMPLATE.to_owned()), ..NewTemplate::default() };
    let archive = tokio::fs::File::open(archive).await?;
    let converted = Cell::new(None);
    let started = Instant::now();
    let note_last_layer = |event| {
        if let PullEvent::Layer { number, count, done, total, cached: false, .. } = event
            && (number, done) == (count, total)
        {
            converted.set(Some(started.elapsed()));
        }
    };
    let mut import =
        std::pin::pin!(async { bed.client.import(&template, archive).await?.finish(note_last_layer).await });
    let mut peak = 0_f64;
    loop {
        // What follows the last layer is the making of a template.
        if converted.get().is_none() {
            peak = peak.max(bed.server_heap()?);
        }
        if let Ok(result) = tokio::time::timeout(Duration::from_millis(100), &mut import).await {
            result?;
            break;
        }
    }
    // So that the next sample finds no layer converted.
    bed.client.delete_template(TEMPLATE).await?;
    bed.settle().await?;
    Ok((milliseconds(converted.get().context("the image had been converted already")?), peak))
}

async fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let output = Command::new(program).args(arguments).output().await.with_context(|| format!("install {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
