//! What a request is for, and from that, the next node to ask.

use std::sync::Arc;

use aenv_catalog::{Reference, Sandbox as Record, State, Whereabouts};
use aenv_node::Room;
use http::Method;
use serde_json::Value;

use super::{
    Cluster,
    connection::Connection,
    placement::{Needs, place},
};
use crate::{
    error::{Error, Result},
    extract::{decode, sandbox_id},
    peer::{Errand, Known},
    proxy::for_traffic,
};

/// After this many nodes had no room at once, a start waits in the queue of one.
const MOST_HASTY: usize = 3;

pub enum Goal {
    /// Any node will do.
    Any,
    /// New work, from a template or an image if that is known.
    Start(Option<String>),
    Sandbox(String, Purpose),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To this port.
    Traffic(u16),
    /// Starts it, if it does not run.
    Start,
    Delete,
    Other,
}

/// What the earlier attempts at one request have shown.
#[derive(Default)]
pub struct Attempts {
    /// The nodes that had no room at once.
    pub full: Vec<String>,
    /// Those that cannot take the request at all.
    pub unfit: Vec<String>,
}

pub struct Choice {
    /// Known unless the route was remembered.
    pub node: Option<String>,
    pub connection: Arc<Connection>,
    pub errand: Errand,
    /// Whether no other node could answer.
    pub is_owner: bool,
}

impl Goal {
    /// A [`Self::Start`] still lacks its source.
    pub fn of(method: &Method, path: &str) -> Self {
        let segments: Vec<_> = path.strip_prefix("/v2").unwrap_or(path).split('/').skip(1).collect();
        let sandbox = |id, purpose| Self::Sandbox(sandbox_id(&decode(id)).to_owned(), purpose);
        match (method.as_str(), &segments[..]) {
            (
                "POST",
                ["sandboxes" | "sandboxes-cold"] | ["templates", "pull" | "import"] | ["templates", _, "builds", _],
            ) => Self::Start(None),
            ("POST", ["sandboxes", id, "connect" | "resume" | "rollback" | "restore"]) => sandbox(id, Purpose::Start),
            ("DELETE", ["sandboxes", id]) => sandbox(id, Purpose::Delete),
            (_, ["sandboxes", id, _, ..]) => sandbox(id, Purpose::Other),
            _ => Self::Any,
        }
    }
}

impl Cluster {
    /// The template or image that a request's body names. The node says what is wrong with one that names none.
    pub(super) fn source_in(&self, path: &str, body: &[u8]) -> Option<String> {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let source = match path.ends_with("/sandboxes") {
            true => (self.gateway.image_metadata_key.as_ref().and_then(|key| body["metadata"][key].as_str()))
                .or(body["templateID"].as_str())
                .or(Some("base")),
            false => body["image"].as_str(),
        };
        source.filter(|source| source.len() <= 512).map(str::to_owned)
    }

    /// None means that there is no node to ask for the moment.
    pub(super) async fn choose(&self, goal: &Goal, attempts: &Attempts) -> Result<Option<Choice>> {
        match goal {
            Goal::Any => Ok(self.any(attempts)),
            Goal::Start(None) => Ok(self.place(&Needs::default(), attempts)),
            Goal::Start(Some(source)) => {
                let cell = self.needs.lock().entry(source.clone()).or_default().clone();
                let needs = cell.get_or_try_init(|| self.needs_of(source)).await?;
                let (is_first, choice) = (needs.is_cold(), self.place(needs, attempts));
                // An image may take minutes to convert, and the requests that follow should wait for the same node.
                if let Some(node) =
                    choice.as_ref().and_then(|choice| choice.node.as_ref()).filter(|_| is_first && source.contains('/'))
                {
                    self.gateway.catalog.note_warm(node, source).await?;
                }
                Ok(choice)
            }
            Goal::Sandbox(id, purpose) => {
                let (choice, known) = self.find(id, *purpose, attempts).await?;
                let port = if let Purpose::Traffic(port) = purpose { Some(*port) } else { None };
                Ok(choice
                    .map(|choice| Choice { errand: Errand { sandbox: Some(known), port, ..choice.errand }, ..choice }))
            }
        }
    }

    async fn find(&self, id: &str, purpose: Purpose, attempts: &Attempts) -> Result<(Option<Choice>, Known)> {
        let known = |generation, as_running| Known { id: id.to_owned(), generation, as_running };
        let remembered = || {
            let (connection, generation) = self.routes.get(id)?;
            Some((
                Some(Choice { node: None, connection, errand: Errand::default(), is_owner: true }),
                known(generation, true),
            ))
        };
        if remembered().is_none() && !self.can_see() {
            self.call_roll().await;
        }
        if let Some(remembered) = remembered() {
            return Ok(remembered);
        }
        let missing =
            |error| if matches!(purpose, Purpose::Traffic(_)) { for_traffic(error) } else { Error::from(error) };
        let record = match self.gateway.catalog.sandbox(id).await {
            Ok(record) => record.ok_or_else(|| missing(aenv_node::Error::no_sandbox(id, None)))?,
            Err(error) => {
                self.call_roll().await;
                return remembered().ok_or_else(|| error.into());
            }
        };
        let starts = match (&record.state, purpose) {
            (State::Ended { .. }, Purpose::Traffic(_)) => return Err(missing(aenv_node::Error::ended(&record))),
            (State::Running { .. } | State::Ended { last: None, .. }, _) | (_, Purpose::Delete) => false,
            (_, Purpose::Start) => true,
            (_, Purpose::Traffic(_)) => record.is_moving || record.auto_resume,
            (_, Purpose::Other) => record.is_moving,
        };
        let choice = match &record.node {
            Some(node) => self.owner(node, &record, starts.then_some(Room::Now)).await?,
            None if starts => {
                let snapshot = record.state.snapshot().unwrap_or_default();
                let manifest = self.gateway.catalog.snapshot(snapshot).await?.map(|snapshot| snapshot.manifest);
                let holder = self.gateway.catalog.holder(snapshot).await?.map(|(node, _)| node);
                // Its template is most of it. One that is moving was sent away by its holder.
                let warm = self.needs_of(&record.template_id).await.map(|needs| needs.warm()).unwrap_or_default();
                let (holder, away) = if record.is_moving { (None, holder) } else { (holder, None) };
                let attempts = Attempts {
                    full: attempts.full.iter().cloned().chain(away).collect(),
                    unfit: attempts.unfit.clone(),
                };
                self.place(&Needs::new(manifest, Whereabouts { holder, warm }), &attempts)
            }
            None => self.any(attempts),
        };
        Ok((choice, known(record.generation, false)))
    }

    async fn owner(&self, node: &str, record: &Record, room: Option<Room>) -> Result<Option<Choice>> {
        // It may have joined since the last look.
        let view = Some(self.view()).filter(|view| view.live.contains_key(node));
        let view = match view {
            Some(view) => view,
            None => self.look().await?,
        };
        Ok(view.live.get(node).map(|peer| {
            if matches!(record.state, State::Running { .. }) {
                self.routes.put(&record.id, peer, record.generation);
            }
            let errand = Errand { room, ..Errand::default() };
            Choice { node: Some(node.to_owned()), connection: peer.connection.clone(), errand, is_owner: true }
        }))
    }

    async fn needs_of(&self, source: &str) -> Result<Arc<Needs>> {
        let catalog = &self.gateway.catalog;
        let snapshot = catalog.build(Reference::parse(source)).await?.map(|build| build.snapshot);
        let source = snapshot.as_ref().map_or(source.to_owned(), |snapshot| snapshot.id.to_string());
        Ok(Arc::new(Needs::new(snapshot.map(|snapshot| snapshot.manifest), catalog.whereabouts(&source).await?)))
    }

    fn place(&self, needs: &Needs, attempts: &Attempts) -> Option<Choice> {
        let view = self.view();
        let hasty = (attempts.full.len() < MOST_HASTY)
            .then(|| place(&view, needs, &[&attempts.full[..], &attempts.unfit].concat()));
        let (peer, room) = match hasty.flatten() {
            Some(peer) => (peer, Room::Now),
            None => (place(&view, needs, &attempts.unfit)?, Room::Soon),
        };
        let errand = Errand { room: Some(room), ..Errand::default() };
        Some(Choice { node: Some(peer.id().to_owned()), connection: peer.connection.clone(), errand, is_owner: false })
    }

    fn any(&self, attempts: &Attempts) -> Option<Choice> {
        let view = self.view();
        let fit = view.live.values().filter(|peer| !attempts.unfit.contains(&peer.member.id));
        let peer = fit.max_by_key(|peer| (peer.is_ready(), fastrand::u32(..)))?;
        Some(Choice {
            node: Some(peer.id().to_owned()),
            connection: peer.connection.clone(),
            errand: Errand::default(),
            is_owner: false,
        })
    }
}
