//! The certificates by which the proxy verifies destinations and SOCKS servers.

use std::sync::Arc;

use aenv_api::egress::SocksProxy;
use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        client::Resumption,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};

use crate::stream::Stream;

/// Root certificates, as PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Roots(String);

impl Roots {
    /// The host's, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name. This blocks.
    pub fn of_host() -> Self {
        let found = rustls_native_certs::load_native_certs();
        if found.certs.is_empty() {
            tracing::warn!("this host has no root certificates, which header rules need; install ca-certificates");
        }
        Self::from_pem(found.certs.iter().map(|certificate| pem(certificate)).collect())
    }

    pub fn from_pem(pem: String) -> Self {
        Self(pem)
    }

    pub fn as_pem(&self) -> &str {
        &self.0
    }

    pub(crate) fn verifier(&self) -> Verifier {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(CertificateDer::pem_slice_iter(self.0.as_bytes()).flatten());
        Verifier(Arc::new(store))
    }
}

pub fn pem(certificate: &[u8]) -> String {
    const BYTES_PER_LINE: usize = 48;
    let lines: String = certificate.chunks(BYTES_PER_LINE).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

#[derive(Clone)]
pub struct Verifier(Arc<RootCertStore>);

impl Default for Verifier {
    fn default() -> Self {
        Self(Arc::new(RootCertStore::empty()))
    }
}

impl Verifier {
    /// For a SOCKS server that has certificates of its own.
    pub fn of_socks(socks: &SocksProxy) -> Result<Option<Self>> {
        let Some(text) = socks.tls.as_ref().and_then(|tls| tls.certificates.as_ref()) else { return Ok(None) };
        let advice = "egressProxy's caCert must be one or more certificates in PEM";
        let mut store = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(text.as_bytes()) {
            certificate.ok().and_then(|certificate| store.add(certificate).ok()).context(advice)?;
        }
        ensure!(!store.is_empty(), advice);
        Ok(Some(Self(Arc::new(store))))
    }

    /// Starts TLS, and returns the one of `protocols` that the server chose. No session is resumed, since that would
    /// link one sandbox's connections to another's.
    pub async fn connect(
        &self,
        stream: Stream,
        name: &str,
        protocols: Vec<Vec<u8>>,
    ) -> Result<(Stream, Option<Vec<u8>>)> {
        let builder =
            ClientConfig::builder_with_provider(Arc::new(default_provider())).with_safe_default_protocol_versions()?;
        let mut config = builder.with_root_certificates(self.0.clone()).with_no_client_auth();
        config.alpn_protocols = protocols;
        config.resumption = Resumption::disabled();
        let stream = TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into()?, stream).await?;
        let protocol = stream.get_ref().1.alpn_protocol().map(<[u8]>::to_vec);
        Ok((Stream::new(stream), protocol))
    }
}

/// The name that a SOCKS server's certificate must have, if it speaks TLS.
pub fn socks_server_name(socks: &SocksProxy) -> Option<&str> {
    Some(socks.tls.as_ref()?.server_name.as_deref().unwrap_or(&socks.host))
}

/// Fails if no connection could ever be verified with a SOCKS server's `tls`.
pub fn check_socks_tls(socks: &SocksProxy) -> Result<()> {
    if let Some(name) = socks_server_name(socks) {
        ServerName::try_from(name)
            .map_err(|_| anyhow!("no certificate can be for {name}; give egressProxy a serverName"))?;
    }
    Verifier::of_socks(socks).map(drop)
}
