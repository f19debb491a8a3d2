//! A cluster's gateway. All that it remembers is a copy: the `view` of the nodes, and where sandboxes run (`routes`).
//!
//! A request's `goal` says which nodes could answer it, `placement` picks one, and `forward` asks until one accepts. In
//! the background it also `watch`es the leases.

mod connection;
mod forward;
mod goal;
mod overview;
mod placement;
mod routes;
mod view;
mod watch;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use parking_lot::{Mutex, RwLock};
use tokio::sync::OnceCell;

pub use self::overview::routes;
use self::{placement::Needs, routes::Routes, view::View};
use crate::{Gateway, error::Result, target::Target};

pub struct Cluster {
    gateway: Arc<Gateway>,
    secret: String,
    view: RwLock<Arc<View>>,
    /// Whether the last look at the catalog failed.
    is_blind: AtomicBool,
    routes: Routes,
    /// By the name of a template or an image. Emptied with each new view.
    needs: Mutex<HashMap<String, Arc<OnceCell<Arc<Needs>>>>>,
}

impl Cluster {
    pub async fn join(gateway: Arc<Gateway>) -> aenv_catalog::Result<Arc<Self>> {
        let (secret, (view, is_blind, routes, needs)) = (gateway.catalog.secret().await?, Default::default());
        let cluster = Self { gateway, secret, view, is_blind, routes, needs };
        cluster.look().await?;
        Ok(Arc::new(cluster))
    }

    /// Whether the catalog answered when it was last asked.
    pub fn can_see(&self) -> bool {
        !self.is_blind.load(Ordering::Relaxed)
    }

    fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    /// Reads the nodes anew.
    async fn look(&self) -> aenv_catalog::Result<Arc<View>> {
        let members = self.gateway.catalog.members().await?;
        let mut view = self.view.write();
        *view = Arc::new(view.next(members, &self.secret));
        Ok(view.clone())
    }
}

pub async fn intercept(State(cluster): State<Arc<Cluster>>, request: Request, next: Next) -> Result<Response> {
    match Target::of(&cluster.gateway, request).await? {
        (Some(target), request) => {
            cluster.forward_traffic(&target, request).await.map_err(|error| error.about(&target.id))
        }
        (None, request) => Ok(next.run(request).await),
    }
}
