//! A cluster's nodes: their leases, what they report, and what they have started lately.

use std::time::Duration;

use aenv_api::node::NodeInfo;
use aenv_store::manifest::Host;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{Row, any::AnyRow};
use tokio::time::Instant;
use uuid::Uuid;

use crate::{
    Catalog, Result,
    query::{damaged, first, from_json, to_json},
};

/// What a node says of itself with each renewal. Nodes of two releases share a cluster, so fields are only ever added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub info: NodeInfo,
    pub host: Host,
    /// The SHA-256 of its TLS certificate, in hexadecimal.
    pub certificate: Option<String>,
    pub lease_seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// Its lease has expired, so no gateway sends it anything.
    Lost,
    /// Its sandboxes have been taken from it.
    Gone,
}

#[derive(Clone)]
pub struct Member {
    pub id: String,
    pub standing: Standing,
    /// Changes when its sandboxes are taken from it.
    pub epoch: i64,
    /// Counts its renewals.
    pub beats: i64,
    /// Whether an operator has asked for it to be drained.
    pub is_cordoned: bool,
    pub report: Report,
}

/// Which nodes have a snapshot's or an image's data.
#[derive(Default)]
pub struct Whereabouts {
    /// The one that has yet to store it.
    pub holder: Option<String>,
    /// Those that have started it lately.
    pub warm: Vec<String>,
}

impl Member {
    fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            standing: match row.try_get::<String, _>("state")?.as_str() {
                "live" => Standing::Live,
                "lost" => Standing::Lost,
                _ => Standing::Gone,
            },
            epoch: row.try_get("epoch")?,
            beats: row.try_get("beats")?,
            is_cordoned: row.try_get::<i64, _>("is_cordoned")? != 0,
            report: from_json(row, "report")?,
        })
    }
}

impl Catalog {
    /// Joins the cluster or stays in it. This process may then make changes for one lease period.
    pub async fn renew(&self, report: &Report) -> Result<Member> {
        let (until, now) = (Instant::now() + Duration::from_secs(report.lease_seconds.into()), Timestamp::now());
        let insert = "INSERT INTO nodes VALUES ($1, 'live', $2, 0, $2, 0, $3) ON CONFLICT (id)
            DO UPDATE SET state = 'live', beats = nodes.beats + 1, renewed_at = $2, report = $3 RETURNING *";
        let rows = self.rows(&self.0.leases, sql!(insert, &report.info.id, now, &to_json(report)?)).await?;
        let member = Member::read(rows.first().ok_or_else(|| damaged("no row for this node"))?)?;
        self.0.lease.iter().for_each(|lease| lease.send_modify(|lease| *lease = until));
        Ok(member)
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        let rows = self.rows(&self.0.leases, sql!("SELECT * FROM nodes ORDER BY id")).await?;
        let mut members = rows.iter().map(Member::read).collect::<Result<Vec<_>>>()?;
        // One that was cut off while the catalog was closed to it would serve every team as the default one.
        let is_old = |member: &Member| member.standing == Standing::Live && member.report.info.version == "0.1.0";
        if members.iter().any(is_old) && self.is_closed_to_first_release().await? {
            for member in members.iter_mut().filter(|member| is_old(member)) {
                member.standing = Standing::Lost;
            }
        }
        Ok(members)
    }

    /// Fails unless the database commits a write now. While it only answers reads, no node can renew its lease.
    pub async fn check_writable(&self) -> Result<()> {
        const WRITE: &str = "SET LOCAL lock_timeout = '2s';
            INSERT INTO facts VALUES ('writable', '') ON CONFLICT (name) DO UPDATE SET value = ''";
        if self.is_shared() { self.in_time(Box::pin(self.0.leases.script(WRITE))).await } else { Ok(()) }
    }

    /// Says whether there is such a node.
    pub async fn cordon(&self, node: &str, is_cordoned: bool) -> Result<bool> {
        self.change(|| sql!("UPDATE nodes SET is_cordoned = $2 WHERE id = $1", node, is_cordoned)).await
    }

    /// Says that a node's lease has expired, unless it has been renewed since it had `beats`.
    pub async fn declare_lost(&self, node: &str, beats: i64) -> Result<bool> {
        let update = "UPDATE nodes SET state = 'lost' WHERE id = $1 AND beats = $2 AND state = 'live'";
        self.change(|| sql!(update, node, beats)).await
    }

    /// The node that has yet to store a snapshot, and whether it is there to do so.
    pub async fn holder(&self, snapshot: Uuid) -> Result<Option<(String, bool)>> {
        let query = "SELECT node, state FROM unstored LEFT JOIN nodes ON id = node WHERE snapshot_id = $1";
        let is_live =
            |row: &AnyRow| Ok((first(row)?, row.try_get::<Option<String>, _>(1)?.is_some_and(|it| it == "live")));
        self.one(sql!(query, snapshot), is_live).await
    }

    /// Takes a snapshot's ID or an image's name.
    pub async fn whereabouts(&self, source: &str) -> Result<Whereabouts> {
        let query = "SELECT node, 'holder' FROM unstored WHERE snapshot_id = $1
            UNION ALL SELECT node, 'warm' FROM warm WHERE source = $1";
        let mut found = Whereabouts::default();
        for (node, role) in self.all(sql!(query, source), |row| Ok((first(row)?, row.try_get::<String, _>(1)?))).await?
        {
            if role == "holder" { found.holder = Some(node) } else { found.warm.push(node) }
        }
        Ok(found)
    }

    /// Notes that `node` has started a snapshot or an image.
    pub async fn note_warm(&self, node: &str, source: &str) -> Result<()> {
        let insert = "INSERT INTO warm VALUES ($1, $2, $3) ON CONFLICT (source, node) DO UPDATE SET used_at = $3";
        self.rows(&self.0.writer, sql!(insert, source, node, Timestamp::now())).await.map(drop)
    }

    /// Forgets all but the latest `count` sources that this node has started.
    pub async fn trim_warm(&self, count: u32) -> Result<()> {
        let delete = "DELETE FROM warm WHERE node = $1
            AND used_at <= (SELECT used_at FROM warm WHERE node = $1 ORDER BY used_at DESC LIMIT 1 OFFSET $2)";
        self.rows(&self.0.writer, sql!(delete, self.node(), count)).await.map(drop)
    }

    /// The value that the first process to ask has proposed under this name.
    pub async fn agree_on(&self, name: &str, proposal: &str) -> Result<String> {
        let insert = "INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET name = $1 RETURNING value";
        first(self.rows(&self.0.writer, sql!(insert, name, proposal)).await?.first().ok_or_else(|| damaged(name))?)
    }

    /// What the cluster's processes prove themselves with. Whoever can read it has the sandboxes' tokens too.
    pub async fn secret(&self) -> Result<String> {
        self.agree_on("secret", &aenv_api::id::access_token()).await
    }

    /// True for one caller in each period, of all the nodes.
    pub async fn is_my_turn(&self, chore: &str, period: Duration) -> Result<bool> {
        let turn = (Timestamp::now().as_second() / period.as_secs().max(1) as i64).to_string();
        let insert =
            "INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2 WHERE facts.value <> $2";
        self.change(|| sql!(insert, chore, &turn)).await
    }
}
