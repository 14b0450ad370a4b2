//! One connection to the coordinator: feeds the core its orders, and carries out its actions.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow};
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use lockstep_common::Dataset;
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Client, Offer, Payload, WrongCertificate, describe};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};
use tracing::{debug, info, warn};

use super::compute::Commands;
use super::options::Options;
use super::peers::{PeerEvent, Peers};
use crate::core::task::{JobInfo, REPORTS_QUEUED, Report};
use crate::core::worker::{Action, Command, Worker};

pub(crate) enum Failure {
    /// Trying again may help.
    Temporary(Error),
    /// Trying again may help if the token has changed by then.
    WrongToken(Error),
    Refused(Error),
}

pub(crate) struct Connection<'a> {
    options: &'a Options,
    commands: &'a Commands,
    client: Client,
    orders: Streaming<wire::Order>,
    reports: mpsc::Sender<Report>,
    /// For the reports of tasks that have a route, which go back to the core.
    routed: (mpsc::Sender<Report>, mpsc::Receiver<Report>),
    peers: Option<Peers>,
    /// The fetch that is under way, if any.
    fetches: FuturesUnordered<BoxFuture<'static, Result<Option<Dataset>>>>,
}

impl<'a> Connection<'a> {
    pub async fn open(
        options: &'a Options,
        hello: wire::Hello,
        commands: &'a Commands,
    ) -> Result<Self, Failure> {
        let address = &options.coordinator;
        let token = options.token.load(address)?.with_context(|| {
            format!(
                "no coordinator of this user runs at {address}, and no token is given; for one \
                 elsewhere, set LOCKSTEP_TOKEN to what `lockstep token` prints there"
            )
        })?;
        let mut client = lockstep_proto::connect(address, Some(&token)).await?;
        let (reports, queue) = mpsc::channel(REPORTS_QUEUED);
        let outgoing = stream::iter([(report::Kind::Hello(hello), Payload::None)])
            .chain(ReceiverStream::new(queue))
            .flat_map(|(kind, payload)| stream::iter(payload.into_reports(kind)));
        let orders = client.work(outgoing).await?.into_inner();
        let (threads, kernels) = (options.threads, options.kernels.name());
        info!("joined the coordinator at {address} with {threads} thread(s) and {kernels} kernels");
        let (routed, fetches) = (mpsc::channel(REPORTS_QUEUED), FuturesUnordered::new());
        Ok(Self { options, commands, client, orders, reports, routed, peers: None, fetches })
    }

    /// Returns `Ok` once it has been told to stop and has handed over.
    pub async fn serve(
        mut self,
        worker: &mut Worker,
        mut is_stopping: watch::Receiver<bool>,
    ) -> Result<(), Failure> {
        while !worker.is_leaving() {
            let actions = tokio::select! {
                biased;
                _ = is_stopping.changed() => vec![worker.leave()],
                order = self.orders.message() => {
                    worker.receive(order?.context("the coordinator closed the connection")?)?
                }
                Some(data) = self.fetches.next() => worker.fetched(data?)?,
                Some(report) = self.routed.1.recv() => worker.computed(report),
                Some(event) = OptionFuture::from(self.peers.as_mut().map(Peers::next)) => match event {
                    PeerEvent::Parcel((part, values)) => worker.deliver(part, values),
                    PeerEvent::Reached(reached) => vec![Action::report(report::Kind::Reached(reached))],
                },
            };
            self.perform(worker, actions.into()).await?;
        }
        self.routed.1.close();
        // The coordinator closes the stream once it has read all that was handed over.
        while let Ok(Some(_)) = self.orders.message().await {}
        info!("handed over and left");
        Ok(())
    }

    async fn perform(&mut self, worker: &mut Worker, mut actions: VecDeque<Action>) -> Result<()> {
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Report(report) => {
                    let sent = self.reports.send(report).await;
                    sent.ok().context("the connection is closed")?;
                }
                Action::Fetch(job, shard) => {
                    self.fetches.push(fetch(self.client.clone(), job, shard).boxed())
                }
                Action::OpenSharedMemory(share) => {
                    let folder = self.options.shared_memory.as_ref().context("it is forbidden");
                    let ends = folder.and_then(|folder| Offer::accept(folder, &share));
                    let ends = ends.inspect_err(|error| debug!("no shared memory: {error:#}"));
                    actions.push_back(worker.shared(ends.ok()));
                }
                Action::Listen => {
                    let Options { peer_address, coordinator, .. } = self.options;
                    let peers = Peers::listen(*peer_address, coordinator).await;
                    let complain = |error: &Error| warn!("{error:#}; it works without peers");
                    self.peers = peers.inspect_err(complain).ok().flatten();
                    let contact = self.peers.as_ref().map(Peers::contact).transpose()?;
                    actions.extend(contact.map(report::Kind::Listening).map(Action::report));
                }
                Action::ChangePeers(change) => self
                    .peers
                    .as_mut()
                    .context("it was given peers, but has no port")?
                    .change(change)?,
                Action::SendToPeer(peer, part, values) => {
                    self.peers.iter().for_each(|peers| peers.send(peer, (part, values.clone())))
                }
                Action::Queue(command) => {
                    let has_route = matches!(&command, Command::Compute(task) if task.has_route);
                    let reports = if has_route { &self.routed.0 } else { &self.reports };
                    let sent = self.commands.send((command, reports.clone())).await;
                    sent.ok().context("the compute thread has ended")?;
                }
            }
        }
        Ok(())
    }
}

/// `None` if the coordinator no longer has the job open.
async fn fetch(mut client: Client, job: Arc<JobInfo>, shard: u32) -> Result<Option<Dataset>> {
    let failed = |status| anyhow!("cannot fetch shard {shard}: {}", describe(&status));
    let request = wire::ShardRequest { job: job.id.clone(), shard };
    let mut pieces = match client.fetch_shard(request).await {
        Err(status) if status.code() == Code::NotFound => return Ok(None),
        answer => answer.map_err(failed)?.into_inner(),
    };
    let expected = job.plan.shard_samples(shard);
    let mut data = Dataset::with_capacity(job.plan.shape, expected);
    while data.len() <= expected
        && let Some(samples) = pieces.message().await.map_err(failed)?
    {
        data.extend_from_bytes(&samples.data)?;
    }
    Ok(Some(data))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.is::<WrongCertificate>() {
            true => Self::WrongToken(error),
            false => Self::Temporary(error),
        }
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        let reason = describe(&status);
        let refusal = || anyhow!("the coordinator refused this worker: {reason}");
        match status.code() {
            Code::Unauthenticated => Self::WrongToken(refusal()),
            Code::FailedPrecondition | Code::Unimplemented => Self::Refused(refusal()),
            _ => Self::Temporary(anyhow!("lost the coordinator: {reason}")),
        }
    }
}
