//! Choosing templates, and images that were started by name, by their labels, names or ages.

use aenv_api::dataset::{ListedTemplate, Selection};
use aenv_client::Client;
use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};

use super::values;

#[derive(Args)]
#[group(id = "selectors", multiple = true)]
pub struct Selectors {
    /// Only those with this label
    #[arg(long, value_parser = values::pair, value_name = "KEY=VALUE")]
    label: Vec<(String, String)>,
    /// Only those whose name begins with this
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), value_name = "TEXT")]
    prefix: Option<String>,
    /// Only those that were last made longer ago than this, such as 12h or 30d
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    older_than: Option<u64>,
    /// Only those that have been neither made nor started for this long
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    unused_for: Option<u64>,
}

impl Selectors {
    /// Among the team's own, or among all that are published.
    pub async fn find(self, client: &Client, is_public: bool) -> Result<Vec<ListedTemplate>> {
        let labels = values::distinct(self.label)?;
        let mut selection = Selection::default();
        let encoded = form_urlencoded::Serializer::new(String::new()).extend_pairs(labels).finish();
        selection.labels = Some(encoded).filter(|labels| !labels.is_empty());
        selection.prefix = self.prefix;
        selection.older_than = self.older_than;
        selection.unused_for = self.unused_for;
        selection.public = is_public.then_some(true);
        selection.limit = Some(1000);
        find(client, &selection).await
    }
}

/// The templates, and then the images.
pub async fn find(client: &Client, selection: &Selection) -> Result<Vec<ListedTemplate>> {
    let mut found = client.select_templates(selection).await?;
    match client.select_images(selection).await {
        // A server of the first release lists no images.
        Err(error) if error.status() == Some(404) => {}
        images => found.extend(images?),
    }
    Ok(found)
}
