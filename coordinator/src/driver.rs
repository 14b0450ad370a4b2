//! Runs the state machine: feeds it the time and the events, and carries out its actions.
//!
//! Evaluating and saving have a thread each, so that neither holds up a step.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use lockstep_common::{Job, Kernels, PARALLEL_LINES, Tensor, evaluate};
use lockstep_proto::{Outbox, Payload, wire};
use rayon::prelude::*;
use tokio::sync::{mpsc, oneshot};

use crate::machine::{
    Action, Checkpoint, Event, Machine, Notice, Profile, Scores, Settings, WorkerId,
};
use crate::session::{Orders, Outgoing};
use crate::storage::JobFolder;

const QUEUE_LENGTH: usize = 256;

/// The way to a running coordinator.
#[derive(Clone)]
pub struct Handle(mpsc::Sender<Input>);

pub(crate) enum Input {
    Event(Event),
    Join(WorkerId, Profile, Outbox, Orders),
    Status(oneshot::Sender<wire::Status>),
}

struct Driver {
    machine: Machine,
    started: Instant,
    connections: HashMap<WorkerId, (Outbox, Orders)>,
    evaluations: mpsc::Sender<(Tensor, bool)>,
    checkpoints: mpsc::Sender<Checkpoint>,
    notices: mpsc::Sender<Notice>,
}

impl Handle {
    /// `None` once the coordinator has stopped.
    pub async fn status(&self) -> Option<wire::Status> {
        let (reply, answer) = oneshot::channel();
        self.send(Input::Status(reply)).await;
        answer.await.ok()
    }

    /// Asks for a last checkpoint. [`Notice::Stopped`] follows.
    pub fn stop(&self) {
        let handle = self.clone();
        tokio::spawn(async move { handle.send(Input::Event(Event::Stop)).await });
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

    /// A coordinator that has stopped has no use for it.
    pub(crate) async fn send(&self, input: Input) {
        let _ = self.0.send(input).await;
    }

    /// Starts a thread that answers each request with an event.
    fn helper<T: Send + 'static>(
        &self,
        name: &str,
        mut answer: impl FnMut(T) -> Event + Send + 'static,
    ) -> Result<mpsc::Sender<T>> {
        let (inputs, (sender, mut requests)) = (self.0.clone(), mpsc::channel(QUEUE_LENGTH));
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            while let Some(request) = requests.blocking_recv() {
                let _ = inputs.blocking_send(Input::Event(answer(request)));
            }
        })?;
        Ok(sender)
    }
}

pub(crate) fn start(
    job: Arc<Job>,
    folder: JobFolder,
    settings: Settings,
) -> Result<(Handle, mpsc::Receiver<Notice>)> {
    let (inputs, queue) = mpsc::channel(QUEUE_LENGTH);
    let (notices, announced) = mpsc::channel(QUEUE_LENGTH);
    let (handle, kernels) = (Handle(inputs), settings.kernels);
    let first_assignment = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let machine = Machine::new(job.clone(), settings, folder.resume(&job)?, first_assignment);

    // A pool of its own, or an update would queue behind an evaluation.
    let pool = rayon::ThreadPoolBuilder::new().build().context("cannot start threads")?;
    let evaluated = job.clone();
    let evaluations = handle.helper("evaluate", move |(parameters, with_train)| {
        Event::Evaluated(pool.install(|| score(&evaluated, kernels, &parameters, with_train)))
    })?;
    let checkpoints = handle.helper("save", move |checkpoint| {
        Event::Saved(folder.save(&job, &checkpoint).map_err(|error| format!("{error:#}")))
    })?;
    let (started, connections) = (Instant::now(), HashMap::new());
    let driver = Driver { machine, started, connections, evaluations, checkpoints, notices };
    tokio::spawn(driver.run(queue));
    Ok((handle, announced))
}

pub(crate) fn score(job: &Job, kernels: Kernels, parameters: &Tensor, with_train: bool) -> Scores {
    let accuracy = |data| evaluate(kernels, &job.plan.network, parameters, data).accuracy();
    let validation_accuracy = job.validation.as_ref().map(accuracy);
    let train_accuracy = with_train.then(|| job.train_accuracy(kernels, parameters));
    Scores { test_accuracy: accuracy(&job.test), validation_accuracy, train_accuracy }
}

impl Driver {
    async fn run(mut self, mut queue: mpsc::Receiver<Input>) {
        let mut inputs = Vec::new();
        loop {
            let now = self.started.elapsed();
            let actions = self.machine.act(now);
            for (payload, action) in self.payloads(&actions).into_iter().zip(actions) {
                let is_last = matches!(action, Action::Announce(Notice::Stopped { .. }));
                if self.perform(action, payload).await.is_none() || is_last {
                    return;
                }
            }
            let receiving = queue.recv_many(&mut inputs, QUEUE_LENGTH);
            match self.machine.next_deadline(now) {
                Some(time) => {
                    drop(tokio::time::timeout_at((self.started + time).into(), receiving).await)
                }
                None => drop(receiving.await),
            }
            inputs.drain(..).for_each(|input| self.take(input));
        }
    }

    fn take(&mut self, input: Input) {
        let event = match input {
            Input::Status(reply) => return drop(reply.send(self.machine.status())),
            Input::Join(id, profile, outbox, orders) => {
                self.connections.insert(id, (outbox, orders));
                Event::Joined(id, profile)
            }
            Input::Event(event) => event,
        };
        if let Event::Left(id, _) = &event {
            self.connections.remove(id);
        }
        self.machine.handle(self.started.elapsed(), event);
    }

    /// Each action's tensor, ready to be sent. Large copies to shared memory run in parallel.
    fn payloads(&self, actions: &[Action]) -> Vec<Payload> {
        let parts = |action| match action {
            &Action::Send(id, _, ref tensor) => {
                self.connections.get(&id).map(|(outbox, _)| (outbox, tensor))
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

    /// `None` if nobody is left to act for.
    async fn perform(&mut self, action: Action, payload: Payload) -> Option<()> {
        match action {
            Action::Send(id, order, _) => {
                let is_stuck = self.connections.get(&id).is_some_and(|(_, orders)| {
                    orders.try_send(Outgoing::Order(order, payload)).is_err()
                });
                // Dropping the queue ends the session, which then reports the worker as gone.
                if is_stuck {
                    self.connections.remove(&id);
                }
            }
            Action::Dismiss(id, reason) => {
                if let Some(((_, orders), reason)) = self.connections.remove(&id).zip(reason) {
                    let _ =
                        orders.try_send(Outgoing::End(tonic::Status::failed_precondition(reason)));
                }
            }
            Action::Evaluate { parameters, with_train } => {
                self.evaluations.send((parameters, with_train)).await.ok()?
            }
            Action::Save(checkpoint) => self.checkpoints.send(checkpoint).await.ok()?,
            Action::Announce(notice) => self.notices.send(notice).await.ok()?,
        }
        Some(())
    }
}
