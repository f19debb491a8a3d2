//! What the catalog keeps for the egress proxy: each sandbox's credentials, and the authority.

use aenv_api::{egress::Proxying, network::NetworkUpdate};
use aenv_catalog::{Catalog, Sandbox as Record, Vault};
use aenv_egress::Authority;
use aenv_net::{Network, Policy};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    error::{Error, Result},
    vault::Keyring,
};

/// The name of a record's extra, and the context of its seal.
const CREDENTIALS: &str = "egress";
const AUTHORITY: &str = "egress_authority";

/// A client's network settings, checked, and with no credential in the clear.
pub struct Admitted {
    update: NetworkUpdate,
    echo: Proxying,
    sealed: Option<String>,
}

impl Admitted {
    /// A sandbox keeps its settings if the operator later takes an endpoint away, so only a client's request is checked.
    pub(super) async fn check(mut update: NetworkUpdate, network: &Network, keyring: &Keyring) -> Result<Self> {
        let invalid = |error: anyhow::Error| Error::invalid(error.to_string());
        let policy = Policy::new(&update.egress, update.allow_internet_access).map_err(invalid)?;
        network.check(&policy).map_err(invalid)?;
        let whole = Proxying::of(&update.egress).map_err(|error| invalid(error.into()))?;
        if let Some(socks) = &whole.socks {
            aenv_egress::check_socks_tls(socks).map_err(invalid)?;
            network.find_socks_server(&socks.host, socks.port, &policy).await.map_err(invalid)?;
        }
        let echo = whole.echo();
        let sealed =
            if echo == whole { None } else { Some(seal(&keyring.vault().await?, CREDENTIALS, &whole.to_json())?) };
        (update.egress.rules, update.egress.egress_proxy) = echo.to_json();
        Ok(Self { update, echo, sealed })
    }

    /// Its rules and its SOCKS server, without their credentials.
    pub fn echo(&self) -> &Proxying {
        &self.echo
    }

    /// Replaces the record's settings.
    pub fn apply_to(self, record: &mut Record) {
        record.options.network.egress = self.update.egress;
        record.options.internet = self.update.allow_internet_access;
        record.set_extra(CREDENTIALS, self.sealed.as_ref());
    }
}

/// A sandbox's rules and SOCKS server, with their credentials.
pub async fn proxying(record: &Record, keyring: &Keyring) -> Result<Proxying> {
    let parsed = match record.extra::<String>(CREDENTIALS)? {
        None => Proxying::of(&record.options.network.egress),
        Some(sealed) => {
            let advice = "give the server the secrets_key that it had, or set the sandbox's network again";
            let (rules, socks): (Value, Value) = open(&keyring.vault().await?, CREDENTIALS, &sealed)
                .map_err(|error| error.context("cannot read its header rules and egress proxy").advise(advice))?;
            Proxying::parse(&rules, &socks)
        }
    };
    parsed.map_err(|error| Error::invalid(error.to_string()))
}

/// A server that went on without the key would have to end the running sandboxes that need it.
pub async fn require_key_of_running(catalog: &Catalog, keyring: &Keyring) -> Result<()> {
    for record in catalog.running_here().await? {
        let check = async {
            let has_rules = proxying(&record, keyring).await?.rules.domains().next().is_some();
            if has_rules { keyring.vault().await.map(drop) } else { Ok(()) }
        };
        let context = format!("sandbox {} is running, and needs a key that this server lacks", record.id);
        check.await.map_err(|error| error.context(context).advise("`aenv stop` pauses it without the key"))?;
    }
    Ok(())
}

/// The one authority of all the nodes that have this key, so that a guest which moves goes on trusting its proxy.
pub async fn authority(catalog: &Catalog, keyring: &Keyring) -> Result<Authority> {
    let vault = keyring.vault().await?;
    let name = format!("{AUTHORITY}_{}", vault.id());
    let sealed = match catalog.fact(&name).await? {
        Some(sealed) => sealed,
        None => catalog.agree_on(&name, &seal(&vault, AUTHORITY, &Authority::generate()?)?).await?,
    };
    open(&vault, AUTHORITY, &sealed)
}

fn seal(vault: &Vault, context: &str, value: &impl Serialize) -> Result<String> {
    Ok(vault.seal(context, &serde_json::to_vec(value).map_err(anyhow::Error::from)?))
}

fn open<T: DeserializeOwned>(vault: &Vault, context: &str, sealed: &str) -> Result<T> {
    // The parser's own error might quote a credential.
    serde_json::from_slice(&vault.open(context, sealed)?).map_err(|_| Error::internal("a newer aenv has sealed it"))
}
