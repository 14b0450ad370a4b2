//! The coordinator's key and token: made at the first start, and closed to other users.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_files::{self as files, Access};
use lockstep_proto::Token;
use tokio::sync::watch;
use tonic::transport::Identity;
use tracing::{info, warn};

const FOLDER: &str = "credentials";
const KEY_FILE: &str = "key.pem";
/// Written last, so that its presence says that both are whole.
const TOKEN_FILE: &str = "token";

/// How soon a running coordinator notices that its token was rotated.
const ROTATION_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Credentials {
    key_pem: String,
    token: Token,
    /// Where the token is stored, if anywhere.
    token_file: Option<PathBuf>,
    /// Where it is copied for the workers and clients on this machine.
    published_file: Option<PathBuf>,
}

impl Credentials {
    /// New ones, which last as long as the process.
    pub fn generate() -> Result<Self> {
        let identity = lockstep_proto::Identity::generate()?;
        let token = with_new_secret(identity.certificate_der())?;
        Ok(Self { key_pem: identity.key_pem(), token, token_file: None, published_file: None })
    }

    /// Reads a state folder's credentials, after making them if it has none.
    pub fn open(state: &Path) -> Result<Self> {
        let folder = state.join(FOLDER);
        let (key_file, token_file) = (folder.join(KEY_FILE), folder.join(TOKEN_FILE));
        if !token_file.exists() {
            let Self { key_pem, token, .. } = Self::generate()?;
            files::create_folder(&folder, Access::Owner)?;
            files::write(&key_file, key_pem.as_bytes(), Access::Owner)?;
            write_token(&token_file, &token)?;
        }
        let key_pem = String::from_utf8_lossy(&files::read(&key_file, 16 << 10)?).into_owned();
        let token = Token::read(&token_file)?;
        Ok(Self { key_pem, token, token_file: Some(token_file), published_file: None })
    }

    /// The token in a state folder, whose coordinator may be running. Rotating keeps the
    /// certificate and replaces the secret.
    pub fn stored_token(state: &Path, rotate: bool) -> Result<Token> {
        let file = state.join(FOLDER).join(TOKEN_FILE);
        ensure!(
            file.try_exists().with_context(|| format!("cannot read {}", file.display()))?,
            "{} has no credentials: name a coordinator's folder with --state, once it has started",
            state.display()
        );
        let mut token = Token::read(&file)?;
        if rotate {
            token = with_new_secret(token.certificate_der())?;
            write_token(&file, &token)?;
            // So that the new token works, and the old one does not, once this returns.
            std::thread::sleep(2 * ROTATION_POLL_INTERVAL);
        }
        Ok(token)
    }

    pub fn token(&self) -> &Token {
        &self.token
    }

    /// Copies the token to a file now, and again whenever it is rotated.
    pub fn publish(&mut self, file: PathBuf) -> Result<()> {
        file.parent().map_or(Ok(()), |folder| files::create_folder(folder, Access::Owner))?;
        let old = files::read_if_exists(&file, 16 << 10)?.unwrap_or_default();
        ensure!(
            old.is_empty() || Token::looks_like_one(&old),
            "{} exists already, and holds no token; name another file",
            file.display()
        );
        write_token(&file, &self.token)?;
        self.published_file = Some(file);
        Ok(())
    }

    /// The receiver follows the token as it is rotated.
    pub(crate) fn into_identity_and_token(self) -> (Identity, watch::Receiver<Token>) {
        let identity = Identity::from_pem(self.token.certificate_pem(), self.key_pem);
        let (current, watched) = watch::channel(self.token);
        if let Some(file) = self.token_file {
            tokio::spawn(follow_rotations(file, self.published_file, current));
        }
        (identity, watched)
    }
}

async fn follow_rotations(
    file: PathBuf,
    published: Option<PathBuf>,
    current: watch::Sender<Token>,
) {
    loop {
        tokio::time::sleep(ROTATION_POLL_INTERVAL).await;
        if let Some(token) = Token::read(&file).ok().filter(|token| *token != *current.borrow()) {
            // Publish it first, so that local workers find it when they are disconnected.
            if let Some(Err(error)) = published.as_ref().map(|file| write_token(file, &token)) {
                warn!("{error:#}");
            }
            info!("the token has been rotated; the old one is revoked");
            current.send_replace(token);
        }
    }
}

fn with_new_secret(certificate_der: &[u8]) -> Result<Token> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    Ok(Token::new(secret, certificate_der.to_vec()))
}

/// Leaves a file alone if it has the token: a restart must not need room on the disk, and a
/// mounted Secret cannot be written.
fn write_token(file: &Path, token: &Token) -> Result<()> {
    if Token::read(file).is_ok_and(|found| found == *token) {
        return Ok(());
    }
    files::write(file, format!("{}\n", token.reveal()).as_bytes(), Access::Owner)
}
