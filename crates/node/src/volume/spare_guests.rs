//! The guests that are started for the calls on a volume which no running sandbox writes.
//!
//! Each has one volume, an empty root and no network, and ends when it has been idle for a while. It holds no lock. A
//! change is saved before it is answered, and only if the volume is still what the guest began with or last saved. So
//! the guest can be lost at any moment, and sandboxes and other nodes need not know of it.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use aenv_api::volume::ARCHIVE;
use aenv_catalog::{Author, VolumeRecord};
use aenv_store::manifest::MountedVolume;
use axum::body::Body;
use http::Response;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    content::{VolumeCall, send},
    volumes::Volumes,
};
use crate::{
    background::Background,
    error::{Error, ErrorKind, Result},
    keyed_locks::KeyedLocks,
    machine::Link,
    run::{Run, Runner, Then},
    template::Origins,
};

/// A guest ends once it has had no call for between this time and twice that.
const IDLE: Duration = Duration::from_secs(10);
const MOUNT_ID: &str = "volume";
const MOUNT_PATH: &str = "/volume";

pub struct SpareGuests {
    volumes: Arc<Volumes>,
    origins: Arc<Origins>,
    runner: Arc<Runner>,
    background: Background,
    /// By the volume's ID. A task of its own keeps each alive.
    guests: parking_lot::Mutex<HashMap<String, Weak<SpareGuest>>>,
    starting: KeyedLocks,
}

struct SpareGuest {
    link: Link,
    /// Locked for a whole save.
    state: Mutex<State>,
    was_called: AtomicBool,
    /// Once it is cancelled, the guest takes no further calls.
    dismissed: CancellationToken,
}

struct State {
    run: Run,
    /// The volume's snapshot that the guest began with, or last saved.
    base: Uuid,
}

impl SpareGuests {
    pub fn new(volumes: Arc<Volumes>, origins: Arc<Origins>, runner: Arc<Runner>, background: Background) -> Self {
        Self { volumes, origins, runner, background, guests: Default::default(), starting: KeyedLocks::default() }
    }

    pub async fn call(&self, volume: &VolumeRecord, call: VolumeCall) -> Result<Response<Body>> {
        let guest = self.guest_for(&volume.id).await?;
        let is_change = call.is_change();
        if is_change {
            guest.state.lock().await.run.start_volume_merges();
        }
        let is_archive = call.resource == ARCHIVE;
        let response = send(&guest.link, MOUNT_ID, call, guest.clone()).await;
        guest.was_called.store(true, Relaxed);
        if !is_change {
            return response;
        }
        match &response {
            Ok(_) => self.save(volume, &guest).await.inspect_err(|_| guest.dismissed.cancel())?,
            // A change that broke off may be half done, and later calls must not see what the volume lacks.
            Err(error) if is_archive || matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Internal) => {
                guest.dismissed.cancel()
            }
            Err(_) => {}
        }
        response
    }

    /// Ends a volume's guest as soon as its calls have ended.
    pub fn dismiss(&self, volume_id: &str) {
        let guest = self.guests.lock().remove(volume_id);
        if let Some(guest) = guest.as_ref().and_then(Weak::upgrade) {
            guest.dismissed.cancel();
        }
    }

    async fn save(&self, volume: &VolumeRecord, guest: &SpareGuest) -> Result<()> {
        let mut state = guest.state.lock().await;
        if guest.dismissed.is_cancelled() {
            return Err(Error::unavailable("the change was not saved, since another has just failed; try again"));
        }
        let sealed = state.run.seal_volumes(Then::Continue).await?;
        if let Some(cause) = sealed.unflushed {
            return Err(Error::unavailable(format!("the change was not saved ({cause}); try again")));
        }
        for mounted in &sealed.volumes {
            let author = Author::Outsider { base: state.base };
            state.base = self.volumes.save(&volume.id, &volume.name, &mounted.disk, author).await?;
        }
        Ok(())
    }

    /// A guest that has the volume's present contents.
    async fn guest_for(&self, volume_id: &str) -> Result<Arc<SpareGuest>> {
        let _turn = self.starting.take(volume_id.to_owned()).await;
        let known = self.guests.lock().get(volume_id).and_then(Weak::upgrade);
        if let Some(guest) = known.filter(|guest| !guest.dismissed.is_cancelled()) {
            let state = guest.state.lock().await;
            let is_current = state.base == self.volumes.find(volume_id).await?.snapshot.id;
            if is_current && !state.run.machine().has_exited() {
                return Ok(guest.clone());
            }
            guest.dismissed.cancel();
        }
        let guest = Arc::new(Box::pin(self.start(volume_id)).await?);
        let mut guests = self.guests.lock();
        guests.retain(|_, guest| guest.strong_count() > 0);
        guests.insert(volume_id.to_owned(), Arc::downgrade(&guest));
        self.background.spawn_until_closing(keep_while_called(guest.clone()));
        Ok(guest)
    }

    async fn start(&self, volume_id: &str) -> Result<SpareGuest> {
        let (volume, contents) = self.volumes.open(volume_id).await?;
        let mounted = MountedVolume {
            mount_id: MOUNT_ID.to_owned(),
            name: volume.record.name,
            disk: contents.manifest.disk.clone(),
            paths: vec![MOUNT_PATH.to_owned()],
            read_only: false,
        };
        let root = Arc::new(self.origins.empty_volume().await?);
        let run = self.runner.start_for_volume(&volume.record.team, root, mounted).await?;
        Ok(SpareGuest {
            link: run.link().clone(),
            state: Mutex::new(State { run, base: contents.id }),
            was_called: AtomicBool::new(true),
            dismissed: CancellationToken::new(),
        })
    }
}

async fn keep_while_called(guest: Arc<SpareGuest>) {
    while guest.was_called.swap(false, Relaxed) || Arc::strong_count(&guest) > 1 {
        if tokio::time::timeout(IDLE, guest.dismissed.cancelled()).await.is_ok() {
            return;
        }
    }
}
