//! The next node to ask, given a request's goal and what the earlier attempts have shown.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use aenv_catalog::{Catalog, Sandbox as Record, State, Whereabouts};
use aenv_node::Room;

use super::{
    class::{Goal, Purpose},
    connection::Connection,
    placement::{Attempts, Needs, place},
    retry::Basis,
    state::Cluster,
};
use crate::{
    auth::{Caller, KnownSandbox, PeerHeader},
    error::{Error, Result},
    traffic::for_traffic,
};

/// After this many nodes had no room at once, a start waits in the queue of one.
const MOST_HASTY: usize = 3;

pub struct Choice {
    /// Known unless the location was remembered.
    pub node: Option<String>,
    pub connection: Arc<Connection>,
    pub header: PeerHeader,
    pub basis: Basis,
}

impl Cluster {
    /// None means that there is no node to ask for the moment.
    pub(super) async fn choose(&self, goal: &Goal, attempts: &Attempts) -> Result<Option<Choice>> {
        match goal {
            Goal::Any => Ok(self.any(attempts)),
            Goal::Alike(key) => {
                let hasher = BuildHasherDefault::<DefaultHasher>::default();
                Ok(self.highest(attempts, |node| hasher.hash_one((key, node))))
            }
            Goal::Start(None) => Ok(self.place(&Needs::default(), attempts)),
            Goal::Start(Some(source)) => {
                let cell = self.needs.lock().entry((attempts.team.clone(), source.clone())).or_default().clone();
                let needs = cell.get_or_try_init(|| self.needs_of(source, attempts)).await?;
                let is_first = needs.is_cold();
                let choice = self.place(needs, attempts);
                // An image may take minutes to convert, and the requests that follow should wait for the same node.
                if let Some(node) =
                    choice.as_ref().and_then(|choice| choice.node.as_ref()).filter(|_| is_first && source.contains('/'))
                {
                    self.shared.catalog.note_warm(node, source).await?;
                }
                Ok(choice)
            }
            Goal::Sandbox(id, purpose) => {
                let (choice, known) = self.find(id, *purpose, attempts).await?;
                let port = if let Purpose::Traffic(port) = purpose { Some(*port) } else { None };
                Ok(choice.map(|choice| Choice {
                    header: PeerHeader { sandbox: Some(known), port, ..choice.header },
                    ..choice
                }))
            }
        }
    }

    /// Two nodes that changed one volume at the same time would overtake each other's saves. A caller without a team
    /// has only a token, and names the volume by its ID.
    pub(super) async fn goal_for_volume(&self, name: &str, caller: &Caller) -> Result<Goal> {
        let catalog = &self.shared.catalog;
        let volume = match caller.team() {
            Some(team) => catalog.of(team).volume(name).await?,
            None => catalog.volume_with_id(name).await?,
        };
        let Some(volume) = volume else { return Ok(Goal::Any) };
        Ok(match catalog.volume_writer(&volume.record.id).await? {
            Some(writer) if !writer.is_paused => Goal::Sandbox(writer.sandbox_id, Purpose::Other),
            _ => Goal::Alike(volume.record.id),
        })
    }

    async fn find(&self, id: &str, purpose: Purpose, attempts: &Attempts) -> Result<(Option<Choice>, KnownSandbox)> {
        let known = |generation, as_running| KnownSandbox { id: id.to_owned(), generation, as_running };
        let remembered = || {
            let (connection, generation) = self.locations.get(id)?;
            Some((
                Some(Choice { node: None, connection, header: PeerHeader::default(), basis: Basis::Remembered }),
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
        let record = match self.catalog_for(attempts).sandbox(id).await {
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
                let manifest = self.shared.catalog.snapshot(snapshot).await?.map(|snapshot| snapshot.manifest);
                let holder = self.shared.catalog.holder(snapshot).await?.map(|(node, _)| node);
                // Most of a sandbox's layers are its template's, so a node that caches the template has little to fetch.
                let warm =
                    self.needs_of(&record.template_id, attempts).await.map(|needs| needs.warm()).unwrap_or_default();
                // A sandbox that is moving was sent away by the node that holds its data, so others are asked first.
                let (holder, away) = if record.is_moving { (None, holder) } else { (holder, None) };
                let mut attempts = attempts.clone();
                attempts.full.extend(away);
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
                self.locations.put(&record.id, peer, record.generation);
            }
            let header = PeerHeader { room, ..PeerHeader::default() };
            Choice { node: Some(node.to_owned()), connection: peer.connection.clone(), header, basis: Basis::Owner }
        }))
    }

    fn catalog_for(&self, attempts: &Attempts) -> Catalog {
        attempts.team.as_ref().map_or_else(|| self.shared.catalog.clone(), |team| self.shared.catalog.of(team))
    }

    async fn needs_of(&self, source: &str, attempts: &Attempts) -> Result<Arc<Needs>> {
        let catalog = self.catalog_for(attempts);
        let snapshot = catalog.build_named(source).await?.map(|build| build.snapshot);
        let source = snapshot.as_ref().map_or(source.to_owned(), |snapshot| snapshot.id.to_string());
        Ok(Arc::new(Needs::new(snapshot.map(|snapshot| snapshot.manifest), catalog.whereabouts(&source).await?)))
    }

    fn place(&self, needs: &Needs, attempts: &Attempts) -> Option<Choice> {
        let view = self.view();
        let hasty = (attempts.full.len() < MOST_HASTY).then(|| place(&view, needs, attempts, Room::Now));
        let (peer, room) = match hasty.flatten() {
            Some(peer) => (peer, Room::Now),
            None => (place(&view, needs, attempts, Room::Soon)?, Room::Soon),
        };
        let header = PeerHeader { room: Some(room), ..PeerHeader::default() };
        Some(Choice {
            node: Some(peer.id().to_owned()),
            connection: peer.connection.clone(),
            header,
            basis: Basis::Preferred,
        })
    }

    fn any(&self, attempts: &Attempts) -> Option<Choice> {
        self.highest(attempts, |_| fastrand::u64(..))
    }

    /// The node whose ID has the highest `rank`, and a ready one if there is any.
    fn highest(&self, attempts: &Attempts, rank: impl Fn(&str) -> u64) -> Option<Choice> {
        let view = self.view();
        let fit = view.live.values().filter(|peer| attempts.allow(peer));
        let peer = fit.max_by_key(|peer| (peer.is_ready(), rank(peer.id())))?;
        Some(Choice {
            node: Some(peer.id().to_owned()),
            connection: peer.connection.clone(),
            header: PeerHeader::default(),
            basis: Basis::Preferred,
        })
    }
}
