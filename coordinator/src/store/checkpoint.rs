//! A checkpoint's bytes: a line with the format's version, a line of JSON, the parameters and each
//! moment as little-endian float32 in the model file's order, and the SHA-256 of all that.
//!
//! The kernels' layout is left out of it, so that tuning them needs no migration.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use lockstep_common::{ARITHMETIC_VERSION, Job, State};
use lockstep_jobs::{Curve, Epoch};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::sealed::JSON_BYTES;
use crate::record::Checkpoint;

const FIRST_LINE: &str = "lockstep checkpoint 1";

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub job: String,
    arithmetic: u32,
    pub step: u64,
    epoch_loss: f64,
    epoch_samples: u64,
    pub history: VecDeque<Epoch>,
    #[serde(default)]
    pub curve: Curve,
}

pub enum Unusable {
    /// An earlier checkpoint may stand in for it.
    Damaged,
    /// It is whole but another job's or release's, so it must be neither skipped nor replaced.
    Incompatible(String),
}

pub fn encode(job: &Job, Checkpoint { state, history, curve }: &Checkpoint) -> Vec<u8> {
    let header = serde_json::json!(Header {
        job: job.id.clone(),
        arithmetic: ARITHMETIC_VERSION,
        step: state.step,
        epoch_loss: state.epoch_loss,
        epoch_samples: state.epoch_samples,
        history: history.clone(),
        curve: curve.clone(),
    });
    let mut bytes = format!("{FIRST_LINE}\n{header}\n").into_bytes();
    bytes.reserve(size_of_val(&state.values[..]) + Sha256::output_size());
    for packed in state.values.chunks(job.plan.network.lines()) {
        bytes.extend_from_slice(bytemuck::cast_slice(&job.plan.network.unpack(packed)));
    }
    bytes.extend(Sha256::digest(&bytes));
    bytes
}

pub fn decode(job: &Job, bytes: &[u8]) -> Result<Checkpoint, Unusable> {
    let (content, hash) = bytes.split_last_chunk::<32>().ok_or(Unusable::Damaged)?;
    if Sha256::digest(content)[..] != hash[..] {
        return Err(Unusable::Damaged);
    }
    let incompatible = |reason: &str| Unusable::Incompatible(reason.to_owned());
    let mut parts = content.splitn(3, |&byte| byte == b'\n');
    let [first_line, header, floats] = [(); 3].map(|()| parts.next().unwrap_or_default());
    if first_line != FIRST_LINE.as_bytes() {
        return Err(incompatible("it has the format of a later release"));
    }
    let Header { job: id, arithmetic, step, epoch_loss, epoch_samples, history, curve } =
        serde_json::from_slice(header).map_err(|_| Unusable::Damaged)?;
    if id != job.id {
        return Err(incompatible("it belongs to another job"));
    }
    if arithmetic != ARITHMETIC_VERSION {
        return Err(incompatible("it was trained by a release that computes other bits"));
    }

    let network = &job.plan.network;
    let buffers = floats.chunks_exact(network.parameters() * size_of::<f32>());
    let values = buffers.flat_map(|bytes| network.pack(&bytemuck::pod_collect_to_vec(bytes)));
    let state = State { step, epoch_loss, epoch_samples, values: Vec::from_iter(values).into() };
    state.check(&job.plan).map_err(|_| Unusable::Damaged)?;
    Ok(Checkpoint { state, history, curve })
}

/// The header of a checkpoint that is whole, or `None`. It keeps no tensor in memory.
pub(super) fn read_header(path: &Path) -> std::io::Result<Option<Header>> {
    let file = File::open(path)?;
    let Some(length) = file.metadata()?.len().checked_sub(Sha256::output_size() as u64) else {
        return Ok(None);
    };
    let (mut content, mut lines) = (BufReader::new(file).take(length), [Vec::new(), Vec::new()]);
    let (mut hasher, mut hash) = (Sha256::new(), Vec::new());
    for line in &mut lines {
        content.by_ref().take(JSON_BYTES).read_until(b'\n', line)?;
        hasher.update(line);
    }
    std::io::copy(&mut content, &mut hasher)?;
    content.into_inner().read_to_end(&mut hash)?;
    Ok(serde_json::from_slice(&lines[1]).ok().filter(|_| hasher.finalize()[..] == hash[..]))
}
