//! A client's calls to a coordinator.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::stream;
use lockstep_common::{Model, limits};
use lockstep_jobs::{Epoch, InputFile, MODEL};
use lockstep_proto::wire::control_request::Verb;
use lockstep_proto::wire::{self, upload};
use lockstep_proto::{Client, TokenSource, WrongCertificate, connect, describe, pieces};

use crate::flags::Dial;
use crate::job::Order;

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// While another client uploads.
const UPLOAD_RETRY: Duration = Duration::from_millis(500);
/// A thousand jobs that have each been in several sweeps fit.
const STATUS_BYTES: usize = 64 << 20;

/// It connects again by itself, so it outlasts a restart of the coordinator.
pub struct Remote {
    client: Client,
    address: String,
}

impl Remote {
    pub async fn new(dial: &Dial) -> Result<Self> {
        let token = dial.token()?.load(&dial.coordinator)?;
        Ok(Self::with(dial, connect(&dial.coordinator, token.as_ref()).await?))
    }

    /// Goes without the token if the user named none and the one found was for another coordinator.
    pub async fn for_status(dial: &Dial) -> Result<Self> {
        let is_found = matches!(dial.token()?, TokenSource::Published);
        match Self::new(dial).await {
            Err(error) if error.is::<WrongCertificate>() && is_found => {
                Ok(Self::with(dial, connect(&dial.coordinator, None).await?))
            }
            remote => remote,
        }
    }

    pub async fn status(&mut self) -> Result<wire::Status> {
        let asking = self.client.get_status(wire::StatusRequest {});
        let answer = tokio::time::timeout(STATUS_TIMEOUT, asking).await;
        self.unwrap(answer.unwrap_or_else(|_| Err(tonic::Status::unavailable("no answer came"))))
    }

    /// Sends only the inputs that the coordinator lacks. Returns the job's id, or the sweep's.
    pub async fn submit(dial: &Dial, mut order: Order) -> Result<(Self, String)> {
        let (data, start) = order.pack();
        let first = upload::Kind::Submission(order.submission);
        drop(order.inputs);
        let mut remote = Self::new(dial).await?;
        let mut has_said = false;
        loop {
            let receipt = remote.upload(vec![first.clone()]).await;
            let receipt = remote.unwrap(receipt)?;
            if !receipt.id.is_empty() {
                return Ok((remote, receipt.id));
            }
            let lacking = |file: Option<&InputFile>, is_lacking: bool| {
                pieces(
                    file.filter(|_| is_lacking).map(|file| file.bytes.clone()).unwrap_or_default(),
                )
            };
            let data = lacking(Some(&data), receipt.lacks_data).map(upload::Kind::Data);
            let start = lacking(start.as_ref(), receipt.lacks_start).map(upload::Kind::Start);
            if !std::mem::replace(&mut has_said, true) {
                crate::terminal::note("sending the inputs, which the coordinator lacks");
            }
            match remote
                .upload([first.clone()].into_iter().chain(data).chain(start).collect())
                .await
            {
                Err(busy) if busy.code() == tonic::Code::Aborted => {
                    tokio::time::sleep(UPLOAD_RETRY).await
                }
                answer => {
                    let id = remote.unwrap(answer)?.id;
                    ensure!(!id.is_empty(), "an input was removed meanwhile; try again");
                    return Ok((remote, id));
                }
            }
        }
    }

    pub async fn control(&mut self, verb: Verb, jobs: Vec<String>) -> Result<Vec<String>> {
        let answer = self.client.control(wire::ControlRequest { verb: verb.into(), jobs }).await;
        Ok(self.unwrap(answer)?.jobs)
    }

    pub async fn epochs(&mut self, job: &str, after: u64) -> Result<Vec<Epoch>> {
        let answer = self.client.get_epochs(wire::EpochsRequest { job: job.into(), after }).await;
        Ok(self.unwrap(answer)?.epochs.into_iter().map(Epoch::from).collect())
    }

    /// One of the files of a job that is done. A model must have the fingerprint in its status.
    pub async fn result(&mut self, job: &wire::JobStatus, name: &str) -> Result<Vec<u8>> {
        let request = wire::FileRequest { job: job.id.clone(), name: name.into() };
        let answer = self.client.fetch_file(request).await;
        let (mut pieces, mut bytes) = (self.unwrap(answer)?, Vec::new());
        while let Some(piece) = pieces.message().await.map_err(|status| self.explain(&status))? {
            bytes.extend_from_slice(&piece.data);
            ensure!(bytes.len() as u64 <= limits::MODEL_BYTES, "{name} is larger than any model");
        }
        let is_whole =
            || Model::decode(&bytes).ok().map(|model| model.fingerprint()) == job.fingerprint;
        ensure!(name != MODEL || is_whole(), "the model of job {} has arrived damaged", job.id);
        Ok(bytes)
    }

    fn with(dial: &Dial, client: Client) -> Self {
        let client = client.max_decoding_message_size(STATUS_BYTES);
        Self { client, address: dial.coordinator.to_string() }
    }

    async fn upload(
        &mut self,
        parts: Vec<upload::Kind>,
    ) -> tonic::Result<tonic::Response<wire::Receipt>> {
        let uploads = parts.into_iter().map(|kind| wire::Upload { kind: Some(kind) });
        self.client.submit(stream::iter(uploads)).await
    }

    fn unwrap<T>(&self, answer: tonic::Result<tonic::Response<T>>) -> Result<T> {
        answer.map(tonic::Response::into_inner).map_err(|status| self.explain(&status))
    }

    fn explain(&self, status: &tonic::Status) -> anyhow::Error {
        let (address, reason) = (&self.address, describe(status));
        match status.code() {
            tonic::Code::FailedPrecondition => anyhow!(reason),
            tonic::Code::Unimplemented => {
                anyhow!("{address} takes no jobs; is it an older release?")
            }
            tonic::Code::Unauthenticated => anyhow!("{address}: {reason}"),
            _ => anyhow!("{address}: {reason}").context(Unreachable),
        }
    }
}

/// The coordinator may be restarting, so asking again may help.
#[derive(Debug)]
pub struct Unreachable;

impl std::fmt::Display for Unreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the coordinator cannot be reached")
    }
}
