//! How every other task and thread sends input to the driver.

use anyhow::Result;
use lockstep_proto::wire::{self, order};
use lockstep_proto::{FileChannel, Payload};
use tokio::sync::{mpsc, oneshot};

use super::source::OpenJob;
use crate::messages::{Event, RunId};
use crate::placement::worker::{Profile, WorkerId};
use crate::record::Checkpoint;
use crate::scheduler::cluster::Cluster;
use crate::time::Time;

pub(crate) const QUEUE_LENGTH: usize = 256;

/// Sends requests to a running coordinator.
#[derive(Clone)]
pub struct Handle(mpsc::Sender<Input>);

/// The error of any call to a coordinator that has stopped.
#[derive(Debug, thiserror::Error)]
#[error("the coordinator is stopping")]
pub(crate) struct Stopping;

/// What the driver is sent. `Join`, `Shared` and `Opened` each bring something that the scheduler
/// must not know of, such as a channel. The driver keeps that, and passes the rest on as an event.
pub(crate) enum Input {
    Event(Event),
    Join(WorkerId, Profile, mpsc::Sender<Outgoing>),
    /// The worker has accepted new shared memory.
    Shared(WorkerId, FileChannel),
    Opened(RunId, Result<(OpenJob, Checkpoint)>),
    Call(Call),
    Status(oneshot::Sender<wire::Status>),
}

type Call = Box<dyn FnOnce(&mut Cluster, Time) + Send>;

/// What the driver sends a worker's session.
pub(crate) enum Outgoing {
    Order(order::Kind, Payload),
    /// Offers shared memory for a model of so many lines, if the worker may be able to use it.
    OfferSharedMemory(usize),
    End(tonic::Status),
}

impl Handle {
    pub async fn status(&self) -> Result<wire::Status> {
        let (reply, answer) = oneshot::channel();
        self.send(Input::Status(reply)).await;
        Ok(answer.await.map_err(|_| Stopping)?)
    }

    /// Asks for a last checkpoint of each open job, after which the news ends.
    pub fn stop(&self) {
        let handle = self.clone();
        tokio::spawn(async move { handle.tell(Event::Stop).await });
    }

    pub(crate) fn new() -> (Self, mpsc::Receiver<Input>) {
        let (inputs, queue) = mpsc::channel(QUEUE_LENGTH);
        (Self(inputs), queue)
    }

    /// `function` runs between two decisions, so it must be quick.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        function: impl FnOnce(&mut Cluster, Time) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let call: Call = Box::new(|cluster, now| drop(reply.send(function(cluster, now))));
        self.send(Input::Call(call)).await;
        Ok(answer.await.map_err(|_| Stopping)?)
    }

    /// Runs a server for as long as the coordinator runs.
    pub(crate) fn spawn(&self, server: impl Future + Send + 'static) {
        let inputs = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = server => {}
                () = inputs.closed() => {}
            }
        });
    }

    pub(crate) async fn tell(&self, event: Event) {
        self.send(Input::Event(event)).await
    }

    /// If the coordinator has stopped, the input is dropped.
    pub(crate) async fn send(&self, input: Input) {
        let _ = self.0.send(input).await;
    }

    pub(crate) fn blocking_send(&self, input: Input) {
        let _ = self.0.blocking_send(input);
    }
}
