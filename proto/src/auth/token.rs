//! The one string that lets a worker or a client in, and lets it recognize the coordinator.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use lockstep_files as files;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::address::Address;

/// The name in every coordinator's certificate. Trust comes from the token, not from the name.
pub const SERVER_NAME: &str = "lockstep";

/// Carries the format's version.
const PREFIX: &str = "lockstep1_";
const SECRET_BYTES: usize = 32;

/// The coordinator's certificate, which the caller verifies, and a secret, which the coordinator
/// verifies. It is sent only after the certificate has been verified.
#[derive(Clone, PartialEq)]
pub struct Token {
    text: String,
    certificate_der: Vec<u8>,
}

/// Where a caller gets the token. A file is read anew for each connection, so that it can change.
#[derive(Clone)]
pub enum TokenSource {
    Given(Token),
    File(PathBuf),
    /// The file that a coordinator of the same user on the same machine has written.
    Published,
}

impl Token {
    pub fn new(secret: [u8; SECRET_BYTES], certificate_der: Vec<u8>) -> Self {
        let encoded = BASE64_URL_SAFE_NO_PAD.encode([&secret[..], &certificate_der].concat());
        Self { text: format!("{PREFIX}{encoded}"), certificate_der }
    }

    pub fn read(path: &std::path::Path) -> Result<Self> {
        let text = files::read(path, 16 << 10)?;
        String::from_utf8_lossy(&text).parse().with_context(|| format!("in {}", path.display()))
    }

    /// Whether a file's content is a token, whole or damaged.
    pub fn looks_like_one(content: &[u8]) -> bool {
        String::from_utf8_lossy(content).contains(PREFIX)
    }

    /// The secret text. There is no `Display` or `Debug`, so that it cannot slip into a log.
    pub fn reveal(&self) -> &str {
        &self.text
    }

    pub fn certificate_der(&self) -> &[u8] {
        &self.certificate_der
    }

    pub fn certificate_pem(&self) -> String {
        pem::encode(&pem::Pem::new("CERTIFICATE", self.certificate_der.clone()))
    }

    /// Whether the value of an `authorization` header carries this token.
    pub fn admits(&self, authorization: Option<&[u8]>) -> bool {
        carries(authorization, &self.text)
    }

    /// A key for the HTTP port, where nothing can be changed. The token cannot be worked out from
    /// it, so it is safe to give to a browser.
    pub fn viewer_key(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(format!("viewer {}", self.text))[..18])
    }

    pub fn admits_viewer(&self, authorization: Option<&[u8]>) -> bool {
        self.admits(authorization) || carries(authorization, &self.viewer_key())
    }
}

fn carries(authorization: Option<&[u8]>, secret: &str) -> bool {
    let bearer = authorization.and_then(|value| value.strip_prefix(b"Bearer "));
    bearer.is_some_and(|bearer| bearer.ct_eq(secret.as_bytes()).into())
}

impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let encoded = text.strip_prefix(PREFIX).with_context(|| {
            format!("a token starts with `{PREFIX}`; `lockstep token` prints the coordinator's")
        })?;
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
        let certificate_der = bytes.get(SECRET_BYTES..).unwrap_or_default().to_vec();
        let parses = rustls::RootCertStore::empty().add(certificate_der.clone().into()).is_ok();
        ensure!(parses, "the token is damaged or cut off; copy all that `lockstep token` prints");
        Ok(Self { text: text.to_owned(), certificate_der })
    }
}

impl TokenSource {
    /// `None` if the user named no token and none is published for this address.
    pub fn load(&self, address: &Address) -> Result<Option<Token>> {
        match self {
            Self::Given(token) => Ok(Some(token.clone())),
            Self::File(path) => Token::read(path).map(Some),
            Self::Published => {
                let path = published_token_path(address.port()).filter(|path| path.exists());
                path.map(|path| Token::read(&path)).transpose()
            }
        }
    }
}

/// Where a coordinator leaves its token for its own user. `None` if the user has no home.
pub fn published_token_path(port: u16) -> Option<PathBuf> {
    Some(dirs::data_local_dir()?.join("lockstep/tokens").join(port.to_string()))
}
