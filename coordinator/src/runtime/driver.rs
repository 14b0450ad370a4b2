//! Runs the scheduler: feeds it the time and the events, and carries out its actions.

use std::collections::HashMap;
use std::time::Instant;

use futures::future::{self, BoxFuture, FutureExt};
use lockstep_common::{Kernels, Line, PARALLEL_LINES, Tensor};
use lockstep_proto::{Outbox, Payload, Transport};
use rayon::prelude::*;
use tokio::sync::mpsc;

use super::executor::{Executor, News};
use super::handle::{Handle, Input, Outgoing, QUEUE_LENGTH};
use super::offload::offload;
use crate::messages::{Action, Event};
use crate::placement::worker::WorkerId;
use crate::scheduler::cluster::Cluster;
use crate::time::Time;

/// The driver waits for copies up to this size. Orders that go out together make a faster step than
/// orders that each go when their copy is done.
const AWAITED_COPY_LINES: usize = (16 << 20) / Line::BYTES;

struct Driver {
    cluster: Cluster,
    started: Instant,
    kernels: Kernels,
    handle: Handle,
    executor: Executor,
    links: HashMap<WorkerId, Link>,
    news: mpsc::Sender<News>,
}

/// The way to one worker. Dropping it ends the worker's session.
struct Link {
    queue: mpsc::Sender<Outgoing>,
    outbox: Outbox,
    /// The size of the model that its shared memory was last offered for.
    model_lines: usize,
}

/// Returns once the first job is open, so that the first status and the first worker find it.
pub(crate) async fn start(
    cluster: Cluster,
    kernels: Kernels,
    executor: Executor,
    (handle, mut inputs): (Handle, mpsc::Receiver<Input>),
) -> mpsc::Receiver<News> {
    let (news, announced) = mpsc::channel(QUEUE_LENGTH);
    let (started, links) = (Instant::now(), HashMap::new());
    let mut driver = Driver { cluster, started, kernels, handle, executor, links, news };
    driver.act().await;
    if driver.cluster.is_opening() {
        inputs.recv().await.into_iter().for_each(|input| driver.take(input));
    }
    tokio::spawn(driver.run(inputs));
    announced
}

impl Driver {
    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        while let Some(now) = self.act().await.filter(|_| !self.cluster.has_stopped()) {
            let receiving = inputs.recv_many(&mut batch, QUEUE_LENGTH);
            match self.cluster.next_deadline(now) {
                Some(time) => {
                    drop(tokio::time::timeout_at((self.started + time).into(), receiving).await)
                }
                None => drop(receiving.await),
            }
            batch.drain(..).for_each(|input| self.take(input));
        }
        drop(inputs);
        self.executor.finish().await;
    }

    /// Returns the time of the decisions, or `None` if nobody reads the news any more.
    async fn act(&mut self) -> Option<Time> {
        let now = self.started.elapsed();
        let actions = self.cluster.act(now);
        for (payload, action) in self.payloads(&actions).into_iter().zip(actions) {
            if let Some(news) = self.perform(action, payload) {
                self.news.send(news).await.ok()?;
            }
        }
        Some(now)
    }

    fn take(&mut self, input: Input) {
        let now = self.started.elapsed();
        let event = match input {
            Input::Call(call) => return call(&mut self.cluster, now),
            Input::Join(id, profile, queue) => {
                self.links.insert(id, Link { queue, outbox: Outbox::default(), model_lines: 0 });
                Event::Joined(id, profile)
            }
            Input::Shared(id, outbox) => {
                // The worker may have been disconnected meanwhile.
                let Some(link) = self.links.get_mut(&id) else { return };
                link.outbox = outbox;
                Event::TransportChanged(id, Transport::SharedMemory)
            }
            Input::Opened(run, result) => self.executor.opened(run, result),
            Input::Event(event) => event,
        };
        if let Event::Disconnected(id, _) = &event {
            self.links.remove(id);
        }
        self.cluster.handle(now, event);
    }

    /// For each action that sends a tensor, that tensor as it travels. Copies to shared memory run
    /// in parallel.
    fn payloads(&self, actions: &[Action]) -> Vec<Option<BoxFuture<'static, Payload>>> {
        let to_send = |action: &Action| match action {
            Action::Send(id, _, tensor) => {
                Some((self.links.get(id)?.outbox.clone(), tensor.clone()))
            }
            _ => None,
        };
        let sends: Vec<_> = actions.iter().map(to_send).collect();
        let lines =
            |(outbox, tensor): &(Outbox, Tensor)| if outbox.is_shared() { tensor.len() } else { 0 };
        let is_worth_a_thread = |send| (PARALLEL_LINES..=AWAITED_COPY_LINES).contains(&lines(send));
        let per_thread = if sends.iter().flatten().any(is_worth_a_thread) { 1 } else { usize::MAX };
        let copy = |send: (Outbox, Tensor)| match lines(&send) {
            ..=AWAITED_COPY_LINES => future::ready(send.0.copy(send.1)).boxed(),
            lines => offload(lines, move || send.0.copy(send.1)),
        };
        sends.into_par_iter().with_min_len(per_thread).map(|send| send.map(copy)).collect()
    }

    /// An action for a worker whose link has been dropped is passed over. The scheduler is about to
    /// hear that the worker is gone.
    fn perform(
        &mut self,
        action: Action,
        payload: Option<BoxFuture<'static, Payload>>,
    ) -> Option<News> {
        match action {
            Action::Send(id, order, _) => self.send(id, Outgoing::Order(order, payload?)),
            Action::ResizeSharedMemory(id, lines) => {
                if std::mem::replace(&mut self.links.get_mut(&id)?.model_lines, lines) != lines {
                    self.send(id, Outgoing::OfferSharedMemory(lines));
                }
            }
            Action::Disconnect(id, refusal) => {
                let (link, refusal) = (self.links.remove(&id)?, refusal?);
                let _ =
                    link.queue.try_send(Outgoing::End(tonic::Status::failed_precondition(refusal)));
            }
            Action::Update(run, update) => {
                let (handle, kernels) = (self.handle.clone(), self.kernels);
                let lines = update.sums.iter().map(|sum| sum.values.len()).sum();
                let updating = offload(lines, move || update.compute(kernels));
                tokio::spawn(async move { handle.tell(Event::Updated(run, updating.await)).await });
            }
            Action::Effect(run, effect) => return self.executor.perform(run, effect),
        }
        None
    }

    /// A full queue means that the worker is stuck, so its link is dropped.
    fn send(&mut self, id: WorkerId, outgoing: Outgoing) {
        if self.links.get(&id).is_some_and(|link| link.queue.try_send(outgoing).is_err()) {
            self.links.remove(&id);
        }
    }
}
