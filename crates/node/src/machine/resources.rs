//! Everything on the host that goes by one machine's name.
//!
//! All of it can be found from the name alone, so releasing it is the same whether a launch failed halfway, a guest
//! ended, or an earlier server left it behind.

use std::{collections::BTreeSet, io, path::PathBuf, sync::Arc, time::Duration};

use aenv_net::Slot;
use aenv_vm::{Bounds, Process};

use crate::{
    background::Background,
    capacity::Gauge,
    error::{Error, Result},
    home::Home,
    hooks::{Announcement, Hooks},
};

const CHECK_DISKS_EVERY: Duration = Duration::from_secs(1);

/// Hands out [`Resources`], and takes them back.
pub struct Allocator {
    directories: PathBuf,
    records: PathBuf,
    block: Arc<aenv_block::Client>,
    gauge: Arc<Gauge>,
    bounds: Bounds,
    hooks: Arc<Hooks>,
    background: Background,
}

impl Allocator {
    pub fn new(
        home: &Home,
        block: Arc<aenv_block::Client>,
        gauge: Arc<Gauge>,
        bounds: Bounds,
        hooks: Arc<Hooks>,
        background: Background,
    ) -> Self {
        Self { directories: home.machines(), records: home.run_records(), block, gauge, bounds, hooks, background }
    }

    pub fn allocate(self: &Arc<Self>) -> Resources {
        self.named(aenv_api::id::short())
    }

    pub fn named(self: &Arc<Self>, name: String) -> Resources {
        Resources { name, process: None, slot: None, allocator: self.clone() }
    }

    /// Where the run of the machine `name` is recorded for the next server.
    pub fn record_path(&self, name: &str) -> PathBuf {
        self.records.join(name)
    }

    /// The names of the machines that have a directory, or that the custom extension has been told of.
    pub fn names(&self) -> Result<BTreeSet<String>> {
        let entries = fs_err::read_dir(&self.directories)?;
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<BTreeSet<_>>>()?;
        names.extend(self.hooks.announced()?);
        Ok(names)
    }

    /// The hypervisors that are alive, whichever server launched them, by their machines' names.
    pub fn hypervisors(&self) -> Result<Vec<(String, Process)>> {
        let found = Process::find_rooted_in(&self.directories)?;
        let name = |directory: PathBuf| directory.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(found.into_iter().map(|(directory, process)| (name(directory), process)).collect())
    }

    /// Ends the machines whose disks or memory have failed. The block server withholds such an error until it is told
    /// that the machine is abandoned, because a command that saw it would fail like any faulty program.
    pub async fn end_those_with_faults(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(CHECK_DISKS_EVERY).await;
            let failure = self.end_faulty().await.err();
            if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                tracing::warn!("cannot check the sandboxes' disks, and will keep trying: {error}");
            }
            was_failing = failure.is_some();
        }
    }

    async fn end_faulty(&self) -> Result<()> {
        let faulty = self.block.failed_disks().await?;
        if faulty.is_empty() {
            return Ok(());
        }
        for (name, process) in self.hypervisors()? {
            if faulty.contains(&name) {
                process.kill();
            }
        }
        for name in faulty {
            self.block.abandon(&name).await?;
        }
        Ok(())
    }

    async fn release(&self, name: String, process: Option<Arc<Process>>, slot: Option<Slot>) {
        if let Some(process) = process
            && tokio::time::timeout(Duration::from_secs(1), process.ended()).await.is_err()
        {
            // A killed process cannot end while the block server holds back a request of its own.
            let _ = self.block.abandon(&name).await;
            process.ended().await;
        }
        self.gauge.untrack(&name);
        let record = self.record_path(&name);
        let directory = self.directories.join(&name);
        // Either may never have been made. The directory may hold a whole guest's pages, which are slow to free.
        let remove = move || {
            let _ = std::fs::remove_file(record);
            let _ = std::fs::remove_dir_all(directory);
        };
        let _ = tokio::task::spawn_blocking(remove).await;
        if let Err(error) = self.block.release(&name).await {
            tracing::warn!("cannot close the files of machine {name}: {error:#}");
        }
        self.hooks.stop(&name).await;
        if let Some(slot) = slot {
            slot.release().await;
        }
        self.bounds.release(&name).await;
    }
}

/// A machine's exports, directory, record and cgroups, and its process and network slot once it has them. Dropping it
/// kills the process at once, and releases the rest in the background.
pub struct Resources {
    name: String,
    process: Option<Arc<Process>>,
    slot: Option<Slot>,
    allocator: Arc<Allocator>,
}

impl Resources {
    /// The owner of its exports, as the block server knows it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn directory(&self) -> PathBuf {
        self.allocator.directories.join(&self.name)
    }

    pub fn record_path(&self) -> PathBuf {
        self.allocator.record_path(&self.name)
    }

    pub fn bounds(&self) -> Bounds {
        self.allocator.bounds.clone()
    }

    pub fn process(&self) -> Option<&Arc<Process>> {
        self.process.as_ref()
    }

    pub fn hold_process(&mut self, process: Arc<Process>) {
        self.allocator.gauge.track(&self.name, process.id());
        self.process = Some(process);
    }

    pub fn slot(&mut self) -> Result<&mut Slot> {
        self.slot.as_mut().ok_or_else(|| Error::internal("the machine has no network slot"))
    }

    pub fn has_slot(&self) -> bool {
        self.slot.is_some()
    }

    pub fn hold_slot(&mut self, slot: Slot) -> &mut Slot {
        self.slot.insert(slot)
    }

    /// Tells the custom extension whose network the slot is about to be. See [`Hooks::start`].
    pub async fn announce(&mut self, announcement: &Announcement) -> Result<String> {
        let hooks = self.allocator.hooks.clone();
        hooks.start(announcement, &self.name.clone(), self.slot()?).await
    }

    /// Why the machine's disks or memory failed, if they did.
    pub async fn fault(&self) -> Option<Error> {
        let fault = self.allocator.block.fault(&self.name).await.ok()??;
        Some(Error::from(fault).context("its disk or memory could not be read or written"))
    }

    /// A machine with a fault is killed, so whatever error follows is only the symptom. This puts the cause first.
    pub async fn explain(&self, error: impl Into<Error>) -> Error {
        let error = error.into();
        match self.fault().await {
            Some(fault) => Error { message: format!("{fault} ({error})"), ..fault },
            None => error,
        }
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        let name = std::mem::take(&mut self.name);
        let process = self.process.take();
        let slot = self.slot.take();
        if let Some(process) = &process {
            process.kill();
        }
        let allocator = self.allocator.clone();
        self.allocator.background.spawn(async move { allocator.release(name, process, slot).await });
    }
}
