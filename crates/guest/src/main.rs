//! PID 1 and agent of a sandbox.
//!
//! One thread serves every connection and owns all state. Only file operations, which can wait on a slow or frozen
//! disk, go to other threads.

mod agent;
mod boot;
mod chroot;
mod control;
mod error;
mod files;
mod journal;
mod memory_kills;
mod metrics;
mod paths;
mod process;
mod readiness;
mod repeat;
mod server;
mod services;
mod thrashing;
mod users;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::rc::Rc;

use aenv_api::link::AGENT_PORT;
use rustix::system::{RebootCommand, reboot};

use crate::agent::Agent;
use crate::control::Machine;
use crate::error::Context;
use crate::process::{Cgroups, Processes};

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == process::init::NAME) {
        return process::init::run();
    }
    if std::process::id() == 1 {
        let address = (Ipv4Addr::UNSPECIFIED, AGENT_PORT).into();
        let run = || boot::boot().and_then(|(machine, cgroups)| serve(address, Some(machine), Some(cgroups)));
        if let Ok(Err(error)) = std::panic::catch_unwind(run) {
            report(error);
        }
        // The hypervisor exits when its guest restarts, which is how the host learns of the failure.
        let _ = rustix::termios::tcdrain(io::stdout());
        let _ = reboot(RebootCommand::Restart);
        return ExitCode::FAILURE;
    }
    let arguments: Vec<_> = std::env::args_os().skip(1).map(|text| text.to_string_lossy().into_owned()).collect();
    let result = match arguments.as_slice() {
        // This is how the kernel calls its module loader.
        [quiet, separator, name] if quiet == "-q" && separator == "--" => boot::modules::load_on_demand(name),
        [address] if let Ok(address) = address.parse() => serve(address, None, None),
        _ => Err(io::Error::other("run me as PID 1 of a guest, or give an address such as 127.0.0.1:49983")),
    };
    result.map_err(report).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn serve(address: SocketAddr, machine: Option<Machine>, cgroups: Option<Cgroups>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        if machine.is_some() {
            thrashing::watch().context("watch memory pressure").unwrap_or_else(report);
        }
        let agent = Rc::new(Agent::new(machine, Processes::start(cgroups)?));
        if agent.machine.is_some() {
            let journal = agent.processes.journal().clone();
            memory_kills::watch(journal).context("watch the kernel's log").unwrap_or_else(report);
        }
        let listen = || server::listen(address).context(format_args!("listen on {address}"));
        let uplink = agent.machine.as_ref().and_then(|machine| machine.uplink.as_ref());
        if let Some(uplink) = uplink {
            tokio::task::spawn_local(server::accept(uplink.namespace.enter(listen)?, agent.clone(), true));
        }
        // This one serves the guest's own programs, and also the host if the agent has no link of its own.
        let listener = listen()?;
        report("ready");
        server::accept(listener, agent.clone(), uplink.is_none()).await;
        Ok(())
    })
}

/// Writes a line on the console.
fn report(message: impl std::fmt::Display) {
    let _ = io::stdout().write_all(format!("aenv-guest: {message}\n").as_bytes());
}

/// Makes property tests try the same cases in every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
