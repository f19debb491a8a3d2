//! What a team's builds on this node work with.

use std::sync::Arc;

use aenv_api::team::Team;

use super::uploads::Uploads;
use crate::template::{images::Images, templates::Templates, workshop::Workshop};

#[derive(Clone)]
pub struct Builder {
    pub(super) team: Team,
    pub(super) images: Arc<Images>,
    pub(super) workshop: Arc<Workshop>,
    pub(super) templates: Arc<Templates>,
    uploads: Arc<Uploads>,
}

impl Builder {
    /// Gives the default team's.
    pub fn new(images: Arc<Images>, workshop: Arc<Workshop>, templates: Arc<Templates>, uploads: Uploads) -> Self {
        Self { team: Team::default(), images, workshop, templates, uploads: Arc::new(uploads) }
    }

    pub(super) fn of(&self, team: &Team) -> Self {
        Self { team: team.clone(), ..self.clone() }
    }

    pub(super) fn uploads(&self) -> &Uploads {
        &self.uploads
    }
}
