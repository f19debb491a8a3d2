//! What a managed database brings along: a pooler, a private certificate authority, and few connections.

use std::{num::NonZeroU16, process::Command, time::Duration};

use aenv_api::observation::Ending;
use aenv_catalog::{Catalog, OpenOptions, Snapshot};
use futures::future::join_all;
use uuid::Uuid;

use crate::{
    cluster::running,
    databases::{Empty, report},
    fixture,
    servers::{Postgres, ask, eventually, isolate, join, shell},
};

/// Makes a child process open this URL, since the system's roots are chosen by variables.
const CHILD_URL: &str = "AENV_TEST_OPEN";

/// Many transactions and single statements at once, whose results show a statement that was taken for another.
pub async fn work(nodes: &[Catalog]) {
    let snapshot = &Snapshot { id: Uuid::new_v4(), ..fixture().0 };
    let life = async |node: &Catalog| {
        let id = aenv_api::id::short();
        let sandbox = running(node, &id, snapshot.id);
        let _ = node.put_sandbox(&sandbox, Some(snapshot)).await.unwrap();
        assert_eq!(node.sandbox(&id).await.unwrap().unwrap().id, id);
        assert_eq!(node.renew(&report(node.node())).await.unwrap().id, node.node());
        node.check_writable().await.unwrap();
        let _ = node.put_sandbox(&sandbox.ended(Ending::Deleted, String::new()), None).await.unwrap();
    };
    join_all(nodes.iter().cycle().take(8).map(life)).await;
    assert!(nodes[0].snapshot(snapshot.id).await.unwrap().is_none());
}

fn with_connections(count: u16) -> OpenOptions {
    let mut options = OpenOptions::default();
    options.connections = NonZeroU16::new(count);
    options
}

#[tokio::test]
async fn pgbouncer_works_with_its_defaults_and_in_transaction_mode() {
    isolate();
    let mut database = Postgres::at("127.0.0.2");
    database.start(None, &[]).await;
    for (settings, query) in [
        (&[][..], ""),
        (&["pool_mode = transaction", "default_pool_size = 3"], ""),
        (&["pool_mode = transaction", "server_round_robin = 1"], ""),
        (&["pool_mode = transaction"], "?statement-cache-capacity=0"),
    ] {
        let (_pooler, url) = database.behind_pgbouncer(settings).await;
        // With those for leases, three nodes then stay within PgBouncer's default of 20 sessions.
        let (url, options) = (url + query, with_connections(3));
        let nodes = [join(&url, "a", &options).await.unwrap(), join(&url, "b", &options).await.unwrap()];
        work(&nodes).await;
        // By now the pooler has several sessions to choose from.
        work(&[join(&url, "c", &options).await.unwrap()]).await;
    }
}

#[tokio::test]
async fn a_process_keeps_to_the_connections_that_it_is_given() {
    let database = Empty::postgres().await;
    let url = database.url() + "&application_name=counted";
    let nodes = [join(&url, "node", &with_connections(1)).await.unwrap()];
    work(&nodes).await;
    let sessions = "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'counted'";
    let count = async || ask(&database.url(), sessions).await.unwrap().parse::<u32>().unwrap();
    // The server lists a closed connection until its process has ended. The pool keeps idle ones for far longer than this.
    let settling = eventually("only the pool's connections are left", async || count().await <= 4);
    tokio::time::timeout(Duration::from_secs(10), settling).await.unwrap();
    assert!(count().await >= 2);
}

#[tokio::test]
async fn a_private_authority_is_trusted_by_its_file_or_among_the_systems() {
    let open = async |url: &str| join(url, "node", &OpenOptions::default()).await.map(drop);
    if let Ok(url) = std::env::var(CHILD_URL) {
        return open(&url).await.unwrap();
    }
    isolate();
    let mut database = Postgres::at("127.0.0.1");
    let directory = database.directory.path().to_owned();
    shell(
        &directory,
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        for name in ours other; do $new -subj /CN=$name -keyout $name.key -out $name.pem; done
        $new -subj /CN=database -CA ours.pem -CAkey ours.key -keyout server.key -out server.pem \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost
        chown nobody server.key
        printf -- '-----BEGIN CERTIFICATE-----\\nAAAA\\n-----END CERTIFICATE-----\\n' | cat - ours.pem >system.pem",
    );
    database.start(None, &["ssl=on", "ssl_cert_file=../server.pem", "ssl_key_file=../server.key"]).await;
    let url = "postgres://aenv@localhost/postgres?sslmode=verify-full";
    let with_root = |url: &str, file: &str| format!("{url}&sslrootcert={}", directory.join(file).display());

    open(&with_root(url, "ours.pem")).await.unwrap();
    for (url, cause) in [
        (url.to_owned(), "UnknownIssuer); name its CA's file with `sslrootcert"),
        (with_root(url, "other.pem"), "UnknownIssuer"),
        (with_root(&url.replace("localhost", "127.0.0.1"), "ours.pem"), "not valid for name"),
        (with_root(url, "absent.pem"), "cannot read sslrootcert"),
        (url.replace("sslmode=verify-full", "sslrootcert=system"), "needs sslmode=verify-full"),
    ] {
        let error = open(&url).await.unwrap_err();
        assert!(error.to_string().contains(cause) && !error.is_transient(), "{url}: {error}");
    }

    let opens_with = |url: &str, variable: &str, value: &str| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", std::thread::current().name().unwrap()]).current_dir(&directory);
        child.env(CHILD_URL, url).env(variable, value).output().unwrap().status.success()
    };
    assert!(opens_with(url, "SSL_CERT_FILE", "system.pem"));
    assert!(opens_with(&format!("{url}&sslrootcert=system"), "SSL_CERT_FILE", "system.pem"));
    assert!(opens_with(url, "PGSSLROOTCERT", &std::fs::read_to_string(directory.join("ours.pem")).unwrap()));
    assert!(!opens_with(url, "SSL_CERT_FILE", "other.pem"));
}
