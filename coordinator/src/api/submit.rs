//! Takes a submission and its inputs, checks its jobs, and stores them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::limits;
use lockstep_jobs::{DATA_FILE_BYTES, InputFile, Submission, Ticket, check_fits};
use lockstep_proto::wire::{self, upload};
use tokio::task::spawn_blocking;
use tonic::Streaming;
use tracing::info;

use super::service::JobService;
use crate::messages::Event;
use crate::store::state::StateFolder;

/// An upload that is silent for this long is ended, since others wait for it.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);

/// An upload is refused and not queued, because it would fill its connection's buffers meanwhile.
#[derive(Debug, thiserror::Error)]
#[error("another upload is under way; try again")]
pub(super) struct Busy;

pub(super) async fn submit(
    service: &JobService,
    mut uploads: Streaming<wire::Upload>,
) -> Result<wire::Receipt> {
    let mut next = async || {
        let message = tokio::time::timeout(UPLOAD_TIMEOUT, uploads.message()).await;
        anyhow::Ok(message.context("the upload has stalled")??.and_then(|upload| upload.kind))
    };
    let Some(upload::Kind::Submission(request)) = next().await? else {
        bail!("an upload must begin with the submission");
    };
    let (mut data, mut start, mut _uploading) = (Vec::new(), Vec::new(), None);
    while let Some(upload) = next().await? {
        if _uploading.is_none() {
            _uploading = Some(service.uploading.try_lock().map_err(|_| Busy)?);
        }
        let (file, piece, limit) = match upload {
            upload::Kind::Data(piece) => (&mut data, piece, DATA_FILE_BYTES),
            upload::Kind::Start(piece) => (&mut start, piece, limits::MODEL_BYTES),
            _ => bail!("an upload has one submission"),
        };
        let length = (file.len() + piece.len()) as u64;
        ensure!(length <= limit, "a file is past the limit of {limit} bytes");
        // While it is loaded, the file and its decoded content are both in memory.
        check_fits(2 * length, service.memory_bytes, "or more at the coordinator")?;
        file.extend_from_slice(&piece);
    }

    let _changing = service.changing.lock().await;
    let receipt = accept(service, request, [data, start]).await;
    if receipt.is_err() {
        service.on_disk(StateFolder::remove_unused_inputs).await?;
    }
    receipt
}

/// `files` are the uploaded data and starting model. Either is empty if it was not sent.
async fn accept(
    service: &JobService,
    request: wire::Submission,
    files: [Vec<u8>; 2],
) -> Result<wire::Receipt> {
    let (state, named) = (service.state.clone(), request.clone());
    let receipt = spawn_blocking(move || store_inputs(&state, &named, files)).await??;
    if receipt.lacks_data || receipt.lacks_start {
        return Ok(receipt);
    }
    let (state, fresh) = (service.state.clone(), request.fresh);
    let check = move || {
        let inputs = state.inputs.load(&request.data, request.start.as_deref())?;
        // Hashing on the global pool would hold up the running jobs' updates.
        rayon::ThreadPoolBuilder::new().build()?.install(|| Submission::new(&request, &inputs))
    };
    let (submission, tickets) = spawn_blocking(check).await??;
    let largest_worker = service.handle.call(|cluster, _| cluster.largest_worker_bytes()).await?;
    for Ticket { memory, .. } in &tickets {
        check_fits(memory.at_coordinator(1), service.memory_bytes, "at the coordinator")?;
        check_fits(memory.worker, largest_worker, "at the largest worker")?;
    }
    let id = submission.id.clone();
    store_jobs(service, submission, tickets, fresh).await?;
    Ok(wire::Receipt { id, ..receipt })
}

/// Returns which inputs are still lacking.
fn store_inputs(
    state: &StateFolder,
    request: &wire::Submission,
    files: [Vec<u8>; 2],
) -> Result<wire::Receipt> {
    for file in files.into_iter().filter(|bytes| !bytes.is_empty()).map(InputFile::new) {
        let is_named = file.hash == request.data || Some(&file.hash) == request.start.as_ref();
        ensure!(is_named, "an upload is not the file that the submission names");
        state.store(&file)?;
    }
    let has_start = request.start.as_ref().map_or(Ok(true), |hash| state.inputs.has(hash))?;
    let has_data = state.inputs.has(&request.data)?;
    Ok(wire::Receipt { lacks_data: !has_data, lacks_start: !has_start, id: String::new() })
}

/// The new jobs exist only once the submission is stored, and none of them runs before that.
async fn store_jobs(
    service: &JobService,
    mut submission: Submission,
    mut tickets: Vec<Ticket>,
    fresh: bool,
) -> Result<()> {
    let (known, earlier) = service.tickets_and_submissions().await?;
    StateFolder::make_latest(&mut submission, &mut tickets, &known, &earlier)?;
    let is_known = |ticket: &Ticket| known.iter().any(|old| old.id == ticket.id);
    let (resubmitted, new): (Vec<_>, Vec<_>) = tickets.into_iter().partition(is_known);
    let mut records = Vec::new();
    for ticket in new {
        records.push(service.on_disk(move |state| state.submit_job(ticket, fresh)).await?);
    }
    let store = |state: &StateFolder| {
        state.write_submission(&submission)?;
        info!("{} is submitted, with {} job(s)", submission.id, submission.jobs.len());
        Ok(Event::Submitted(submission, records))
    };
    service.change(store).await?;
    for ticket in resubmitted {
        let submit = move |state: &StateFolder| state.submit_job(ticket, fresh);
        service.change(|state| Ok(Event::TicketChanged(submit(state)?.into()))).await?;
    }
    Ok(())
}
