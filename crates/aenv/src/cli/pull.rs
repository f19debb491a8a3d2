//! `aenv pull`: from a registry, or from an image on this machine.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use aenv_api::{
    dataset::Labels,
    image::WithEntrypoint,
    template::{self, NewTemplate, PullEvent, RegistryCredentials},
};
use aenv_client::{Client, PullEvents};
use anyhow::{Context, Result, ensure};
use clap::Args;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use indicatif::{HumanBytes, ProgressBar};
use reqwest::Body;
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{
    agentenv::Defaults,
    auth::Server,
    pull_list::{List, summarise},
    template::{Settings, label},
    values,
};
use crate::{
    output::{Output, note},
    progress,
};

const CHUNK_SIZE: usize = 256 * 1024;
/// Docker's key for its login to Docker Hub.
pub const HUB: &str = "https://index.docker.io/v1/";

#[derive(Args)]
pub struct Pull {
    /// An image in a registry, such as python:3.13, or oci:DIR, oci-archive:FILE or docker-archive:FILE
    #[arg(required_unless_present = "from_file", conflicts_with = "from_file")]
    image: Option<String>,
    /// The template's name, or name:tag [default: from the image's name]
    #[arg(long, conflicts_with = "from_file")]
    name: Option<String>,
    /// A file with an image on each line, or - for standard input; each then starts by its name as written there
    #[arg(long, value_name = "LIST")]
    from_file: Option<PathBuf>,
    /// Return at once; `aenv template watch NAME` shows how it goes, or for a list the same command without this
    #[arg(short, long)]
    detach: bool,
    /// Fail if it has not ended after this long, such as 90 or 10m; the server goes on with it
    #[arg(long, conflicts_with = "detach", value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    /// Pull the images of the list that are ready too, in case their tags have moved
    #[arg(long, conflicts_with = "image")]
    refresh: bool,
    /// Stop pulling the list, and keep what is ready
    #[arg(long, conflicts_with_all = ["image", "detach", "refresh"])]
    cancel: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: Server,
}

impl Pull {
    pub async fn run(self) -> Result<ExitCode> {
        let Some(seconds) = self.timeout else { return self.pull().await };
        tokio::time::timeout(Duration::from_secs(seconds), self.pull()).await.ok().with_context(|| {
            format!(
                "the pull has not ended within {seconds} s; the server goes on with what it has been sent, so run this \
                 command again to wait for it"
            )
        })?
    }

    async fn pull(self) -> Result<ExitCode> {
        let defaults = Defaults::chosen()?;
        let client = self.server.client()?;
        let labels = self.settings.labels()?;
        let mut template = self.settings.named(self.name);
        let Some(path) = self.from_file else {
            let image = self.image.unwrap_or_default();
            // The server names a plain pull by itself.
            if !is_local(&image) && (self.detach || defaults == Defaults::AgentEnv) {
                template.request.name.get_or_insert_with(|| default_name(&image, defaults));
            }
            if self.detach {
                return detach(&client, image, template, labels, self.output).await.map(|()| ExitCode::SUCCESS);
            }
            let template = pull_one(&client, image, template).await?;
            label(&client, &template.template_id, labels).await?;
            let name = template.names.first().unwrap_or(&template.template_id);
            self.output.print(&template, || format!("Template {name} is ready."))?;
            return Ok(ExitCode::SUCCESS);
        };
        let list = List::read(&path, &template, &labels)?;
        if self.cancel {
            list.cancel(&client).await?;
            note("Cancelled. The images that were ready stay.");
            return Ok(ExitCode::SUCCESS);
        }
        list.send(&client, self.refresh).await?;
        note(&format!("Pulling {} images. That goes on if this command ends; add --cancel to stop it.", list.len()));
        if self.detach { Ok(ExitCode::SUCCESS) } else { summarise(&list.watch(&client).await?, self.output) }
    }
}

fn is_local(image: &str) -> bool {
    matches!(image.split_once(':'), Some(("oci" | "oci-archive" | "docker-archive", _)))
}

/// The last part of the image's repository. AgentENV leaves out the tag, so that the name alone starts the template.
fn default_name(image: &str, defaults: Defaults) -> String {
    let tagged = image.split_once('@').map_or(image, |(name, _digest)| name);
    let last = tagged.rsplit_once('/').map_or(tagged, |(_, last)| last);
    match last.split_once(':') {
        Some((name, tag)) if tag == "latest" || defaults == Defaults::AgentEnv => name.to_owned(),
        _ => last.to_owned(),
    }
}

async fn detach(
    client: &Client,
    image: String,
    template: WithEntrypoint<NewTemplate>,
    labels: Labels,
    output: Output,
) -> Result<()> {
    ensure!(!is_local(&image), "this command itself sends an image that is on this machine, so leave out --detach");
    let credentials = login(&image);
    let pull = template::Pull { image, template: template.request, credentials };
    let build = client.start_pull(WithEntrypoint::new(pull, template.run_entrypoint)).await?;
    label(client, &build.template_id, labels).await?;
    let name = build.names.first().unwrap_or(&build.template_id);
    // Other tags of the same name may be pulled at the same time.
    let tag = build.tags.iter().find(|tag| *tag != template::DEFAULT_TAG);
    let name = tag.map_or_else(|| name.clone(), |tag| format!("{name}:{tag}"));
    output.print(&build, || format!("Pulling {name}. `aenv template watch {name}` shows how it goes."))
}

async fn pull_one(client: &Client, image: String, template: WithEntrypoint<NewTemplate>) -> Result<template::Template> {
    let events = match image.split_once(':') {
        Some(("oci", directory)) => import_layout(client, template, directory.into()).await?,
        Some(("oci-archive" | "docker-archive", path)) => {
            let file = fs_err::File::open(path)?;
            ensure!(!file.metadata()?.is_dir(), "{path} is a directory; write oci:{path} for an OCI layout");
            import(client, template, path.as_ref(), tokio::fs::File::from_std(file.into())).await?
        }
        _ => {
            let credentials = login(&image);
            let pull = template::Pull { image, template: template.request, credentials };
            client.pull_with(&WithEntrypoint::new(pull, template.run_entrypoint)).await?
        }
    };
    let mut progress = Progress::default();
    Ok(events.finish(move |event| progress.show(event)).await?)
}

async fn import(
    client: &Client,
    mut template: WithEntrypoint<NewTemplate>,
    source: &Path,
    archive: impl AsyncRead + Send + 'static,
) -> Result<PullEvents> {
    if template.request.name.is_none() {
        let source = std::path::absolute(source)?;
        let file_name = source.file_name().context("name the template with --name")?.to_string_lossy();
        template.request.name = file_name.split(".tar").next().map(str::to_lowercase);
    }
    // A refusal in the middle of an upload would show only as a broken connection.
    client.nodes().await?;
    note(&format!("Sending {}", source.display()));
    let size = source.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let archive = progress::bytes(size).wrap_async_read(Box::pin(archive));
    Ok(client.import_with(&template, Body::wrap_stream(ReaderStream::with_capacity(archive, CHUNK_SIZE))).await?)
}

async fn import_layout(
    client: &Client,
    template: WithEntrypoint<NewTemplate>,
    directory: PathBuf,
) -> Result<PullEvents> {
    ensure!(
        directory.join("index.json").is_file(),
        "{} is not an OCI layout, since it has no index.json; make one with `skopeo copy IMAGE oci:DIR`",
        directory.display()
    );
    let (reader, writer) = tokio::io::duplex(CHUNK_SIZE);
    let (source, writer) = (directory.clone(), SyncIoBridge::new(writer));
    let packing = tokio::task::spawn_blocking(move || pack(&source, writer));
    let events = import(client, template, &directory, reader).await;
    // A file that could not be read explains whatever the server made of the shortened archive.
    if packing.is_finished()
        && let Err(error) = packing.await?
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error).with_context(|| format!("cannot read {}", directory.display()));
    }
    events
}

fn pack(layout: &Path, writer: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(writer);
    archive.sparse(false);
    for name in ["oci-layout", "index.json"] {
        archive.append_path_with_name(layout.join(name), name)?;
    }
    archive.append_dir_all("blobs", layout.join("blobs"))?;
    archive.finish()
}

/// The key under which Docker keeps the login for an image's registry.
pub fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io" | "registry-1.docker.io", _)) => HUB,
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => host,
        _ => HUB,
    }
}

/// This user's Docker login for an image.
pub fn login(image: &str) -> Option<RegistryCredentials> {
    credentials(registry(image))
}

/// Most images need no login, so a fault here is only worth a warning.
pub fn credentials(registry: &str) -> Option<RegistryCredentials> {
    use CredentialRetrievalError::{ConfigNotFound, HelperFailure, NoCredentialConfigured};
    let problem = match docker_credential::get_credential(registry) {
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            return Some(RegistryCredentials { username, password });
        }
        Ok(DockerCredential::IdentityToken(password)) => {
            return Some(RegistryCredentials { username: template::IDENTITY_TOKEN_USERNAME.to_owned(), password });
        }
        Err(ConfigNotFound | NoCredentialConfigured) => return None,
        Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => return None,
        Err(CredentialRetrievalError::ConfigReadError) if !docker_config_exists() => return None,
        Err(error) => error.to_string(),
    };
    note(&format!("warning: not using Docker's login for {registry}: {problem}"));
    None
}

fn docker_config_exists() -> bool {
    let directory = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let directory = directory.or_else(|| Some(std::env::home_dir()?.join(".docker")));
    directory.is_some_and(|directory| directory.join("config.json").exists())
}

/// A line for each step and layer, and on a terminal a bar for the layer under way.
#[derive(Default)]
struct Progress {
    layer: Option<(usize, ProgressBar)>,
}

impl Progress {
    fn show(&mut self, event: PullEvent) {
        match event {
            PullEvent::Step { message } => {
                self.layer = None;
                note(&message);
            }
            PullEvent::Layer { number, count, digest, done, total, cached } => {
                if self.layer.as_ref().is_none_or(|(shown, _)| *shown != number) {
                    // Dropping a bar clears it, which must come before the next line.
                    self.layer = None;
                    let detail = if cached { "already here".into() } else { HumanBytes(total).to_string() };
                    note(&format!("Layer {number}/{count} {digest:.19} {detail}"));
                    self.layer = Some((number, progress::bytes(Some(total))));
                }
                if let Some((_, bar)) = &self.layer {
                    bar.set_position(done);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Defaults, default_name, registry};

    #[test]
    fn a_template_is_named_after_its_repository() {
        for (image, ours, theirs) in [
            ("ubuntu:22.04", "ubuntu:22.04", "ubuntu"),
            ("registry:5000/team/app", "app", "app"),
            ("team/app:latest@sha256:00", "app", "app"),
        ] {
            assert_eq!(
                [Defaults::Aenv, Defaults::AgentEnv].map(|defaults| default_name(image, defaults)),
                [ours, theirs]
            );
        }
    }

    #[test]
    fn a_login_goes_to_its_own_registry() {
        for image in ["python", "python:3.13", "team/app:1.0", "docker.io/library/python"] {
            assert_eq!(registry(image), "https://index.docker.io/v1/");
        }
        assert_eq!(registry("localhost/app"), "localhost");
        assert_eq!(registry("registry:5000/app"), "registry:5000");
        assert_eq!(registry("registry.example/team/app@sha256:00"), "registry.example");
    }
}
