//! Runs the scheduler: feeds it the time and the events, and carries out its actions.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lockstep_common::Kernels;
use lockstep_proto::wire::{self, order};
use lockstep_proto::{FileChannel, Payload, Publisher, Transport};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::mpsc;

use super::executor::{Executor, News};
use super::handle::{Handle, Input, Outgoing, QUEUE_LENGTH};
use super::offload::offload;
use crate::messages::{Action, Effect, Event, RunId};
use crate::placement::worker::WorkerId;
use crate::scheduler::cluster::Cluster;
use crate::scheduler::status::status;
use crate::time::Time;

struct Driver {
    cluster: Cluster,
    started: Instant,
    /// The processor time of its decisions so far.
    busy: Duration,
    kernels: Kernels,
    handle: Handle,
    executor: Executor,
    links: HashMap<WorkerId, Link>,
    /// For each run that splits its steps, its job's id and where it publishes, in this folder.
    publishers: HashMap<RunId, (String, Arc<Publisher>)>,
    shared_memory: Option<PathBuf>,
    news: mpsc::Sender<News>,
}

/// The way to one worker. Dropping it ends the worker's session.
struct Link {
    queue: mpsc::Sender<Outgoing>,
    /// If it is on this host.
    channel: Option<FileChannel>,
    /// The size of the model that its shared memory was last offered for.
    model_lines: usize,
}

/// Returns once the first job is open, so that the first status and the first worker find it.
pub(crate) async fn start(
    cluster: Cluster,
    kernels: Kernels,
    executor: Executor,
    shared_memory: Option<PathBuf>,
    (handle, mut inputs): (Handle, mpsc::Receiver<Input>),
) -> mpsc::Receiver<News> {
    let (news, announced) = mpsc::channel(QUEUE_LENGTH);
    let (started, links, publishers) = (Instant::now(), HashMap::new(), HashMap::new());
    let mut driver = Driver {
        cluster,
        started,
        busy: Duration::ZERO,
        kernels,
        handle,
        executor,
        links,
        publishers,
        shared_memory,
        news,
    };
    driver.act([]).await;
    if driver.cluster.is_opening() {
        inputs.recv().await.into_iter().for_each(|input| driver.take(input));
    }
    tokio::spawn(driver.run(inputs));
    announced
}

impl Driver {
    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        while let Some(now) =
            self.act(batch.drain(..)).await.filter(|_| !self.cluster.has_stopped())
        {
            let receiving = inputs.recv_many(&mut batch, QUEUE_LENGTH);
            match self.cluster.next_deadline(now) {
                Some(time) => {
                    drop(tokio::time::timeout_at((self.started + time).into(), receiving).await)
                }
                None => drop(receiving.await),
            }
        }
        drop(inputs);
        self.executor.finish().await;
    }

    /// Returns the time of the decisions, or `None` if nobody reads the news any more.
    async fn act(&mut self, inputs: impl IntoIterator<Item = Input>) -> Option<Time> {
        let began = thread_time();
        inputs.into_iter().for_each(|input| self.take(input));
        let now = self.started.elapsed();
        let actions = self.cluster.act(now).into_iter();
        let all_news: Vec<_> = actions.filter_map(|action| self.perform(action)).collect();
        self.busy += thread_time() - began;
        for news in all_news {
            self.news.send(news).await.ok()?;
        }
        Some(now)
    }

    fn take(&mut self, input: Input) {
        let now = self.started.elapsed();
        let event = match input {
            Input::Call(call) => return call(&mut self.cluster, now),
            Input::Status(reply) => {
                let deciding_seconds = self.busy.as_secs_f64();
                return drop(
                    reply.send(wire::Status { deciding_seconds, ..status(&self.cluster, now) }),
                );
            }
            Input::Join(id, profile, queue) => {
                self.links.insert(id, Link { queue, channel: None, model_lines: 0 });
                Event::Joined(id, profile)
            }
            Input::Shared(id, channel) => {
                // The worker may have been disconnected meanwhile.
                let Some(link) = self.links.get_mut(&id) else { return };
                link.channel = Some(channel);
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

    /// An action for a worker whose link has been dropped is passed over. The scheduler is about to
    /// hear that the worker is gone.
    fn perform(&mut self, action: Action) -> Option<News> {
        match action {
            Action::Send(id, order, tensor) => {
                if let order::Kind::Lease(lease) = &order {
                    self.publishers.retain(|_, (job, _)| *job != lease.job);
                }
                let channel = self.links.get(&id)?.channel.as_ref();
                let publishers = self.publishers.values().map(|(_, publisher)| &**publisher);
                let payload = Payload::of_order(&order, tensor, channel, publishers);
                self.send(id, Outgoing::Order(order, payload));
            }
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
                let (folder, lines) = (&self.shared_memory, update.job.plan.published_lines());
                let new = || (update.job.id.clone(), Publisher::new(folder.clone(), lines).into());
                let publisher = self.publishers.entry(run).or_insert_with(new).1.clone();
                let (handle, kernels) = (self.handle.clone(), self.kernels);
                let updating = offload(update.lines(), move || update.compute(kernels, &publisher));
                tokio::spawn(async move { handle.tell(Event::Updated(run, updating.await)).await });
            }
            Action::Effect(run, effect) => {
                if matches!(effect, Effect::Close(_)) {
                    self.publishers.remove(&run);
                }
                return self.executor.perform(run, effect);
            }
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

/// The processor time that this thread has had.
fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
