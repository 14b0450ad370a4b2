//! A model that a user names: by its file, or by the id of a coordinator's job.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use lockstep_common::{Model, limits};
use lockstep_jobs::{LATEST, MODEL, Selection};

use super::connection::Connection;
use crate::output::results;

/// The heading of [`Connection`]'s flags in the help of a command that takes a model.
pub const JOB_ID_HEADING: &str = "Where a job's id stands for a model";

#[derive(Args)]
pub struct ModelFlags {
    /// A model.safetensors that Lockstep wrote, or a coordinator's job or sweep: its id, or `latest`
    #[arg(index = 1, value_name = "MODEL")]
    pub name: PathBuf,

    #[command(flatten, next_help_heading = JOB_ID_HEADING)]
    connection: Connection,
}

impl ModelFlags {
    pub async fn load(&self) -> Result<Model> {
        decode(&self.name, &self.read_result(MODEL).await?)
    }

    pub async fn read_result(&self, file: &str) -> Result<Vec<u8>> {
        read_result(&self.name, file, Some(&self.connection)).await
    }
}

/// Reads one of the results that go with a model: a file beside the model's, or a file of the job
/// that `model` names. Without a `connection`, `model` is always a file.
pub async fn read_result(
    model: &Path,
    file: &str,
    connection: Option<&Connection>,
) -> Result<Vec<u8>> {
    let is_id = |name: &&str| *name == LATEST || name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let id = model.to_str().filter(is_id).filter(|_| !model.is_file());
    let Some((id, connection)) = id.zip(connection) else {
        let path = if file == MODEL { model.to_owned() } else { model.with_file_name(file) };
        return lockstep_files::read(&path, limits::MODEL_BYTES);
    };
    let mut client = connection.client().await.with_context(|| format!("there is no file {id}"))?;
    let status = client.status().await?;
    client.result(results::best_job(&Selection::find(&status, id)?)?, file).await
}

pub fn decode(name: &Path, bytes: &[u8]) -> Result<Model> {
    let name = name.display();
    Model::decode(bytes).with_context(|| format!("{name} is not a usable Lockstep model"))
}
