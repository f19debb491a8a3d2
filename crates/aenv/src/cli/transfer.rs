//! `aenv upload` and `aenv download`.

use std::{
    io::{self, BufReader, BufWriter},
    path::{Path, PathBuf},
};

use aenv_api::agent::filesystem::FileType;
use aenv_archive::{Rules, pack, unpack};
use aenv_client::Agent;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, builder::NonEmptyStringValueParser};
use indicatif::HumanBytes;
use reqwest::Body;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{exec::awake, sandbox::Target};
use crate::{output::note, progress};

const CHUNK_SIZE: usize = 256 << 10;

#[derive(Args)]
struct Remote {
    /// Act as this user, who owns what is uploaded and whose home relative paths start at [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
    #[command(flatten)]
    target: Target,
}

impl Remote {
    async fn agent(&self) -> Result<Agent> {
        let (client, id) = self.target.find().await?;
        let agent = client.agent(&awake(&client, &id).await?)?;
        Ok(match &self.user {
            Some(user) => agent.with_user(user)?,
            None => agent,
        })
    }
}

#[derive(Args)]
pub struct Upload {
    #[command(flatten)]
    sandbox: Remote,
    /// A file or directory here. DIR/. means what is in DIR
    local: PathBuf,
    /// A directory in the sandbox to copy it into, or else the copy's own path
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    remote: String,
}

impl Upload {
    pub async fn run(self) -> Result<()> {
        let source = fs_err::metadata(&self.local)?;
        ensure!(source.is_dir() || source.is_file(), "{:?} is neither a file nor a directory", self.local);
        let agent = self.sandbox.agent().await?;
        let found = agent.stat(&self.remote).await?;
        // If it is a link, the file behind it is the one to replace.
        let behind =
            found.as_ref().filter(|entry| entry.kind == FileType::File).and_then(|entry| entry.symlink_target.as_ref());
        let is_directory = found.as_ref().map(|entry| entry.kind == FileType::Directory);
        let (directory, top) =
            placement(&self.local, source.is_dir(), behind.unwrap_or(&self.remote).as_ref(), is_directory)?;

        let bar = progress::bytes(Some(estimate(&self.local, &source)));
        let (reader, writer) = tokio::io::duplex(CHUNK_SIZE);
        let mut writer = BufWriter::with_capacity(CHUNK_SIZE, bar.wrap_write(SyncIoBridge::new(writer)));
        let name = Path::new(".").join(&top);
        let packing = spawn_blocking(move || pack(&self.local, &name, &[], &mut writer));
        let body = Body::wrap_stream(ReaderStream::with_capacity(reader, CHUNK_SIZE));
        let sent = agent.put_archive(&directory.to_string_lossy(), body).await;
        bar.finish_and_clear();
        // A file that could not be read explains why the agent found the archive short.
        match packing.await? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot read {error}"),
            _ => sent.context("the upload is incomplete")?,
        }
        note(&format!("Sent {} to {}", HumanBytes(bar.position()), directory.join(top).display()));
        Ok(())
    }
}

#[derive(Args)]
pub struct Download {
    #[command(flatten)]
    sandbox: Remote,
    /// A file or directory in the sandbox. DIR/. means what is in DIR
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    remote: String,
    /// A directory here to copy it into, or else the copy's own path
    local: PathBuf,
}

impl Download {
    pub async fn run(self) -> Result<()> {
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
        let agent = self.sandbox.agent().await?;
        let source = agent.stat(&self.remote).await?;
        let source = source.with_context(|| format!("the sandbox has no {:?}; check the path", self.remote))?;
        let is_directory = source.kind == FileType::Directory;
        // Only the user's own words choose the names here, never the guest's.
        let (directory, top) = placement(self.remote.as_ref(), is_directory, &local, found)?;
        let archive = agent.get_archive(&self.remote, &Path::new(".").join(&top).to_string_lossy()).await?;
        fs_err::create_dir_all(&directory)?;

        let bar = progress::bytes(source.size.parse().ok().filter(|_| !is_directory));
        let pieces = futures::stream::try_unfold(archive, |mut archive| async move {
            let piece =
                archive.next().await.map_err(|error| io::Error::new(io::ErrorKind::ConnectionAborted, error))?;
            io::Result::Ok(piece.map(|piece| (piece, archive)))
        });
        let mut reader = BufReader::new(bar.wrap_read(SyncIoBridge::new(StreamReader::new(Box::pin(pieces)))));
        let copy = directory.join(&top);
        let unpacked = spawn_blocking(move || unpack(&mut reader, &directory, Rules::Confined { top: &top })).await?;
        bar.finish_and_clear();
        let left_out = unpacked.map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionAborted => {
                anyhow!("{error}; this also happens when a file shrinks or vanishes while it is read, so try again")
            }
            _ => error.into(),
        });
        let left_out = left_out.context("the download is incomplete")?;
        if left_out > 0 {
            note(&format!("warning: devices and named pipes are left out, and there were {left_out}"));
        }
        note(&format!("Received {} into {}", HumanBytes(bar.position()), copy.display()));
        Ok(())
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

/// Shown only on a terminal.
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
