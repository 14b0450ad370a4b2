//! What users ask of a coordinator's jobs. A change is on the disk before the cluster hears of it,
//! and before the caller gets an answer.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{files, limits};
use lockstep_proto::wire::control_request::Verb;
use lockstep_proto::wire::{self, upload};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tonic::Streaming;
use tracing::info;

use crate::chores::Thread;
use crate::driver::Handle;
use crate::machine::{Epoch, Event, Record, Scores, Ticket, Wish};
use crate::session::printable;
use crate::storage::{DATA_FILE_BYTES, InputFile, RESULTS, StateFolder};

/// How long a pause or a cancellation waits for the job's last checkpoint.
const CLOSING_PATIENCE: Duration = Duration::from_secs(20);
const CLOSING_CHECK: Duration = Duration::from_millis(10);

pub(crate) struct Desk {
    pub state: Arc<StateFolder>,
    pub handle: Handle,
    disk: Thread,
    /// Held for each change, so that what it has checked stays true.
    turn: Mutex<()>,
    /// An upload lies in memory, so there is one at a time.
    upload: Mutex<()>,
}

impl Desk {
    pub fn new(state: Arc<StateFolder>, handle: Handle, disk: Thread) -> Self {
        Self { state, handle, disk, turn: Mutex::new(()), upload: Mutex::new(()) }
    }

    pub async fn receive(&self, mut uploads: Streaming<wire::Upload>) -> Result<wire::Receipt> {
        let first = uploads.message().await?.and_then(|upload| upload.kind);
        let Some(upload::Kind::Submission(submission)) = first else {
            bail!("an upload must begin with the submission");
        };
        let (mut data, mut start, mut _uploading) = (Vec::new(), Vec::new(), None);
        while let Some(upload) = uploads.message().await? {
            if _uploading.is_none() {
                _uploading = Some(self.upload.lock().await);
            }
            let (file, piece, limit) = match upload.kind {
                Some(upload::Kind::Data(piece)) => (&mut data, piece, DATA_FILE_BYTES),
                Some(upload::Kind::Start(piece)) => (&mut start, piece, limits::MODEL_BYTES),
                _ => bail!("an upload has one submission"),
            };
            ensure!(
                (file.len() + piece.len()) as u64 <= limit,
                "a file is past the limit of {limit} bytes"
            );
            file.extend_from_slice(&piece);
        }

        let _turn = self.turn.lock().await;
        let receipt = self.submit(submission, [data, start]).await;
        if receipt.is_err() {
            self.remove_unused_inputs().await?;
        }
        receipt
    }

    /// Returns those of the jobs that the verb applies to.
    pub async fn control(&self, verb: Verb, ids: Vec<String>) -> Result<Vec<String>> {
        let _turn = self.turn.lock().await;
        let (mut changed, mut refusal) = (Vec::new(), None);
        for id in ids {
            let record = self.record(id.clone()).await?;
            let state = record.status().state;
            let wish = match (verb, &*state) {
                (Verb::Pause, "waiting" | "paused") => Some(Wish::Pause),
                (Verb::Cancel, "waiting" | "paused" | "cancelled") => Some(Wish::Cancel),
                (Verb::Resume, "waiting" | "paused" | "cancelled" | "failed") => Some(Wish::Run),
                (Verb::Remove, "done" | "failed" | "cancelled") => None,
                (Verb::Remove, _) => {
                    refusal = Some(format!("job {id} has not ended; cancel it first"));
                    continue;
                }
                _ => {
                    refusal = Some(format!("job {id} has ended: its state is {state}"));
                    continue;
                }
            };
            match wish {
                Some(wish) => {
                    self.change(move |state| state.note(Ticket { wish, ..record.ticket })).await?
                }
                None => self.remove(id.clone()).await?,
            }
            info!("job {id}: a user has asked to {} it", verb.as_str_name().to_lowercase());
            changed.push(id);
        }
        ensure!(!changed.is_empty(), refusal.unwrap_or_else(|| "no job is named".to_owned()));
        match verb {
            Verb::Pause | Verb::Cancel => self.wait_until_closed(&changed).await?,
            Verb::Remove => self.remove_unused_inputs().await?,
            _ => {}
        }
        Ok(changed)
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
        let state = self.state.clone();
        self.disk
            .run(move || Ok(state.progress(&ticket.id).history.iter().filter_map(later).collect()))
            .await
    }

    pub async fn result(&self, id: String, name: String) -> Result<Vec<u8>> {
        let path = self.result_path(id, &name).await?;
        spawn_blocking(move || files::read(&path, limits::MODEL_BYTES)).await?
    }

    /// Of one of the files that a job leaves when it is done.
    pub async fn result_path(&self, id: String, name: &str) -> Result<PathBuf> {
        ensure!(RESULTS.contains(&name), "a job leaves {}, and no other file", RESULTS.join(", "));
        let record = self.record(id).await?;
        let wire::JobStatus { id, state, .. } = record.status();
        ensure!(record.is_done(), "job {id} has no results: its state is {state}");
        Ok(self.state.job_path(&id).join(name))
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
                return Ok((receipt, Vec::new()));
            }
            let inputs = state.inputs.load(&submission.data, submission.start.as_deref())?;
            // The global pool is the updates'.
            let pool = rayon::ThreadPoolBuilder::new().build()?;
            let tickets = pool.install(|| Ticket::all(&submission, &inputs))?;
            Ok((wire::Receipt { id: tickets[0].submitted_as.clone(), ..receipt }, tickets))
        };
        let (receipt, tickets) = spawn_blocking(check).await??;
        for ticket in StateFolder::number(tickets, &self.records().await?)? {
            info!("job {} ({}) is submitted", ticket.id, ticket.name);
            self.change(move |state| state.file(ticket, fresh)).await?;
        }
        Ok(receipt)
    }

    async fn change(
        &self,
        store: impl FnOnce(&StateFolder) -> Result<Record> + Send + 'static,
    ) -> Result<()> {
        let state = self.state.clone();
        let record = self.disk.run(move || store(&state)).await?;
        self.handle.ask(|cluster, now| cluster.handle(now, Event::Filed(record.into()))).await
    }

    async fn remove(&self, id: String) -> Result<()> {
        self.wait_until_closed(std::slice::from_ref(&id)).await?;
        let (state, folder) = (self.state.clone(), id.clone());
        ensure!(!self.is_open(id.clone()).await?, "job {id} is still being saved; try again");
        self.disk.run(move || state.remove(&folder)).await?;
        self.handle.ask(move |cluster, _| cluster.forget(&id)).await
    }

    async fn remove_unused_inputs(&self) -> Result<()> {
        let (state, records) = (self.state.clone(), self.records().await?);
        let used =
            records.into_iter().flat_map(|r| [Some(r.ticket.data), r.ticket.start]).flatten();
        self.disk.run(move || state.inputs.keep_only(&used.collect())).await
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

    async fn records(&self) -> Result<Vec<Record>> {
        self.handle.ask(|cluster, _| cluster.records().cloned().collect()).await
    }
}

impl From<&Epoch> for wire::Epoch {
    fn from(from: &Epoch) -> Self {
        let Epoch { epoch, step, samples, loss, scores, train_seconds, longest_stall_seconds } =
            *from;
        let Scores { test_accuracy, validation_accuracy, .. } = scores;
        Self {
            epoch,
            step,
            samples,
            loss,
            test_accuracy,
            validation_accuracy,
            train_seconds,
            longest_stall_seconds,
        }
    }
}

impl From<wire::Epoch> for Epoch {
    fn from(from: wire::Epoch) -> Self {
        let wire::Epoch {
            epoch, step, samples, loss, train_seconds, longest_stall_seconds, ..
        } = from;
        let wire::Epoch { test_accuracy, validation_accuracy, .. } = from;
        let scores = Scores { test_accuracy, validation_accuracy, train_accuracy: None };
        Self { epoch, step, samples, loss, scores, train_seconds, longest_stall_seconds }
    }
}
