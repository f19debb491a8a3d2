//! Header rules and SOCKS servers: keeping them, having the egress proxy apply them, and making guests trust it.
//!
//! A sandbox's record has what its details show of them, from which its network policy is made. If that leaves out a
//! credential, the record also has the whole, sealed.

mod answers;
mod proxy;
mod stored;
mod trust;

pub use self::{
    proxy::EgressProxy,
    stored::{Admitted, require_key_of_running},
    trust::Trust,
};
