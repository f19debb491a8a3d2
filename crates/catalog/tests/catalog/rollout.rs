//! A later release migrates the schema while this one runs.

use std::process::Command;

use aenv_catalog::{Catalog, Error, Migration, OpenOptions};
use sqlx::Executor;

use crate::{
    databases::Empty,
    managed::work,
    servers::{Postgres, Process, ask, connect, eventually, isolate, join},
};

/// The version that the first migration after the real ones makes.
const NEXT: usize = 6;
const ADDITIVE: Migration = Migration {
    sql: "ALTER TABLE sandboxes ADD COLUMN later TEXT; ALTER TABLE nodes ADD COLUMN later BIGINT NOT NULL DEFAULT 0;
        CREATE TABLE later (id TEXT PRIMARY KEY)",
    oldest_to_run: 1,
};
const NEEDS_THE_ADDITIVE: Migration = Migration { sql: "ALTER TABLE later ADD COLUMN more TEXT", oldest_to_run: NEXT };
/// The first release starts only if this gives at most 1.
const FIRST_RELEASES_CHECK: &str = "SELECT COALESCE(MAX(version), 0) FROM migrations";

fn release_with(migrations: &[Migration]) -> OpenOptions {
    let mut options = OpenOptions::default();
    options.later_migrations = migrations.to_vec();
    options
}

#[tokio::test]
async fn an_additive_migration_leaves_the_previous_release_working_and_able_to_start() {
    isolate();
    let mut database = Postgres::at("127.0.0.2");
    database.start(None, &[]).await;
    let url = &database.url;
    let old = [join(url, "old", &release_with(&[])).await.unwrap()];
    work(&old).await;

    let second = release_with(&[ADDITIVE]);
    let (one, other) = tokio::join!(join(url, "one", &second), join(url, "other", &second));
    // Its connections still have the statements that they prepared for the old columns.
    work(&old).await;
    work(&[one.unwrap(), other.unwrap(), join(url, "restarted", &release_with(&[])).await.unwrap()]).await;
    assert_eq!(ask(url, FIRST_RELEASES_CHECK).await.unwrap(), "1");
    if let Some(last_release) = std::env::var_os("AENV_TEST_LAST_RELEASE") {
        let mut command = Command::new(last_release);
        command.args(["gateway", "--listen", "127.0.0.1:8000", "--database", url]).env("AENV_API_KEY", "e2b_00");
        let mut gateway = Process::other(command.env("AENV_HOME", database.directory.path()));
        eventually("the last release listens", async || {
            gateway.assert_running();
            std::net::TcpStream::connect("127.0.0.1:8000").is_ok()
        })
        .await;
    }

    join(url, "third", &release_with(&[ADDITIVE, NEEDS_THE_ADDITIVE])).await.unwrap();
    join(url, "second", &second).await.unwrap();
    assert!(matches!(join(url, "first", &release_with(&[])).await, Err(Error::Newer(NEXT))));
}

#[tokio::test]
async fn a_migration_that_waits_for_a_table_lets_other_queries_through() {
    let database = Empty::postgres().await;
    let (url, old) = (database.url(), [database.open("old").await]);
    let mut backup = connect(&url).await.unwrap();
    backup.execute("BEGIN; SELECT * FROM sandboxes").await.unwrap();
    let meanwhile = async {
        let waiting = "SELECT 1 FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted";
        eventually("the migration waits", async || ask(&url, waiting).await.is_some()).await;
        work(&old).await;
        backup.execute("COMMIT").await.unwrap();
    };
    let second = release_with(&[ADDITIVE]);
    let (new, ()) = tokio::join!(join(&url, "new", &second), meanwhile);
    work(&[new.unwrap()]).await;
    assert_eq!(ask(&url, "SELECT COUNT(*) FROM later").await.unwrap(), "0");
}

#[tokio::test]
async fn any_migration_of_sqlite_bars_the_previous_release() {
    let file = Empty::sqlite().await;
    file.open("local").await.close().await;
    for _ in 0..2 {
        Catalog::open_with(&file.database("local"), &release_with(&[ADDITIVE])).await.unwrap().close().await;
    }
    assert!(matches!(Catalog::open(&file.database("local")).await, Err(Error::Newer(NEXT))));
}

#[tokio::test]
async fn a_refusal_that_passes_is_tried_again_and_one_that_lasts_is_transient() {
    let database = Empty::postgres().await;
    let node = database.open("node").await;
    // A sequence is not rolled back, so it counts the attempts. The fact's name is the code to fail with.
    let fail_twice = "CREATE SEQUENCE attempts;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('attempts') % 3 <> 0 OR NEW.name = '40001' THEN RAISE 'refused' USING ERRCODE = NEW.name; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON facts FOR EACH ROW EXECUTE FUNCTION refuse()";
    database.execute(fail_twice).await;
    let period = std::time::Duration::from_secs(60);
    for code in ["26000", "53200"] {
        assert!(node.is_my_turn(code, period).await.unwrap());
        node.agree_on(code, "a single statement").await.unwrap();
    }
    assert!(node.is_my_turn("40001", period).await.unwrap_err().is_transient());
}
