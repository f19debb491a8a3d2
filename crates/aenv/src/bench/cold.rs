//! The first command on a node that has never seen the template, with its data in a distant S3 bucket.

use std::{
    path::Path,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{
    archives,
    report::{MIB, Report, Spread, milliseconds},
    saved::SavedSnapshot,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, profile, totals},
};

const DELAY: Duration = Duration::from_millis(10);
const ROUND_TRIPS: u32 = 8;
const S3: &str = "127.0.0.1:9000";
const DISTANT_S3: &str = "127.0.0.1:9001";
const KEY: &str = "benchmark";
const LARGE: &str = "bench-large";

pub async fn cold(bed: &Testbed, minio: &Path) -> Result<Report> {
    let _s3 = start_s3(bed, minio).await?;
    let received = Arc::new(AtomicU64::new(0));
    tokio::spawn(delay(TcpListener::bind(DISTANT_S3).await?, received.clone()));
    let serve = async |endpoint: &str| {
        let store = [("AENV_STORE", "s3://bucket/aenv"), ("AWS_ENDPOINT_URL", &format!("http://{endpoint}"))];
        let keys = [("AWS_ACCESS_KEY_ID", KEY), ("AWS_SECRET_ACCESS_KEY", KEY), ("AWS_REGION", "us-east-1")];
        // A node keeps no machines ready for a template that it has not seen, so neither side has them.
        bed.serve(&[store.as_slice(), &keys, &[("AENV_POOL_SIZE", "0"), ("AENV_CACHE_SIZE", "1GiB")]].concat()).await
    };
    serve(S3).await?;
    bed.pull(TEMPLATE, &bed.image, 512).await?;
    bed.pull(LARGE, &archives::enlarged(&bed.image, 10, bed.home())?, 512).await?;
    for template in [TEMPLATE, LARGE] {
        bed.client.wait_until_stored(aenv_client::Saved::Template(template), |cause| eprintln!("{cause}")).await?;
    }

    let [mut small, mut large, mut warm]: [Vec<Timing>; 3] = Default::default();
    let mut fetched = Vec::new();
    let touched = Touched::of_template(bed).await?;
    for _ in 0..bed.samples {
        for (template, timings) in [(TEMPLATE, &mut small), (LARGE, &mut large)] {
            bed.settle().await?;
            bed.stop().await?;
            fs_err::remove_dir_all(bed.home().join("cache"))?;
            serve(DISTANT_S3).await?;
            bed.settle().await?;
            received.store(0, Relaxed);
            let (first, timing) = bed.start(template).await?;
            timings.push(timing);
            let mut sandboxes = vec![first];
            if template == TEMPLATE {
                bed.settle().await?;
                fetched.push(received.load(Relaxed) as f64 / MIB);
                let (second, timing) = bed.start(template).await?;
                warm.push(timing);
                sandboxes.push(second);
            }
            bed.delete(sandboxes).await?;
        }
    }
    let mut report = bed.report("cold");
    // Nothing is allowed for the transfer itself.
    let allowed = Spread::of(warm.iter().map(|timing| timing.total() + milliseconds(DELAY * ROUND_TRIPS)));
    report.compare("first result on an empty cache", "ms", totals(&small), ("warm + 8 round trips", allowed), 1.0);
    // What is fetched is compressed, so its baseline must be too.
    let baseline = ("touched, compressed", Spread::of([touched.compressed_mib]));
    report.compare("bytes fetched", "MiB", Spread::of(fetched), baseline, 1.5);
    report.figure("memory touched, uncompressed", touched.mib, "MiB");
    report.compare("with a ten times larger image", "ms", totals(&large), ("the small one", totals(&small)), 1.0);
    for (what, timings) in [("cold", small), ("cold, larger image", large), ("warm", warm)] {
        profile(&mut report, what, &timings);
    }
    Ok(report)
}

/// The memory that the template's trial start touched up to its first result. What it read of its disk is not known.
struct Touched {
    mib: f64,
    compressed_mib: f64,
}

impl Touched {
    async fn of_template(bed: &Testbed) -> Result<Self> {
        let snapshot = SavedSnapshot::find(bed, TEMPLATE).await?;
        let memory = snapshot.manifest.memory.as_ref().context("the template has no memory")?;
        // The top layer holds exactly the traced pages.
        let (trace, pages) = memory.wake_trace.zip(memory.layers.last()).context("the template has no trace")?;
        let trace = snapshot.reader(bed).await?.read(trace.id).await?;
        let length = |[start, end]: &[[u8; 8]; 2]| u64::from_le_bytes(*end) - u64::from_le_bytes(*start);
        let bytes: u64 = trace.as_chunks().0.as_chunks().0.iter().map(length).sum();
        Ok(Self { mib: bytes as f64 / MIB, compressed_mib: snapshot.stored_bytes(pages.id)? as f64 / MIB })
    }
}

async fn start_s3(bed: &Testbed, minio: &Path) -> Result<tokio::process::Child> {
    let data = bed.home().join("s3");
    fs_err::create_dir_all(data.join("bucket"))?;
    let mut command = tokio::process::Command::new(minio);
    command.args(["server", "--quiet", "--address", S3]).arg(&data).env("HOME", bed.home()).kill_on_drop(true);
    command.envs([
        ("MINIO_ROOT_USER", KEY),
        ("MINIO_ROOT_PASSWORD", KEY),
        ("MINIO_UPDATE", "off"),
        ("MINIO_BROWSER", "off"),
    ]);
    let mut child = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot run MinIO; name its binary with --minio")?;
    let health = format!("http://{S3}/minio/health/cluster");
    while !bed.http.get(&health).send().await.is_ok_and(|reply| reply.status().is_success()) {
        ensure!(child.try_wait()?.is_none(), "MinIO did not start");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(child)
}

/// Passes connections on to the S3 server, holding back the start of each request, and counts the bytes of replies.
async fn delay(listener: TcpListener, received: Arc<AtomicU64>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let received = received.clone();
        tokio::spawn(async move {
            let mut server = TcpStream::connect(S3).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
            let answered = AtomicBool::new(true);
            let forward = async {
                let mut buffer = vec![0; 64 << 10];
                while let length @ 1.. = requests.read(&mut buffer).await? {
                    if answered.swap(false, Relaxed) {
                        tokio::time::sleep(DELAY).await;
                    }
                    to_server.write_all(&buffer[..length]).await?;
                }
                to_server.shutdown().await
            };
            let back = async {
                let mut buffer = vec![0; 256 << 10];
                while let length @ 1.. = replies.read(&mut buffer).await? {
                    answered.store(true, Relaxed);
                    received.fetch_add(length as u64, Relaxed);
                    to_client.write_all(&buffer[..length]).await?;
                }
                to_client.shutdown().await
            };
            tokio::try_join!(forward, back)
        });
    }
}
