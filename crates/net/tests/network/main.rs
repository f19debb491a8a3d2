//! The real kernel and `nft`, with each test playing the host in namespaces of its own.
#![cfg(test)]

mod dns;
mod firewalls;
mod lifecycle;
mod options;
mod policy;
mod stage;
mod traffic;

use aenv_net::{Network, Options, Slot};
use stage::{Machine, wait_until};
use tempfile::TempDir;

async fn open() -> (TempDir, Network) {
    let state = tempfile::tempdir().unwrap();
    let network = Network::open(state.path(), &[]).await.unwrap();
    (state, network)
}

async fn open_with(change: impl FnOnce(&mut Options)) -> anyhow::Result<(TempDir, Network)> {
    let (state, mut options) = (tempfile::tempdir().unwrap(), Options::default());
    change(&mut options);
    let network = Network::open_with(state.path(), &[], &options).await?;
    Ok((state, network))
}

async fn sandbox(network: &Network) -> (Slot, Machine) {
    let slot = network.create_slot().await.unwrap();
    let guest = Machine::guest(slot.namespace());
    (slot, guest)
}

/// Lets go of a slot as a server that ends does. Its resolver's sockets close a moment later, and take queries until then.
async fn abandon(slot: Slot) {
    let namespace = Machine::of(slot.namespace());
    drop(slot);
    wait_until("the resolver to stop", || namespace.shell("ss -Hlntu").is_empty()).await;
}

/// The addresses of the host's end of a slot's veth and of the slot's own.
fn veth_addresses(slot: &Slot) -> (String, String) {
    let route = Machine::of(slot.namespace()).shell("ip route get 203.0.113.10");
    let after = |word| route.split_whitespace().skip_while(|other| *other != word).nth(1).unwrap().to_owned();
    (after("via"), after("src"))
}
