//! `aenv upload` and `aenv download`.

use std::{
    io::{self, BufReader, BufWriter, Read},
    path::{Path, PathBuf},
};

use aenv_api::agent::filesystem::FileType;
use aenv_archive::{Rules, pack, unpack};
use aenv_client::{Agent, Archive, Client, Error, Reservation};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, builder::NonEmptyStringValueParser};
use indicatif::{HumanBytes, ProgressBar};
use reqwest::Body;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{
    agentenv::Defaults,
    conflicts,
    exec::awake,
    retry::{self, Retry},
    sandbox::Target,
    service::Service,
    values,
};
use crate::{output::note, progress};

const CHUNK_SIZE: usize = 256 << 10;

/// How a transfer went as far as the sandbox and the way there are concerned.
type Attempt<T> = Result<T, Error>;

/// How a transfer reaches the sandbox's files.
#[derive(Args)]
pub struct Access {
    /// Act as this user, who owns what is uploaded and whose home relative paths start at [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
    /// How long to wait while the sandbox is paused or the server is away
    #[arg(long, value_parser = values::seconds, value_name = "DURATION", default_value_t = retry::DEFAULT_WAIT_SECONDS)]
    wait: u64,
    #[command(flatten)]
    service: Service,
}

impl Access {
    async fn agent(&self, client: &Client, id: &str) -> Result<Agent> {
        let agent = self.service.agent(client, &awake(client, id).await?).await?;
        Ok(match &self.user {
            Some(user) => agent.with_user(user)?,
            None => agent,
        })
    }
}

#[derive(Args)]
pub struct Upload {
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub target: Target,
    /// A file or directory here. DIR/. means what is in DIR
    pub local: PathBuf,
    /// A directory in the sandbox to copy it into, or else the copy's own path
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub remote: String,
}

impl Upload {
    pub async fn run(self, defaults: Defaults) -> Result<()> {
        // Under `cp`'s rules, a directory that is copied to a missing `name/` becomes that directory.
        let goes_inside = defaults == Defaults::AgentEnv && self.remote.ends_with('/');
        let source = fs_err::metadata(&self.local)?;
        ensure!(source.is_dir() || source.is_file(), "{:?} is neither a file nor a directory", self.local);
        let (client, id) = self.target.find().await?;
        let agent = self.access.agent(&client, &id).await?;
        let retry = Retry::new(&client, &id, self.access.wait);
        let found = retry.repeat(async || agent.stat(&self.remote).await).await?;
        // If it is a link, the file behind it is the one to replace.
        let behind =
            found.as_ref().filter(|entry| entry.kind == FileType::File).and_then(|entry| entry.symlink_target.as_ref());
        let is_directory =
            found.as_ref().map(|entry| entry.kind == FileType::Directory).or(goes_inside.then_some(true));
        let (directory, top) =
            placement(&self.local, source.is_dir(), behind.unwrap_or(&self.remote).as_ref(), is_directory)?;

        let reservation = retry.repeat(async || agent.reserve(retry.limit).await).await?;
        let bar = progress::bytes(Some(estimate(&self.local, &source)));
        let name = Path::new(".").join(&top);
        let sent = until_whole(retry, &agent, async || {
            match self.send(&agent, reservation.as_ref(), &directory, &name, &bar).await? {
                // An older agent would leave this attempt's directories unfinished after the next, and report success.
                Err(error) if reservation.is_none() => Err(error.into()),
                attempt => Ok(attempt),
            }
        });
        let sent = sent.await;
        bar.finish_and_clear();
        sent.and_then(|sent| Ok(sent?)).context("the upload is incomplete")?;
        note(&format!("Sent {} to {}", HumanBytes(bar.position()), directory.join(top).display()));
        Ok(())
    }

    /// One attempt. The outer error is one on this machine, which another attempt would meet again.
    async fn send(
        &self,
        agent: &Agent,
        reservation: Option<&Reservation>,
        directory: &Path,
        name: &Path,
        bar: &ProgressBar,
    ) -> Result<Attempt<()>> {
        bar.set_position(0);
        let (reader, writer) = tokio::io::duplex(CHUNK_SIZE);
        let mut writer = BufWriter::with_capacity(CHUNK_SIZE, bar.wrap_write(SyncIoBridge::new(writer)));
        let local = self.local.clone();
        let name = name.to_owned();
        let packing = spawn_blocking(move || pack(&local, &name, &[], &mut writer));
        let body = Body::wrap_stream(ReaderStream::with_capacity(reader, CHUNK_SIZE));
        let directory = directory.to_string_lossy();
        let sent = match reservation {
            Some(reservation) => agent.put_archive_once(&directory, body, reservation).await,
            None => agent.put_archive(&directory, body).await,
        };
        // A file that could not be read explains why the agent found the archive short.
        match packing.await? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot read {error}"),
            _ => Ok(sent),
        }
    }
}

#[derive(Args)]
pub struct Download {
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub target: Target,
    /// A file or directory in the sandbox. DIR/. means what is in DIR
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub remote: String,
    /// A directory here to copy it into, or else the copy's own path
    #[arg(default_value = ".")]
    pub local: PathBuf,
    /// Fail, and change nothing, if a file here would be replaced
    #[arg(short, long)]
    pub no_clobber: bool,
    /// Replace files here, which is the default unless AENV_DEFAULTS=agentenv
    #[arg(short, long, conflicts_with = "no_clobber")]
    pub force: bool,
}

impl Download {
    pub async fn run(self, defaults: Defaults) -> Result<()> {
        let no_clobber = (defaults == Defaults::AgentEnv && !self.force) || self.no_clobber;
        let (local, found) = match fs_err::metadata(&self.local) {
            Ok(found) if found.is_dir() => (self.local, Some(true)),
            // If it is a link, the file behind it is the one to replace.
            Ok(found) if found.is_file() => (fs_err::canonicalize(&self.local)?, Some(false)),
            Ok(_) => {
                bail!("{:?} is neither a file nor a directory; to stream a file, use `aenv exec ID cat`", self.local)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => (self.local, None),
            Err(error) => return Err(error.into()),
        };
        let (client, id) = self.target.find().await?;
        let agent = self.access.agent(&client, &id).await?;
        let retry = Retry::new(&client, &id, self.access.wait);
        let source = retry.repeat(async || agent.stat(&self.remote).await).await?;
        let source = source.with_context(|| format!("the sandbox has no {:?}; check the path", self.remote))?;
        let is_directory = source.kind == FileType::Directory;
        // Only the user's own words choose the names here, never the guest's.
        let (directory, top) = placement(self.remote.as_ref(), is_directory, &local, found)?;
        let name = Path::new(".").join(&top).to_string_lossy().into_owned();
        let must_check = no_clobber && conflicts::can_merge(&directory.join(&top), is_directory)?;

        let bar = progress::bytes(source.size.parse().ok().filter(|_| !is_directory));
        let left_out = until_whole(retry, &agent, async || {
            let archive = match agent.get_archive(&self.remote, &name).await {
                Ok(archive) => archive,
                Err(error) => return Ok(Err(error)),
            };
            receive(archive, directory.clone(), top.clone(), must_check, &bar).await
        });
        let left_out = left_out.await;
        bar.finish_and_clear();
        let left_out = left_out.and_then(|received| match received {
            Err(error @ Error::Interrupted(_)) => {
                bail!("{error}; this also happens when a file shrinks or vanishes while it is read, so try again")
            }
            received => Ok(received?),
        });
        let left_out = left_out.context("the download is incomplete")?;
        if left_out > 0 {
            note(&format!("warning: devices and named pipes are left out, and there were {left_out}"));
        }
        note(&format!("Received {} into {}", HumanBytes(bar.position()), directory.join(top).display()));
        Ok(())
    }
}

/// Unpacks a download, and gives how many entries were left out. The outer error is one on this machine.
///
/// With `must_check`, nothing is unpacked until the whole archive is known to replace no file.
async fn receive(
    archive: Archive,
    directory: PathBuf,
    top: PathBuf,
    must_check: bool,
    bar: &ProgressBar,
) -> Result<Attempt<u64>> {
    fs_err::create_dir_all(&directory)?;
    bar.set_position(0);
    // Unpacking turns an error into text, so the connection's own is kept aside.
    let (report, mut reported) = tokio::sync::mpsc::unbounded_channel();
    let pieces = futures::stream::try_unfold((archive, report), |(mut archive, report)| async move {
        match archive.next().await {
            Ok(piece) => Ok(piece.map(|piece| (piece, (archive, report)))),
            Err(error) => {
                let _ = report.send(error);
                Err(io::Error::from(io::ErrorKind::ConnectionAborted))
            }
        }
    });
    let mut reader = BufReader::new(bar.wrap_read(SyncIoBridge::new(StreamReader::new(Box::pin(pieces)))));
    let unpacked = spawn_blocking(move || -> Result<u64> {
        let mut stream: Box<dyn Read> =
            if must_check { Box::new(conflicts::checked(&mut reader, &directory)?) } else { Box::new(reader) };
        Ok(unpack(&mut stream, &directory, Rules::Confined { top: &top })?)
    });
    let unpacked = unpacked.await?;
    match reported.try_recv() {
        Ok(error) => Ok(Err(error)),
        Err(_) => Ok(Ok(unpacked?)),
    }
}

/// Begins a transfer again after each pause and each restart of the server. An outer error of `attempt` is final.
///
/// So is a break with neither cause, since that is also how the agent ends a download that it cannot read.
async fn until_whole<T>(
    retry: Retry<'_>,
    agent: &Agent,
    mut attempt: impl AsyncFnMut() -> Result<Attempt<T>>,
) -> Result<Attempt<T>> {
    loop {
        let started_at = retry.started_at().await?;
        match attempt().await? {
            Err(error) if error.is_transient() && retry.await_interruption(agent, started_at).await? => {}
            outcome => return Ok(outcome),
        }
    }
}

/// By the rules of `cp`, the directory to unpack into and the copy's name there, which is empty to merge the two.
///
/// `found` says whether `destination` is a directory, if it exists.
fn placement(source: &Path, is_directory: bool, destination: &Path, found: Option<bool>) -> Result<(PathBuf, PathBuf)> {
    let ends_with = |path: &Path, end: &str| path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes());
    let is_meant_as_directory = ends_with(destination, "/") || ends_with(destination, "/.");
    if found == Some(false) && (is_directory || is_meant_as_directory) {
        bail!("{destination:?} exists and is not a directory; remove it, or choose another name");
    }
    match (destination.parent(), destination.file_name()) {
        (Some(parent), Some(name)) if found != Some(true) && (is_directory || !is_meant_as_directory) => {
            Ok((if parent == "" { Path::new(".") } else { parent }.into(), name.into()))
        }
        _ => {
            let is_nameless = ends_with(source, "/.") || ends_with(source, "/./") || source == "~";
            Ok((destination.into(), source.file_name().filter(|_| !is_nameless).unwrap_or_default().into()))
        }
    }
}

/// Roughly the length of a tar of `path`.
fn estimate(path: &Path, metadata: &std::fs::Metadata) -> u64 {
    const BLOCK: u64 = 512;
    if !metadata.is_dir() {
        return BLOCK + metadata.len().next_multiple_of(BLOCK);
    }
    let children = std::fs::read_dir(path).into_iter().flatten().flatten();
    BLOCK + children.filter_map(|child| Some(estimate(&child.path(), &child.metadata().ok()?))).sum::<u64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_land_where_cp_puts_them() {
        for (source, is_directory, destination, found, expected) in [
            ("a/file", false, "to", Some(true), Some(("to", "file"))),
            ("a/file", false, "to", Some(false), Some((".", "to"))),
            ("a/file", false, "/new/to", None, Some(("/new", "to"))),
            ("a/file", false, "to/", None, Some(("to", "file"))),
            ("a/file", false, "to/", Some(false), None),
            ("a/tree/", true, "to", Some(true), Some(("to", "tree"))),
            ("a/tree/.", true, "to", Some(true), Some(("to", ""))),
            ("..", true, "/", Some(true), Some(("/", ""))),
            ("~", true, "to", Some(true), Some(("to", ""))),
            ("a/tree", true, "~/to/", None, Some(("~", "to"))),
            ("a/tree", true, "to", Some(false), None),
        ] {
            let placed = placement(source.as_ref(), is_directory, destination.as_ref(), found).ok();
            assert_eq!(
                placed,
                expected.map(|(directory, top)| (directory.into(), top.into())),
                "{source} {destination}"
            );
        }
    }
}
