//! One connection to the coordinator: turns its orders into loading and computing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Error, Result, anyhow, ensure};
use futures::{StreamExt, stream};
use lockstep_common::{Node, Tensor};
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{Client, Inbox, Offer, Outbox, Payload, WrongCertificate};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};
use tracing::{debug, info};

use crate::Worker;
use crate::compute::{Assignment, Task, Work};

pub(crate) type Reports = mpsc::Sender<(report::Kind, Payload)>;

pub(crate) enum Failure {
    /// Trying again may help.
    Passing(Error),
    /// Trying again may help if the token has changed by then.
    WrongToken(Error),
    Refused(Error),
}

pub(crate) struct Session<'a> {
    worker: &'a Worker,
    client: Client,
    orders: Streaming<wire::Order>,
    reports: Reports,
    outbox: Outbox,
    inbox: Inbox,
    /// The last lease's assignment, and the step at which it ends.
    lease: Option<(u64, Arc<AtomicU64>)>,
}

impl<'a> Session<'a> {
    pub async fn open(worker: &'a Worker) -> Result<Self, Failure> {
        let (address, source) = (&worker.options.coordinator, &worker.options.token);
        let token = source.load(address)?.with_context(|| {
            format!(
                "no coordinator of this user runs at {address}, and no token is given; for one \
                 elsewhere, set LOCKSTEP_TOKEN to what `lockstep token` prints there"
            )
        })?;
        let mut client = lockstep_proto::connect(address, Some(&token)).await.map_err(|error| {
            match error.is::<WrongCertificate>() {
                true => Failure::WrongToken(error),
                false => Failure::Passing(error),
            }
        })?;

        let (reports, queue) = mpsc::channel(4);
        let hello = (report::Kind::Hello(worker.hello.clone()), Payload::None);
        let outgoing = stream::iter([hello])
            .chain(ReceiverStream::new(queue))
            .flat_map(|(kind, payload)| stream::iter(payload.into_reports(kind)));
        let orders = client.work(outgoing).await?.into_inner();
        info!(
            "joined the coordinator at {address} with {} thread(s) and {} kernels",
            worker.options.threads,
            worker.options.kernels.name()
        );
        worker.cache.forget_orders();
        let (outbox, inbox) = Default::default();
        Ok(Self { worker, client, orders, reports, outbox, inbox, lease: None })
    }

    /// Returns `Ok` once it has been told to stop and has handed over.
    pub async fn serve(mut self, mut is_stopping: watch::Receiver<bool>) -> Result<(), Failure> {
        let loading = self.worker.cache.keep_loading(self.client.clone(), self.reports.clone());
        let obeying = async {
            loop {
                tokio::select! {
                    order = self.orders.message() => {
                        let order = order?.context("the coordinator closed the connection")?;
                        self.obey(order).await?;
                    }
                    _ = is_stopping.changed() => return Ok::<_, Failure>(()),
                }
            }
        };
        tokio::select! {
            biased;
            stopped = obeying => stopped?,
            Err(error) = loading => return Err(error.into()),
        }

        self.recall();
        self.worker.computer.queue(Task::Leave(self.reports.clone())).await?;
        // The coordinator closes the stream once it has read all that was handed over.
        while let Ok(Some(_)) = self.orders.message().await {}
        info!("handed over and left");
        Ok(())
    }

    async fn obey(&mut self, order: wire::Order) -> Result<()> {
        let Worker { cache, computer, .. } = self.worker;
        match self.inbox.receive(order.kind, order.chunk, cache.most_lines())? {
            None => {}
            Some((order::Kind::Share(share), _)) => self.share(&share).await?,
            Some((order::Kind::Hold(hold), _)) => {
                if hold.shards.is_empty() {
                    computer.queue(Task::Rest).await?;
                }
                cache.hold(hold)?;
            }
            Some((order::Kind::Compute(compute), parameters)) => {
                computer.queue(self.compute(compute, parameters)?).await?;
            }
            Some((order::Kind::Lease(lease), values)) => {
                computer.queue(self.lease(lease, values)?).await?;
            }
            Some((order::Kind::Limit(limit), _)) => {
                if let Some((_, end)) =
                    self.lease.as_ref().filter(|(id, _)| *id == limit.assignment)
                {
                    end.store(limit.until_step, Ordering::Relaxed);
                }
            }
        }
        Ok(())
    }

    async fn share(&mut self, share: &wire::Share) -> Result<()> {
        let folder = self.worker.options.shared_memory.as_ref().context("it is forbidden");
        let ends = folder.and_then(|folder| Offer::accept(folder, share));
        let shared = wire::Shared { accepted: ends.is_ok() };
        match ends {
            Ok(ends) => (self.outbox, self.inbox) = ends,
            Err(error) => debug!("no shared memory: {error:#}"),
        }
        let sent = self.reports.send((report::Kind::Shared(shared), Payload::None)).await;
        sent.map_err(|_| anyhow!("the connection is closed"))
    }

    fn compute(&self, order: wire::Compute, parameters: Tensor) -> Result<Task> {
        let plan = &self.worker.cache.job(&order.job)?.plan;
        let nodes = order.nodes.iter().map(|node| node.check(plan)).collect::<Option<Vec<_>>>();
        let nodes = nodes.context("an order names a node that is no subtree")?;
        let (expected, found) = (plan.network.lines(), parameters.len());
        ensure!(found == expected, "expected parameters of {expected} lines, found {found}");
        let assignment = self.assignment(order.assignment, &order.job, &nodes)?;
        Ok(Task::Assignment(assignment, Work::Sums { step: order.step, nodes, parameters }))
    }

    fn lease(&mut self, order: wire::Lease, values: Tensor) -> Result<Task> {
        let plan = &self.worker.cache.job(&order.job)?.plan;
        let state = order.totals.unwrap_or_default().with_values(values, plan)?;
        let assignment =
            self.assignment(order.assignment, &order.job, &[Node::root(plan.shards())])?;
        let until_step = Arc::new(AtomicU64::new(order.until_step));
        self.lease = Some((order.assignment, until_step.clone()));
        Ok(Task::Assignment(assignment, Work::Lease { state, until_step }))
    }

    fn assignment(&self, id: u64, job: &str, nodes: &[Node]) -> Result<Assignment> {
        Ok(Assignment {
            id,
            job: self.worker.cache.job(job)?,
            shards: self.worker.cache.shards(nodes.iter().flat_map(|node| node.shards()))?,
            reports: self.reports.clone(),
            outbox: self.outbox.clone(),
        })
    }

    fn recall(&self) {
        if let Some((_, until_step)) = &self.lease {
            until_step.store(0, Ordering::Relaxed);
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.recall();
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Passing(error)
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        let reason = lockstep_proto::describe(&status);
        let refusal = || anyhow!("the coordinator refused this worker: {reason}");
        match status.code() {
            Code::Unauthenticated => Self::WrongToken(refusal()),
            Code::FailedPrecondition | Code::Unimplemented => Self::Refused(refusal()),
            _ => Self::Passing(anyhow!("lost the coordinator: {reason}")),
        }
    }
}
