//! `aenv inspect` and `aenv logs`.

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};

use super::sandbox::Target;
use crate::output::{Output, fields};

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Inspect {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find().await?;
        let info = serde_json::to_value(client.get_with_mounts(&id).await?)?;
        self.output.print(&info, || fields(&info))
    }
}

#[derive(Args)]
pub struct Logs {
    /// Only what concerns this service
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    service: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Logs {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find_even_ended().await?;
        self.output.list(&client.log_of(&id, self.service.as_deref()).await?, ["TIME", "SOURCE", "MESSAGE"], |entry| {
            let source = ["service", "source"].into_iter().filter_map(|field| entry.fields.get(field).cloned());
            [format!("{:.0}", entry.timestamp), Vec::from_iter(source).join(" "), entry.message.clone()]
        })
    }
}
