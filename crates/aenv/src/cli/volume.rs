//! `aenv volume`, and the flag `--volume`.

use std::{
    io::{self, BufWriter},
    path::{Path, PathBuf},
    process::ExitCode,
};

use aenv_api::volume::{Mode, NewVolume, Volume, VolumeMount};
use aenv_archive::pack;
use aenv_client::Client;
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use reqwest::Body;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{auth::Server, pull, store::Common, template::delete_each, values};
use crate::{
    output::{fields, note},
    progress::{self, during},
};

const CHUNK_SIZE: usize = 256 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Make a volume: empty, of an image or a directory, or as an instant copy of another
    #[command(
        after_help = "Examples:\n  aenv volume create cache\n  aenv volume create data --from-dir ./data --mode ro\n  aenv volume create trial --from-volume cache"
    )]
    Create(Create),
    /// List volumes
    #[command(visible_alias = "ls")]
    List(Common),
    /// Show all that is known of a volume
    Inspect(Named),
    /// Save what a running sandbox has written to a volume so far
    Save {
        /// Return only once the store has it, so that it outlasts the loss of a node
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        volume: Named,
    },
    /// Give up a volume's changes that the store lacks, as when their node is lost
    Revert(Named),
    /// Delete volumes that no sandbox has mounted
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        server: Server,
    },
}

#[derive(Args)]
pub struct Named {
    /// The volume's name or ID
    name: String,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Create {
    /// Letters, digits, _ and -
    name: String,
    /// The most that it may hold, in MiB or with a unit; only what it does hold takes space [default: 64G, or that of --from-volume]
    #[arg(long, visible_alias = "size", value_parser = values::size::<u64>, value_name = "SIZE")]
    size_mb: Option<u64>,
    /// How sandboxes may mount it [default: exclusive]
    #[arg(long)]
    mode: Option<ModeName>,
    /// Copy this volume as it is now, which copies no data
    #[arg(long, group = "source", value_name = "NAME")]
    from_volume: Option<String>,
    /// Begin with the files of a template, or of an image in a registry
    #[arg(long, group = "source")]
    image: Option<String>,
    /// Begin with what is in this directory, which then belongs to root
    #[arg(long, group = "source", value_name = "DIR")]
    from_dir: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    /// One sandbox at a time may write it, and any number may read it
    Exclusive,
    /// Every mount is read-only
    Ro,
}

/// Parses `PATH=NAME`, or Docker's `NAME:PATH`. A name has no `=`, and a path may.
pub fn mount(text: &str) -> Result<VolumeMount, &'static str> {
    const FORM: &str = "write it as PATH=NAME or PATH=NAME:ro, such as /data=cache";
    const BIND: &str = "a sandbox cannot mount a directory of this machine; copy it in with `aenv upload`, or make a \
                        volume of it with `aenv volume create NAME --from-dir DIR`";
    let (path, name) = match (text.rsplit_once('='), Vec::from_iter(text.split(':')).as_slice()) {
        (Some((path, name)), _) => (path, name.to_owned()),
        (None, [source, _, ..]) if source.starts_with(['/', '.', '~']) => return Err(BIND),
        (None, [name, path] | [name, path, "rw"]) => (*path, (*name).to_owned()),
        (None, [name, path, "ro"]) => (*path, format!("{name}:ro")),
        _ => return Err(FORM),
    };
    if !path.starts_with('/') || name.is_empty() {
        return Err(FORM);
    }
    // The shell's completion adds a slash to a directory.
    let path = path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path);
    Ok(VolumeMount::new(name, path.to_owned()))
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Create(command) => command.run().await?,
            Self::List(Common { output, server }) => {
                let volumes = server.client()?.volumes().await?;
                let header = ["NAME", "ID", "SIZE", "MODE", "WRITER", "READERS", "STORAGE", "SAVED"];
                output.list(&volumes, header, |volume| {
                    [
                        volume.name.clone(),
                        volume.volume_id.clone(),
                        format!("{} MiB", volume.size_mb),
                        volume.mode.to_string(),
                        volume.writer.clone().unwrap_or_else(|| "-".into()),
                        volume.readers.to_string(),
                        volume.storage.to_string(),
                        values::relative(volume.saved_at),
                    ]
                })?;
            }
            Self::Inspect(Named { name, common }) => {
                let volume = common.server.client()?.volume(&name).await?;
                let mut shown = volume.clone();
                // A terminal is seen by others, and the token is only of use to a program.
                shown.token = None;
                shown.domain = None;
                common.output.print(&volume, || fields(&serde_json::json!(shown)))?;
            }
            Self::Save { wait, volume: Named { name, common } } => {
                let client = common.server.client()?;
                let mut volume = during("Saving", client.save_volume(&name)).await?;
                if wait {
                    let report = |cause| note(&format!("Still trying: {cause}"));
                    let stored = client.wait_until_volume_is_stored(&volume.volume_id, report);
                    volume.storage = during("Uploading", stored).await?.storage;
                }
                common.output.print(&volume, || format!("Saved {}", volume.name))?;
            }
            Self::Revert(Named { name, common }) => {
                let volume = common.server.client()?.revert_volume(&name).await?;
                common.output.print(&volume, || format!("{} is as it was at {:.0}", volume.name, volume.saved_at))?;
            }
            Self::Delete { names, server } => {
                return Ok(delete_each(&server.client()?, &names, Client::delete_volume).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Create {
    async fn run(self) -> Result<()> {
        if let Some(directory) = &self.from_dir {
            ensure!(
                fs_err::metadata(directory)?.is_dir(),
                "{directory:?} is not a directory; name the one that it is in"
            );
        }
        let client = self.common.server.client()?;
        let mut request = NewVolume::default();
        request.name = self.name;
        request.size_mb = self.size_mb;
        request.mode = self.mode.map(|mode| match mode {
            ModeName::Exclusive => Mode::Exclusive,
            ModeName::Ro => Mode::ReadOnly,
        });
        request.credentials = self.image.as_deref().and_then(pull::login);
        request.image = self.image;
        if let Some(original) = &self.from_volume {
            request.from_volume = Some(during("Saving", client.save_volume(original)).await?.volume_id);
        }
        let mut volume = during("Creating", client.create_volume(&request)).await?;
        if let Some(directory) = &self.from_dir {
            let filled = tokio::select! {
                filled = fill(&client, &volume, directory) => filled,
                _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("it was interrupted")),
            };
            if let Err(error) = filled {
                // One that is left half full could pass for the whole directory.
                let outcome = match client.delete_volume(&volume.volume_id).await {
                    Ok(()) => "was not made".to_owned(),
                    Err(_) => format!("is incomplete, so run `aenv volume delete {}`", volume.name),
                };
                return Err(error).context(format!("volume {} {outcome}", volume.name));
            }
            volume = client.volume(&volume.volume_id).await?;
        }
        self.common.output.print(&volume, || format!("Created {}", volume.name))
    }
}

async fn fill(client: &Client, volume: &Volume, directory: &Path) -> Result<()> {
    let bar = progress::bytes(None);
    let (reader, writer) = tokio::io::duplex(CHUNK_SIZE);
    let mut writer = BufWriter::with_capacity(CHUNK_SIZE, bar.wrap_write(SyncIoBridge::new(writer)));
    let directory = directory.to_owned();
    let packing = spawn_blocking(move || pack(&directory, Path::new("."), &[], &mut writer));
    let body = Body::wrap_stream(ReaderStream::with_capacity(reader, CHUNK_SIZE));
    let sent = client.put_volume_archive(volume, "/", body).await;
    bar.finish_and_clear();
    // A file that could not be read explains why the server found the archive short.
    match packing.await? {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot read {error}"),
        _ => Ok(sent?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_a_path_and_a_name() {
        let parsed = mount("/a=b/=data:ro").unwrap();
        assert_eq!((parsed.path.as_str(), parsed.volume(), parsed.asks_to_read()), ("/a=b", "data", true));
        let parsed = mount("data:/a:ro").unwrap();
        assert_eq!((parsed.path.as_str(), parsed.volume(), parsed.asks_to_read()), ("/a", "data", true));
        for text in ["data:a", "data:/a:z", "./data:/a", ":/a", "data=/a", "/a=", "/a", ""] {
            assert!(mount(text).is_err(), "{text}");
        }
    }
}
