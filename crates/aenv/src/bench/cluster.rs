//! A cluster: what its gateway adds to a real start, and how its placement scales over simulated nodes.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use aenv_api::{API_KEY_HEADER, SANDBOX_ID_HEADER, node::NodeStatus};
use aenv_vm::Usage;
use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use super::{
    report::{Report, Spread, milliseconds},
    simulated::{self, Fleet, Outcome},
    testbed::{TEMPLATE, Testbed},
    timing::{profile, totals},
};
use crate::server::connect;

const DATABASE: &str = "postgres://aenv@127.0.0.1/postgres";
const FEW_NODES: usize = 10;
const CLIENTS: usize = 32;
/// Longer than a node takes to refill its pool and report that.
const REST: Duration = Duration::from_secs(3);

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many nodes to simulate, each with 800 live sandboxes
    #[arg(long, default_value_t = 500, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(11..))]
    nodes: u16,
    /// How many starts to place, with few nodes and then with all
    #[arg(long, default_value_t = 16_000, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(16..))]
    starts: u32,
}

struct Postgres(Child);

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = pid(&self.0).map(|pid| kill_process(pid, Signal::QUIT));
    }
}

pub async fn cluster(bed: &Testbed, options: Options) -> Result<Report> {
    // PostgreSQL's own user could not reach into the home.
    let directory = tempfile::tempdir_in("/var/tmp")?;
    let mut postgres = Command::new("bash");
    postgres.args(["-c", include_str!("../../../../scripts/postgres"), "postgres"]).arg(directory.path());
    let mut postgres = Postgres(postgres.args(["-c", "listen_addresses=127.0.0.1"]).stdin(Stdio::null()).spawn()?);
    let catalog = loop {
        match connect(DATABASE).await {
            Ok(catalog) => break catalog,
            Err(_) => ensure!(postgres.0.try_wait()?.is_none(), "PostgreSQL did not start; install its server"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    let cluster = bed.second("http://127.0.0.1:8001")?;
    let role = |role, listen| {
        let mut command = cluster.aenv(role);
        command.envs([("AENV_DATABASE", DATABASE), ("AENV_LISTEN", listen), ("AENV_LEASE", "5")]);
        anyhow::Ok(
            command.stderr(fs_err::File::create(cluster.home().join(role))?.into_file()).kill_on_drop(true).spawn()?,
        )
    };
    let (gateway, mut node) = (role("gateway", "127.0.0.1:8001")?, role("node", "127.0.0.1:8002")?);
    while !cluster.client.nodes().await.is_ok_and(|nodes| nodes.iter().any(|node| node.limit_bytes > 0)) {
        ensure!(
            node.try_wait()?.is_none(),
            "the node did not start: {}",
            fs_err::read_to_string(cluster.home().join("node"))?
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    let mut report = bed.report_on("cluster", "512 MiB; the placements are on simulated nodes");
    let started = real_starts(bed, &cluster, &mut report).await;
    cluster.stop().await?;
    started?;
    bed.stop().await?;
    for member in catalog.members().await? {
        catalog.evict(&member.id, None).await?;
    }

    let fleet = Fleet::start(catalog, DATABASE, TEMPLATE).await?;
    let processes = [pid(&gateway)?, pid(&postgres.0)?];
    let few = placements(&cluster, &fleet, FEW_NODES, options.starts, processes, &mut report).await?;
    let many = placements(&cluster, &fleet, options.nodes.into(), options.starts, processes, &mut report).await?;
    report.compare(
        &format!("gateway's CPU time for a placement, {} simulated nodes", options.nodes),
        "ms",
        many,
        ("10", few),
        1.25,
    );
    lookups(&cluster, options.nodes.into(), &mut report).await?;
    Ok(report)
}

async fn real_starts(single: &Testbed, cluster: &Testbed, report: &mut Report) -> Result<()> {
    single.prepare().await?;
    cluster.pull(TEMPLATE, &cluster.image, 512).await?;
    let mut timings = [Vec::new(), Vec::new()];
    for round in 0..=single.samples {
        for (bed, timings) in [single, cluster].into_iter().zip(&mut timings) {
            tokio::time::sleep(REST).await;
            bed.settle().await?;
            let (sandbox, timing) = bed.start(TEMPLATE).await?;
            timings.extend((round > 0).then_some(timing));
            bed.client.kill(&sandbox.sandbox_id).await?;
        }
    }
    let [single, cluster] = timings;
    report.compare(
        "start through a gateway, to the first result",
        "ms",
        totals(&cluster),
        ("one server", totals(&single)),
        1.1,
    );
    profile(report, "cluster", &cluster);
    profile(report, "one server", &single);
    Ok(())
}

/// Returns the gateway's CPU time for each.
async fn placements(
    bed: &Testbed,
    fleet: &Fleet,
    nodes: usize,
    starts: u32,
    processes: [Pid; 2],
    report: &mut Report,
) -> Result<Spread> {
    eprintln!("Placing {starts} starts on {nodes} simulated nodes");
    fleet.reset(nodes).await?;
    while bed.client.nodes().await?.iter().filter(|node| node.status == NodeStatus::Ready).count() < nodes {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let (workload, before, began) = (simulated::workload(starts), processes.map(cpu_time), Instant::now());
    let start = async |template: &usize| {
        let request = bed.http.post(format!("{}/v2/sandboxes", bed.url)).header(API_KEY_HEADER, &bed.key);
        let response = request.json(&serde_json::json!({"templateID": simulated::template(*template)})).send().await?;
        ensure!(response.status().is_success(), "a start failed: {}", response.text().await?);
        Ok(())
    };
    futures::stream::iter(&workload).map(Ok).try_for_each_concurrent(CLIENTS, start).await?;
    let (count, elapsed) = (workload.len() as f64, began.elapsed());
    let [gateway, database] =
        [0, 1].map(|index| milliseconds(cpu_time(processes[index]).saturating_sub(before[index])) / count);

    let mut figure = |name: &str, value, unit| report.figure(format!("{nodes} simulated nodes: {name}"), value, unit);
    figure("placements, with all on this host", count / elapsed.as_secs_f64(), "a second");
    figure("placements for each CPU of the gateway's", 1e3 / gateway, "a second");
    figure("the database's CPU time for a start", database, "ms");
    for (name, Outcome { hit_rate, imbalance }) in
        [("placed", fleet.outcome()), ("round-robin", simulated::round_robin(nodes, &workload))]
    {
        figure(&format!("cache hits, {name}"), hit_rate * 100.0, "%");
        figure(&format!("fullest node, {name}"), imbalance, "× the mean");
    }
    Ok(Spread::of([gateway]))
}

/// Traffic to sandboxes that the gateway has not routed to before, the same again, and a list.
async fn lookups(bed: &Testbed, nodes: usize, report: &mut Report) -> Result<()> {
    let live = nodes * simulated::LIVE_PER_NODE;
    for name in ["first request", "later request"] {
        let mut times = Vec::new();
        for index in (0..live).step_by(live / 500) {
            let (request, began) =
                (bed.http.get(bed.url).header(SANDBOX_ID_HEADER, simulated::sandbox(index)), Instant::now());
            request.send().await?.error_for_status()?;
            times.push(milliseconds(began.elapsed()));
        }
        report.figure(format!("{live} live sandboxes: {name} to one"), Spread::of(times).p50, "ms");
    }
    report.figure(format!("{live} live sandboxes: first page of the list"), bed.time_get("/v2/sandboxes").await?, "ms");
    Ok(())
}

fn pid(child: &Child) -> Result<Pid> {
    child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).context("a process has ended")
}

/// Of a process and its live children.
fn cpu_time(parent: Pid) -> Duration {
    let is_counted = |process: &Pid| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.as_raw_nonzero())).unwrap_or_default();
        *process == parent || aenv_vm::counter(&status, "PPid:") == parent.as_raw_nonzero().get().try_into().ok()
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    processes.filter(is_counted).map(|process| Usage::of(process).cpu).sum()
}
