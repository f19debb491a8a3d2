//! The certificate authority that guests trust, and the certificates with which the proxy answers them.

use std::sync::Arc;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::{
    ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer, server::NoServerSessionStorage,
};

use crate::trust::pem;

/// A key and its certificate. It is kept in this form, so fields are only ever added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    /// The certificate's common name.
    name: String,
    /// PKCS #8, in base 64.
    key: String,
    /// PEM.
    certificate: String,
}

impl Authority {
    pub fn generate() -> Result<Self> {
        // A snapshot may come to trust several, which programs tell apart by name.
        let name = format!("aenv egress proxy {}", aenv_api::id::short());
        let key = KeyPair::generate()?;
        let certificate = pem(own_parameters(&name).self_signed(&key)?.der());
        Ok(Self { name, key: BASE64_STANDARD.encode(key.serialize_der()), certificate })
    }

    /// PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub(crate) fn signer(&self) -> Result<Signer> {
        let key = BASE64_STANDARD.decode(&self.key).ok().and_then(|key| KeyPair::try_from(key).ok());
        Ok(Signer(Issuer::new(own_parameters(&self.name), key.context("the authority's key is damaged")?)))
    }
}

pub struct Signer(Issuer<'static, KeyPair>);

impl Signer {
    /// For one connection. Its key is new, so that its serial number, which is made from the key, is too.
    pub fn server_config(&self, name: &str, protocol: Option<&[u8]>) -> Result<Arc<ServerConfig>> {
        let mut parameters = named("aenv egress proxy", CertificateParams::new([name.to_owned()])?);
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![parameters.signed_by(&key, &self.0)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let builder =
            ServerConfig::builder_with_provider(Arc::new(default_provider())).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols.extend(protocol.map(<[u8]>::to_vec));
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

fn own_parameters(name: &str) -> CertificateParams {
    let mut parameters = named(name, CertificateParams::default());
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

/// The dates are wide, since snapshots are kept for any time and a task may set its guest's clock.
fn named(name: &str, mut parameters: CertificateParams) -> CertificateParams {
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = date_time_ymd(2000, 1, 1);
    parameters.not_after = date_time_ymd(2200, 1, 1);
    parameters
}
