//! One worker's stream: the greeting, and then the passing of reports and orders.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use lockstep_common::{Plan, limits};
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{Inbox, Offer, Outbox, Payload, describe};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};
use tracing::warn;

use crate::driver::{Handle, Input};
use crate::machine::{Event, Profile, WorkerId};

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// A worker has one assignment at a time, so only one that is stuck lets this fill up.
const ORDERS_QUEUED: usize = 64;

pub(crate) type Orders = mpsc::Sender<Outgoing>;

pub(crate) enum Outgoing {
    Order(order::Kind, Payload),
    End(Status),
}

pub(crate) struct Sessions {
    handle: Handle,
    own_hello: wire::Hello,
    shared_memory: Option<PathBuf>,
    model_lines: usize,
    state_lines: usize,
    seats: Arc<Semaphore>,
    next_id: AtomicU64,
}

struct Session {
    id: WorkerId,
    handle: Handle,
    reports: Streaming<wire::Report>,
    state_lines: usize,
    _seat: OwnedSemaphorePermit,
}

impl Sessions {
    pub fn new(
        plan: &Plan,
        handle: Handle,
        own_hello: wire::Hello,
        shared_memory: Option<PathBuf>,
    ) -> Self {
        Self {
            handle,
            own_hello,
            shared_memory,
            model_lines: plan.network.lines(),
            state_lines: plan.state_lines(),
            seats: Arc::new(Semaphore::new(limits::WORKERS)),
            next_id: AtomicU64::new(0),
        }
    }

    /// Admits a worker and returns its orders. It is dropped as soon as `revoked` completes.
    pub async fn open(
        &self,
        mut reports: Streaming<wire::Report>,
        revoked: impl Future<Output = ()> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<wire::Order, Status>>, Status> {
        let report::Kind::Hello(hello) = greeting(&mut reports).await? else {
            return Err(Status::failed_precondition("the first report must be a Hello"));
        };
        let name = printable(&hello.name);
        let seat = self.check(&hello).map_err(|reason| {
            warn!("worker {name} is refused: {reason}");
            Status::failed_precondition(reason)
        })?;

        let (id, handle) = (self.next_id.fetch_add(1, Ordering::Relaxed), self.handle.clone());
        let session = Session { id, handle, reports, state_lines: self.state_lines, _seat: seat };
        let wire::Hello { threads, cache_bytes, wants_shared_memory, .. } = hello;
        let profile = Profile { name, threads, cache_bytes, transport: "grpc" };
        let folder = self.shared_memory.clone().filter(|_| wants_shared_memory);
        let model_lines = self.model_lines;
        let offer = async move {
            let create = move || Offer::create(&folder?, model_lines).ok();
            tokio::task::spawn_blocking(create).await.ok()?
        };
        let (orders, queue) = mpsc::channel(ORDERS_QUEUED);
        tokio::spawn(async move { session.run(profile, offer.await, orders, revoked).await });

        let frames = |outgoing| match outgoing {
            Outgoing::Order(kind, payload) => {
                stream::iter(payload.into_orders(kind).map(Ok)).boxed()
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
        self.seats.clone().try_acquire_owned().map_err(full)
    }
}

impl Session {
    async fn run(
        mut self,
        profile: Profile,
        offer: Option<Offer>,
        orders: Orders,
        revoked: impl Future<Output = ()>,
    ) {
        // Only the driver keeps the queue open, so that it can end the stream by letting go.
        let weak_orders = orders.downgrade();
        let status = tokio::select! {
            Err(status) = self.relay(profile, offer, orders) => status,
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
        self.handle.send(Input::Event(Event::Left(self.id, reason))).await;
    }

    async fn relay(
        &mut self,
        mut profile: Profile,
        offer: Option<Offer>,
        orders: Orders,
    ) -> Result<std::convert::Infallible, Status> {
        let (mut outbox, mut inbox) = (Outbox::default(), Inbox::default());
        if let Some(offer) = offer {
            let _ = orders
                .try_send(Outgoing::Order(order::Kind::Share(offer.message()), Payload::None));
            let answer = greeting(&mut self.reports).await?;
            if matches!(answer, report::Kind::Shared(wire::Shared { accepted: true })) {
                ((outbox, inbox), profile.transport) = (offer.into_ends(), "shared-memory");
            }
        }
        self.handle.send(Input::Join(self.id, profile, outbox, orders)).await;

        while let Some(report) = self.reports.message().await.map_err(refuse_oversized)? {
            let received = inbox.receive(report.kind, report.chunk, self.state_lines);
            let refuse = |error: anyhow::Error| Status::failed_precondition(error.to_string());
            if let Some((kind, tensor)) = received.map_err(refuse)? {
                self.handle.send(Input::Event(Event::Report(self.id, kind, tensor))).await;
            }
        }
        Err(Status::unavailable("its connection closed"))
    }
}

async fn greeting(reports: &mut Streaming<wire::Report>) -> Result<report::Kind, Status> {
    let silent = || Status::unavailable("no greeting came");
    let report =
        tokio::time::timeout(GREETING_TIMEOUT, reports.message()).await.map_err(|_| silent())?;
    report.map_err(refuse_oversized)?.and_then(|report| report.kind).ok_or_else(silent)
}

fn refuse_oversized(status: Status) -> Status {
    match status.code() {
        Code::OutOfRange => Status::failed_precondition(status.message()),
        _ => status,
    }
}

/// A worker's words, cut short and with nothing in them that a terminal or a log would act on.
pub(crate) fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '\'' | '"' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().take(limits::NAME_CHARACTERS).map(escape).collect()
}
