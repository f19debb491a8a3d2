//! The node's hold on the egress proxy's process, which it starts for the first sandbox that needs one.
//!
//! The node has every sandbox's listener too. So if the proxy dies, new connections wait until the next one serves them.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use aenv_api::{egress::Proxying, network::NetworkUpdate};
use aenv_catalog::{Catalog, Sandbox as Record};
use aenv_egress::{Answer, Attachment, Authority, Client, Question, Roots, Watch};
use aenv_net::Network;
use parking_lot::Mutex;
use tokio::{
    process::Command,
    sync::{Notify, OnceCell},
};
use tokio_util::sync::CancellationToken;

use super::{
    answers::Served,
    stored::{self, Admitted},
    trust::Trust,
};
use crate::{
    config::Config,
    error::{Error, Result},
    home::Home,
    run::Run,
    vault::Keyring,
};

const TIDY_EVERY: Duration = Duration::from_secs(10);
/// Keeps a proxy that dies at once from being started in a tight loop.
const RESTART_AFTER: Duration = Duration::from_millis(200);

pub struct EgressProxy {
    client: Client,
    directory: PathBuf,
    /// Has a directory for each machine that exists.
    machines: PathBuf,
    program: PathBuf,
    /// A node that only pauses what runs may lack the key, and leaves the proxy as it is.
    is_stopping: bool,
    catalog: Catalog,
    keyring: Arc<Keyring>,
    network: Network,
    authority: OnceCell<Authority>,
    roots: OnceCell<Arc<Roots>>,
    /// By the name of the machine.
    served: Mutex<HashMap<String, Arc<Served>>>,
    /// Locked while a proxy is started and given all of `served`.
    watch: tokio::sync::Mutex<Option<Watch>>,
    has_started: Notify,
}

impl EgressProxy {
    pub fn open(
        home: &Home,
        config: &Config,
        catalog: Catalog,
        keyring: Arc<Keyring>,
        network: Network,
    ) -> Result<Self> {
        let directory = home.run().join("egress");
        Ok(Self {
            client: Client::open(&directory)?,
            directory,
            machines: home.machines(),
            program: config.program.clone(),
            is_stopping: config.stopping,
            catalog,
            keyring,
            network,
            authority: OnceCell::new(),
            roots: OnceCell::new(),
            served: Mutex::default(),
            watch: tokio::sync::Mutex::default(),
            has_started: Notify::new(),
        })
    }

    /// Refuses what could not be honoured.
    pub async fn admit(&self, update: NetworkUpdate) -> Result<Admitted> {
        let admitted = Admitted::check(update, &self.network, &self.keyring).await?;
        self.authority_for(admitted.echo()).await?;
        Ok(admitted)
    }

    /// What the sandbox's guest must trust, if it has header rules.
    pub async fn trust_for(&self, record: &Record) -> Result<Option<Trust>> {
        let echo = Proxying::of(&record.options.network.egress).map_err(|error| Error::invalid(error.to_string()))?;
        if self.is_stopping {
            return Ok(None);
        }
        let Some(authority) = self.authority_for(&echo).await? else { return Ok(None) };
        Ok(Some(Trust::new(authority.certificate(), self.roots().await?, record)))
    }

    /// Like [`Self::attach`], for a run that has yet to be greeted. What this returns is to be installed after that.
    pub async fn take_on(self: &Arc<Self>, run: &mut Run, record: &Record) -> Result<Option<Trust>> {
        self.attach(run, record).await?;
        Ok(self.trust_for(record).await?.inspect(|trust| trust.set_variables(run)))
    }

    /// Has the proxy serve a run as `record` says, until that run ends. The record's policy must be in force.
    pub async fn attach(self: &Arc<Self>, run: &mut Run, record: &Record) -> Result<()> {
        let Some(diverted) = run.slot()?.diverted().filter(|_| !self.is_stopping) else { return Ok(()) };
        let proxying = stored::proxying(record, &self.keyring).await?;
        let authority = self.authority_for(&proxying).await?.cloned();
        let attachment = Attachment { diverted, proxying, authority };
        let served = Arc::new(Served::new(record.id.clone(), self.catalog.of(&record.team()), attachment));
        let machine = run.machine().resources().name().to_owned();
        if self.served.lock().insert(machine.clone(), served.clone()).is_none() {
            tokio::spawn(self.clone().detach_at(run.link().cut(), machine.clone()));
        }
        let give = async || {
            self.start().await?;
            self.client.attach(&machine, &served.attachment).await.map_err(unavailable)
        };
        if give().await.is_ok() {
            return Ok(());
        }
        // The proxy may have just died.
        tokio::time::sleep(RESTART_AFTER).await;
        give().await
    }

    async fn detach_at(self: Arc<Self>, end: CancellationToken, machine: String) {
        end.cancelled().await;
        self.served.lock().remove(&machine);
        // If this fails, the proxy has died or the next tidying sees to it.
        let _ = self.client.detach(&machine).await;
    }

    /// Ends the proxy. No guest may be left.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.client.stop().await
    }

    /// The loop that answers the proxy's questions.
    pub async fn keep_answering(self: Arc<Self>) {
        loop {
            let proxy = self.clone();
            let answered = self.client.answer(move |machine, question| proxy.clone().answer(machine, question)).await;
            if let Err(error) = answered {
                tracing::error!("{error:#}");
            }
            tokio::time::sleep(TIDY_EVERY).await;
        }
    }

    async fn answer(self: Arc<Self>, machine: String, question: Question) -> Answer {
        let served = self.served.lock().get(&machine).cloned();
        match served {
            Some(served) => served.answer(question, &self.keyring).await,
            None => Answer::Later("it has not taken the sandbox over".to_owned()),
        }
    }

    /// The loop that replaces a proxy which has died, and has it forget the machines that ended while no server ran.
    pub async fn keep_running(self: Arc<Self>) {
        let mut is_inherited = self.client.is_running().await;
        loop {
            if !std::mem::take(&mut is_inherited) && self.served.lock().is_empty() && !self.is_watched().await {
                self.has_started.notified().await;
                continue;
            }
            let watch = match self.start().await {
                Ok(watch) => watch,
                Err(error) => {
                    tracing::error!("{error}");
                    tokio::time::sleep(TIDY_EVERY).await;
                    continue;
                }
            };
            while tokio::time::timeout(TIDY_EVERY, watch.ended()).await.is_err() {
                // A failure means that the proxy is ending, or will be tidied next time.
                let _ = self.tidy().await;
            }
            tracing::error!("the egress proxy ended, which cut its connections; see `run/egress/log` in the home");
            for served in self.served.lock().values() {
                served.attachment.diverted.router.note_failure(None, "it ended, which cut the connections that it had");
            }
            tokio::time::sleep(RESTART_AFTER).await;
        }
    }

    async fn is_watched(&self) -> bool {
        self.watch.lock().await.as_ref().is_some_and(|watch| !watch.has_ended())
    }

    async fn tidy(&self) -> anyhow::Result<()> {
        for machine in self.client.machines().await? {
            if !self.machines.join(&machine).try_exists()? {
                self.client.detach(&machine).await?;
            }
        }
        Ok(())
    }

    /// Makes sure that a proxy runs, and has been given every sandbox.
    async fn start(&self) -> Result<Watch> {
        let mut watch = self.watch.lock().await;
        if let Some(watch) = watch.as_ref().filter(|watch| !watch.has_ended()) {
            return Ok(watch.clone());
        }
        let mut command = Command::new(&self.program);
        command.arg0("aenv").arg("egress-proxy").arg(&self.directory).env_clear();
        let started = self.client.start(command, &*self.roots().await?).await.map_err(unavailable)?;
        let all = self.served.lock().clone();
        for (machine, served) in all {
            self.client.attach(&machine, &served.attachment).await.map_err(unavailable)?;
        }
        self.has_started.notify_one();
        Ok(watch.insert(started).clone())
    }

    async fn authority_for(&self, proxying: &Proxying) -> Result<Option<&Authority>> {
        if proxying.rules.domains().next().is_none() {
            return Ok(None);
        }
        self.authority.get_or_try_init(|| stored::authority(&self.catalog, &self.keyring)).await.map(Some)
    }

    async fn roots(&self) -> Result<Arc<Roots>> {
        let read = || tokio::task::spawn_blocking(|| Arc::new(Roots::of_host()));
        Ok(self.roots.get_or_try_init(read).await?.clone())
    }
}

fn unavailable(error: anyhow::Error) -> Error {
    Error::unavailable(format!("{error:#}"))
}
