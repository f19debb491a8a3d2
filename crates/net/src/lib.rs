//! A network namespace per sandbox, with outbound NAT and DNS.
//!
//! ```text
//!  guest ── tap0 │ the slot's namespace │ host0 ── aenv{home}s{index} │ the host │ uplink
//!                  resolver, source NAT                                 policy, masquerade
//! ```
//!
//! Every guest has the same address, so its namespace translates that to one of the slot's own. Rules that hold for
//! every sandbox are in the home's table on the host (`host_rules`). Rules about one sandbox belong in its namespace
//! (`slot_rules`, `egress`, `diversion`), where they outlive the server and vanish with the sandbox.

mod audience;
mod conntrack;
mod diagnose;
mod diversion;
mod dns;
mod dns_cache;
// Public only for `fuzz/`.
#[doc(hidden)]
pub mod dns_message;
mod egress;
mod endpoints;
mod firewall;
mod home;
mod host_rules;
mod namespace;
mod network;
mod observer;
mod options;
mod policy;
mod pool;
mod range;
mod refusals;
mod router;
mod slot;
mod slot_rules;
mod tool;
mod upkeep;

use aenv_netlink::{nftables, route, socket as netlink};
pub use audience::NamedEndpoint;
pub use diagnose::{diagnose, diagnose_with};
pub use diversion::HTTPS_PORT;
pub use endpoints::Endpoint;
pub use namespace::Namespace;
pub use network::Network;
pub use observer::{Observer, Traffic};
pub use options::{Cidr, Options};
pub use policy::Policy;
pub use router::{Diverted, Router};
pub use slot::Slot;

/// Runs work that may wait on the kernel's network lock away from the async runtime. The work finishes even if the
/// caller is cancelled.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Adds the next step to errors that come from running without privileges.
fn explain_privileges(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::PermissionDenied) => {
            error.context("sandbox networking needs root; run this with sudo, or in a privileged container")
        }
        _ => error,
    }
}
