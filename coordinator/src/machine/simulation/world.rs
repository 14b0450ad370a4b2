//! The simulated coordinator, the network and the clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Job, Kernels, Purpose, Random, Tensor};
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{Inbox, Offer, Outbox};
use tempfile::TempDir;

use super::process::{Process, Wake};
use super::shelf::Shelved;
use crate::machine::*;

pub struct World {
    pub now: Time,
    pub jobs: Vec<Shelved>,
    pub random: Random,
    pub processes: Vec<Process>,
    /// `None` while the coordinator is down.
    pub coordinator: Option<Coordinator>,
    pub disk_full_until: Time,
    pub memory_bytes: u64,
    pub refusals: Vec<String>,
    /// Tampers with the cluster after each of its decisions.
    pub bug: fn(&mut Cluster),
    pub shared_memory: TempDir,
    queue: BTreeMap<(Time, u64), Happening>,
    /// Numbers the happenings and the connections.
    counter: u64,
}

pub struct Coordinator {
    pub cluster: Cluster,
    pub started: Time,
    /// Which of the world's jobs each run is of.
    pub runs: BTreeMap<RunId, usize>,
    /// When the last answer of each kind comes. They keep their order.
    pub opened_at: Time,
    pub evaluated_at: Time,
    links: BTreeMap<WorkerId, Link>,
}

/// The coordinator's end of a connection.
#[derive(Default)]
struct Link {
    process: usize,
    outbox: Outbox,
    inbox: Inbox,
    offers: Vec<Offer>,
}

pub enum Happening {
    Start,
    Connect(usize),
    Thaw(usize),
    Report(WorkerId, wire::Report),
    Broken(WorkerId),
    /// For the coordinator that started at this time.
    Answer(Time, Event),
    Write(Time, RunId, Checkpoint),
    /// For a process, if it still has this connection.
    Wake(usize, WorkerId, Wake),
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

impl World {
    pub fn new(job: Arc<Job>, spread: Spread, seed: u64) -> Self {
        let mut world = Self {
            now: Time::ZERO,
            jobs: Vec::new(),
            random: Random::new(seed, Purpose::Testing, 1, 0),
            processes: Vec::new(),
            coordinator: None,
            disk_full_until: Time::ZERO,
            memory_bytes: u64::MAX,
            refusals: Vec::new(),
            bug: |_| {},
            shared_memory: tempfile::tempdir().unwrap(),
            queue: BTreeMap::new(),
            counter: 0,
        };
        world.submit(job, spread);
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
        let Coordinator { cluster, started, .. } = self.coordinator.as_ref().unwrap();
        cluster.status(self.now - *started)
    }

    /// Ends early once every job is done.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.jobs.iter().any(|job| job.result.is_none()) {
            let deadline = self.coordinator.as_ref().and_then(|coordinator| {
                let Coordinator { cluster, started, .. } = coordinator;
                cluster.next_deadline(self.now - *started).map(|deadline| *started + deadline)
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
        if let Some(Coordinator { cluster, started, .. }) = &mut self.coordinator {
            cluster.handle(self.now - *started, event);
            self.act();
        }
    }

    /// Takes the coordinator down, and has it restarted soon.
    pub fn crash(&mut self) {
        if let Some(coordinator) = self.coordinator.take() {
            for (id, Link { process, .. }) in coordinator.links {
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
            Happening::Report(id, report) => self.receive(id, report),
            Happening::Broken(id) => {
                self.hang_up(id);
                self.tell(Event::Left(id, "its connection broke".to_owned()));
            }
            Happening::Answer(asker, event) if started == Some(asker) => self.tell(event),
            Happening::Write(asker, run, checkpoint) if started == Some(asker) => {
                let result = self.write(run, &checkpoint);
                let time = self.now + self.up_to(millis(50));
                self.at(time, Happening::Answer(asker, Event::Saved(run, result)));
            }
            Happening::Answer(..) | Happening::Write(..) => {}
            Happening::Wake(process, id, wake) => self.wake(process, id, wake),
        }
    }

    fn start(&mut self) {
        let records = self.jobs.iter().map(Shelved::record).collect();
        self.coordinator = Some(Coordinator {
            cluster: Cluster::new(Kernels::vector(), self.memory_bytes, records, Vec::new()),
            started: self.now,
            runs: BTreeMap::new(),
            opened_at: self.now,
            evaluated_at: self.now,
            links: BTreeMap::new(),
        });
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
        self.counter += 1;
        process.connect(self.counter);
        coordinator.links.insert(self.counter, Link { process: index, ..Link::default() });
        let (name, cache_bytes) = (index.to_string(), process.cache_bytes);
        let memory_bytes = process.memory_bytes;
        let profile = Profile { name, threads: 1, cache_bytes, memory_bytes, transport: OVER_GRPC };
        self.tell(Event::Joined(self.counter, profile));
    }

    fn link(&mut self, id: WorkerId) -> Option<&mut Link> {
        self.coordinator.as_mut()?.links.get_mut(&id)
    }

    fn receive(&mut self, id: WorkerId, report: wire::Report) {
        let Some(link) = self.link(id) else { return };
        match link.inbox.receive(report.kind, report.chunk, usize::MAX).unwrap() {
            Some((report::Kind::Shared(_), _)) => {
                (link.outbox, link.inbox) = link.offers.remove(0).into_ends()
            }
            Some((kind, tensor)) => self.tell(Event::Report(id, kind, tensor)),
            None => {}
        }
    }

    fn hang_up(&mut self, id: WorkerId) {
        if let Some(link) = self.coordinator.as_mut().and_then(|c| c.links.remove(&id)) {
            self.send(link.process, id, Wake::Closed);
        }
    }

    fn act(&mut self) {
        let Some(Coordinator { cluster, started, .. }) = &mut self.coordinator else { return };
        let (actions, has_stopped) = (cluster.act(self.now - *started), cluster.has_stopped());
        (self.bug)(cluster);
        for action in actions {
            match action {
                Action::Send(id, order, tensor) => self.order(id, order, tensor),
                Action::Fit(id, lines) => {
                    let process = self.link(id).unwrap().process;
                    if self.processes[process].shares_memory {
                        let offer = Offer::create(self.shared_memory.path(), lines).unwrap();
                        self.order(id, order::Kind::Share(offer.message()), Tensor::default());
                        self.link(id).unwrap().offers.push(offer);
                    }
                }
                Action::Dismiss(id, reason) => {
                    self.refusals.extend(reason);
                    self.hang_up(id);
                }
                Action::Chore(run, chore) => self.perform(run, chore),
            }
        }
        if has_stopped {
            self.crash();
        }
    }

    fn order(&mut self, id: WorkerId, order: order::Kind, tensor: Tensor) {
        let Link { process, outbox, .. } = self.link(id).unwrap();
        let (process, bytes, payload) = (*process, size_of_val(&tensor[..]), outbox.copy(tensor));
        self.occupy(process, 0, bytes);
        payload.into_orders(order).for_each(|order| self.send(process, id, Wake::Order(order)));
    }
}
