//! The proxy's process, which carries out the node's orders.

use std::{collections::HashMap, io, os::fd::OwnedFd, path::Path, sync::Arc, time::Duration};

use aenv_net::Namespace;
use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    sync::watch,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    connection,
    protocol::{Order, VERSION},
    questions::Node,
    sandbox::{Sandbox, Settings},
    trust::Verifier,
    wire::{self, Directory},
};

/// How long a new proxy waits for the server that started it.
const FIRST_ORDER_WITHIN: Duration = Duration::from_secs(60);
/// How long an earlier server's listener is still served, for the handshakes that were under way.
const OLD_LISTENER_LIFE: Duration = Duration::from_secs(60);

/// Serves until it is told to stop, or has neither a server nor a sandbox. `orders` is the listening socket.
pub async fn run(directory: &Path, orders: OwnedFd) -> Result<()> {
    let orders = std::os::unix::net::UnixListener::from(orders);
    orders.set_nonblocking(true)?;
    let orders = UnixListener::from_std(orders)?;
    let proxy = Arc::new(Proxy {
        directory: Arc::new(Directory::open(directory)?),
        roots: watch::Sender::default(),
        state: Mutex::default(),
        stop: CancellationToken::new(),
    });
    let unclaimed = proxy.clone();
    tokio::spawn(proxy.stop.clone().run_until_cancelled_owned(async move {
        tokio::time::sleep(FIRST_ORDER_WITHIN).await;
        unclaimed.stop_if_idle();
    }));
    while let Some(accepted) = proxy.stop.run_until_cancelled(orders.accept()).await {
        match accepted {
            Ok((node, _)) => drop(tokio::spawn(proxy.clone().obey(node))),
            // Out of descriptors, most likely, and trying again at once would spin.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
    proxy.state.lock().sandboxes.clear();
    Ok(())
}

struct Proxy {
    directory: Arc<Directory>,
    roots: watch::Sender<Verifier>,
    state: Mutex<State>,
    stop: CancellationToken,
}

#[derive(Default)]
struct State {
    sandboxes: HashMap<String, Attached>,
    watchers: usize,
}

struct Attached {
    sandbox: Arc<Sandbox>,
    /// The port of its latest listener, and what ends the serving of that.
    listening: Option<(u16, CancellationToken)>,
    detached: DropGuard,
}

impl Proxy {
    async fn obey(self: Arc<Self>, mut node: UnixStream) -> io::Result<()> {
        let (order, descriptors) = wire::receive(&mut node).await?;
        match order {
            Order::Version => reply(&mut node, Ok(VERSION)).await,
            Order::Stop => {
                // The node learns from this connection that the process has ended, so only that may close it.
                std::mem::forget(node.into_std());
                self.stop.cancel();
                Ok(())
            }
            Order::Watch { roots } => {
                self.roots.send_replace(roots.verifier());
                self.state.lock().watchers += 1;
                if reply(&mut node, Ok(())).await.is_ok() {
                    self.stop.run_until_cancelled(wire::until_closed(&mut node)).await;
                }
                self.state.lock().watchers -= 1;
                self.stop_if_idle();
                Ok(())
            }
            Order::Attach { machine, rules, socks, authority } => {
                let settings = Settings::new(&rules, &socks, authority.as_ref());
                reply(&mut node, settings.and_then(|settings| self.attach(machine, settings, descriptors))).await
            }
            Order::Detach { machine } => {
                self.state.lock().sandboxes.remove(&machine);
                reply(&mut node, Ok(())).await
            }
            Order::List => {
                let machines = Vec::from_iter(self.state.lock().sandboxes.keys().cloned());
                reply(&mut node, Ok(machines)).await
            }
        }
    }

    fn stop_if_idle(&self) {
        let state = self.state.lock();
        if state.watchers == 0 && state.sandboxes.is_empty() {
            self.stop.cancel();
        }
    }

    fn attach(&self, machine: String, settings: Settings, descriptors: Vec<OwnedFd>) -> Result<()> {
        let lost = |_| anyhow!("it has run out of file descriptors; raise the server's limit");
        let [listener, namespace] = descriptors.try_into().map_err(lost)?;
        let listener = std::net::TcpListener::from(listener);
        let port = listener.local_addr()?.port();
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;

        let settings = Arc::new(settings);
        let mut state = self.state.lock();
        let attached = state.sandboxes.entry(machine.clone()).or_insert_with(|| {
            let node = Node::new(self.directory.clone(), machine);
            let sandbox = Sandbox::new(Namespace::adopt(namespace), node, settings.clone(), self.roots.subscribe());
            Attached { sandbox: Arc::new(sandbox), listening: None, detached: CancellationToken::new().drop_guard() }
        });
        attached.sandbox.settings.send_replace(settings);
        if attached.listening.as_ref().is_some_and(|(known, _)| *known == port) {
            return Ok(());
        }
        let detached = attached.detached.token();
        let replaced = detached.child_token();
        let accept = connection::accept(listener, attached.sandbox.clone(), detached.clone());
        tokio::spawn(replaced.clone().run_until_cancelled_owned(accept));
        if let Some((_, old)) = attached.listening.replace((port, replaced)) {
            tokio::spawn(async move {
                tokio::time::sleep(OLD_LISTENER_LIFE).await;
                old.cancel();
            });
        }
        Ok(())
    }
}

async fn reply(node: &mut UnixStream, outcome: Result<impl serde::Serialize>) -> io::Result<()> {
    wire::send(node, &outcome.map_err(|error| format!("{error:#}")), &[]).await
}
