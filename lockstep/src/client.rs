//! A client of a running cluster: it submits jobs, steers them, and fetches their results.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use lockstep_common::{Model, limits};
use lockstep_jobs::{Epoch, InputFile, Inputs, MODEL};
use lockstep_proto::wire::{self, control_request::Verb, upload::Kind};
use lockstep_proto::{Address, Client, TokenSource, WrongCertificate, connect, describe, pieces};
use tonic::{Code, Response, Status};

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait while the coordinator is busy with another client's upload.
const UPLOAD_RETRY: Duration = Duration::from_millis(500);
/// The largest status. It has room for a thousand jobs that have each been in several sweeps.
const STATUS_BYTES: usize = 64 << 20;

/// It reconnects by itself, so it still works after the coordinator has restarted.
pub struct ClusterClient {
    client: Client,
    address: Address,
}

/// A job or a sweep, with all that a coordinator needs to run it.
pub struct JobRequest {
    pub submission: wire::Submission,
    pub inputs: Inputs,
    /// The file that the starting model in `inputs` was read from.
    pub start_file: Option<InputFile>,
}

/// The coordinator may be restarting, so asking again may help.
#[derive(Debug, thiserror::Error)]
#[error("the coordinator cannot be reached")]
pub struct Unreachable;

impl JobRequest {
    /// Returns the files of the data and any starting model, and names them in the submission.
    pub fn pack(&mut self) -> (InputFile, Option<InputFile>) {
        let (data, start) = (InputFile::of_data(&self.inputs.data), self.start_file.take());
        self.submission.data = data.hash.clone();
        self.submission.start = start.as_ref().map(|start| start.hash.clone());
        (data, start)
    }
}

impl ClusterClient {
    pub async fn connect(address: &Address, token: &TokenSource) -> Result<Self> {
        Ok(Self::new(address, connect(address, token.load(address)?.as_ref()).await?))
    }

    /// The status may be open to all. So if the user named no token, and the one published on this
    /// machine is another coordinator's, this connects without it.
    pub async fn connect_for_status(address: &Address, token: &TokenSource) -> Result<Self> {
        let is_published = matches!(token, TokenSource::Published);
        match Self::connect(address, token).await {
            Err(error) if is_published && error.is::<WrongCertificate>() => {
                Ok(Self::new(address, connect(address, None).await?))
            }
            client => client,
        }
    }

    pub async fn status(&mut self) -> Result<wire::Status> {
        let asking = self.client.get_status(wire::StatusRequest {});
        let answer = tokio::time::timeout(STATUS_TIMEOUT, asking).await;
        self.check(answer.unwrap_or_else(|_| Err(Status::unavailable("no answer came"))))
    }

    /// Returns the job's id, or the sweep's. Only the inputs that the coordinator lacks are sent,
    /// and `on_upload` is called before that. It connects only once the data is packed, because a
    /// connection must not lie idle.
    pub async fn submit(
        address: &Address,
        token: &TokenSource,
        mut request: JobRequest,
        on_upload: impl FnOnce(),
    ) -> Result<(Self, String)> {
        let (data, start) = request.pack();
        let (submission, mut on_upload) = (Kind::Submission(request.submission), Some(on_upload));
        drop(request.inputs);
        let mut client = Self::connect(address, token).await?;
        loop {
            let mut parts = vec![submission.clone()];
            let answer = client.upload(parts.clone()).await;
            let receipt = client.check(answer)?;
            if !receipt.id.is_empty() {
                return Ok((client, receipt.id));
            }
            if receipt.lacks_data {
                parts.extend(pieces(data.bytes.clone()).map(Kind::Data));
            }
            if let Some(start) = start.as_ref().filter(|_| receipt.lacks_start) {
                parts.extend(pieces(start.bytes.clone()).map(Kind::Start));
            }
            on_upload.take().into_iter().for_each(|on_upload| on_upload());
            let answer = client.upload(parts).await;
            if !answer.as_ref().is_err_and(|status| status.code() == Code::Aborted) {
                let id = client.check(answer)?.id;
                ensure!(!id.is_empty(), "an input was removed meanwhile; try again");
                return Ok((client, id));
            }
            tokio::time::sleep(UPLOAD_RETRY).await;
        }
    }

    /// Returns the ids of the jobs that it has changed.
    pub async fn control(&mut self, verb: Verb, jobs: Vec<String>) -> Result<Vec<String>> {
        let answer = self.client.control(wire::ControlRequest { verb: verb.into(), jobs }).await;
        Ok(self.check(answer)?.jobs)
    }

    pub async fn epochs(&mut self, job: &str, after: u64) -> Result<Vec<Epoch>> {
        let answer = self.client.get_epochs(wire::EpochsRequest { job: job.into(), after }).await;
        Ok(self.check(answer)?.epochs.into_iter().map(Epoch::from).collect())
    }

    /// One of the files of a job that is done. A model must have the fingerprint in its status.
    pub async fn result(&mut self, job: &wire::JobStatus, name: &str) -> Result<Vec<u8>> {
        let request = wire::FileRequest { job: job.id.clone(), name: name.into() };
        let answer = self.client.fetch_file(request).await;
        let (mut pieces, mut bytes) = (self.check(answer)?, Vec::new());
        while let Some(piece) = pieces.message().await.map_err(|status| self.explain(&status))? {
            bytes.extend_from_slice(&piece.data);
            ensure!(bytes.len() as u64 <= limits::MODEL_BYTES, "{name} is larger than any model");
        }
        let is_whole =
            || Model::decode(&bytes).ok().map(|model| model.fingerprint()) == job.fingerprint;
        ensure!(name != MODEL || is_whole(), "the model of job {} has arrived damaged", job.id);
        Ok(bytes)
    }

    fn new(address: &Address, client: Client) -> Self {
        Self { client: client.max_decoding_message_size(STATUS_BYTES), address: address.clone() }
    }

    async fn upload(&mut self, parts: Vec<Kind>) -> tonic::Result<Response<wire::Receipt>> {
        let uploads = parts.into_iter().map(|kind| wire::Upload { kind: Some(kind) });
        self.client.submit(futures::stream::iter(uploads)).await
    }

    fn check<T>(&self, answer: tonic::Result<Response<T>>) -> Result<T> {
        answer.map(Response::into_inner).map_err(|status| self.explain(&status))
    }

    fn explain(&self, status: &Status) -> anyhow::Error {
        let (address, reason) = (&self.address, describe(status));
        match status.code() {
            Code::FailedPrecondition => anyhow!(reason),
            Code::Unimplemented => anyhow!("{address} takes no jobs; is it an older release?"),
            Code::Unauthenticated => anyhow!("{address}: {reason}"),
            _ => anyhow!("{address}: {reason}").context(Unreachable),
        }
    }
}
