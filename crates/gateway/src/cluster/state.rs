//! What a gateway remembers of its cluster. Any of it may be out of date, since the nodes check each request.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use aenv_api::team::Team;
use parking_lot::{Mutex, RwLock};
use tokio::sync::OnceCell;

use super::{locations::Locations, placement::Needs, view::View};
use crate::shared::Shared;

/// The name of a template or an image, and the team that gave it.
type Source = (Option<Team>, String);

pub struct Cluster {
    pub shared: Arc<Shared>,
    secret: String,
    view: RwLock<Arc<View>>,
    /// Whether the last look at the catalog failed.
    pub(super) is_blind: AtomicBool,
    pub(super) locations: Locations,
    /// Emptied with each new view.
    pub(super) needs: Mutex<HashMap<Source, Arc<OnceCell<Arc<Needs>>>>>,
    /// From a panic of the background loops until they are started again.
    pub(super) is_watch_down: AtomicBool,
}

impl Cluster {
    pub async fn join(shared: Arc<Shared>) -> aenv_catalog::Result<Arc<Self>> {
        let cluster = Self {
            secret: shared.catalog.secret().await?,
            shared,
            view: RwLock::default(),
            is_blind: AtomicBool::new(false),
            locations: Locations::default(),
            needs: Mutex::default(),
            is_watch_down: AtomicBool::new(false),
        };
        cluster.look().await?;
        Ok(Arc::new(cluster))
    }

    /// Whether the catalog answered when it was last asked.
    pub fn can_see(&self) -> bool {
        !self.is_blind.load(Ordering::Relaxed)
    }

    pub fn is_watching(&self) -> bool {
        !self.is_watch_down.load(Ordering::Relaxed)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    /// Reads the nodes anew.
    pub async fn look(&self) -> aenv_catalog::Result<Arc<View>> {
        let members = self.shared.catalog.members().await?;
        let mut view = self.view.write();
        *view = Arc::new(view.next(members, &self.secret));
        Ok(view.clone())
    }
}
