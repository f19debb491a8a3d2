//! The flags that give a new sandbox its egress policy.

use aenv_api::{
    network::{Egress, Network},
    sandbox::NewSandbox,
};
use anyhow::{Result, ensure};
use clap::Args;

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
        let egress = Egress { allow_out, deny_out: unless_empty(self.deny_out), ..Egress::default() };
        sandbox.network = (egress != Egress::default()).then(|| Network { egress, ..Network::default() });
        sandbox.allow_internet_access = self.no_internet.then_some(false);
        Ok(())
    }
}
