//! The node's side: starting or finding the proxy, giving it orders, and hearing its questions.

use std::{
    io,
    net::SocketAddrV4,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    process::Stdio,
    time::Duration,
};

use aenv_api::egress::Proxying;
use aenv_net::Diverted;
use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, process::Command, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    authority::Authority,
    protocol::{Answer, ORDERS, Order, QUESTIONS, Question, Route, VERSION},
    trust::Roots,
    wire::{self, Directory},
};

const PATIENCE: Duration = Duration::from_secs(30);
const LOG: &str = "log";

/// One sandbox, as the proxy is given it.
pub struct Attachment {
    pub diverted: Diverted,
    pub proxying: Proxying,
    /// Needed for header rules.
    pub authority: Option<Authority>,
}

impl Route {
    /// The answer to [`Question::Route`].
    pub async fn find(attachment: &Attachment, destination: SocketAddrV4, server_name: Option<String>) -> Result<Self> {
        let router = &attachment.diverted.router;
        let socks = attachment.proxying.socks.as_ref();
        let Some(socks) = socks.filter(|_| !router.is_closed(*destination.ip())) else { return Ok(Self::Direct) };
        let servers = router.find_socks_server(&socks.host, socks.port).await?;
        let name = router.name_that_opened(*destination.ip(), server_name).await?;
        Ok(Self::Socks { server: (socks.host.clone(), socks.port), servers, name })
    }
}

/// Keeps a proxy running, even without sandboxes, until the process that has this ends.
#[derive(Clone)]
pub struct Watch(CancellationToken);

impl Watch {
    pub fn has_ended(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Returns once the proxy has ended.
    pub async fn ended(&self) {
        self.0.cancelled().await;
    }
}

pub struct Client {
    directory: Directory,
}

impl Client {
    /// This starts no proxy.
    pub fn open(directory: &Path) -> Result<Self> {
        Ok(Self { directory: Directory::open(directory)? })
    }

    pub async fn is_running(&self) -> bool {
        self.connect().await.is_ok_and(|proxy| proxy.is_some())
    }

    /// Finds the proxy, or starts `command`, which must call [`crate::run`] with its standard input.
    pub async fn start(&self, mut command: Command, roots: &Roots) -> Result<Watch> {
        // One that is ending by itself, for want of a server, fails this.
        if self.order::<u32>(&Order::Version, &[]).await.is_ok_and(|(version, _)| version == VERSION) {
            return self.watch(roots).await;
        }
        self.stop().await?;
        // Listening before the proxy starts leaves nothing to poll for.
        let orders = OwnedFd::from(self.directory.listen(ORDERS)?.into_std()?);
        let log = fs_err::File::options().create(true).append(true).open(self.directory.path(LOG))?.into_file();
        command.stdin(orders).stdout(Stdio::null()).stderr(log).current_dir("/").process_group(0);
        let mut proxy = command.spawn().context("cannot start the egress proxy")?;
        // It holds the listener, which would hide the proxy's death.
        drop(command);
        tokio::spawn(async move { proxy.wait().await });
        self.watch(roots).await
    }

    /// Joins a proxy that is running, and gives it the roots by which it verifies destinations.
    pub async fn watch(&self, roots: &Roots) -> Result<Watch> {
        let ((), mut proxy) = self.order(&Order::Watch { roots: roots.clone() }, &[]).await?;
        let watch = Watch(CancellationToken::new());
        let ended = watch.0.clone().drop_guard();
        tokio::spawn(async move {
            wire::until_closed(&mut proxy).await;
            drop(ended);
        });
        Ok(watch)
    }

    /// Returns once any proxy has ended.
    pub async fn stop(&self) -> Result<()> {
        let Some(mut proxy) = self.connect().await? else { return Ok(()) };
        let _ = wire::send(&mut proxy, &Order::Stop, &[]).await;
        timeout(PATIENCE, wire::until_closed(&mut proxy)).await.map_err(|_| silence())
    }

    /// Has the proxy serve a machine, or replaces what it has for that one.
    pub async fn attach(&self, machine: &str, attachment: &Attachment) -> Result<()> {
        let Attachment { diverted, proxying, authority } = attachment;
        let (rules, socks) = proxying.to_json();
        let order = Order::Attach { machine: machine.to_owned(), rules, socks, authority: authority.clone() };
        self.order::<()>(&order, &[diverted.listener.as_fd(), diverted.namespace.as_fd()]).await.map(drop)
    }

    pub async fn detach(&self, machine: &str) -> Result<()> {
        self.order::<()>(&Order::Detach { machine: machine.to_owned() }, &[]).await.map(drop)
    }

    /// The machines that are attached.
    pub async fn machines(&self) -> Result<Vec<String>> {
        Ok(self.order(&Order::List, &[]).await?.0)
    }

    /// Answers the proxy's questions, each about one machine, until dropped. It fails only if it cannot listen.
    pub async fn answer<F>(&self, answer: impl Fn(String, Question) -> F + Clone + Send + 'static) -> Result<()>
    where
        F: Future<Output = Answer> + Send,
    {
        let listener = self.directory.listen(QUESTIONS).context("cannot listen for the egress proxy")?;
        let mut answering = JoinSet::new();
        loop {
            let Ok((mut proxy, _)) = listener.accept().await else {
                // Out of descriptors, most likely, and trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            while answering.try_join_next().is_some() {}
            let answer = answer.clone();
            answering.spawn(async move {
                let ((machine, question), _) = wire::receive(&mut proxy).await?;
                let answer = answer(machine, question).await;
                wire::send(&mut proxy, &answer, &[]).await
            });
        }
    }

    async fn connect(&self) -> io::Result<Option<UnixStream>> {
        match self.directory.connect(ORDERS).await {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                Ok(None)
            }
            connected => connected.map(Some),
        }
    }

    async fn order<T: DeserializeOwned>(
        &self,
        order: &Order,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(T, UnixStream)> {
        let exchange = async {
            let mut proxy = self.directory.connect(ORDERS).await?;
            wire::send(&mut proxy, order, descriptors).await?;
            let (reply, _): (Result<T, String>, _) = wire::receive(&mut proxy).await?;
            anyhow::Ok((reply.map_err(|cause| anyhow!(cause))?, proxy))
        };
        timeout(PATIENCE, exchange).await.map_err(|_| silence())?.context("the egress proxy failed")
    }
}

fn silence() -> anyhow::Error {
    anyhow!("the egress proxy does not answer; kill the process `aenv egress-proxy`, and the server starts another")
}
