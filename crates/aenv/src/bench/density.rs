//! Overcommit: many large sandboxes that work and then wait, inside one small memory cgroup.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use aenv_api::{
    agent::process::{Event, ProcessConfig, Selector, StartRequest},
    sandbox::NewSandbox,
};
use aenv_client::exit_code;
use anyhow::{Result, bail, ensure};
use clap::Args;
use futures::future::join_all;
use tokio::sync::{Semaphore, watch};

use super::{
    enclosure::Enclosure,
    report::{Report, Spread},
    testbed::{TEMPLATE, Testbed},
};

const EPISODE: &str = include_str!("episode.py");
const GIB: f64 = (1_u64 << 30) as f64;
/// How long all of them wait together.
const REST: Duration = Duration::from_secs(10);

#[derive(Args)]
#[group(skip)]
// Of all the benchmarks, only this one honours these settings.
#[command(mut_arg("memory_limit", |setting| setting.hide(false)), mut_arg("reclaim", |setting| setting.hide(false)))]
pub struct Options {
    /// Sandboxes of 1 GiB to fit into --memory-limit, which is 2GiB here unless given. A refusal ends the adding
    #[arg(long, default_value_t = 24, value_name = "COUNT")]
    sandboxes: usize,
    /// How many of them work at the same time
    #[arg(long, default_value_t = 1, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    at_once: u16,
}

struct Trial<'a> {
    bed: &'a Testbed,
    turns: Semaphore,
    /// How many have yet to reach their wait.
    working: watch::Sender<usize>,
    is_full: Cell<bool>,
    longest_gap: Cell<f64>,
    work_times: RefCell<Vec<f64>>,
}

pub async fn density(bed: &Testbed, Options { sandboxes, at_once }: Options) -> Result<Report> {
    let limit = bed.settings.limits.memory.unwrap_or(2 << 30);
    let enclosure = Enclosure::enter(limit)?;
    bed.serve(&[("AENV_RECLAIM", &bed.settings.limits.reclaim.to_string())]).await?;
    bed.pull(TEMPLATE, &bed.image, 1024).await?;
    bed.settle().await?;

    let (is_full, longest_gap, work_times) = Default::default();
    let (turns, working) = (Semaphore::new(at_once.into()), watch::Sender::new(sandboxes));
    let trial = Trial { bed, turns, working, is_full, longest_gap, work_times };
    let resting = async {
        trial.working.subscribe().wait_for(|working| *working == 0).await?;
        tokio::time::sleep(REST / 2).await;
        anyhow::Ok((bed.client.usage().await?, enclosure.unevictable_mib()?))
    };
    let (results, resting) = tokio::join!(join_all((0..sandboxes).map(|number| trial.episode(number))), resting);
    let (usage, unevictable) = resting?;
    let errors: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    errors.iter().for_each(|error| eprintln!("An episode failed: {error:#}"));
    let verified = results.iter().filter(|result| matches!(result, Ok(true))).count() as f64;

    let guests = format!("1 GiB each of which 64 MiB stay in use, {at_once} working at once, in {} MiB", limit >> 20);
    let mut report = bed.report_on("density", &guests);
    report.at_least("overcommit", "x", verified * GIB / limit as f64, 12.0);
    report.at_most("processes killed", "", enclosure.kills()?, 0.0);
    report.at_most("episodes lost or wrong", "", errors.len() as f64, 0.0);
    report.at_most("longest heartbeat gap", "s", trial.longest_gap.get(), 5.0);
    report.figure("the most overcommit that this run tried", sandboxes as f64 * GIB / limit as f64, "x");
    report.figure("sandboxes that verified their data", verified, "");
    report.figure("start and work of one", Spread::of(trial.work_times.take()).p50, "s");
    report.figure("shrinks", usage.sandboxes.iter().map(|sandbox| f64::from(sandbox.shrinks)).sum(), "");
    report.figure("unevictable memory while all wait", unevictable, "MiB");
    bed.delete_all().await?;
    Ok(report)
}

impl Trial<'_> {
    /// Returns whether the node had room for it.
    async fn episode(&self, number: usize) -> Result<bool> {
        let (turn, started) = (self.turns.acquire().await?, Instant::now());
        let worked = self.work().await;
        self.working.send_modify(|working| *working -= 1);
        drop(turn);
        let Some((agent, mut events, process)) = worked? else { return Ok(false) };
        self.work_times.borrow_mut().push(started.elapsed().as_secs_f64());
        eprintln!("Sandbox {} waits after {:.1?}", number + 1, started.elapsed());

        // The gaps are as the host sees them, on the one stream, since a frozen guest's clock stands still.
        let mut last = Instant::now();
        let mut note_gap = || {
            let gap = std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64();
            self.longest_gap.update(|longest| longest.max(gap));
        };
        let mut turn = std::pin::pin!(async {
            self.working.subscribe().wait_for(|working| *working == 0).await?;
            tokio::time::sleep(REST).await;
            anyhow::Ok(self.turns.acquire().await?)
        });
        let _turn = loop {
            tokio::select! {
                turn = &mut turn => break turn?,
                event = events.next() => match event? {
                    Event::Data(_) => note_gap(),
                    Event::End(end) => bail!("it ended early, with {}", exit_code(&end)),
                    _ => {}
                },
            }
        };
        note_gap();
        agent.close_stdin(&process).await?;
        loop {
            if let Event::End(end) = events.next().await? {
                ensure!(exit_code(&end) == 0, "its data did not verify");
                return Ok(true);
            }
        }
    }

    /// Returns at the first heartbeat.
    async fn work(&self) -> Result<Option<(aenv_client::Agent, aenv_client::Events, Selector)>> {
        if self.is_full.get() {
            return Ok(None);
        }
        let request =
            NewSandbox { template_id: Some(TEMPLATE.to_owned()), timeout: Some(86_400), ..Default::default() };
        let agent = match self.bed.client.create(&request).await {
            Err(error) if error.status() == Some(429) => {
                self.is_full.set(true);
                return Ok(None);
            }
            sandbox => self.bed.client.agent(&sandbox?)?,
        };
        let args = vec!["-c".to_owned(), EPISODE.to_owned()];
        let process = ProcessConfig { cmd: "python3".to_owned(), args, ..Default::default() };
        let mut events = agent.start(&StartRequest { process, stdin: Some(true), ..Default::default() }).await?;
        let Event::Start { pid } = events.next().await? else { bail!("the stream has no start") };
        loop {
            match events.next().await? {
                Event::Data(data) if data.stdout.is_some() => return Ok(Some((agent, events, Selector::Pid(pid)))),
                Event::End(end) => bail!("its work ended with {}; the image needs Python", exit_code(&end)),
                _ => {}
            }
        }
    }
}
