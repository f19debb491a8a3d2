//! `aenv top`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use aenv_api::node::NodeUsage;
use anyhow::Result;
use clap::Args;
use crossterm::{cursor::MoveTo, queue, terminal};
use indicatif::HumanBytes;

use super::auth::Server;
use crate::output::{Output, table};

#[derive(Args)]
pub struct Top {
    /// Print once and exit, as it does when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: Server,
}

impl Top {
    pub async fn run(self) -> Result<()> {
        let client = self.server.client()?;
        if self.once || self.output.is_json() || !io::stdout().is_terminal() {
            let usage = client.usage().await?;
            return self.output.print(&usage, || describe(&usage));
        }
        loop {
            let (text, size, mut screen) = (describe(&client.usage().await?), super::terminal::size(), Vec::new());
            queue!(screen, MoveTo(0, 0), terminal::Clear(terminal::ClearType::All))?;
            for line in text.lines().take(usize::from(size.rows) - 1) {
                writeln!(screen, "{}", line.chars().take(size.cols.into()).collect::<String>())?;
            }
            io::stdout().write_all(&screen)?;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

fn describe(usage: &NodeUsage) -> String {
    let rows = usage.sandboxes.iter().map(|sandbox| {
        let mib = |bytes: u64| (bytes >> 20).to_string();
        [
            sandbox.sandbox_id.clone(),
            format!("{:?}", sandbox.activity).to_lowercase(),
            format!("{:.0}%", sandbox.cpu_load * 100.0),
            mib(sandbox.configured_bytes),
            mib(sandbox.private_bytes),
            mib(sandbox.shared_bytes),
            sandbox.shrinks.to_string(),
            sandbox.template.clone(),
        ]
    });
    let [limit, room, configured, disk] =
        [usage.limit_bytes, usage.room_bytes, usage.configured_bytes, usage.disk_free_bytes].map(HumanBytes);
    format!(
        "{} running, {} waiting to start; {configured} configured, overcommit {:.2}x\n\
         {room} of {limit} left ({}); {disk} of disk free\n\n{}",
        usage.sandboxes.len(),
        usage.queued_starts,
        usage.overcommit,
        usage.pressure,
        table(["ID", "STATE", "CPU", "MIB", "PRIVATE", "SHARED", "SHRINKS", "TEMPLATE"], rows)
    )
}
