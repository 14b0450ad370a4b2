//! The simulated coordinator, its disk, the network and the clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Data, Dataset, Job, Kernels, Purpose, Random, Recipe, Trainer};
use lockstep_proto::{Inbox, Offer, Outbox, wire};
use tempfile::TempDir;

use super::process::{Process, Wake};
use crate::machine::*;
use crate::{checkpoint, driver};

pub struct World {
    pub now: Time,
    pub job: Arc<Job>,
    pub random: Random,
    pub processes: Vec<Process>,
    /// `None` while the coordinator is down.
    pub coordinator: Option<Coordinator>,
    pub spread: Spread,
    pub eval_every: Option<std::num::NonZeroU64>,
    pub disk: Vec<Vec<u8>>,
    pub disk_full_until: Time,
    /// The history and the fingerprint, once the job is done.
    pub result: Option<(Vec<Epoch>, String)>,
    pub refusals: Vec<String>,
    /// Tampers with the machine after each of its decisions.
    pub bug: fn(&mut Machine),
    pub trainer: Trainer,
    queue: BTreeMap<(Time, u64), Happening>,
    /// Numbers the happenings and the connections.
    counter: u64,
    shared_memory: TempDir,
}

pub struct Coordinator {
    pub machine: Machine,
    started: Time,
    /// Each connection's process, and this side's ends.
    connections: BTreeMap<WorkerId, (usize, Outbox, Inbox)>,
    evaluated_at: Time,
}

pub enum Happening {
    Start,
    Connect(usize),
    Thaw(usize),
    Report(WorkerId, wire::Report),
    Broken(WorkerId),
    /// For the coordinator that started at this time.
    Answer(Time, Event),
    Write(Time, Checkpoint),
    /// For a process, if it still has this connection.
    Wake(usize, WorkerId, Wake),
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn job(recipe: &str, samples: usize) -> Arc<Job> {
    let data = Data { train: Dataset::synthetic(samples, 1), test: Dataset::synthetic(20, 2) };
    Arc::new(Job::new(Recipe::parse(recipe, &[]).unwrap(), data, None).unwrap())
}

impl World {
    pub fn new(job: Arc<Job>, spread: Spread, seed: u64) -> Self {
        let mut world = Self {
            now: Time::ZERO,
            random: Random::new(seed, Purpose::Testing, 1, 0),
            processes: Vec::new(),
            coordinator: None,
            spread,
            eval_every: None,
            disk: Vec::new(),
            disk_full_until: Time::ZERO,
            result: None,
            refusals: Vec::new(),
            bug: |_| {},
            trainer: job.trainer(Kernels::vector()),
            queue: BTreeMap::new(),
            counter: 0,
            shared_memory: tempfile::tempdir().unwrap(),
            job,
        };
        world.at(Time::ZERO, Happening::Start);
        world
    }

    pub fn at(&mut self, time: Time, happening: Happening) {
        self.counter += 1;
        self.queue.insert((time, self.counter), happening);
    }

    pub fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.random.below(most.as_nanos() as u64 + 1))
    }

    pub fn add(&mut self, process: Process) -> usize {
        self.processes.push(process);
        self.at(self.now, Happening::Connect(self.processes.len() - 1));
        self.processes.len() - 1
    }

    pub fn status(&self) -> wire::Status {
        self.coordinator.as_ref().unwrap().machine.status()
    }

    /// Ends early once the job is done.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.result.is_none() {
            let deadline = self.coordinator.as_ref().and_then(|coordinator| {
                let Coordinator { machine, started, .. } = coordinator;
                machine.next_deadline(self.now - *started).map(|deadline| *started + deadline)
            });
            let next = self.queue.first_key_value().map(|((time, _), _)| *time);
            let Some(time) = deadline.into_iter().chain(next).min().filter(|&time| time <= end)
            else {
                self.now = end;
                return;
            };
            self.now = time;
            if next == Some(time) {
                let (_, happening) = self.queue.pop_first().unwrap();
                self.happen(happening);
            } else {
                self.act();
            }
        }
    }

    pub fn tell(&mut self, event: Event) {
        if let Some(Coordinator { machine, started, .. }) = &mut self.coordinator {
            machine.handle(self.now - *started, event);
            self.act();
        }
    }

    /// Takes the coordinator down, and has it restarted soon.
    pub fn crash(&mut self) {
        if let Some(coordinator) = self.coordinator.take() {
            for (id, (process, ..)) in coordinator.connections {
                self.send(process, id, Wake::Closed);
            }
            let restart = self.now + millis(1) + self.up_to(millis(1500));
            self.at(restart, Happening::Start);
        }
    }

    fn happen(&mut self, happening: Happening) {
        let started = self.coordinator.as_ref().map(|coordinator| coordinator.started);
        match happening {
            Happening::Start => self.start(),
            Happening::Connect(process) => self.connect(process),
            Happening::Thaw(process) => {
                for (id, wake) in std::mem::take(&mut self.processes[process].backlog) {
                    self.wake(process, id, wake);
                }
            }
            Happening::Report(id, report) => {
                let connection = self.coordinator.as_mut().and_then(|c| c.connections.get_mut(&id));
                let Some((_, _, inbox)) = connection else { return };
                let most_lines = self.job.plan.state_lines();
                if let Some((kind, tensor)) =
                    inbox.receive(report.kind, report.chunk, most_lines).unwrap()
                {
                    self.tell(Event::Report(id, kind, tensor));
                }
            }
            Happening::Broken(id) => {
                self.hang_up(id);
                self.tell(Event::Left(id, "its connection broke".to_owned()));
            }
            Happening::Answer(asker, event) if started == Some(asker) => self.tell(event),
            Happening::Write(asker, checkpoint) if started == Some(asker) => {
                let result = self.write(&checkpoint);
                let time = self.now + self.up_to(millis(50));
                self.at(time, Happening::Answer(asker, Event::Saved(result)));
            }
            Happening::Answer(..) | Happening::Write(..) => {}
            Happening::Wake(process, id, wake) => self.wake(process, id, wake),
        }
    }

    fn start(&mut self) {
        let stored =
            self.disk.iter().rev().find_map(|bytes| checkpoint::decode(&self.job, bytes).ok());
        let from = stored
            .unwrap_or_else(|| Checkpoint { state: self.job.first_state(), history: [].into() });
        let (spread, kernels) = (self.spread, Kernels::vector());
        let settings = Settings {
            name: "simulated".to_owned(),
            spread,
            min_workers: 1,
            workers_overlap: false,
            eval_every: self.eval_every,
            kernels,
        };
        let machine = Machine::new(self.job.clone(), settings, from, self.now.as_nanos() as u64);
        let (started, connections) = (self.now, BTreeMap::new());
        self.coordinator =
            Some(Coordinator { machine, started, connections, evaluated_at: started });
        self.act();
    }

    fn connect(&mut self, index: usize) {
        let process = &mut self.processes[index];
        let Some(coordinator) = self.coordinator.as_mut().filter(|_| process.is_alive) else {
            if process.is_alive {
                self.at(self.now + millis(200), Happening::Connect(index));
            }
            return;
        };
        let (mut own_ends, mut its_ends) = Default::default();
        if process.shares_memory {
            let offer =
                Offer::create(self.shared_memory.path(), self.job.plan.network.lines()).unwrap();
            its_ends = Offer::accept(self.shared_memory.path(), &offer.message()).unwrap();
            own_ends = offer.into_ends();
        }
        self.counter += 1;
        process.connect(self.counter, its_ends);
        coordinator.connections.insert(self.counter, (index, own_ends.0, own_ends.1));
        let (name, cache_bytes) = (index.to_string(), process.cache_bytes);
        let profile = Profile { name, threads: 1, cache_bytes, transport: "simulated" };
        self.tell(Event::Joined(self.counter, profile));
    }

    fn hang_up(&mut self, id: WorkerId) {
        if let Some((process, ..)) =
            self.coordinator.as_mut().and_then(|c| c.connections.remove(&id))
        {
            self.send(process, id, Wake::Closed);
        }
    }

    fn act(&mut self) {
        let Some(Coordinator { machine, started, .. }) = &mut self.coordinator else { return };
        let (started, actions) = (*started, machine.act(self.now - *started));
        (self.bug)(machine);
        for action in actions {
            let delay = self.up_to(millis(300));
            let Some(coordinator) = &mut self.coordinator else { return };
            match action {
                Action::Send(id, order, tensor) => {
                    let (process, outbox, _) = &coordinator.connections[&id];
                    let (process, payload) = (*process, outbox.copy(tensor));
                    payload
                        .into_orders(order)
                        .for_each(|order| self.send(process, id, Wake::Order(order)));
                }
                Action::Dismiss(id, reason) => {
                    self.refusals.extend(reason);
                    self.hang_up(id);
                }
                Action::Evaluate { parameters, with_train } => {
                    coordinator.evaluated_at = coordinator.evaluated_at.max(self.now) + delay;
                    let time = coordinator.evaluated_at;
                    let scores =
                        driver::score(&self.job, Kernels::vector(), &parameters, with_train);
                    self.at(time, Happening::Answer(started, Event::Evaluated(scores)));
                }
                Action::Save(checkpoint) => {
                    self.at(self.now + delay, Happening::Write(started, checkpoint))
                }
                Action::Announce(Notice::Done { fingerprint, .. }) => {
                    let last =
                        checkpoint::decode(&self.job, self.disk.last().unwrap()).ok().unwrap();
                    self.result = Some((last.history.into(), fingerprint));
                }
                Action::Announce(Notice::Failed(reason)) => panic!("{reason}"),
                Action::Announce(Notice::Stopped { .. }) => self.crash(),
                Action::Announce(Notice::Epoch(_) | Notice::Point { .. } | Notice::Declined) => {}
            }
        }
    }

    fn write(&mut self, checkpoint: &Checkpoint) -> Result<Option<String>, String> {
        if self.now < self.disk_full_until {
            return Err("the disk is full".to_owned());
        }
        self.disk.push(checkpoint::encode(&self.job, checkpoint));
        let is_end = checkpoint.state.step == self.job.plan.steps();
        Ok(is_end.then(|| self.job.model(&checkpoint.state).fingerprint()))
    }
}
