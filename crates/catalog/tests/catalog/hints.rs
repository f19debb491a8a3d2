//! What a name that finds no template may have meant.

use aenv_api::team::Team;
use aenv_catalog::{Among, Catalog, Snapshot};
use uuid::Uuid;

use crate::{databases::Empty, fixture};

on_both! {
    near_names_and_tags_are_offered,
    only_what_the_team_may_see_is_offered,
    a_large_team_gets_hints_without_a_scan,
}

/// Returns the template's ID.
async fn put(catalog: &Catalog, name: &str, tag: &str) -> String {
    let snapshot = Snapshot { id: Uuid::new_v4(), ..fixture().0 };
    catalog.put_build(&snapshot, Some((name, tag)), None).await.unwrap().0.template.unwrap().0
}

async fn hint(catalog: &Catalog, text: &str, among: Among) -> String {
    catalog.hint(text, among).await.map(|hint| hint.to_string()).unwrap_or_default()
}

/// The name that is offered, if any.
async fn near(catalog: &Catalog, text: &str, among: Among) -> String {
    hint(catalog, text, among).await.trim_start_matches("did you mean the template '").trim_end_matches("'?").to_owned()
}

async fn near_names_and_tags_are_offered(database: &Empty) {
    let catalog = database.open("local").await.of(&Team::default());
    for name in ["base", "python", "pythons", "swe/django", "code-interpreter-v1", "node--22", "go"] {
        put(&catalog, name, "default").await;
    }
    for tag in ["v2", "v1"] {
        put(&catalog, "tagged", tag).await;
    }
    database.execute("INSERT INTO templates VALUES ('id', 'unbuilt', 0, 'default', 0)").await;
    for (text, expected) in [
        ("bsae", "base"),
        ("BASE", "base"),
        ("pyton", "python"),
        ("ython", "python"),
        ("django", "swe/django"),
        ("code", "code-interpreter-v1"),
        ("noed:22", "node--22"),
        ("taged:v1", "tagged:v1"),
        ("taged:v9", "tagged"),
        ("ubuntu", ""),
        ("do", ""),
        ("unbuilt", ""),
        ("unbilt", ""),
        ("", ""),
        ("é\0'%", ""),
        (&"b".repeat(100_000), ""),
        (&Uuid::new_v4().to_string(), ""),
    ] {
        assert_eq!(near(&catalog, text, Among::Own).await, expected, "{text:.40}");
    }

    let expected = "the template 'tagged' has no tag 'default', but has v1, v2; name one, as in 'tagged:v1'";
    assert_eq!(hint(&catalog, "tagged", Among::Own).await, expected);
    for number in 10..20 {
        put(&catalog, "tagged", &format!("w{number}")).await;
    }
    let many = hint(&catalog, "tagged:v3", Among::Own).await;
    assert!(many.contains("no tag 'v3', but has v1, v2, w10,") && many.contains("w17 and more;"), "{many}");
}

async fn only_what_the_team_may_see_is_offered(database: &Empty) {
    let catalog = database.open("local").await;
    let [default, red, blue] = ["default", "red", "blue"].map(|name| catalog.of(&name.parse().unwrap()));
    for team in [&red, &blue] {
        catalog.put_team(&team.team(), &Default::default()).await.unwrap();
    }
    let of_red = put(&red, "project", "v1").await;
    let of_default = put(&default, "common", "default").await;
    assert_eq!(near(&red, "projetc", Among::Own).await, "project");
    for text in ["projetc", "project", "red/project", "red/projetc", "red:project", &of_red, "comon", "common:x"] {
        assert_eq!(hint(&blue, text, Among::OwnAndPublished).await, "", "{text}");
    }
    assert_eq!(hint(&default, "red:projetc", Among::OwnAndPublished).await, "");

    red.publish(&of_red, true).await.unwrap();
    default.publish(&of_default, true).await.unwrap();
    for (text, expected) in [("red/projetc", "red/project"), ("project", "red/project"), ("comon", "default/common")] {
        assert_eq!(near(&blue, text, Among::OwnAndPublished).await, expected);
        assert_eq!(hint(&blue, text, Among::Own).await, "");
    }
    assert!(hint(&blue, "red/project", Among::OwnAndPublished).await.ends_with("as in 'red/project:v1'"));
}

async fn a_large_team_gets_hints_without_a_scan(database: &Empty) {
    let catalog = database.open("local").await.of(&Team::default());
    put(&catalog, "alpha-build", "default").await;
    let many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
        INSERT INTO templates SELECT 'id' || i, 'b' || i, 0, 'default', 0 FROM n";
    database.execute(many).await;
    for text in ["alpha-bild", "lapha-build", "xalpha-build"] {
        assert_eq!(near(&catalog, text, Among::Own).await, "alpha-build");
    }
    // Only a scan would find this one.
    assert_eq!(near(&catalog, "xlpha-build", Among::Own).await, "");
}
