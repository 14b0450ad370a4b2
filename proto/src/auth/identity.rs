//! A key and its self-signed certificate, and TLS between two workers that know each other's.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData, date_time_ymd};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use sha2::{Digest, Sha256};

use super::token::SERVER_NAME;

pub struct Identity {
    key: KeyPair,
    certificate: CertificateDer<'static>,
}

impl Identity {
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate()?;
        let mut parameters = CertificateParams::new([SERVER_NAME.to_owned()])?;
        // A verifier looks a certificate up by this name, and tries only a few that share one.
        let hash = BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(key.der_bytes())[..9]);
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::CommonName, format!("{SERVER_NAME} {hash}"));
        // An unattended cluster must not stop because a date has passed or a clock is wrong.
        (parameters.not_before, parameters.not_after) =
            (date_time_ymd(1970, 1, 1), date_time_ymd(9999, 12, 31));
        Ok(Self { certificate: parameters.self_signed(&key)?.into(), key })
    }

    pub fn certificate_der(&self) -> &[u8] {
        &self.certificate
    }

    pub fn key_pem(&self) -> String {
        self.key.serialize_pem()
    }

    /// For dialling the one worker that has this certificate.
    pub fn client_config(&self, certificate: &[u8]) -> Result<ClientConfig> {
        Ok(ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trust([certificate])?)
            .with_client_auth_cert(vec![self.certificate.clone()], self.key_der())?)
    }

    /// For admitting only the workers that have one of these certificates. There must be one.
    pub fn server_config<'a>(
        &self,
        certificates: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<ServerConfig> {
        let trusted = trust(certificates)?.into();
        let verifier = WebPkiClientVerifier::builder_with_provider(trusted, provider());
        Ok(ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clear_root_hint_subjects().build()?)
            .with_single_cert(vec![self.certificate.clone()], self.key_der())?)
    }

    fn key_der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.serialize_der().into())
    }
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is what tonic uses too")]
pub(super) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn trust<'a>(certificates: impl IntoIterator<Item = &'a [u8]>) -> Result<RootCertStore> {
    let mut trusted = RootCertStore::empty();
    certificates.into_iter().try_for_each(|certificate| trusted.add(certificate.into()))?;
    Ok(trusted)
}
