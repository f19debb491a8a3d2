//! What can be learned of a slot's traffic, without holding the slot.

use std::sync::Arc;

use aenv_api::activity::Refusal;
use anyhow::Result;

use crate::egress::Egress;
use crate::namespace::Namespace;
use crate::netlink::Netlink;
use crate::slot::VETH_NAME;
use crate::{blocking, route};

#[derive(Clone, Debug)]
pub struct Observer {
    pub(crate) namespace: Namespace,
    pub(crate) egress: Arc<Egress>,
}

/// Since the slot was made. Reading it clears nothing.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    pub refusals: Vec<Refusal>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl Observer {
    pub async fn traffic(&self) -> Result<Traffic> {
        let Self { namespace, egress } = self.clone();
        blocking(move || {
            let (received_bytes, sent_bytes) = route::bytes_carried(&mut namespace.enter(Netlink::route)?, VETH_NAME)?;
            Ok(Traffic { refusals: egress.refusals()?, sent_bytes, received_bytes })
        })
        .await
    }
}
