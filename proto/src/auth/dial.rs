//! Dialling a coordinator.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use super::identity::provider;
use super::token::{SERVER_NAME, Token};
use crate::address::Address;
use crate::transport::http2::{FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, WINDOW_BYTES};
use crate::wire::coordinator_client::CoordinatorClient;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub type Client = CoordinatorClient<InterceptedService<Channel, Bearer>>;

/// The coordinator at the address is not the one that made the token.
#[derive(Debug, thiserror::Error)]
#[error("its certificate is not the token's, so the token is another coordinator's")]
pub struct WrongCertificate;

/// Looks the name up anew on each call, so that a coordinator may move.
///
/// Without a token there is nothing to verify the coordinator by and no secret to give away. Such
/// a connection is good only for reading an open status.
pub async fn connect(address: &Address, token: Option<&Token>) -> Result<Client> {
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    let tls = ClientTlsConfig::new().domain_name(SERVER_NAME).timeout(CONNECT_TIMEOUT);
    let endpoint = match token.map(Token::certificate_pem) {
        Some(pem) => endpoint.tls_config(tls.ca_certificate(Certificate::from_pem(pem)))?,
        None => {
            let algorithms = provider().signature_verification_algorithms;
            endpoint.tls_config_with_verifier(tls, Arc::new(AnyCertificate(algorithms)))?
        }
    };
    let channel = endpoint.connect().await.map_err(|error| {
        explain(error.into()).context(format!("cannot reach a coordinator at {address}"))
    })?;
    let bearer = token.map(|token| format!("Bearer {}", token.reveal()).parse()).transpose()?;
    Ok(CoordinatorClient::with_interceptor(channel, Bearer(bearer)))
}

/// Only the innermost cause says anything to a user.
fn explain(error: anyhow::Error) -> anyhow::Error {
    let io = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).last();
    match io.and_then(|io| io.get_ref()?.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(_)) => anyhow!(WrongCertificate),
        Some(_) => anyhow!("what listens there does not speak TLS; is it the HTTP port?"),
        None => anyhow!("{}", error.root_cause()),
    }
}

/// Adds the token to each call.
#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

/// Accepts any certificate, for a caller that has no token to verify it by.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
