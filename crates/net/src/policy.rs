//! What one sandbox may reach, checked and in the form that rules are made from.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, Ipv6Addr};

use aenv_api::egress::Proxying;
use aenv_api::network::Egress;
use anyhow::{Result, bail, ensure};

use crate::audience;
use crate::dns_message::is_label;
use crate::range::{Range, Ranges};

const LONGEST_LIST: usize = 1000;
/// The resolver of E2B's guests. Programs written for E2B allow this address to keep DNS working.
const E2B_RESOLVER: Ipv4Addr = Ipv4Addr::new(8, 8, 8, 8);

/// An egress policy. The default denies nothing beyond what is closed to every sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    pub(crate) allowed: Ranges,
    pub(crate) denied: Ranges,
    /// In lower case. A wildcard keeps its `*.`.
    domains: Vec<String>,
    /// The names of the operator's endpoints that it asks for.
    pub(crate) endpoints: Vec<String>,
    pub(crate) is_for_build: bool,
    /// The domains that have header rules, written as `domains` are.
    ruled: Vec<String>,
    /// Whether all its TCP goes through a SOCKS server.
    pub(crate) is_tunnelled: bool,
}

impl Policy {
    /// Checks what a client asked for. `internet: Some(false)` is the same as denying `0.0.0.0/0`.
    pub fn new(egress: &Egress, internet: Option<bool>) -> Result<Self> {
        let (mut allowed, mut denied, mut domains) = (Vec::new(), Vec::new(), Vec::new());
        let mut endpoints = Vec::new();
        for entry in list("allowOut", &egress.allow_out)? {
            if let Some(name) = entry.strip_prefix(audience::PREFIX).filter(|name| audience::is_name(name)) {
                endpoints.push(name.to_owned());
                continue;
            }
            let (wildcard, name) = entry.strip_prefix("*.").map_or(("", entry), |name| ("*.", name));
            match (Range::parse(entry), domain(name)) {
                (Some(range), _) => allowed.push(range),
                (_, Some(name)) => domains.push(format!("{wildcard}{name}")),
                _ => ensure!(
                    is_ipv6(entry),
                    "allowOut has {entry:?}; use an address, a CIDR block, a domain, *.domain or endpoint:NAME, with no \
                     scheme or port"
                ),
            }
        }
        for entry in list("denyOut", &egress.deny_out)? {
            match Range::parse(entry) {
                Some(range) => denied.push(range),
                None => ensure!(is_ipv6(entry), "denyOut has {entry:?}; it takes only addresses and CIDR blocks"),
            }
        }
        for entry in list("dnsServers", &egress.dns_servers)? {
            let Ok(address) = entry.parse::<Ipv4Addr>() else {
                bail!("dnsServers has {entry:?}; it takes only IPv4 addresses");
            };
            allowed.extend((!domains.is_empty()).then(|| Range::from(address)));
        }
        denied.extend((internet == Some(false)).then_some(Range::new([0; 4], 0)));
        let denied = Ranges::new(denied);
        ensure!(
            domains.is_empty() || denied.is_everything(),
            "domains in allowOut restrict nothing by themselves; add 0.0.0.0/0 (ALL_TRAFFIC) to denyOut"
        );
        let proxying = Proxying::of(egress)?;
        let ruled = proxying.rules.domains().map(str::to_owned).collect();
        let open = Self { endpoints, ruled, is_tunnelled: proxying.socks.is_some(), ..Self::default() };
        Ok(if denied.spans().is_empty() {
            open
        } else {
            Self { allowed: Ranges::new(allowed), denied, domains, ..open }
        })
    }

    /// For a guest that makes a template. It is denied nothing, and reaches the operator's endpoints for builds.
    pub fn for_build() -> Self {
        Self { is_for_build: true, ..Self::default() }
    }

    /// The name of an empty chain, by which the next server knows the policy that a table was made from. Endpoints are
    /// left out, since that server writes their chain anew.
    pub(crate) fn fingerprint(&self, judges_diverted: bool) -> String {
        let mut hasher = DefaultHasher::new();
        (&self.allowed, &self.denied, &self.domains).hash(&mut hasher);
        format!("policy_{:016x}{}", hasher.finish(), if judges_diverted { "_diverted" } else { "" })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.denied.spans().is_empty()
    }

    /// Whether the guest may look a name up. Where all else is denied, lookups would be a way to send data out.
    pub(crate) fn resolves(&self, name: &str) -> bool {
        !self.denied.is_everything() || self.allowed.contains(E2B_RESOLVER) || self.allows(name)
    }

    /// Whether the addresses of a name are allowed. A wildcard matches at any depth, but not the domain itself.
    pub(crate) fn allows(&self, name: &str) -> bool {
        is_among(name, &self.domains)
    }

    pub(crate) fn has_rules(&self) -> bool {
        !self.ruled.is_empty()
    }

    pub(crate) fn has_rule_for(&self, name: &str) -> bool {
        is_among(name, &self.ruled)
    }

    /// Whether any of its connections go to the egress proxy.
    pub(crate) fn diverts(&self) -> bool {
        self.has_rules() || self.is_tunnelled
    }

    pub(crate) fn exact_names(&self) -> impl Iterator<Item = &str> {
        exact(&self.domains)
    }

    pub(crate) fn exact_ruled_names(&self) -> impl Iterator<Item = &str> {
        exact(&self.ruled)
    }
}

fn is_among(name: &str, domains: &[String]) -> bool {
    domains.iter().any(|domain| domain.strip_prefix('*').map_or(domain == name, |end| name.ends_with(end)))
}

fn exact(domains: &[String]) -> impl Iterator<Item = &str> {
    domains.iter().map(String::as_str).filter(|domain| !domain.starts_with('*'))
}

fn list<'a>(name: &str, entries: &'a Option<Vec<String>>) -> Result<impl Iterator<Item = &'a str>> {
    let entries = entries.as_deref().unwrap_or_default();
    ensure!(entries.len() <= LONGEST_LIST, "{name} has {} entries; use at most {LONGEST_LIST}", entries.len());
    Ok(entries.iter().map(String::as_str))
}

/// Guests have no IPv6, so such an entry is valid and changes nothing.
fn is_ipv6(entry: &str) -> bool {
    let (address, length) = entry.split_once('/').unwrap_or((entry, "128"));
    address.parse::<Ipv6Addr>().is_ok() && length.parse::<u8>().is_ok_and(|length| length <= 128)
}

/// A host's name in lower case, without a final dot.
pub fn domain(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    // One that ends in a number is a mistyped address.
    let is_numeric = name.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && name.split('.').all(is_label) && !is_numeric).then(|| name.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Result<Policy> {
        let list = |entries: &[&str]| Some(entries.iter().map(|entry| entry.to_string()).collect());
        Policy::new(&Egress { allow_out: list(allow), deny_out: list(deny), ..Egress::default() }, None)
    }

    #[test]
    fn domains_match_whole_labels() {
        let policy = policy(&["Exact.Test.", "*.wild.test"], &["128.0.0.0/1", "0.0.0.0/1", "::/0"]).unwrap();
        for name in ["exact.test", "a.wild.test", "a.b.wild.test"] {
            assert!(policy.allows(name) && policy.resolves(name), "{name}");
        }
        for name in ["", "a.exact.test", "inexact.test", "wild.test", "awild.test", "a.wild.test.other"] {
            assert!(!policy.allows(name) && !policy.resolves(name), "{name}");
        }
    }

    #[test]
    fn all_names_resolve_unless_everything_is_denied() {
        assert!(policy(&[], &["8.8.8.8"]).unwrap().resolves("any.test"));
        assert!(policy(&["8.8.8.0/24"], &["0.0.0.0/0"]).unwrap().resolves("any.test"));
        assert!(!policy(&["192.0.2.1"], &["0.0.0.0/0"]).unwrap().resolves("any.test"));
    }

    #[test]
    fn bad_entries_are_named() {
        for entry in ["", "*", "*.", "a.*.test", "a..test", "http://a.test", "a.test:80", "1.2.3.256", "1.2.3.4/33"] {
            let error = policy(&[entry], &["0.0.0.0/0"]).unwrap_err().to_string();
            assert!(error.contains(&format!("allowOut has {entry:?}")), "{error}");
        }
        assert!(policy(&[], &["a.test"]).unwrap_err().to_string().contains("denyOut"));
        assert!(policy(&["a.test"], &["192.0.2.0/24"]).unwrap_err().to_string().contains("0.0.0.0/0"));
        assert!(policy(&["192.0.2.1"; LONGEST_LIST + 1], &[]).is_err());
    }
}
