//! Commands: starting them, reaping them, and remembering their results.

mod cgroup;
mod child;
mod command;
mod confinement;
mod filters;
pub mod init;
mod output;
mod running;
mod service;
mod spawn;
mod stdio;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::rc::Rc;

use aenv_api::activity::Command;
use aenv_api::agent::process::{ProcessConfig, ProcessInfo, Selector, StartRequest};
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use self::cgroup::{Cgroup, Cgroups};
pub use self::child::{Child, Enclosure, Launch, Streams};
pub use self::command::SAVED_PATH;
pub use self::confinement::{Confinement, Entry};
pub use self::output::Stream;
pub use self::running::History;
use self::running::{Process, StartCall};
pub use self::service::serve;
use crate::agent::Identity;
use crate::error::{Code, Context, Error, Result, checked};
use crate::journal::Journal;
use crate::repeat::Digest;

/// How many ended commands' results are kept.
const KEPT_RESULTS: usize = 1024;
/// How much of their output is kept in all.
const KEPT_OUTPUT: usize = 16 << 20;
/// How many IDs are remembered beyond their results, so that their commands are not run again.
const KEPT_IDS: usize = 16_384;

/// The commands started through the agent.
#[derive(Clone)]
pub struct Processes(Rc<Table>);

struct Table {
    /// Without cgroups, a command's tree is only its process group.
    cgroups: Option<Cgroups>,
    running: RefCell<BTreeMap<u32, (Rc<Process>, ProcessConfig)>>,
    /// The children that are no client's commands, each with the way to tell of its end.
    watched: RefCell<BTreeMap<u32, oneshot::Sender<WaitStatus>>>,
    /// Oldest first.
    ended: RefCell<VecDeque<Rc<Process>>>,
    /// The IDs of the commands that have left `ended`, oldest first.
    spent_ids: RefCell<VecDeque<Digest>>,
    journal: Rc<Journal>,
}

impl Processes {
    /// Starts reaping children. Call it before any thread starts, since all must block `SIGCHLD`.
    pub fn start(cgroups: Option<Cgroups>) -> io::Result<Self> {
        let signals = crate::readiness::register(child_signals()?, Interest::READABLE)?;
        let processes = Self(Rc::new(Table {
            cgroups,
            running: RefCell::default(),
            watched: RefCell::default(),
            ended: RefCell::default(),
            spent_ids: RefCell::default(),
            journal: Rc::default(),
        }));
        tokio::task::spawn_local(processes.clone().reap(signals));
        Ok(processes)
    }

    pub fn journal(&self) -> &Rc<Journal> {
        &self.0.journal
    }

    /// Collects every child that ends, which includes the orphans that PID 1 inherits.
    async fn reap(self, signals: AsyncFd<OwnedFd>) {
        while let Ok(mut ready) = signals.readable().await {
            ready.clear_ready();
            let _ = rustix::io::read(&signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let pid = pid.as_raw_pid() as u32;
                if let Some((process, _)) = self.0.running.borrow_mut().remove(&pid) {
                    process.reaped(status);
                    self.0.ended.borrow_mut().push_back(process);
                } else if let Some(watcher) = self.0.watched.borrow_mut().remove(&pid) {
                    let _ = watcher.send(status);
                }
            }
        }
    }

    /// Tells of the end of a child. Nothing may be awaited between its start and this.
    pub fn watch(&self, child: &Child) -> oneshot::Receiver<WaitStatus> {
        let (sender, receiver) = oneshot::channel();
        self.0.watched.borrow_mut().insert(child.pid, sender);
        receiver
    }

    /// The parent of the cgroups of the commands in a container, or else in the sandbox itself.
    pub fn cgroups<'a>(&'a self, enclosure: Option<&'a Enclosure>) -> Option<&'a Cgroups> {
        enclosure.map(|enclosure| &enclosure.cgroups).or(self.0.cgroups.as_ref())
    }

    pub fn take_cgroup(&self, enclosure: Option<&Enclosure>) -> Result<Option<Cgroup>> {
        self.cgroups(enclosure).map(Cgroups::take).transpose().or_reply("make a cgroup")
    }

    pub fn release(&self, enclosure: Option<&Enclosure>, cgroup: Option<Cgroup>, reusable: bool) {
        if let (Some(cgroups), Some(cgroup)) = (self.cgroups(enclosure), cgroup) {
            cgroups.release(cgroup, reusable);
        }
    }

    /// Starts a command, which is killed if it still runs at `deadline`.
    fn spawn(
        &self,
        request: StartRequest,
        start_call: Option<StartCall>,
        identity: &Identity,
        user: Option<&str>,
        enclosure: Option<Rc<Enclosure>>,
        deadline: Option<Instant>,
    ) -> Result<Rc<Process>> {
        let pipes = Streams::Pipes { open_input: request.stdin.unwrap_or(true) };
        let cgroup = self.take_cgroup(enclosure.as_deref())?;
        let launch = Launch {
            process: &request.process,
            identity,
            user,
            streams: request.pty.map_or(pipes, |pty| Streams::Terminal(pty.size)),
            cgroup: cgroup.as_ref(),
            confinement: enclosure.as_deref().map(Enclosure::confinement),
        };
        let started_at = jiff::Timestamp::now();
        let Child { pid, user, ends, complaint } = match launch.start() {
            Ok(child) => child,
            Err(error) => {
                self.release(enclosure.as_deref(), cgroup, false);
                return Err(error);
            }
        };
        let mut process = Process::new(pid, request.tag, start_call, ends.input, request.pty.is_some(), cgroup);
        process.service = identity.service().map(str::to_owned);
        let process = Rc::new(process);
        if let Some(complaint) = complaint {
            process.output.borrow_mut().push(process.error_stream(), complaint.as_bytes());
        }
        let words = [&request.process.cmd].into_iter().chain(&request.process.args);
        self.0.journal.note_start(pid, Command::new(started_at, words, &user, identity.service()));
        self.0.running.borrow_mut().insert(pid, (process.clone(), request.process));
        tokio::task::spawn_local(self.clone().attend(process.clone(), ends.outputs, enclosure, deadline));
        Ok(process)
    }

    async fn attend(
        self,
        process: Rc<Process>,
        mut sources: stdio::Sources,
        enclosure: Option<Rc<Enclosure>>,
        deadline: Option<Instant>,
    ) {
        let (cgroup, killed) = process.run(&mut sources, deadline).await;
        if let Some(result) = process.result.get() {
            let out_of_memory = result.exit_code != 0 && cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory);
            self.0.journal.note_end(process.pid, result, process.timed_out.get(), out_of_memory);
        }
        drop(process);
        // The result goes out before the tidying up.
        tokio::task::yield_now().await;
        self.release(enclosure.as_deref(), cgroup, !killed);
        drop(enclosure);
        self.forget_old_results();
        // A daemon that the command left would block on a full pipe, or die of a closed one.
        while sources.read(|_, _| {}).await {
            tokio::task::yield_now().await;
        }
    }

    /// Holds the bounds on ended commands, giving up what a client has already collected first.
    fn forget_old_results(&self) {
        let mut ended = self.0.ended.borrow_mut();
        while ended.len() > KEPT_RESULTS {
            let collected = ended.iter().take(KEPT_RESULTS / 2).position(|process| process.collected.get());
            if let Some(start_call) = ended.remove(collected.unwrap_or(0)).and_then(|process| process.start_call) {
                let mut spent_ids = self.0.spent_ids.borrow_mut();
                if spent_ids.len() == KEPT_IDS {
                    spent_ids.pop_front();
                }
                spent_ids.push_back(start_call.id);
            }
        }
        let mut total: usize = ended.iter().map(|process| process.output.borrow().weight()).sum();
        for collected in [true, false] {
            for process in ended.iter().filter(|process| process.collected.get() == collected) {
                if total <= KEPT_OUTPUT {
                    return;
                }
                total -= process.output.borrow_mut().discard();
            }
        }
    }

    /// Says what has become of the sandbox since all the present commands were started.
    pub fn set_history(&self, history: History) {
        let running = self.0.running.borrow();
        let ended = self.0.ended.borrow();
        for process in running.values().map(|(process, _)| process).chain(ended.iter()) {
            process.set_history(history);
        }
    }

    fn list(&self, service: Option<&str>) -> Vec<ProcessInfo> {
        let info = |(process, config): &(Rc<Process>, ProcessConfig)| ProcessInfo {
            config: config.clone(),
            pid: process.pid,
            tag: process.tag.clone(),
        };
        let running = self.0.running.borrow();
        running.values().filter(|(process, _)| process.service.as_deref() == service).map(info).collect()
    }

    fn running(&self, selector: &Selector) -> Result<Rc<Process>> {
        let running = self.0.running.borrow();
        let found = running.values().map(|(process, _)| process).find(|process| process.is(selector));
        found.cloned().ok_or_else(|| {
            let name = match selector {
                Selector::Pid(pid) => format!("pid {pid}"),
                Selector::Tag(tag) => format!("tag {tag}"),
            };
            Error::new(Code::NotFound, format!("process with {name} not found"))
        })
    }

    /// The command that was started with this ID, if any. Fails if there was one and its result is gone.
    fn with_id(&self, id: Digest) -> Result<Option<Rc<Process>>> {
        if self.0.spent_ids.borrow().contains(&id) {
            let message = "the command with this ID has run, and its result is no longer kept";
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        let running = self.0.running.borrow();
        let ended = self.0.ended.borrow();
        let mut all = running.values().map(|(process, _)| process).chain(ended.iter());
        Ok(all.find(|process| process.start_call.is_some_and(|start_call| start_call.id == id)).cloned())
    }

    fn running_or_ended(&self, selector: &Selector) -> Result<Rc<Process>> {
        let ended = || self.0.ended.borrow().iter().rfind(|process| process.is(selector)).cloned();
        self.running(selector).or_else(|error| ended().ok_or(error))
    }
}

/// A descriptor that is readable when a child has ended. With no handlers, no signal can disturb PID 1.
fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, and the new descriptor has no other owner.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        checked(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
        let descriptor = libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        checked(descriptor).map(|()| OwnedFd::from_raw_fd(descriptor))
    }
}
