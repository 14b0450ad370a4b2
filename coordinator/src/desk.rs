//! What users ask of a coordinator's jobs. A change is on the disk before the cluster hears of it,
//! and before the caller gets an answer.

use std::fs::File;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use lockstep_common::limits;
use lockstep_proto::CHUNK_BYTES;
use lockstep_proto::wire::control_request::Verb;
use lockstep_proto::wire::{self, upload};
use tokio::io::AsyncRead;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;
use tonic::Streaming;
use tracing::info;

use crate::chores::Thread;
use crate::driver::Handle;
use crate::machine::{DesiredState, Epoch, Event, Record, Submission, Ticket, check_fits};
use crate::storage::{self, DATA_FILE_BYTES, InputFile, MODEL, StateFolder};
use lockstep_proto::printable;

/// How long a pause or a cancellation waits for the job's last checkpoint.
const CLOSING_PATIENCE: Duration = Duration::from_secs(20);
const CLOSING_CHECK: Duration = Duration::from_millis(10);
/// An upload that is silent for so long is ended, since others wait for it.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Desk {
    pub state: Arc<StateFolder>,
    pub handle: Handle,
    disk: Thread,
    memory_bytes: u64,
    /// Held for each change, so that what it has checked stays true.
    turn: Mutex<()>,
    /// An upload lies in memory, so there is one at a time.
    upload: Mutex<()>,
}

/// An upload that waited for its turn would fill its connection's buffers meanwhile.
#[derive(Debug, thiserror::Error)]
#[error("another upload is under way; try again")]
pub(crate) struct Busy;

impl Desk {
    pub fn new(state: Arc<StateFolder>, handle: Handle, disk: Thread, memory_bytes: u64) -> Self {
        Self { state, handle, disk, memory_bytes, turn: Mutex::new(()), upload: Mutex::new(()) }
    }

    pub async fn receive(&self, mut uploads: Streaming<wire::Upload>) -> Result<wire::Receipt> {
        let mut next = async || {
            let message = tokio::time::timeout(UPLOAD_PATIENCE, uploads.message()).await;
            anyhow::Ok(message.context("the upload has stalled")??.and_then(|upload| upload.kind))
        };
        let Some(upload::Kind::Submission(submission)) = next().await? else {
            bail!("an upload must begin with the submission");
        };
        let (mut data, mut start, mut _uploading) = (Vec::new(), Vec::new(), None);
        while let Some(upload) = next().await? {
            if _uploading.is_none() {
                _uploading = Some(self.upload.try_lock().map_err(|_| Busy)?);
            }
            let (file, piece, limit) = match upload {
                upload::Kind::Data(piece) => (&mut data, piece, DATA_FILE_BYTES),
                upload::Kind::Start(piece) => (&mut start, piece, limits::MODEL_BYTES),
                _ => bail!("an upload has one submission"),
            };
            let length = (file.len() + piece.len()) as u64;
            ensure!(length <= limit, "a file is past the limit of {limit} bytes");
            check_fits(2 * length, self.memory_bytes, "or more at the coordinator")?;
            file.extend_from_slice(&piece);
        }

        let _turn = self.turn.lock().await;
        let receipt = self.submit(submission, [data, start]).await;
        if receipt.is_err() {
            self.on_disk(StateFolder::remove_unused_inputs).await?;
        }
        receipt
    }

    /// Each id is a job's or a sweep's. Returns the jobs that the verb has applied to.
    pub async fn control(&self, verb: Verb, ids: Vec<String>) -> Result<Vec<String>> {
        let _turn = self.turn.lock().await;
        let (tickets, mut submissions) = self.known().await?;
        let named =
            |submission: &mut Submission| submission.is_sweep() && ids.contains(&submission.id);
        let sweeps: Vec<_> = submissions.extract_if(.., named).collect();
        let is_known = |id: &&str| tickets.iter().any(|ticket| ticket.id == *id);
        // Removing a sweep leaves the jobs that other submissions have too.
        let is_kept = |id: &&str| {
            verb == Verb::Remove && submissions.iter().any(|other| other.job_ids().contains(id))
        };
        let members = sweeps.iter().flat_map(Submission::job_ids).filter(is_known);
        let alone = ids.iter().filter(|id| sweeps.iter().all(|sweep| sweep.id != **id));
        let jobs = members.filter(|id| !is_kept(id)).chain(alone.map(String::as_str));
        let jobs: Vec<String> = jobs.unique().map(str::to_owned).collect();

        let (mut changed, mut refusals) = (Vec::new(), Vec::new());
        for id in jobs {
            match self.control_job(verb, &id).await? {
                Ok(()) => changed.push(id),
                Err(reason) => refusals.push((id, reason)),
            }
        }
        let mut has_removed_sweep = false;
        for sweep in sweeps.into_iter().filter(|_| verb == Verb::Remove) {
            if !refusals.iter().any(|(id, _)| sweep.job_ids().contains(&id.as_str())) {
                self.remove_submission(sweep.id).await?;
                has_removed_sweep = true;
            }
        }
        let refusal = refusals.pop().map_or("no job is named".to_owned(), |(_, reason)| reason);
        ensure!(!changed.is_empty() || has_removed_sweep, refusal);
        match verb {
            Verb::Pause | Verb::Cancel => self.wait_until_closed(&changed).await?,
            Verb::Remove => self.remove_unused().await?,
            _ => {}
        }
        Ok(changed)
    }

    /// The inner error says why the verb does not apply to the job.
    async fn control_job(&self, verb: Verb, id: &str) -> Result<Result<(), String>> {
        let record = self.record(id.to_owned()).await?;
        let state = record.status().state;
        let wish = match (verb, &*state) {
            (Verb::Pause, "waiting" | "paused") => Some(DesiredState::Pause),
            (Verb::Cancel, "waiting" | "paused" | "cancelled") => Some(DesiredState::Cancel),
            (Verb::Resume, "waiting" | "paused" | "cancelled" | "failed") => {
                Some(DesiredState::Run)
            }
            (Verb::Remove, "done" | "failed" | "cancelled") => None,
            (Verb::Remove, _) => {
                return Ok(Err(format!("job {id} has not ended; cancel it first")));
            }
            _ => return Ok(Err(format!("job {id} has ended: its state is {state}"))),
        };
        match wish {
            Some(wish) => {
                self.change(move |state| {
                    state.update_job(Ticket { desired: wish, ..record.ticket })
                })
                .await?
            }
            None => self.remove_job(id.to_owned()).await?,
        }
        info!("job {id}: a user has asked to {} it", verb.as_str_name().to_lowercase());
        Ok(Ok(()))
    }

    /// The epochs with a number above `after`.
    pub async fn epochs(&self, id: String, after: u64) -> Result<Vec<wire::Epoch>> {
        let later = move |epoch: &Epoch| (epoch.epoch > after).then(|| epoch.into());
        let Record { ticket, .. } = self.record(id.clone()).await?;
        let of_open_job = self.handle.ask(move |cluster, _| {
            cluster.job(&id).map(|(_, history)| history.iter().filter_map(later).collect())
        });
        if let Some(epochs) = of_open_job.await? {
            return Ok(epochs);
        }
        self.on_disk(move |state| {
            Ok(state.progress(&ticket.id).history.iter().filter_map(later).collect())
        })
        .await
    }

    /// One of the files that a job leaves when it is done, a piece at a time.
    pub async fn result(
        &self,
        id: String,
        name: String,
    ) -> Result<ReaderStream<Pin<Box<dyn AsyncRead + Send>>>> {
        let reader: Pin<Box<dyn AsyncRead + Send>> = if name == MODEL {
            Box::pin(tokio::fs::File::from_std(self.model(id).await?))
        } else {
            let (state, ticket) = (self.state.clone(), self.finished(id).await?);
            let bytes = spawn_blocking(move || storage::small_result(&state, &ticket, &name));
            Box::pin(std::io::Cursor::new(bytes.await??))
        };
        Ok(ReaderStream::with_capacity(reader, CHUNK_BYTES))
    }

    /// The model's file, once it has been found whole or been rebuilt.
    pub async fn model(&self, id: String) -> Result<File> {
        let (state, ticket) = (self.state.clone(), Arc::new(self.finished(id).await?));
        let checked = ticket.clone();
        match spawn_blocking(move || storage::open_model(&state, &checked)).await?? {
            Some(file) => Ok(file),
            None => self.on_disk(move |state| storage::rebuild_model(state, &ticket)).await,
        }
    }

    async fn finished(&self, id: String) -> Result<Ticket> {
        let record = self.record(id).await?;
        let wire::JobStatus { id, state, .. } = record.status();
        ensure!(record.is_done(), "job {id} has no results: its state is {state}");
        Ok(record.ticket)
    }

    pub async fn record(&self, id: String) -> Result<Record> {
        let find = move |cluster: &mut crate::Cluster, _| {
            cluster
                .record(&id)
                .cloned()
                .with_context(|| format!("there is no job {}", printable(&id)))
        };
        self.handle.ask(find).await?
    }

    async fn submit(
        &self,
        submission: wire::Submission,
        files: [Vec<u8>; 2],
    ) -> Result<wire::Receipt> {
        let (state, fresh) = (self.state.clone(), submission.fresh);
        let check = move || {
            for bytes in files.into_iter().filter(|bytes| !bytes.is_empty()) {
                let file = InputFile::new(bytes);
                let is_named =
                    file.hash == submission.data || Some(&file.hash) == submission.start.as_ref();
                ensure!(is_named, "an upload is not the file that the submission names");
                state.inputs.store(&file)?;
            }
            let lacks_data = !state.inputs.has(&submission.data)?;
            let lacks_start =
                !submission.start.as_ref().map_or(Ok(true), |hash| state.inputs.has(hash))?;
            let receipt = wire::Receipt { lacks_data, lacks_start, id: String::new() };
            if lacks_data || lacks_start {
                return Ok(Err(receipt));
            }
            let inputs = state.inputs.load(&submission.data, submission.start.as_deref())?;
            // The global pool is the updates'.
            let pool = rayon::ThreadPoolBuilder::new().build()?;
            pool.install(|| Submission::new(&submission, &inputs)).map(Ok)
        };
        let (mut submission, mut tickets) = match spawn_blocking(check).await?? {
            Ok(checked) => checked,
            Err(lacking) => return Ok(lacking),
        };
        for ticket in tickets.clone() {
            check_fits(ticket.memory.at_coordinator(1), self.memory_bytes, "at the coordinator")?;
            self.handle.ask(move |cluster, _| cluster.check_workers_fit(&ticket)).await??;
        }
        let (known, earlier) = self.known().await?;
        StateFolder::number(&mut submission, &mut tickets, &known, &earlier)?;
        let is_known = |ticket: &Ticket| known.iter().any(|old| old.id == ticket.id);
        let (again, new): (Vec<_>, Vec<_>) = tickets.into_iter().partition(is_known);

        // The new tickets count only once the submission is stored, and nothing runs before that.
        let mut records = Vec::new();
        for ticket in new {
            records.push(self.on_disk(move |state| state.submit_job(ticket, fresh)).await?);
        }
        let (id, stored) = (submission.id.clone(), submission.clone());
        self.on_disk(move |state| state.write_submission(&stored)).await?;
        info!("{id} is submitted, with {} job(s)", submission.jobs.len());
        self.apply(Event::Submitted(submission, records)).await?;
        for ticket in again {
            self.change(move |state| state.submit_job(ticket, fresh)).await?;
        }
        Ok(wire::Receipt { id, ..wire::Receipt::default() })
    }

    async fn change(
        &self,
        store: impl FnOnce(&StateFolder) -> Result<Record> + Send + 'static,
    ) -> Result<()> {
        self.apply(Event::Filed(self.on_disk(store).await?.into())).await
    }

    async fn apply(&self, event: Event) -> Result<()> {
        self.handle.ask(|cluster, now| cluster.handle(now, event)).await
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        task: impl FnOnce(&StateFolder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = self.state.clone();
        self.disk.run(move || state.check_exists().and_then(|()| task(&state))).await
    }

    async fn remove_job(&self, id: String) -> Result<()> {
        self.wait_until_closed(std::slice::from_ref(&id)).await?;
        ensure!(!self.is_open(id.clone()).await?, "job {id} is still being saved; try again");
        let folder = id.clone();
        self.on_disk(move |state| state.remove_job(&folder)).await?;
        self.handle.ask(move |cluster, _| cluster.forget(&id)).await
    }

    async fn remove_submission(&self, id: String) -> Result<()> {
        let file = id.clone();
        self.on_disk(move |state| state.remove_submission(&file)).await?;
        self.handle.ask(move |cluster, _| cluster.forget_submission(&id)).await
    }

    /// Removes the submissions and the inputs that no job is left in or uses.
    async fn remove_unused(&self) -> Result<()> {
        let (tickets, submissions) = self.known().await?;
        for submission in submissions {
            if !tickets.iter().any(|ticket| submission.job_ids().contains(&&*ticket.id)) {
                self.remove_submission(submission.id).await?;
            }
        }
        self.on_disk(StateFolder::remove_unused_inputs).await
    }

    async fn wait_until_closed(&self, ids: &[String]) -> Result<()> {
        let closed = async {
            for id in ids {
                while self.is_open(id.clone()).await? {
                    tokio::time::sleep(CLOSING_CHECK).await;
                }
            }
            Ok(())
        };
        tokio::time::timeout(CLOSING_PATIENCE, closed).await.unwrap_or(Ok(()))
    }

    async fn is_open(&self, id: String) -> Result<bool> {
        self.handle.ask(move |cluster, _| cluster.is_open(&id)).await
    }

    async fn known(&self) -> Result<(Vec<Ticket>, Vec<Submission>)> {
        let copy = |cluster: &mut crate::Cluster, _| {
            let tickets = cluster.records().map(|record| record.ticket.clone());
            (tickets.collect(), cluster.submissions().to_vec())
        };
        self.handle.ask(copy).await
    }
}
