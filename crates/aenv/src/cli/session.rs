//! Joins a process in a sandbox to this one's input, output, signals and terminal.

use std::{
    convert::Infallible,
    env,
    io::{self, IsTerminal},
    task::Poll,
    time::{Duration, Instant},
};

use aenv_api::{
    agent::{
        connect::Code,
        process::{Base64, DataEvent, EndEvent, Event, Input, ProcessConfig, Pty, Selector, Signal, StartRequest},
    },
    id,
};
use aenv_client::{Agent, Error, Events};
use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{Stream, StreamExt};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::{
    retry::Retry,
    terminal::{self, CONTROL_C, CONTROL_D, RawMode},
};
use crate::output::note;

/// The exit code for a failure of ours, as opposed to the program's.
pub const FAILURE: u8 = 125;
/// What a shell reports for a program whose reader has gone.
const CLOSED_PIPE: u8 = 141;
const LAST_OUTPUT_WITHIN: Duration = Duration::from_secs(5);
/// The Ctrl-C that kills a program which ignored the earlier ones.
const KILLING_INTERRUPT: u32 = 3;
const UNKNOWN_RESULT: &str = "the command's result is unknown";

pub struct Session<'a> {
    /// Only the copying of output gives up at the limit. That ends the session, so input and resizes retry without one.
    retry: Retry<'a>,
    agent: Agent,
    /// Names the process even if its first event is lost, and never another one, as a PID could after a rollback.
    tag: String,
    terminal: bool,
}

/// How far the output has been read, and the stream that continues from there.
#[derive(Default)]
struct Cursor {
    events: Option<Events>,
    offset: u64,
}

impl Cursor {
    async fn after_start(mut events: Events) -> aenv_client::Result<Self> {
        let _start = events.next().await?;
        Ok(Self { events: Some(events), offset: 0 })
    }
}

impl<'a> Session<'a> {
    pub fn new(retry: Retry<'a>, agent: Agent, terminal: bool) -> Self {
        Self { retry, agent, tag: format!("aenv-{}", id::short()), terminal }
    }

    /// Runs the process to its end, and gives its exit code.
    pub async fn run(self, process: ProcessConfig) -> Result<u8> {
        let cursor = self.start(process).await?;
        let signals = self.forward_signals()?;
        let raw = (self.terminal && io::stdin().is_terminal()).then(RawMode::enter).transpose()?;
        tokio::select! {
            biased;
            result = self.copy_output(cursor) => result,
            Err(error) = self.copy_input() => Err(error),
            Err(error) = signals => Err(error),
            Err(error) = self.forward_resizes(), if raw.is_some() => Err(error),
        }
    }

    fn process(&self) -> Selector {
        Selector::Tag(self.tag.clone())
    }

    /// Returns once the process exists, so that input and signals find it.
    async fn start(&self, mut process: ProcessConfig) -> Result<Cursor> {
        if self.terminal {
            // Images describe few terminal types, and nearly every terminal understands this one.
            let dumb = env::var_os("TERM").is_some_and(|name| name == "dumb");
            process.envs.entry("TERM".into()).or_insert(if dumb { "dumb" } else { "xterm-256color" }.into());
        }
        let pty = self.terminal.then(|| Pty { size: terminal::size() });
        let request = StartRequest { process, pty, tag: Some(self.tag.clone()), stdin: Some(true) };
        let reserved = self.retry.repeat(async || self.agent.reserve(self.retry.limit).await).await;
        let Some(reservation) = reserved.context("the command was not started")? else {
            return self.start_on_old_agent(&request).await;
        };
        let mut is_in_doubt = false;
        let started = self.retry.repeat(async || {
            let attempt = async { Cursor::after_start(self.agent.start_once(&request, &reservation).await?).await };
            attempt.await.inspect_err(|error| is_in_doubt |= error.is_transient())
        });
        let started = started.await;
        if is_in_doubt { started.context(UNKNOWN_RESULT) } else { started }
    }

    /// An agent without call IDs runs the command as often as it is asked to. So it is asked once, and if the answer is
    /// lost the process can only be looked for.
    async fn start_on_old_agent(&self, request: &StartRequest) -> Result<Cursor> {
        let attempt = async { Cursor::after_start(self.agent.start(request).await?).await };
        match attempt.await {
            Err(error) if error.is_transient() => {
                self.retry.await_next_attempt(error, Instant::now()).await.context(UNKNOWN_RESULT)?;
                let mut cursor = Cursor::default();
                match self.next(&mut cursor).await {
                    Err(error) if is_unknown_process(&error) => bail!(
                        "{UNKNOWN_RESULT}: its start was cut off, and this sandbox's agent is too old to say whether it \
                         ran; make the template again to get a newer one"
                    ),
                    found => found.map(|_start| cursor).context(UNKNOWN_RESULT),
                }
            }
            started => Ok(started?),
        }
    }

    /// The next event, over a new connection if need be.
    async fn next(&self, cursor: &mut Cursor) -> Result<Event> {
        let attempt = async || {
            let mut events = match cursor.events.take() {
                Some(events) => events,
                None => self.agent.connect(&self.process(), Some(cursor.offset)).await?,
            };
            let event = events.next().await?;
            cursor.events = Some(events);
            Ok(event)
        };
        self.retry.repeat(attempt).await
    }

    async fn copy_output(&self, mut cursor: Cursor) -> Result<u8> {
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        let mut lost = 0_u64;
        loop {
            let event = match self.next(&mut cursor).await {
                Err(error) if is_unknown_process(&error) => bail!(
                    "{UNKNOWN_RESULT}: sandbox {} no longer knows the process, as happens after a rollback or a reboot",
                    self.retry.sandbox_id
                ),
                event => event.context(UNKNOWN_RESULT)?,
            };
            match event {
                Event::Data(data) => {
                    cursor.offset = data.end_offset();
                    let DataEvent { stdout: normal, stderr: errors, pty, lost: gap, .. } = data;
                    lost = lost.saturating_add(gap.unwrap_or(0));
                    // The agent's notice of a gap is not the program's output.
                    let written = match normal.or(pty) {
                        Some(bytes) if gap.is_none() => write(&mut stdout, bytes).await,
                        notice => write(&mut stderr, notice.or(errors).unwrap_or_default()).await,
                    };
                    if let Err(error) = written {
                        // Nobody is left to hear of a failure to stop it.
                        let _ = self.agent.signal(&self.process(), Signal::Kill).await;
                        let closed = error.kind() == io::ErrorKind::BrokenPipe;
                        return if closed { Ok(CLOSED_PIPE) } else { Err(error).context("cannot write the output") };
                    }
                }
                Event::End(end) => {
                    explain(&end);
                    let code = aenv_client::exit_code(&end);
                    ensure!(
                        lost == 0 || self.terminal,
                        "the command exited with {code}, but {lost} bytes of its output were lost with the connection"
                    );
                    return u8::try_from(code).map_err(|_| anyhow!("the command has no exit code: {}", end.status));
                }
                Event::Start { .. } | Event::Keepalive(_) => {}
            }
        }
    }

    async fn copy_input(&self) -> Result<()> {
        let mut input = terminal::input();
        let (mut line_is_open, mut offset) = (false, 0);
        while let Some(chunk) = input.recv().await {
            let chunk = chunk.context("cannot read standard input")?;
            line_is_open = chunk.last() != Some(&b'\n');
            if !self.send(chunk, &mut offset).await? {
                return Ok(());
            }
        }
        if self.terminal {
            // In the middle of a line, the first Ctrl-D only delivers that line.
            self.send(vec![CONTROL_D; 1 + usize::from(line_is_open)], &mut offset).await?;
        } else {
            // Closing twice does no harm.
            while self.agent.close_stdin(&self.process()).await.is_err_and(|error| error.is_transient()) {
                self.retry.await_running().await;
            }
        }
        Ok(())
    }

    /// Whether the process still takes input.
    async fn send(&self, bytes: Vec<u8>, offset: &mut u64) -> Result<bool> {
        let typed = self.terminal && io::stdin().is_terminal();
        let cancels = bytes.contains(&CONTROL_C);
        let start = (!typed).then_some(*offset);
        *offset += bytes.len() as u64;
        let input = if self.terminal { Input::Pty(Base64(bytes)) } else { Input::Stdin(Base64(bytes)) };
        loop {
            match self.agent.input(&self.process(), input.clone(), start).await {
                Ok(()) => return Ok(true),
                // It has ended or closed its input, as it is free to.
                Err(Error::Agent(error)) if error.code != Code::InvalidArgument => return Ok(false),
                Err(error) if typed && cancels => return Err(error.into()),
                // A person sees that keys went missing.
                Err(_) if typed => return Ok(true),
                Err(error) if error.is_transient() => self.retry.await_running().await,
                Err(error) => {
                    let _ = self.agent.signal(&self.process(), Signal::Kill).await;
                    return Err(error).context("some of the command's input may not have arrived");
                }
            }
        }
    }

    /// Takes over the signals at once, and forwards them while the future is polled.
    fn forward_signals(&self) -> Result<impl Future<Output = Result<Infallible>>> {
        let mut interrupt = unless_ignored(SignalKind::interrupt())?;
        let mut terminate = unless_ignored(SignalKind::terminate())?;
        let mut hangup = unless_ignored(SignalKind::hangup())?;
        Ok(async move {
            let mut interrupts = 0;
            loop {
                let forwarded = tokio::select! {
                    _ = interrupt.next() => {
                        interrupts += 1;
                        if interrupts < KILLING_INTERRUPT { Signal::Interrupt } else { Signal::Kill }
                    }
                    // An interactive shell ignores SIGTERM.
                    _ = terminate.next() => if self.terminal { Signal::Hangup } else { Signal::Terminate },
                    _ = hangup.next() => Signal::Hangup,
                };
                match self.agent.signal(&self.process(), forwarded).await {
                    Ok(()) => {}
                    // The process has ended. Its result is on the way, unless nobody reads the output before it.
                    Err(Error::Agent(_)) => {
                        sleep(LAST_OUTPUT_WITHIN).await;
                        bail!("the command has ended, but its output was not read to the end");
                    }
                    Err(error) => return Err(error).context("cannot stop the command, which may still be running"),
                }
            }
        })
    }

    async fn forward_resizes(&self) -> Result<Infallible> {
        let mut resize = signal(SignalKind::window_change())?;
        // The first round covers a change since the start.
        loop {
            while self.agent.resize(&self.process(), terminal::size()).await.is_err_and(|error| error.is_transient()) {
                self.retry.await_running().await;
            }
            resize.recv().await;
        }
    }
}

fn is_unknown_process(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Agent(error)) if error.code == Code::NotFound)
}

/// Passes on what the agent knows of a failure beyond its exit code, such as that the guest ran out of memory.
fn explain(end: &EndEvent) {
    if let Some(error) = end.error.as_ref().filter(|error| **error != end.status) {
        // The terminal may be in raw mode.
        let line_end = if io::stderr().is_terminal() { "\r" } else { "" };
        note(&format!("aenv: the command ended with {error}{line_end}"));
    }
}

/// A signal that this process was started to ignore, as by `nohup`, stays so.
fn unless_ignored(kind: SignalKind) -> io::Result<impl Stream<Item = ()> + Unpin> {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills that in.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(kind.as_raw_value(), std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    let mut signal = (!is_ignored).then(|| signal(kind)).transpose()?;
    Ok(futures::stream::poll_fn(move |context| {
        signal.as_mut().map_or(Poll::Pending, |signal| signal.poll_recv(context))
    }))
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), bytes: Base64) -> io::Result<()> {
    stream.write_all(&bytes.0).await?;
    stream.flush().await
}
