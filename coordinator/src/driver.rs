//! Runs the state machine: feeds it the time and the events, and carries out its actions.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use lockstep_common::{PARALLEL_LINES, Tensor};
use lockstep_proto::{Outbox, Payload, wire};
use rayon::prelude::*;
use tokio::sync::{mpsc, oneshot};

use crate::chores::{Chores, Run};
use crate::machine::{
    Action, Checkpoint, Cluster, Event, Notice, Profile, RunId, Ticket, Time, WorkerId,
};
use crate::session::{Orders, Outgoing};

const QUEUE_LENGTH: usize = 256;

/// The way to a running coordinator.
#[derive(Clone)]
pub struct Handle(mpsc::Sender<Input>);

/// A notice, and the job that it is about.
pub type News = (std::sync::Arc<Ticket>, Notice);

/// The error of any call to a coordinator that has stopped.
#[derive(Debug)]
pub(crate) struct Stopping;

type Question = Box<dyn FnOnce(&mut Cluster, Time) + Send>;

pub(crate) enum Input {
    Event(Event),
    Join(WorkerId, Profile, Orders),
    /// The worker has accepted new shared memory.
    Shared(WorkerId, Outbox),
    Opened(RunId, Result<(Run, Checkpoint)>),
    Ask(Question),
}

struct Driver {
    cluster: Cluster,
    started: Instant,
    connections: HashMap<WorkerId, Connection>,
    chores: Chores,
    news: mpsc::Sender<News>,
}

struct Connection {
    orders: Orders,
    outbox: Outbox,
    /// What its shared memory was last fitted to.
    model_lines: usize,
}

impl Handle {
    pub async fn status(&self) -> Result<wire::Status> {
        self.ask(|cluster, now| cluster.status(now)).await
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

    /// `question` runs between two decisions, so it must be quick.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Cluster, Time) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let ask: Question = Box::new(|cluster, now| drop(reply.send(question(cluster, now))));
        self.send(Input::Ask(ask)).await;
        answer.await.map_err(|_| anyhow::anyhow!(Stopping))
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

    /// A coordinator that has stopped has no use for it.
    pub(crate) async fn send(&self, input: Input) {
        let _ = self.0.send(input).await;
    }

    pub(crate) fn blocking_send(&self, input: Input) {
        let _ = self.0.blocking_send(input);
    }
}

/// Returns once the first job is open, so that the first status and the first worker find it.
pub(crate) async fn start(
    cluster: Cluster,
    chores: Chores,
    mut queue: mpsc::Receiver<Input>,
) -> mpsc::Receiver<News> {
    let (news, announced) = mpsc::channel(QUEUE_LENGTH);
    let (started, connections) = (Instant::now(), HashMap::new());
    let mut driver = Driver { cluster, started, connections, chores, news };
    driver.act().await;
    if driver.cluster.is_opening() {
        queue.recv().await.into_iter().for_each(|input| driver.take(input));
    }
    tokio::spawn(driver.run(queue));
    announced
}

impl Driver {
    async fn run(mut self, mut queue: mpsc::Receiver<Input>) {
        let mut inputs = Vec::new();
        while let Some(now) = self.act().await.filter(|_| !self.cluster.has_stopped()) {
            let receiving = queue.recv_many(&mut inputs, QUEUE_LENGTH);
            match self.cluster.next_deadline(now) {
                Some(time) => {
                    drop(tokio::time::timeout_at((self.started + time).into(), receiving).await)
                }
                None => drop(receiving.await),
            }
            inputs.drain(..).for_each(|input| self.take(input));
        }
        drop(queue);
        self.chores.finish().await;
    }

    /// Returns the time of the decisions, or `None` if nobody is left to act for.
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
            Input::Ask(question) => return question(&mut self.cluster, now),
            Input::Join(id, profile, orders) => {
                let outbox = Outbox::default();
                self.connections.insert(id, Connection { orders, outbox, model_lines: 0 });
                Event::Joined(id, profile)
            }
            Input::Shared(id, outbox) => {
                self.connections.entry(id).and_modify(|connection| connection.outbox = outbox);
                Event::Transport(id, "shared-memory")
            }
            Input::Opened(run, result) => self.chores.opened(run, result),
            Input::Event(event) => event,
        };
        if let Event::Left(id, _) = &event {
            self.connections.remove(id);
        }
        self.cluster.handle(now, event);
    }

    /// Each action's tensor, ready to be sent. Large copies to shared memory run in parallel.
    fn payloads(&self, actions: &[Action]) -> Vec<Payload> {
        let parts = |action| match action {
            &Action::Send(id, _, ref tensor) => {
                self.connections.get(&id).map(|connection| (&connection.outbox, tensor))
            }
            _ => None,
        };
        let sends: Vec<_> = actions.iter().map(parts).collect();
        let is_large = |(outbox, tensor): &(&Outbox, &Tensor)| {
            outbox.is_shared() && tensor.len() > PARALLEL_LINES
        };
        let per_thread = if sends.iter().flatten().any(is_large) { 1 } else { usize::MAX };
        let copy = |(outbox, tensor): (&Outbox, &Tensor)| outbox.copy(tensor.clone());
        sends
            .into_par_iter()
            .with_min_len(per_thread)
            .map(|send| send.map(copy).unwrap_or_default())
            .collect()
    }

    fn perform(&mut self, action: Action, payload: Payload) -> Option<News> {
        match action {
            Action::Send(id, order, _) => self.send(id, Outgoing::Order(order, payload)),
            Action::Fit(id, lines) => {
                if std::mem::replace(&mut self.connections.get_mut(&id)?.model_lines, lines)
                    != lines
                {
                    self.send(id, Outgoing::Fit(lines));
                }
            }
            Action::Dismiss(id, reason) => {
                if let Some(reason) = reason {
                    self.send(id, Outgoing::End(tonic::Status::failed_precondition(reason)));
                }
                self.connections.remove(&id);
            }
            Action::Chore(run, chore) => return self.chores.perform(run, chore),
        }
        None
    }

    fn send(&mut self, id: WorkerId, outgoing: Outgoing) {
        // Dropping a stuck queue ends the session, which then reports the worker as gone.
        if self.connections.get(&id).is_some_and(|open| open.orders.try_send(outgoing).is_err()) {
            self.connections.remove(&id);
        }
    }
}

impl std::fmt::Display for Stopping {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the coordinator is stopping")
    }
}
