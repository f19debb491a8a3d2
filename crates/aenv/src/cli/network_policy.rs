//! The flags that give a new sandbox its egress policy and its header rules.

use aenv_api::{
    egress::Proxying,
    network::{Egress, Network},
    sandbox::NewSandbox,
};
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};

#[derive(Args)]
pub struct NetworkPolicy {
    /// Let it reach nothing but what --allow-out and --endpoint name, and what the operator has opened to all
    #[arg(long)]
    no_internet: bool,
    /// An address, CIDR block, domain or *.domain that it may reach in spite of --no-internet or --deny-out
    #[arg(long, value_delimiter = ',', value_name = "HOST")]
    allow_out: Vec<String>,
    /// An address or CIDR block that it may not reach
    #[arg(long, value_delimiter = ',', value_name = "CIDR")]
    deny_out: Vec<String>,
    /// One of the operator's named endpoints that it may reach
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    endpoint: Vec<String>,
    /// A header that the host sets in its HTTPS requests to a domain, as in 'example.com=X-Key: ${e2b.secrets.NAME}'
    #[arg(long, value_name = "DOMAIN=NAME: VALUE")]
    header: Vec<String>,
}

impl NetworkPolicy {
    pub fn apply(self, sandbox: &mut NewSandbox) -> Result<()> {
        ensure!(
            self.allow_out.is_empty() || self.no_internet || !self.deny_out.is_empty(),
            "--allow-out restricts nothing by itself; add --no-internet"
        );
        let endpoints = self.endpoint.iter().map(|name| format!("endpoint:{name}"));
        let unless_empty = |entries: Vec<String>| Some(entries).filter(|entries| !entries.is_empty());
        let allow_out = unless_empty(self.allow_out.into_iter().chain(endpoints).collect());
        let rules = rules(&self.header)?;
        let egress = Egress { allow_out, deny_out: unless_empty(self.deny_out), rules, ..Egress::default() };
        Proxying::of(&egress).context("--header is wrong")?;
        sandbox.network = (egress != Egress::default()).then(|| Network { egress, ..Network::default() });
        sandbox.allow_internet_access = self.no_internet.then_some(false);
        Ok(())
    }
}

fn rules(flags: &[String]) -> Result<Value> {
    let mut rules = Value::Null;
    for flag in flags {
        let parts = flag.split_once('=').and_then(|(domain, header)| Some((domain, header.split_once(':')?)));
        let (domain, (name, value)) = parts
            .context("--header takes 'DOMAIN=NAME: VALUE'; use single quotes, so that the shell leaves ${…} alone")?;
        let list = &mut rules[domain.trim().to_ascii_lowercase()];
        if list.is_null() {
            *list = json!([{"transform": {"headers": {}}}]);
        }
        let header = &mut list[0]["transform"]["headers"][name.trim()];
        ensure!(header.is_null(), "--header sets {name} twice for {domain}; keep one");
        *header = value.trim_matches([' ', '\t']).into();
    }
    Ok(rules)
}
