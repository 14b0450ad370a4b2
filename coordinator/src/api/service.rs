//! Reads and changes a coordinator's jobs for its callers. A change is on the disk before the
//! scheduler hears of it, and before the caller gets an answer.

use std::collections::VecDeque;
use std::fs::File;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use lockstep_jobs::{Curve, Epoch, MODEL, Submission, Ticket};
use lockstep_proto::{CHUNK_BYTES, JobState, printable, wire};
use tokio::io::AsyncRead;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::messages::Event;
use crate::record::{Progress, Record};
use crate::runtime::executor::Executor;
use crate::runtime::handle::Handle;
use crate::runtime::serial::SerialThread;
use crate::scheduler::cluster::Cluster;
use crate::store::results;
use crate::store::state::StateFolder;

pub(crate) struct JobService {
    pub state: Arc<StateFolder>,
    pub handle: Handle,
    pub memory_bytes: u64,
    /// Held for each change, so that what it has checked stays true.
    pub changing: Mutex<()>,
    /// Held for each upload. An upload is kept in memory, so only one may be under way.
    pub uploading: Mutex<()>,
    disk: SerialThread,
}

type Reader = Pin<Box<dyn AsyncRead + Send>>;

impl JobService {
    pub fn new(state: Arc<StateFolder>, executor: &Executor) -> Self {
        let (handle, disk) = (executor.handle.clone(), executor.disk.clone());
        let (changing, uploading) = Default::default();
        Self { state, handle, memory_bytes: executor.memory_bytes, changing, uploading, disk }
    }

    pub async fn record(&self, id: &str) -> Result<Record> {
        let key = id.to_owned();
        let record = self.handle.call(move |cluster, _| cluster.queue().record(&key).cloned());
        record.await?.with_context(|| format!("there is no job {}", printable(id)))
    }

    pub async fn tickets_and_submissions(&self) -> Result<(Vec<Ticket>, Vec<Submission>)> {
        let copy = self.handle.call(|cluster, _| {
            let tickets = cluster.queue().records().map(|record| record.ticket.clone());
            (tickets.collect(), cluster.queue().submissions().to_vec())
        });
        copy.await
    }

    /// The epochs with a number above `after`.
    pub async fn epochs(&self, id: String, after: u64) -> Result<Vec<wire::Epoch>> {
        let later = move |epoch: &Epoch| (epoch.epoch > after).then(|| epoch.into());
        let select = move |history: &VecDeque<Epoch>| history.iter().filter_map(later).collect();
        let if_open = move |cluster: &Cluster, id: &str| Some(select(cluster.open_job(id)?.1));
        self.read_progress(id, if_open, move |progress| select(&progress.history)).await
    }

    pub async fn curve(&self, id: String) -> Result<Curve> {
        let if_open = |cluster: &Cluster, id: &str| cluster.open_curve(id).cloned();
        self.read_progress(id, if_open, |progress| progress.curve).await
    }

    /// One of the files that a job leaves when it is done, a piece at a time.
    pub async fn result(&self, id: &str, name: String) -> Result<ReaderStream<Reader>> {
        let reader: Reader = if name == MODEL {
            Box::pin(tokio::fs::File::from_std(self.model(id).await?))
        } else {
            let (state, ticket) = (self.state.clone(), self.ticket_if_done(id).await?);
            let bytes = spawn_blocking(move || results::render(&state, &ticket, &name));
            Box::pin(std::io::Cursor::new(bytes.await??))
        };
        Ok(ReaderStream::with_capacity(reader, CHUNK_BYTES))
    }

    /// The model's file. If its checksum is wrong, it is first rebuilt from the last checkpoint.
    pub async fn model(&self, id: &str) -> Result<File> {
        let (state, ticket) = (self.state.clone(), self.ticket_if_done(id).await?);
        let checked = ticket.clone();
        match spawn_blocking(move || results::open_model(&state, &checked)).await?? {
            Some(file) => Ok(file),
            None => self.on_disk(move |state| results::rebuild_model(state, &ticket)).await,
        }
    }

    /// Makes a change on the disk, and then tells the scheduler the event that it returns.
    pub async fn change(
        &self,
        store: impl FnOnce(&StateFolder) -> Result<Event> + Send + 'static,
    ) -> Result<()> {
        let event = self.on_disk(store).await?;
        self.handle.call(|cluster, now| cluster.handle(now, event)).await
    }

    pub async fn on_disk<T: Send + 'static>(
        &self,
        task: impl FnOnce(&StateFolder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = self.state.clone();
        self.disk.run(move || state.check_exists().and_then(|()| task(&state))).await
    }

    /// Asks the scheduler about a job, or the disk if the job is not open.
    async fn read_progress<T: Send + 'static>(
        &self,
        id: String,
        if_open: impl FnOnce(&Cluster, &str) -> Option<T> + Send + 'static,
        if_closed: impl FnOnce(Progress) -> T + Send + 'static,
    ) -> Result<T> {
        let ticket = self.record(&id).await?.ticket;
        match self.handle.call(move |cluster, _| if_open(cluster, &id)).await? {
            Some(answer) => Ok(answer),
            None => self.on_disk(move |state| Ok(if_closed(state.progress(&ticket.id)))).await,
        }
    }

    async fn ticket_if_done(&self, id: &str) -> Result<Ticket> {
        let record = self.record(id).await?;
        let state = record.state();
        ensure!(state == JobState::Done, "job {id} has no results: its state is {state}");
        Ok(record.ticket)
    }
}
