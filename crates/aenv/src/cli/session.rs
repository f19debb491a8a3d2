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
        process::{Base64, DataEvent, Event, Input, ProcessConfig, Pty, Selector, Signal, StartRequest},
    },
    id,
    sandbox::State,
};
use aenv_client::{Agent, Client, Error, Events};
use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{Stream, StreamExt};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::terminal::{self, CONTROL_C, CONTROL_D, RawMode};
use crate::output::note;

/// The exit code for a failure of ours, as opposed to the program's.
pub const FAILURE: u8 = 125;
/// What a shell reports for a program whose reader has gone.
const CLOSED_PIPE: u8 = 141;
const RETRY_DELAY: Duration = Duration::from_millis(200);
const LAST_OUTPUT_WITHIN: Duration = Duration::from_secs(5);
/// The Ctrl-C that kills a program which ignored the earlier ones.
const KILLING_INTERRUPT: u32 = 3;

pub struct Session<'a> {
    client: &'a Client,
    sandbox_id: &'a str,
    agent: Agent,
    /// Names the process even if its first event is lost, and never another one, as a PID could after a rollback.
    tag: String,
    terminal: bool,
    /// How long the process may stay out of reach.
    patience: Duration,
}

/// How far the output has been read, and the stream that continues from there.
#[derive(Default)]
struct Cursor {
    events: Option<Events>,
    offset: u64,
}

impl<'a> Session<'a> {
    pub fn new(client: &'a Client, sandbox_id: &'a str, agent: Agent, terminal: bool, patience_seconds: u64) -> Self {
        Self {
            client,
            sandbox_id,
            agent,
            tag: format!("aenv-{}", id::short()),
            terminal,
            patience: Duration::from_secs(patience_seconds),
        }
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
        let started = async {
            let mut events = self.agent.start(&request).await?;
            events.next().await.map(|_start| events)
        };
        match started.await {
            Ok(events) => Ok(Cursor { events: Some(events), offset: 0 }),
            // It may have started. Starting it again could run it twice.
            Err(Error::Interrupted(_)) => {
                let mut cursor = Cursor::default();
                self.next(&mut cursor).await?;
                Ok(cursor)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The next event, over a new connection if need be.
    async fn next(&self, cursor: &mut Cursor) -> Result<Event> {
        let mut failing_since = None;
        loop {
            let attempt = async {
                let mut events = match cursor.events.take() {
                    Some(events) => events,
                    None => self.agent.connect(&self.process(), Some(cursor.offset)).await?,
                };
                let event = events.next().await?;
                cursor.events = Some(events);
                Ok(event)
            };
            match attempt.await {
                Ok(event) => return Ok(event),
                Err(error) => {
                    let since = *failing_since.get_or_insert_with(Instant::now);
                    self.await_retry(error, since).await.context("the command's result is unknown")?;
                }
            }
        }
    }

    /// Waits out a pause, which an attempt might undo by waking the sandbox. Fails if another attempt is pointless.
    async fn await_retry(&self, error: Error, failing_since: Instant) -> Result<()> {
        let id = self.sandbox_id;
        if matches!(&error, Error::Agent(error) if error.code == Code::NotFound) {
            bail!("sandbox {id} no longer knows the process, as happens after a rollback or a reboot");
        }
        if !error.is_transient() {
            return Err(error.into());
        }
        let mut announce = io::stderr().is_terminal();
        loop {
            let is_late = failing_since.elapsed() >= self.patience;
            match self.client.get(id).await {
                Ok(info) if info.state == State::Paused => {
                    let news = format!("sandbox {id} was paused; `aenv resume {id}` continues it");
                    ensure!(!is_late, news);
                    if std::mem::take(&mut announce) {
                        note(&format!("\r\nWaiting: {news}\r"));
                    }
                }
                Err(error) if error.status() == Some(404) => bail!("sandbox {id} has ended: {error}"),
                _ if is_late => return Err(error.into()),
                _ => break,
            }
            sleep(RETRY_DELAY).await;
        }
        sleep(RETRY_DELAY).await;
        Ok(())
    }

    /// Waits until a call that failed on its way is worth repeating. The output side decides when to give up.
    async fn await_running(&self) {
        loop {
            sleep(RETRY_DELAY).await;
            if self.client.get(self.sandbox_id).await.is_ok_and(|info| info.state == State::Running) {
                return;
            }
        }
    }

    async fn copy_output(&self, mut cursor: Cursor) -> Result<u8> {
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        let mut lost = 0_u64;
        loop {
            match self.next(&mut cursor).await? {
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
                self.await_running().await;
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
                Err(error) if error.is_transient() => self.await_running().await,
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
            // A lost size is put right by the next one.
            let _ = self.agent.resize(&self.process(), terminal::size()).await;
            resize.recv().await;
        }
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
