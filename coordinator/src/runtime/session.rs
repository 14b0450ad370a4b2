//! One worker's stream: the greeting, and then the passing of reports and orders.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use lockstep_common::limits;
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{Inbox, Offer, Transport, describe, printable};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};
use tracing::warn;

use super::executor::Executor;
use super::handle::{Handle, Input, Outgoing};
use super::offload::offload;
use crate::messages::Event;
use crate::placement::worker::{Profile, WorkerId};

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// A worker has one assignment at a time, and a window of its parts, so only one that is stuck lets
/// this fill up.
const ORDERS_QUEUED: usize = 256;

type Orders = mpsc::Sender<Outgoing>;

pub(crate) struct Sessions {
    handle: Handle,
    own_hello: wire::Hello,
    shared_memory: Option<PathBuf>,
    max_lines: Arc<AtomicUsize>,
    /// A permit for each worker that may be connected.
    permits: Arc<Semaphore>,
    next_id: AtomicU64,
}

struct Session {
    id: WorkerId,
    handle: Handle,
    reports: Streaming<wire::Report>,
    max_lines: Arc<AtomicUsize>,
    /// The offers that the worker has yet to answer. Closed once it has declined one.
    offers: mpsc::Receiver<Offer>,
    _permit: OwnedSemaphorePermit,
}

/// Makes the offers of shared memory. They travel in the stream of orders, so a worker answers one
/// before it hears of the job that it is for, and no tensor is under way while the region changes.
#[derive(Clone)]
struct Offerer {
    id: WorkerId,
    handle: Handle,
    folder: Option<PathBuf>,
    offers: mpsc::Sender<Offer>,
}

impl Sessions {
    pub fn new(executor: &Executor, hello: wire::Hello, shared_memory: Option<PathBuf>) -> Self {
        let (handle, max_lines) = (executor.handle.clone(), executor.max_lines.clone());
        let (permits, next_id) = (Semaphore::new(limits::WORKERS).into(), AtomicU64::new(0));
        Self { handle, own_hello: hello, shared_memory, max_lines, permits, next_id }
    }

    /// Admits a worker and returns its orders. It is disconnected as soon as `revoked` completes.
    pub async fn open(
        &self,
        mut reports: Streaming<wire::Report>,
        revoked: impl Future<Output = ()> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<wire::Order, Status>>, Status> {
        let report::Kind::Hello(hello) = greeting(&mut reports).await? else {
            return Err(Status::failed_precondition("the first report must be a Hello"));
        };
        let name = printable(&hello.name);
        let permit = self.check(&hello).map_err(|reason| {
            warn!("worker {name} is refused: {reason}");
            Status::failed_precondition(reason)
        })?;

        let (id, handle) = (self.next_id.fetch_add(1, Ordering::Relaxed), self.handle.clone());
        let wire::Hello { threads, cache_bytes, wants_shared_memory, .. } = hello;
        let memory_bytes = hello.memory_bytes.unwrap_or(u64::MAX);
        let profile = Profile { name, threads, cache_bytes, memory_bytes, machine: hello.machine };
        let folder = self.shared_memory.clone().filter(|_| wants_shared_memory);
        let (orders, queue) = mpsc::channel(ORDERS_QUEUED);
        let (offering, offers) = mpsc::channel(ORDERS_QUEUED);
        let offerer = Offerer { id, handle: handle.clone(), folder, offers: offering };
        let max_lines = self.max_lines.clone();
        let session = Session { id, handle, reports, max_lines, offers, _permit: permit };
        tokio::spawn(session.run(profile, orders, revoked));

        let frames = move |outgoing| match outgoing {
            Outgoing::Order(kind, payload) => {
                stream::iter(payload.into_orders(kind)).map(Ok).boxed()
            }
            Outgoing::OfferSharedMemory(lines) => {
                stream::once(offerer.clone().offer(lines)).flat_map(stream::iter).map(Ok).boxed()
            }
            Outgoing::End(status) => stream::iter([Err(status)]).boxed(),
        };
        Ok(ReceiverStream::new(queue).flat_map(frames).boxed())
    }

    fn check(&self, hello: &wire::Hello) -> Result<OwnedSemaphorePermit, String> {
        let own = &self.own_hello;
        for (what, found, expected) in [
            ("protocol", hello.protocol_version, own.protocol_version),
            ("arithmetic", hello.arithmetic_version, own.arithmetic_version),
        ] {
            if found != expected {
                return Err(format!(
                    "it has {what} version {found}, and the coordinator has {expected}; \
                     run the same release on both"
                ));
            }
        }
        if hello.self_check != own.self_check {
            return Err(format!(
                "its arithmetic differs: a small known job gave {} there, and {} on the coordinator",
                printable(&hello.self_check),
                own.self_check
            ));
        }
        let full = |_| format!("the cluster has reached its limit of {} workers", limits::WORKERS);
        self.permits.clone().try_acquire_owned().map_err(full)
    }
}

impl Offerer {
    async fn offer(self, lines: usize) -> Option<wire::Order> {
        let folder = self.folder.filter(|_| !self.offers.is_closed())?;
        let creating = tokio::task::spawn_blocking(move || Offer::create(&folder, lines));
        let Ok(Ok(offer)) = creating.await else {
            // The old region stays, and what does not fit into it goes over gRPC.
            self.handle.tell(Event::TransportChanged(self.id, Transport::Grpc)).await;
            return None;
        };
        let kind = Some(order::Kind::Share(offer.message()));
        self.offers.send(offer).await.ok().map(|()| wire::Order { kind, chunk: None })
    }
}

impl Session {
    async fn run(mut self, profile: Profile, orders: Orders, revoked: impl Future<Output = ()>) {
        // Only the driver holds the sender, so that it can end the stream by dropping it.
        let weak_orders = orders.downgrade();
        let status = tokio::select! {
            Err(status) = self.relay(profile, orders) => status,
            () = revoked => Status::unavailable("the token has been rotated"),
        };
        let reason = match status.code() {
            Code::FailedPrecondition => format!("refused: {}", describe(&status)),
            Code::Unavailable => describe(&status),
            _ => "its connection broke".to_owned(),
        };
        if let Some(orders) = weak_orders.upgrade() {
            let _ = orders.try_send(Outgoing::End(status));
        }
        self.handle.tell(Event::Disconnected(self.id, reason)).await;
    }

    /// Passes the worker's reports on to the driver, until the stream fails or ends.
    async fn relay(&mut self, profile: Profile, orders: Orders) -> Result<Infallible, Status> {
        let (id, mut inbox) = (self.id, Inbox::default());
        self.handle.send(Input::Join(id, profile, orders)).await;
        while let Some(report) = self.reports.message().await.map_err(refuse_oversized)? {
            let max_lines = self.max_lines.load(Ordering::Relaxed);
            let received = inbox.receive(report.kind, report.chunk, max_lines);
            let refuse = |error: anyhow::Error| Status::failed_precondition(error.to_string());
            match received.map_err(refuse)? {
                None => {}
                Some((report::Kind::Shared(wire::Shared { accepted }), _)) => {
                    let unasked = |_| Status::failed_precondition("no shared memory was offered");
                    let offer = self.offers.try_recv().map_err(unasked)?;
                    if accepted {
                        let lost = |_| Status::unavailable("its shared memory could not be set up");
                        let channel;
                        (channel, inbox) = offer.into_ends().map_err(lost)?;
                        self.handle.send(Input::Shared(id, channel)).await;
                    } else {
                        self.offers.close();
                        self.handle.tell(Event::TransportChanged(id, Transport::Grpc)).await;
                    }
                }
                Some((kind @ report::Kind::Snapshot(_), mut state)) => {
                    // The job keeps this state, so copy it out and free its shared memory.
                    let copy = offload(state.len(), move || {
                        state.make_mut();
                        state
                    });
                    self.handle.tell(Event::Report(id, kind, copy.await)).await;
                }
                Some((kind, values)) => self.handle.tell(Event::Report(id, kind, values)).await,
            }
        }
        Err(Status::unavailable("its connection closed"))
    }
}

async fn greeting(reports: &mut Streaming<wire::Report>) -> Result<report::Kind, Status> {
    let silent = || Status::unavailable("no greeting came");
    let report = timeout(GREETING_TIMEOUT, reports.message()).await.map_err(|_| silent())?;
    report.map_err(refuse_oversized)?.and_then(|report| report.kind).ok_or_else(silent)
}

/// Makes a message that is too large a refusal, so that the worker does not try again.
fn refuse_oversized(status: Status) -> Status {
    match status.code() {
        Code::OutOfRange => Status::failed_precondition(status.message()),
        _ => status,
    }
}
