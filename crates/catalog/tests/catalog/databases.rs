//! An empty catalog of either kind. PostgreSQL is a real server, which the test starts for itself.

use std::{
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use aenv_api::node::NodeInfo;
use aenv_catalog::{Catalog, Database, Report};
use sqlx::{AnyConnection, Connection};
use tempfile::TempDir;

pub struct Empty {
    server: Option<Child>,
    directory: TempDir,
}

pub fn report(node: &str) -> Report {
    let info = NodeInfo { id: node.to_owned(), ..NodeInfo::default() };
    Report { info, host: Default::default(), certificate: None, lease_seconds: 3600 }
}

impl Empty {
    pub async fn sqlite() -> Self {
        let directory = tempfile::Builder::new().prefix("a home? with 100% odd #names").tempdir().expect("a directory");
        Self { server: None, directory }
    }

    pub async fn postgres() -> Self {
        let directory = tempfile::tempdir().expect("a directory");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/postgres");
        let mut command = Command::new(script);
        command.arg(directory.path()).args(["-c", "listen_addresses=", "-c", "fsync=off"]).stdout(Stdio::null());
        let mut empty = Self { server: Some(command.spawn().expect("scripts/postgres runs")), directory };
        sqlx::any::install_default_drivers();
        while AnyConnection::connect(&empty.url()).await.is_err() {
            let ended = empty.server.as_mut().and_then(|server| server.try_wait().expect("it is our child"));
            assert_eq!(ended, None, "PostgreSQL did not start; scripts/test installs it");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        empty
    }

    pub fn file(&self) -> PathBuf {
        self.directory.path().join("catalog")
    }

    fn url(&self) -> String {
        match self.server {
            Some(_) => format!("postgres://aenv@localhost/postgres?host={}", self.directory.path().display()),
            None => aenv_catalog::url(&self.file()),
        }
    }

    pub async fn execute(&self, statements: &'static str) {
        sqlx::any::install_default_drivers();
        let mut connection = AnyConnection::connect(&self.url()).await.expect("the database answers");
        sqlx::raw_sql(statements).execute(&mut connection).await.expect("the statements are valid");
        connection.close().await.expect("it closes");
    }

    /// In PostgreSQL the node has no lease yet.
    pub fn database(&self, node: &str) -> Database {
        match self.server {
            Some(_) => Database::Postgres { url: self.url(), node: Some(node.to_owned()) },
            None => Database::Sqlite(self.file()),
        }
    }

    pub async fn open(&self, node: &str) -> Catalog {
        let catalog = Catalog::open(&self.database(node)).await.expect("the catalog opens");
        if catalog.is_shared() {
            catalog.renew(&report(node)).await.expect("the node joins");
        }
        catalog
    }
}

impl Drop for Empty {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            // PostgreSQL ends its own processes at once on this signal.
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_child(server), rustix::process::Signal::QUIT);
            let _ = server.wait();
        }
    }
}
