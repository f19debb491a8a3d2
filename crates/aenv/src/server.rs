//! `aenv serve` and `aenv stop`.

use std::{
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::PathBuf,
    process::ExitCode,
};

use aenv_node::{Config, ErrorKind, Home, Node, Phases};
use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::StreamExt;
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, PidfdFlags, Resource, Rlimit, Signal, getrlimit, pidfd_open, pidfd_send_signal, setrlimit},
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use crate::{
    host,
    settings::{Settings, SettingsArgs},
};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

#[derive(Args)]
pub struct StopArgs {
    #[command(flatten)]
    settings: SettingsArgs,
    /// Delete any sandbox that cannot be paused, instead of leaving it running
    #[arg(long)]
    force: bool,
}

pub fn serve(settings: Settings) -> Result<ExitCode> {
    host::require_root("the server")?;
    init_logging();
    return_freed_memory();
    let tls = settings.tls.as_ref().map(|(certificate, key)| aenv_gateway::Tls::load(certificate, key)).transpose()?;
    let choice = host::choose(&settings)?;
    let home = Home::lock(&settings.home)?;
    let config = Config {
        engine: choice.engine,
        hypervisor: choice.binary,
        kernel: settings.kernel.clone(),
        pool_size: settings.pool_size,
        store: settings.store.clone(),
        cache_size: settings.cache_size.map_or_else(|| default_cache_size(&home), Ok)?,
        disk_transport: settings.disk_transport,
        stopping: false,
        endpoints: settings.allow_endpoints.clone(),
        registries: aenv_image::AllowedRegistries(settings.allow_registries.clone()),
        limits: settings.limits,
        build_limits: settings.build_limits,
        program: own_program(),
        agent: AGENT,
    };
    runtime()?.block_on(async {
        let stop = stop_on_signal()?;
        let listener = TcpListener::bind(settings.listen).await.with_context(|| {
            format!(
                "cannot listen on {}; end what uses it, or choose another with --listen or AENV_LISTEN",
                settings.listen
            )
        })?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let gateway = aenv_gateway::Config {
            api_key: api_key(&settings, &home)?,
            domain: settings.domain.clone(),
            tls,
            image_metadata_key: settings.image_metadata_key.clone(),
        };
        let node = Node::open(home, config).await?;
        choice.notice.iter().for_each(|notice| tracing::warn!("{notice}"));
        tracing::info!("listening on {scheme}://{} with the {} engine", listener.local_addr()?, choice.engine);
        let served = aenv_gateway::serve(listener, node.clone(), gateway, stop).await;
        match node.close().await? {
            0 => tracing::info!("stopped"),
            count => tracing::info!("stopped; {count} sandboxes run on until the next server or `aenv stop`"),
        }
        served?;
        Ok(ExitCode::SUCCESS)
    })
}

pub fn stop(StopArgs { settings, force }: StopArgs) -> Result<ExitCode> {
    host::require_root("stopping the server")?;
    let settings = settings.resolve()?;
    ensure!(
        settings.home.exists(),
        "{} does not exist; name the server's home with --home or AENV_HOME",
        settings.home.display()
    );
    if let Some(server) = Home::server(&settings.home).and_then(|id| Pid::from_raw(id.try_into().ok()?))
        && let Ok(server) = pidfd_open(server, PidfdFlags::empty())
    {
        pidfd_send_signal(&server, Signal::TERM)?;
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&server, PollFlags::IN)], None))?;
    }
    let home = Home::lock(&settings.home)?;
    let Some(config) = Config::last_used(&home) else {
        home.deactivate()?;
        eprintln!("Stopped.");
        return Ok(ExitCode::SUCCESS);
    };
    runtime()?.block_on(async {
        let node =
            Node::open(home, Config { pool_size: 0, stopping: true, program: own_program(), agent: AGENT, ..config })
                .await?;
        let pause = async |id: String| match node.pause(&id, true, Phases::start()).await {
            Ok(()) => eprintln!("Paused {id}."),
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {}
            Err(error) if force && node.delete(&id).await.is_ok() => eprintln!("Deleted {id}: {error}"),
            Err(error) => eprintln!("error: {error}"),
        };
        futures::stream::iter(node.running()).for_each_concurrent(8, pause).await;
        let unstored = node.catalog().unstored_count().await?;
        if unstored > 0 {
            eprintln!("{unstored} snapshots are only in this home so far. The next server stores them.");
        }
        let left = node.close().await?;
        ensure!(
            left == 0,
            "{left} sandboxes are still running; mend the cause and stop again, or delete them with --force"
        );
        eprintln!("Stopped.");
        Ok(ExitCode::SUCCESS)
    })
}

/// A quarter of the disk that is free or in the cache already. A block server that still runs keeps the size it has.
fn default_cache_size(home: &Home) -> Result<u64> {
    if let Some(last) = Config::last_used(home) {
        return Ok(last.cache_size);
    }
    let (disk, files) = (rustix::fs::statvfs(home.root())?, std::fs::read_dir(home.root().join("cache")));
    let cached: u64 =
        files.into_iter().flatten().flatten().flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum();
    Ok((disk.f_bavail * disk.f_frsize + cached) / 4)
}

/// This very binary, even after an upgrade has replaced its file.
pub fn own_program() -> PathBuf {
    PathBuf::from("/proc/self/exe")
}

pub fn init_logging() {
    use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};
    let ours = Targets::new().with_target("aenv", tracing::Level::INFO).with_default(tracing::Level::ERROR);
    // A log that nobody reads any more must not end the process.
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// Left alone, glibc keeps what a burst of uploads has freed, and a server never gets small again.
pub fn return_freed_memory() {
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it sets a number of the allocator's, under the allocator's lock.
        unsafe { libc::mallopt(setting, 2 << 20) };
    }
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(5));
            // SAFETY: it gives back only pages that are free, under the allocator's locks.
            unsafe { libc::malloc_trim(0) };
        }
    });
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    // Every sandbox takes about ten descriptors, and the block server inherits this too.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    Ok(tokio::runtime::Runtime::new()?)
}

pub fn stop_on_signal() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move { signal.recv().await.map(|()| stop.cancel()) });
    }
    Ok(stop)
}

/// The key that was given, or else the home's own, which the first start generates.
fn api_key(settings: &Settings, home: &Home) -> Result<String> {
    let path = home.secrets().join("api-key");
    if settings.api_key.is_none() && !path.exists() {
        let partial = path.with_extension("partial");
        let mut file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        writeln!(file, "{}", aenv_api::id::api_key())?;
        file.sync_all()?;
        fs_err::rename(partial, &path)?;
        tracing::info!("generated an API key in {}", path.display());
    }
    let key = settings.api_key.clone().map_or_else(|| fs_err::read_to_string(&path), Ok)?.trim().to_owned();
    let usable = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(usable, "the API key must be one word of ASCII; correct AENV_API_KEY, or delete {}", path.display());
    Ok(key)
}
