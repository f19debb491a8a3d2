//! The roles that listen: `aenv serve`, `aenv node` and `aenv gateway`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    os::unix::fs::MetadataExt,
    process::ExitCode,
    time::Duration,
};

use aenv_catalog::{Catalog, Database, OpenOptions};
use aenv_gateway::{Role, Tls};
use aenv_node::{Config, Home, Membership, Node};
use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{
    host, logging,
    process::{bind_for_bursts, own_program, return_freed_memory, runtime, stop_on_signal, tell_systemd_ready},
    settings::Settings,
    stop::pause_all,
};

pub const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const NEEDS_DATABASE: &str = "a cluster needs PostgreSQL; set AENV_DATABASE, or run a single server with `aenv serve`";

/// With a database, this is a gateway and a node of a cluster in one process.
pub fn serve(settings: Settings) -> Result<ExitCode> {
    host::require_root("the server")?;
    run(&settings, async |stop| {
        let (home, tls) = (Home::lock(&settings.home)?, load_tls(&settings)?);
        let listener = listen(settings.listen)?;
        let Some(database) = &settings.cluster.database else {
            let (api_key, node) = (Some(api_key(&settings, &home)?), open_node(&settings, home, None).await?);
            let served = answer(&settings, listener, Role::Single(node.clone()), api_key, tls, stop).await;
            if settings.cluster.drain_on_stop {
                stop_on_signal()?.run_until_cancelled(pause_all(&node, false)).await;
            }
            return close(node).await.and(served);
        };
        // Other gateways reach this node only if it knows where it is.
        let address = settings.listen.ip();
        let inner = match settings.cluster.advertise.is_some() || !(address.is_loopback() || address.is_unspecified()) {
            true => listen(SocketAddr::new(address, settings.listen.port().wrapping_add(1)))?,
            false => listen((Ipv4Addr::LOCALHOST, 0).into())?,
        };
        let (catalog, stopped) =
            (connect_with(database, settings.tuning.cluster.database_connections).await?, CancellationToken::new());
        // A generated key would replace the one that the cluster's clients have.
        let needs_key = settings.api_key.is_some() || catalog.keys().await?.is_empty();
        let api_key = needs_key.then(|| api_key(&settings, &home)).transpose()?;
        // Before the gateway first reads the nodes, which would otherwise find this one at the port of its last run.
        let joined = join_cluster(&settings, home, inner).await?;
        let node = async {
            let _stopped = stopped.drop_guard_ref();
            be_node(&settings, joined, stop.clone()).await
        };
        let gateway = async {
            let _stop = stop.drop_guard_ref();
            let serving = answer(&settings, listener, Role::Gateway(catalog), api_key, tls, stopped.clone());
            unless_signalled_again(&stop, Box::pin(serving)).await
        };
        let (node, gateway) = tokio::join!(node, gateway);
        node.and(gateway)
    })
}

pub fn node(settings: Settings) -> Result<ExitCode> {
    host::require_root("a node")?;
    ensure!(settings.cluster.database.is_some(), NEEDS_DATABASE);
    run(&settings, async |stop| {
        let joined = join_cluster(&settings, Home::lock(&settings.home)?, listen(settings.listen)?).await?;
        be_node(&settings, joined, stop).await
    })
}

pub fn gateway(settings: Settings) -> Result<ExitCode> {
    let database = settings.cluster.database.as_ref().context(NEEDS_DATABASE)?;
    run(&settings, async |stop| {
        let tls = load_tls(&settings)?;
        let catalog = connect_with(database, settings.tuning.cluster.database_connections).await?;
        let api_key = settings.api_key.as_deref().map(checked_key).transpose()?;
        let has_key = api_key.is_some() || !catalog.keys().await?.is_empty();
        ensure!(
            has_key,
            "the cluster has no API key yet; set AENV_API_KEY, for example to e2b_$(openssl rand -hex 20)"
        );
        answer(&settings, listen(settings.listen)?, Role::Gateway(catalog), api_key, tls, stop).await
    })
}

/// `role` gets what a signal cancels.
fn run(settings: &Settings, role: impl AsyncFnOnce(CancellationToken) -> Result<()>) -> Result<ExitCode> {
    logging::init(settings.log_format, &settings.log_filter);
    return_freed_memory();
    runtime()?.block_on(async { role(stop_on_signal()?).await })?;
    Ok(ExitCode::SUCCESS)
}

/// A node whose address the catalog has, and that does not answer there yet.
struct Joined {
    node: Node,
    listener: TcpListener,
    tls: Option<Tls>,
}

async fn join_cluster(settings: &Settings, home: Home, listener: TcpListener) -> Result<Joined> {
    let tls = load_tls(settings)?;
    let membership = Membership {
        database: settings.cluster.database.clone().context(NEEDS_DATABASE)?,
        name: settings.cluster.node_name.clone(),
        url: format!(
            "{}://{}",
            scheme(&tls),
            advertised(settings.cluster.advertise.as_deref(), listener.local_addr()?)?
        ),
        certificate: tls.as_ref().and_then(|tls| tls.fingerprint.clone()),
        lease_seconds: settings.cluster.lease_seconds,
    };
    Ok(Joined { node: open_node(settings, home, Some(membership)).await?, listener, tls })
}

async fn be_node(settings: &Settings, Joined { node, listener, tls }: Joined, stop: CancellationToken) -> Result<()> {
    let stopped = CancellationToken::new();
    let mut serving = Box::pin(answer(settings, listener, Role::Node(node.clone()), None, tls, stopped.clone()));
    let served = tokio::select! {
        served = &mut serving => served,
        () = stop.cancelled() => {
            let leaving = leave(&node, settings, serving, stopped);
            stop_on_signal()?.run_until_cancelled(leaving).await.unwrap_or(Ok(()))
        }
    };
    close(node).await.and(served)
}

/// Drains a node if it is set to, and then ends `serving` by cancelling `stopped`.
async fn leave(
    node: &Node,
    settings: &Settings,
    serving: impl Future<Output = Result<()>>,
    stopped: CancellationToken,
) -> Result<()> {
    let draining = async {
        let _stopped = stopped.drop_guard();
        if settings.cluster.drain_on_stop { drain(node, settings.cluster.drain_timeout).await } else { Drain::Skipped }
    };
    let (served, drain) = tokio::join!(serving, draining);
    // A start that was under way may have finished during the grace.
    if drain == Drain::TimedOut {
        node.pause_remaining().await;
    }
    served
}

#[derive(PartialEq)]
enum Drain {
    Skipped,
    Finished,
    TimedOut,
}

async fn drain(node: &Node, limit: Option<Duration>) -> Drain {
    tracing::info!("draining; another signal stops at once, and leaves the rest running");
    if tokio::time::timeout(limit.unwrap_or(Duration::MAX), node.drain()).await.is_ok() {
        return Drain::Finished;
    }
    tracing::warn!(
        "the drain has reached `drain_timeout`; the sandboxes that are left are paused here, and builds end"
    );
    node.pause_remaining().await;
    Drain::TimedOut
}

async fn open_node(settings: &Settings, home: Home, cluster: Option<Membership>) -> Result<Node> {
    let choice = host::choose(settings)?;
    let config = Config {
        engine: choice.engine,
        hypervisor: choice.binary,
        kernel: settings.kernel.clone(),
        pool_size: settings.pool_size,
        cluster,
        store: settings.store.clone(),
        cache_size: settings.cache_size.map_or_else(|| default_cache_size(&home), Ok)?,
        disk_transport: settings.disk_transport,
        stopping: false,
        endpoints: settings.allow_endpoints.clone(),
        registries: aenv_image::AllowedRegistries(settings.registries.allowed.clone()),
        mirror: settings.registries.mirror.clone(),
        limits: settings.limits,
        build_limits: settings.build_limits,
        program: own_program(),
        agent: AGENT,
    };
    let node = Node::open_with(home, config, settings.tuning.clone()).await?;
    choice.notice.iter().for_each(|notice| tracing::warn!("{notice}"));
    Ok(node)
}

async fn answer(
    settings: &Settings,
    listener: TcpListener,
    role: Role,
    api_key: Option<String>,
    tls: Option<Tls>,
    stop: CancellationToken,
) -> Result<()> {
    let what = match &role {
        Role::Single(node) => format!("with the {} engine", node.info().await?.hypervisor),
        Role::Node(node) => {
            format!("as node {}, with the {} engine", node.catalog().node(), node.info().await?.hypervisor)
        }
        Role::Gateway(_) => "as a gateway".to_owned(),
    };
    tracing::info!("listening on {}://{} {what}", scheme(&tls), listener.local_addr()?);
    tell_systemd_ready();
    let Settings { domain, image_metadata_key, otlp_endpoint, .. } = settings.clone();
    let config = aenv_gateway::Config { api_key, domain, tls, image_metadata_key, otlp_endpoint };
    let mut tuning = aenv_gateway::Tuning::default();
    tuning.shutdown_grace = settings.cluster.shutdown_grace.unwrap_or(tuning.shutdown_grace);
    unless_signalled_again(&stop, aenv_gateway::serve_tuned(listener, role, config, tuning, stop.clone())).await
}

/// Gives `serving` up at the first signal after `stop`.
async fn unless_signalled_again(stop: &CancellationToken, serving: impl Future<Output = Result<()>>) -> Result<()> {
    let another_signal = async {
        stop.cancelled().await;
        stop_on_signal()?.cancelled().await;
        Ok(())
    };
    tokio::select! {
        served = serving => served,
        cut_short = another_signal => cut_short,
    }
}

async fn close(node: Node) -> Result<()> {
    match node.close().await? {
        0 => tracing::info!("stopped"),
        count => tracing::info!("stopped; {count} sandboxes run on until the next server or `aenv stop`"),
    }
    Ok(())
}

pub async fn connect(url: &str) -> Result<Catalog> {
    connect_with(url, None).await
}

async fn connect_with(url: &str, connections: Option<NonZeroU16>) -> Result<Catalog> {
    let mut options = OpenOptions::default();
    options.connections = connections;
    let database = Database::Postgres { url: url.to_owned(), node: None };
    Catalog::open_with(&database, &options).await.context("cannot use AENV_DATABASE")
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let advice =
        || format!("cannot listen on {address}; end what uses it, or choose another with --listen or AENV_LISTEN");
    bind_for_bursts(address).with_context(advice)
}

fn load_tls(settings: &Settings) -> Result<Option<Tls>> {
    settings.tls.as_ref().map(|(certificate, key)| Tls::load(certificate, key)).transpose()
}

fn scheme(tls: &Option<Tls>) -> &'static str {
    if tls.is_some() { "https" } else { "http" }
}

/// The host and port at which gateways reach a node that listens on `own`.
fn advertised(given: Option<&str>, own: SocketAddr) -> Result<String> {
    let Some(given) = given else {
        ensure!(!own.ip().is_unspecified(), "gateways cannot reach {own}; set AENV_ADVERTISE to this host's address");
        return Ok(own.to_string());
    };
    if let Ok(address) = given.parse() {
        return Ok(SocketAddr::new(address, own.port()).to_string());
    }
    let authority = given.parse::<http::uri::Authority>().ok().filter(|_| !given.contains('@'));
    let authority =
        authority.with_context(|| format!("advertise is {given:?}; give a host, with or without a port"))?;
    Ok(format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(own.port())))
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

/// The key that was given, or else the home's own, which the first start generates.
fn api_key(settings: &Settings, home: &Home) -> Result<String> {
    let path = home.secrets().join("api-key");
    if settings.api_key.is_none() && !path.exists() {
        aenv_store::replace_file(&path, format!("{}\n", aenv_api::id::api_key()), aenv_store::Outlast::Host)?;
        tracing::info!("generated an API key in {}", path.display());
    }
    let key = settings.api_key.clone().map_or_else(|| fs_err::read_to_string(&path), Ok)?;
    checked_key(&key).with_context(|| format!("correct AENV_API_KEY, or delete {}", path.display()))
}

fn checked_key(key: &str) -> Result<String> {
    let key = key.trim();
    ensure!(
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
        "the API key must be one word of ASCII"
    );
    Ok(key.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_advertised_host_gets_the_port_that_is_listened_on() {
        let advertised = |given, own: &str| super::advertised(given, own.parse().unwrap()).ok();
        for (given, whole) in
            [("10.0.0.1", "10.0.0.1:81"), ("fd00::1", "[fd00::1]:81"), ("a.test:9", "a.test:9"), ("a", "a:81")]
        {
            assert_eq!(advertised(Some(given), "0.0.0.0:81").unwrap(), whole);
        }
        assert_eq!(advertised(None, "10.0.0.2:81").unwrap(), "10.0.0.2:81");
        assert!(advertised(None, "0.0.0.0:81").is_none() && advertised(Some("http://a/"), "0.0.0.0:81").is_none());
    }
}
