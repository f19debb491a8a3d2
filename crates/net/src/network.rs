//! Sets up and removes one home's networking on the host.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::conntrack::Sweeper;
use crate::dns::{self, Forwarder};
use crate::endpoints::{Endpoint, Endpoints};
use crate::firewall::{self, Firewall};
use crate::home::{AREAS, Home, NAME};
use crate::namespace::{self, ETHERNET_MTU, Namespace};
use crate::netlink::Netlink;
use crate::options::Options;
use crate::policy::Policy;
use crate::pool::Pool;
use crate::range::CLOSED;
use crate::route::{self, Link, Route};
use crate::slot::Slot;
use crate::slot_rules::{self, Bounds};
use crate::{blocking, conntrack, diagnose, explain_privileges, host_rules};

/// One home's networking on this host.
#[derive(Clone, Debug)]
pub struct Network {
    pub(crate) home: Home,
    pub(crate) pool: Pool,
    pub(crate) sweeper: Arc<Sweeper>,
    pub(crate) forwarder: Forwarder,
    pub(crate) endpoints: Arc<Endpoints>,
    pub(crate) bounds: Bounds,
    /// These have been logged.
    pub(crate) problems_at_start: Vec<String>,
    state_dir: PathBuf,
    pub(crate) options: Arc<Options>,
    mtu: u32,
}

impl Network {
    /// Claims a table, link names and addresses for the home whose state is in `state_dir`, or takes up the ones it
    /// already has without disturbing its sandboxes. Uplinks and their MTU are read here, once. Every sandbox may
    /// reach the `endpoints`.
    pub async fn open(state_dir: &Path, endpoints: &[Endpoint]) -> Result<Self> {
        Self::open_with(state_dir, endpoints, &Options::default()).await
    }

    /// Like [`Self::open`]. What keeps sandboxes from working, and cannot be mended, is logged.
    pub async fn open_with(state_dir: &Path, endpoints: &[Endpoint], options: &Options) -> Result<Self> {
        let (state_dir, endpoints, options) = (state_dir.to_owned(), endpoints.to_vec(), options.clone());
        let open = move || Host::lock(&state_dir)?.open(&endpoints, &options).map_err(explain_privileges);
        let network = blocking(open).await?;
        let cluster_problem = diagnose::open_cluster_address(&network.options);
        network.problems_at_start.iter().chain(&cluster_problem).for_each(|problem| tracing::warn!("{problem}"));
        network.endpoints.resolve_all().await;
        Ok(network)
    }

    /// Removes all that the home has added to the host, if anything.
    pub async fn remove(state_dir: &Path) -> Result<()> {
        let state_dir = state_dir.to_owned();
        blocking(move || Host::lock(&state_dir)?.remove().map_err(explain_privileges)).await
    }

    /// Bounds what each new slot sends to the outside, and what it receives from there.
    pub fn with_rate(self, bytes_per_second: u64) -> Self {
        Self { bounds: Bounds { rate: Some(bytes_per_second), ..self.bounds }, ..self }
    }

    /// The MTU that guests should use.
    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// Fails if a policy names an endpoint that the operator has not.
    pub fn check(&self, policy: &Policy) -> Result<()> {
        let known = self.endpoints.audiences().names();
        let Some(name) = policy.endpoints.iter().find(|name| !known.contains(name)) else { return Ok(()) };
        bail!("there is no endpoint named {name:?}; the server's named_endpoints has [{}]", known.join(", "))
    }

    /// Makes a namespace for a new sandbox, which reaches the internet until it is given a policy.
    pub async fn create_slot(&self) -> Result<Slot> {
        let network = self.clone();
        blocking(move || Slot::create(&network)).await
    }

    /// Takes over the slot of a sandbox that outlived the server, given its hypervisor's network namespace. If it has
    /// a policy, that stays in force, and names resolve again once [`Slot::enforce`] has said what it is.
    pub async fn adopt_slot(&self, index: u32, namespace: OwnedFd) -> Result<Slot> {
        let network = self.clone();
        blocking(move || Slot::adopt(&network, index, Namespace::adopt(namespace))).await
    }

    /// Puts the home's table back if another program has deleted it. This blocks.
    pub(crate) fn restore_table(&self) -> Result<()> {
        if host_rules::is_installed(self.home)? {
            return Ok(());
        }
        let Some(host) = self.lock_host()? else { return Ok(()) };
        host_rules::install(self.home, &names(&host.links), &[], &self.options.closed())?;
        self.endpoints.install()?;
        // What a guest opened meanwhile would count as established. Forgotten, its next packet meets the rules.
        conntrack::forget_untranslated(|source| self.home.range().contains(source))?;
        tracing::warn!(
            "the nftables table inet {} was deleted, and is back; take `flush ruleset` out of the firewall's \
             configuration, since sandboxes can reach this host in between",
            self.home.table()
        );
        Ok(())
    }

    /// Undoes what other programs have done to the home's rules in their firewalls, and returns the problems that are
    /// left. This blocks.
    pub(crate) fn reopen_firewalls(&self) -> Result<Vec<String>> {
        let prefix = self.home.link_prefix();
        let firewalls = firewall::all()?;
        let is_changing = self.options.opens_firewalls && firewalls.iter().flatten().any(|it| it.needs_change(&prefix));
        let host = if is_changing { self.lock_host()? } else { None };
        // Another home may have changed the rules before this one had the lock.
        let firewalls = if host.is_some() { firewall::all()? } else { firewalls };
        Ok(open_firewalls(firewalls, &prefix, host.is_some()))
    }

    /// None if the home has been removed from the host.
    fn lock_host(&self) -> Result<Option<Host>> {
        Ok(Some(Host::lock(&self.state_dir)?).filter(|host| host.existing_home() == Some(self.home)))
    }
}

/// The host's links and routes, read under a lock that keeps other homes from changing their claims.
struct Host {
    netlink: Netlink,
    links: Vec<Link>,
    routes: Vec<Route>,
    state_dir: PathBuf,
    /// Names the home's table, in case something flushes the route that is its claim.
    record: PathBuf,
    owner: u32,
    _lock: File,
}

impl Host {
    fn lock(state_dir: &Path) -> Result<Self> {
        // The namespace's own inode is the one file that exactly the homes of this host have in common.
        let lock = File::open(namespace::CURRENT).context("cannot open the network namespace; mount /proc")?;
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(error) => {
                    bail!("cannot lock the host's network settings ({error}); `lslocks` shows who holds them")
                }
            }
        }
        let record = std::path::absolute(state_dir)?.join("network-table");
        let mut netlink = Netlink::route()?;
        Ok(Self {
            links: route::links(&mut netlink).context("cannot list the host's links")?,
            routes: route::routes(&mut netlink).context("cannot list the host's routes")?,
            owner: crc32c::crc32c(record.as_os_str().as_bytes()).max(1),
            netlink,
            state_dir: state_dir.to_owned(),
            record,
            _lock: lock,
        })
    }

    fn existing_home(&self) -> Option<Home> {
        Home::all().find(|home| home.owner(&self.routes) == Some(self.owner)).or_else(|| {
            let table = std::fs::read_to_string(&self.record).ok()?;
            Home::all().find(|home| home.table() == table && home.owner(&self.routes).is_none())
        })
    }

    fn free_home(&self, options: &Options) -> Result<Home> {
        let areas = AREAS.map(|area| area.to_string()).join(", ");
        let allowed: Vec<Home> = Home::all().filter(|home| is_allowed(*home, options)).collect();
        ensure!(!allowed.is_empty(), "sandbox_range must cover a /19 of one of {areas}");
        let resolvers = dns::resolvers();
        allowed.into_iter().find(|home| home.is_free(&self.routes, &resolvers)).with_context(|| {
            let areas = options.link_range.map_or(areas, |range| format!("{range}, which is the sandbox_range"));
            format!(
                "no addresses are free for sandboxes: the host's routes or other homes cover {areas}; \
                 narrow a route, or run `aenv stop` for another home"
            )
        })
    }

    fn open(mut self, endpoints: &[Endpoint], options: &Options) -> Result<Network> {
        if let Some(home) = self.existing_home() {
            let range = home.range();
            ensure!(is_allowed(home, options), "sandboxes use {range}, outside sandbox_range; run `aenv stop` first");
            return self.set_up(home, endpoints, options);
        }
        let home = self.free_home(options)?;
        self.set_up(home, endpoints, options).inspect_err(|_| {
            // Whatever stopped the set-up may stop part of this too, and that first error is the one to report.
            let _ = self.remove_rules(home);
            let _ = self.give_up(home);
        })
    }

    fn set_up(&mut self, home: Home, endpoints: &[Endpoint], options: &Options) -> Result<Network> {
        self.netlink
            .request_ignoring(libc::EEXIST, route::claim(home.range(), self.owner))
            .with_context(|| format!("cannot reserve {} for sandboxes", home.range()))?;
        self.record.parent().map_or(Ok(()), fs_err::create_dir_all)?;
        fs_err::write(&self.record, home.table())?;

        let is_public = |route: &&Route| !CLOSED.iter().any(|closed| closed.covers(route.destination));
        let public: Vec<&Route> = self.routes.iter().filter(is_public).collect();
        let is_uplink = |link: &&Link| public.iter().any(|route| route.links.contains(&link.index));
        let uplinks: Vec<&Link> = self.links.iter().filter(is_uplink).collect();
        let limits = uplinks.iter().map(|link| link.mtu).chain(public.iter().filter_map(|route| route.mtu));
        let mtu = limits.fold(ETHERNET_MTU, u32::min);
        let endpoints = Arc::new(Endpoints::new(home, endpoints, options)?);
        // An endpoint's replies may come in by a link that leads to private addresses only.
        let leads_to_endpoint = |link: &&Link| {
            let mut routes = self.routes.iter().filter(|route| route.links.contains(&link.index));
            !link.name.starts_with(NAME) && routes.any(|route| endpoints.may_be_in(route.destination))
        };
        let forwarding = uplinks.into_iter().chain(self.links.iter().filter(leads_to_endpoint));
        host_rules::install(home, &names(&self.links), &names(forwarding), &options.closed())?;
        endpoints.install().context("cannot open the allowed endpoints")?;

        let linked: BTreeSet<u32> = self.links.iter().filter_map(|link| home.index_of_link(&link.name)).collect();
        conntrack::forget_where(|source| home.index_of_address(source).is_some_and(|index| !linked.contains(&index)))
            .context("cannot clear connection tracking; load it with `modprobe nf_conntrack_netlink`")?;
        let mut problems = match firewall::all() {
            Ok(firewalls) => open_firewalls(firewalls, &home.link_prefix(), options.opens_firewalls),
            Err(error) => vec![format!("cannot read the host's firewall: {error:#}")],
        };
        let mut connections = Some(options.connection_limit).filter(|limit| *limit > 0);
        if connections.take_if(|_| !slot_rules::can_count_connections()).is_some() {
            let problem = "one sandbox can fill the host's connection tracking, as the kernel cannot count connections; \
                           run `modprobe nft_connlimit`, or set connection_limit to 0";
            problems.push(problem.to_owned());
        }
        Ok(Network {
            home,
            pool: Pool::new(&linked),
            sweeper: Arc::default(),
            forwarder: Forwarder::new(),
            endpoints,
            bounds: Bounds { rate: None, connections },
            problems_at_start: problems,
            state_dir: self.state_dir.clone(),
            options: Arc::new(options.clone()),
            mtu,
        })
    }

    fn remove(mut self) -> Result<()> {
        let Some(home) = self.existing_home() else {
            return self.delete_record();
        };
        // Links go before rules, so that no sandbox is ever connected without them.
        for link in self.links.iter().filter(|link| home.index_of_link(&link.name).is_some()) {
            self.netlink.request_ignoring(libc::ENODEV, route::set_group(link.index, self.owner))?;
        }
        self.netlink
            .request_ignoring(libc::ENODEV, route::delete_group(self.owner))
            .context("cannot delete the sandboxes' links")?;
        conntrack::forget_where(|source| home.range().contains(source)).context("cannot clear connection tracking")?;
        self.remove_rules(home)?;
        self.give_up(home)
    }

    fn remove_rules(&self, home: Home) -> Result<()> {
        let others: Vec<Home> =
            Home::all().filter(|other| *other != home && other.owner(&self.routes).is_some()).collect();
        // Rules for links that no longer exist do no harm, so this must not keep the rest from being removed.
        let prefix = home.link_prefix();
        for firewall in firewall::all().unwrap_or_else(|error| vec![Err(error)]) {
            if let Err(error) = firewall.and_then(|firewall| firewall.close(&prefix)) {
                tracing::warn!("cannot take the rules for {prefix}* out of the host's firewall: {error:#}");
            }
        }
        host_rules::remove(home, &names(&self.links), &others)
    }

    fn give_up(&mut self, home: Home) -> Result<()> {
        self.netlink
            .request_ignoring(libc::ESRCH, route::give_up_claim(home.range(), self.owner))
            .with_context(|| format!("cannot delete the route to {}", home.range()))?;
        self.delete_record()
    }

    fn delete_record(&self) -> Result<()> {
        match fs_err::remove_file(&self.record) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn is_allowed(home: Home, options: &Options) -> bool {
    options.link_range.is_none_or(|allowed| allowed.0.covers(home.range()))
}

/// Returns the problems that are left.
fn open_firewalls(firewalls: Vec<Result<Firewall>>, prefix: &str, may_change: bool) -> Vec<String> {
    let open = |firewall: Result<Firewall>| {
        let firewall = firewall?;
        if !may_change {
            return anyhow::Ok(firewall.problems(prefix));
        }
        firewall.open(prefix)?;
        Ok(firewall.problems_for_the_operator(prefix))
    };
    firewalls
        .into_iter()
        .flat_map(|firewall| open(firewall).unwrap_or_else(|error| vec![format!("{error:#}")]))
        .collect()
}

fn names<'a>(links: impl IntoIterator<Item = &'a Link>) -> Vec<&'a str> {
    links.into_iter().map(|link| link.name.as_str()).collect()
}
