//! Finds what on this host would break sandbox networking. It changes nothing.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::home::{Home, NAME};
use crate::host_rules::nft;
use crate::namespace::TUN_DEVICE;
use crate::netlink::Netlink;
use crate::route;

/// Problems with this host's networking, each with how to mend it.
pub fn diagnose() -> Vec<String> {
    let mut problems = firewall_problems().unwrap_or_else(|error| vec![format!("{error:#}")]);
    problems.extend(legacy_firewall_problem());
    if !Path::new(TUN_DEVICE).exists() {
        problems.push(format!("{TUN_DEVICE} is missing; run `modprobe tun`, or pass the device to this container"));
    }
    problems
}

fn firewall_problems() -> Result<Vec<String>> {
    let listing: Value = serde_json::from_str(&nft(&["--json", "list", "chains"], "")?)?;
    let chains: Vec<&Value> = listing["nftables"].as_array().into_iter().flatten().map(|item| &item["chain"]).collect();
    let mut problems = Vec::new();
    for chain in chains.iter().filter(|chain| chain["hook"] == "forward" && chain["policy"] == "drop") {
        let [family, table, name] = ["family", "table", "name"].map(|key| chain[key].as_str().unwrap_or_default());
        if !matches!(family, "ip" | "inet") {
            continue;
        }
        let rules = nft(&["list", "table", family, table], "")?;
        if ["iifname", "oifname"].iter().all(|side| rules.contains(&format!("{side} \"{NAME}*\""))) {
            continue;
        }
        let remedy = if (family, table, name) == ("ip", "filter", "FORWARD") {
            iptables_remedy("iptables")
        } else {
            ["iifname", "oifname"]
                .map(|side| format!("nft 'insert rule {family} {table} {name} {side} \"{NAME}*\" accept'"))
                .join(" && ")
        };
        problems.push(dropping(&format!("chain {name} of the nftables table {family} {table}"), &remedy));
    }

    let routes = route::routes(&mut Netlink::route()?)?;
    for table in Home::all().filter(|home| home.owner(&routes).is_some()).map(Home::table) {
        if !chains.iter().any(|chain| chain["table"] == table.as_str()) {
            problems.push(format!(
                "the nftables table inet {table} has been deleted, so its sandboxes have no internet and can reach this \
                 host; restart the server, and take `flush ruleset` out of the firewall's configuration"
            ));
        }
    }
    Ok(problems)
}

/// Rules made with the legacy back end of iptables are invisible to `nft`.
fn legacy_firewall_problem() -> Option<String> {
    // Listing the table would create it.
    std::fs::read_to_string("/proc/net/ip_tables_names").ok()?.lines().find(|table| *table == "filter")?;
    let output = Command::new("iptables-legacy").arg("-S").output().ok()?;
    let rules = String::from_utf8_lossy(&output.stdout);
    let mended = ["-i", "-o"].iter().all(|side| rules.contains(&format!("{side} {NAME}+")));
    (rules.contains("-P FORWARD DROP") && !mended)
        .then(|| dropping("chain FORWARD of legacy iptables", &iptables_remedy("iptables-legacy")))
}

fn iptables_remedy(program: &str) -> String {
    ["-i", "-o"].map(|side| format!("{program} -I FORWARD {side} {NAME}+ -j ACCEPT")).join(" && ")
}

fn dropping(chain: &str, remedy: &str) -> String {
    format!(
        "{chain} drops forwarded traffic by default, as Docker's and ufw's do, so sandboxes cannot reach the internet; \
         let their traffic pass (aenv's own table still filters it) with `{remedy}`"
    )
}
