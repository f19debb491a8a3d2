//! Nodes that start nothing. They hold leases, answer gateways and write each start to the catalog as real ones do.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use aenv_api::node::NodeInfo;
use aenv_catalog::{Catalog, Reference, Report, Sandbox, Snapshot, State as SandboxState};
use aenv_gateway::Credentials;
use anyhow::{Context, Result};
use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use http::StatusCode;
use parking_lot::Mutex;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tokio::net::TcpListener;

const ADDRESS: &str = "127.0.0.1:9100";
pub const LIVE_PER_NODE: usize = 800;
const NODE_MEMORY: u64 = 128 << 30;
const SANDBOX_MEMORY: u64 = 64 << 20;
const TEMPLATES: usize = 5000;
/// How many templates a node's cache holds.
const CACHED: usize = 200;
/// The rollouts of one task, which start together.
const GROUP: u32 = 8;
const LEASE_SECONDS: u32 = 30;

#[derive(Clone)]
pub struct Fleet(Arc<Shared>);

struct Shared {
    catalog: Catalog,
    database: &'static str,
    secret: String,
    /// What all templates and sandboxes are copies of.
    snapshot: Snapshot,
    sandbox: Sandbox,
    model: Mutex<Model>,
}

/// The nodes' sandboxes and caches.
struct Model {
    /// How many sandboxes each has, and its templates, the latest first.
    nodes: Vec<(usize, VecDeque<usize>)>,
    dice: fastrand::Rng,
    starts: usize,
    hits: usize,
}

pub struct Outcome {
    pub hit_rate: f64,
    /// The sandboxes of the fullest node, over the mean.
    pub imbalance: f64,
}

impl Model {
    fn new(nodes: usize) -> Self {
        Self {
            nodes: vec![(LIVE_PER_NODE, VecDeque::new()); nodes],
            dice: fastrand::Rng::with_seed(1),
            starts: 0,
            hits: 0,
        }
    }

    /// Also ends a sandbox somewhere, so that their number stays the same. Says whether the template was cached.
    fn start(&mut self, node: usize, template: usize) -> bool {
        let mut rank = self.dice.usize(..self.nodes.len() * LIVE_PER_NODE);
        for (live, _) in &mut self.nodes {
            if rank < *live {
                *live -= 1;
                break;
            }
            rank -= *live;
        }
        let (live, cache) = &mut self.nodes[node];
        let is_hit =
            cache.iter().position(|cached| *cached == template).and_then(|index| cache.remove(index)).is_some();
        cache.truncate(CACHED - 1);
        cache.push_front(template);
        (*live, self.starts, self.hits) = (*live + 1, self.starts + 1, self.hits + usize::from(is_hit));
        is_hit
    }

    fn outcome(&self) -> Outcome {
        let most = self.nodes.iter().map(|(live, _)| *live).max().unwrap_or_default();
        Outcome { hit_rate: self.hits as f64 / self.starts as f64, imbalance: most as f64 / LIVE_PER_NODE as f64 }
    }
}

/// The templates of `starts` starts: groups of one task, of which the first few are far more popular than the rest.
pub fn workload(starts: u32) -> Vec<usize> {
    let mut dice = fastrand::Rng::with_seed(2);
    let group = |_| [(TEMPLATES as f64).powf(dice.f64()) as usize - 1; GROUP as usize];
    (0..starts / GROUP).flat_map(group).collect()
}

pub fn round_robin(nodes: usize, workload: &[usize]) -> Outcome {
    let mut model = Model::new(nodes);
    for (index, template) in workload.iter().enumerate() {
        model.start(index % nodes, *template);
    }
    model.outcome()
}

pub fn template(index: usize) -> String {
    format!("task-{index}")
}

pub fn sandbox(index: usize) -> String {
    format!("{index:020}")
}

impl Fleet {
    /// `original` is a real template, from which a sandbox has been started.
    pub async fn start(catalog: Catalog, database: &'static str, original: &str) -> Result<Self> {
        let snapshot = catalog.build(Reference::parse(original)).await?.context("the template is gone")?.snapshot;
        let mut connection = AnyConnection::connect(database).await?;
        let id: String = sqlx::query_scalar("SELECT MIN(id) FROM sandboxes").fetch_one(&mut connection).await?;
        let sandbox = catalog.sandbox(&id).await?.context("the sandbox is gone")?;
        let copies = format!(
            "CREATE TEMPORARY TABLE copies AS SELECT n, lpad(n::text, 32, '0')::uuid::text AS id FROM generate_series(0, {TEMPLATES}) n;
             INSERT INTO snapshots SELECT copies.id, manifest FROM copies, snapshots WHERE snapshots.id = '{}';
             INSERT INTO templates SELECT id, 'task-' || n, n FROM copies;
             INSERT INTO builds SELECT id, id, NULL, n FROM copies;
             INSERT INTO tags SELECT id, 'default', id FROM copies",
            snapshot.id
        );
        sqlx::raw_sql(AssertSqlSafe(copies)).execute(&mut connection).await?;
        let (secret, model) = (catalog.secret().await?, Mutex::new(Model::new(0)));
        let fleet = Self(Arc::new(Shared { catalog, database, secret, snapshot, sandbox, model }));
        let listener = TcpListener::bind(ADDRESS).await?.tap_io(|stream| drop(stream.set_nodelay(true)));
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer).with_state(fleet.clone())).into_future());
        tokio::spawn(fleet.clone().keep_leases());
        Ok(fleet)
    }

    /// Gives it this many nodes, with their live sandboxes and empty caches.
    pub async fn reset(&self, nodes: usize) -> Result<()> {
        let fill = format!(
            "DELETE FROM warm; DELETE FROM sandboxes WHERE state = 'running';
             CREATE TEMPORARY TABLE copies AS SELECT s.*, n FROM (SELECT * FROM sandboxes LIMIT 1) s, generate_series(0, {} - 1) n;
             UPDATE copies SET id = lpad(n::text, 20, '0'), state = 'running', ending = NULL, node = 'node' || n % {nodes},
                started_at = n, snapshot_id = lpad((n % {TEMPLATES})::text, 32, '0')::uuid::text;
             ALTER TABLE copies DROP n; INSERT INTO sandboxes SELECT * FROM copies; ANALYZE",
            nodes * LIVE_PER_NODE
        );
        let mut connection = AnyConnection::connect(self.0.database).await?;
        sqlx::raw_sql(AssertSqlSafe(fill)).execute(&mut connection).await?;
        for tidy in ["VACUUM", "CHECKPOINT"] {
            sqlx::raw_sql(tidy).execute(&mut connection).await?;
        }
        *self.0.model.lock() = Model::new(nodes);
        Ok(())
    }

    pub fn outcome(&self) -> Outcome {
        self.0.model.lock().outcome()
    }

    /// Renews as often as real nodes do, spread over the interval.
    async fn keep_leases(self) -> Result<()> {
        loop {
            let nodes = self.0.model.lock().nodes.len();
            let mut ticks = tokio::time::interval(Duration::from_secs(LEASE_SECONDS.into()) / 5 / nodes.max(1) as u32);
            ticks.tick().await;
            for index in 0..nodes {
                let live = self.0.model.lock().nodes.get(index).map_or(0, |(live, _)| *live);
                let info = NodeInfo {
                    id: format!("node{index}"),
                    url: Some(format!("http://{ADDRESS}/{index}")),
                    running_sandboxes: live,
                    limit_bytes: NODE_MEMORY,
                    available_bytes: NODE_MEMORY.saturating_sub(live as u64 * SANDBOX_MEMORY),
                    ..NodeInfo::default()
                };
                let host = self.0.snapshot.manifest.memory.as_ref().context("the template has no memory")?.host.clone();
                self.0.catalog.renew(&Report { info, host, certificate: None, lease_seconds: LEASE_SECONDS }).await?;
                ticks.tick().await;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn create(&self, index: usize, request: Request) -> Result<()> {
        let Shared { catalog, snapshot, sandbox, model, .. } = &*self.0;
        let body: serde_json::Value =
            serde_json::from_slice(&axum::body::to_bytes(request.into_body(), 1 << 10).await?)?;
        let name = body["templateID"].as_str().unwrap_or_default();
        let template = name.trim_start_matches("task-").parse()?;
        let (node, origin) =
            (format!("node{index}"), catalog.build(Reference::parse(name)).await?.context("no template")?.snapshot.id);
        if !model.lock().start(index, template) {
            catalog.note_warm(&node, &origin.to_string()).await?;
        }
        let state = SandboxState::Running { machine: aenv_api::id::short(), origin };
        let record = Sandbox { id: aenv_api::id::short(), state, node: Some(node), ..sandbox.clone() };
        Ok(catalog.put_sandbox(&record, Some(&Snapshot { id: origin, ..snapshot.clone() })).await.map(drop)?)
    }
}

async fn answer(State(fleet): State<Fleet>, request: Request) -> Response {
    let index = request.uri().path().split('/').nth(1).and_then(|index| index.parse().ok()).unwrap_or_default();
    let proof = [("aenv-peer", Credentials::derive(&fleet.0.secret, &format!("node{index}")).of_node)];
    let result = if request.uri().path().ends_with("/sandboxes") { fleet.create(index, request).await } else { Ok(()) };
    (proof, result.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))).into_response()
}
