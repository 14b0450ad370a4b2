//! The simulated cluster: it drives the scheduler as the coordinator's runtime does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Job, Kernels, Sum, Tensor};
use lockstep_coordinator::core::*;
use lockstep_coordinator::{Ending, Notice};
use lockstep_jobs::{DesiredState, Settings, Spread, Ticket};
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{FileChannel, Inbox, Offer, Payload, Publisher, Transport, WorkerState};
use tempfile::TempDir;

use crate::peers::PeerNetwork;
use crate::process::{Process, Surroundings};
use crate::stored_job::StoredJob;
use crate::timeline::{Happening, Timeline, Wake, millis};

/// Tampers with a round's sums while a worker is lost. It is also given the last round's.
pub type Bug = fn(&mut [Sum], &[Sum]);

pub struct World {
    pub timeline: Timeline,
    pub jobs: Vec<StoredJob>,
    pub processes: Vec<Process>,
    pub peer_network: PeerNetwork,
    /// The bytes of the tensors that the coordinator has sent and received over its link.
    pub link_bytes: [usize; 2],
    /// `None` while the coordinator is down.
    pub coordinator: Option<Coordinator>,
    pub disk_full_until: Time,
    pub memory_bytes: u64,
    /// The longest that an update takes.
    pub update_time: Duration,
    pub refusals: Vec<String>,
    pub bug: Option<Bug>,
    last_sums: Vec<Sum>,
    shared_memory: TempDir,
    connections_made: WorkerId,
}

pub struct Coordinator {
    pub cluster: Cluster,
    /// Which of the world's jobs each run is of.
    pub runs: BTreeMap<RunId, usize>,
    started: Time,
    /// When the last answer of each kind comes. Answers of one kind keep their order.
    opened_at: Time,
    evaluated_at: Time,
    links: BTreeMap<WorkerId, Link>,
    publishers: BTreeMap<RunId, Publisher>,
}

/// The coordinator's end of a connection.
#[derive(Default)]
struct Link {
    process: usize,
    channel: Option<FileChannel>,
    inbox: Inbox,
    offers: Vec<Offer>,
}

impl World {
    pub fn new(job: Arc<Job>, spread: Spread, seed: u64) -> Self {
        let mut world = Self {
            timeline: Timeline::new(seed),
            jobs: Vec::new(),
            processes: Vec::new(),
            peer_network: PeerNetwork::default(),
            link_bytes: [0; 2],
            coordinator: None,
            disk_full_until: Time::ZERO,
            memory_bytes: u64::MAX,
            update_time: Duration::ZERO,
            refusals: Vec::new(),
            bug: None,
            last_sums: Vec::new(),
            shared_memory: tempfile::tempdir().unwrap(),
            connections_made: 0,
        };
        world.submit(job, spread);
        world.timeline.at(Time::ZERO, Happening::Start);
        world
    }

    pub fn now(&self) -> Time {
        self.timeline.now
    }

    pub fn submit(&mut self, job: Arc<Job>, spread: Spread) {
        let ticket = Ticket::new(&job, Settings { spread, ..Settings::default() });
        let ticket = Ticket { place: self.jobs.len(), ..ticket };
        self.jobs.push(StoredJob { job, ticket, checkpoints: Vec::new(), result: None });
        self.set_desired(self.jobs.len() - 1, DesiredState::Run);
    }

    pub fn set_desired(&mut self, job: usize, desired: DesiredState) {
        self.jobs[job].ticket.desired = desired;
        self.tell(Event::TicketChanged(self.jobs[job].record().into()));
    }

    pub fn add(&mut self, mut process: Process) -> usize {
        process.index = self.processes.len();
        self.timeline.after(Duration::ZERO, Happening::Connect(process.index));
        self.processes.push(process);
        self.processes.len() - 1
    }

    pub fn kill(&mut self, process: usize) {
        self.processes[process].kill(&mut self.timeline);
    }

    pub fn status(&self) -> wire::Status {
        let Coordinator { cluster, started, .. } = self.coordinator.as_ref().unwrap();
        status(cluster, self.now() - *started)
    }

    /// When the scheduler next wants to act by itself.
    pub fn next_deadline(&self) -> Option<Time> {
        let Coordinator { cluster, started, .. } = self.coordinator.as_ref()?;
        cluster.next_deadline(self.now() - *started).map(|deadline| *started + deadline)
    }

    /// Ends early once every job has ended.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now() + duration;
        while self.jobs.iter().any(|job| job.result.is_none()) {
            let next = self.timeline.next_time();
            let time =
                self.next_deadline().into_iter().chain(next).min().filter(|&time| time <= end);
            self.timeline.now = time.unwrap_or(end);
            match time {
                None => return,
                _ if time == next => self.happen(),
                _ => self.act(),
            }
        }
    }

    /// The longest time without a further step, within the next two seconds.
    pub fn stall(&mut self) -> Duration {
        let (mut step, mut moved_at, mut longest) =
            (self.status().jobs[0].step, self.now(), Duration::ZERO);
        for _ in 0..2000 {
            self.run_for(millis(1));
            longest = longest.max(self.now() - moved_at);
            let new = self.status().jobs[0].step;
            if std::mem::replace(&mut step, new) != new {
                moved_at = self.now();
            }
        }
        longest
    }

    pub fn tell(&mut self, event: Event) {
        if let Some(Coordinator { cluster, started, .. }) = &mut self.coordinator {
            cluster.handle(self.timeline.now - *started, event);
            self.act();
        }
    }

    /// Takes the coordinator down, and has it restarted soon.
    pub fn crash(&mut self) {
        if let Some(coordinator) = self.coordinator.take() {
            for (id, Link { process, .. }) in coordinator.links {
                self.processes[process].deliver(&mut self.timeline, id, Wake::Closed, 0);
            }
            let delay = millis(1) + self.timeline.up_to(millis(1500));
            self.timeline.after(delay, Happening::Start);
        }
    }

    fn happen(&mut self) {
        let started = self.coordinator.as_ref().map(|coordinator| coordinator.started);
        match self.timeline.take_next() {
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
                self.tell(Event::Disconnected(id, "its connection broke".to_owned()));
            }
            Happening::Answer(asker, event) if started == Some(asker) => self.tell(event),
            Happening::Write(asker, run, checkpoint) if started == Some(asker) => {
                let (result, delay) =
                    (self.write(run, &checkpoint), self.timeline.up_to(millis(50)));
                self.timeline.after(delay, Happening::Answer(asker, Event::Saved(run, result)));
            }
            Happening::Answer(..) | Happening::Write(..) => {}
            Happening::Wake(process, id, wake) => self.wake(process, id, wake),
            Happening::Dial(from, id, reached) => {
                self.peer_network.dial(&mut self.timeline, &self.processes, (from, id), reached)
            }
            Happening::Post(from, to, part, values) => {
                let Self { peer_network, timeline, processes, .. } = self;
                peer_network.post(timeline, processes, (from, to), (part, values))
            }
        }
    }

    fn start(&mut self) {
        let queue = JobQueue::new(self.jobs.iter().map(StoredJob::record).collect(), Vec::new());
        self.coordinator = Some(Coordinator {
            cluster: Cluster::new(queue, self.memory_bytes),
            runs: BTreeMap::new(),
            started: self.now(),
            opened_at: self.now(),
            evaluated_at: self.now(),
            links: BTreeMap::new(),
            publishers: BTreeMap::new(),
        });
        self.act();
    }

    fn connect(&mut self, index: usize) {
        let process = &mut self.processes[index];
        match &mut self.coordinator {
            _ if !process.is_alive => {}
            None => self.timeline.after(millis(200), Happening::Connect(index)),
            Some(coordinator) => {
                self.connections_made += 1;
                let (id, cache_bytes, memory_bytes) =
                    (self.connections_made, process.cache_bytes, process.memory_bytes);
                process.connection = Some(id);
                coordinator.links.insert(id, Link { process: index, ..Link::default() });
                let profile = Profile {
                    name: index.to_string(),
                    threads: 1,
                    cache_bytes,
                    memory_bytes,
                    machine: None,
                };
                self.tell(Event::Joined(id, profile));
            }
        }
    }

    fn wake(&mut self, process: usize, id: WorkerId, wake: Wake) {
        let fetch = |job: &str, shard| {
            let (job, _) = self.coordinator.as_ref()?.cluster.open_job(job)?;
            Some(job.shard(shard, 0..job.plan.shard_samples(shard)))
        };
        let (timeline, shared_memory) = (&mut self.timeline, self.shared_memory.path());
        self.processes[process].wake(
            Surroundings { timeline, shared_memory, fetch: &fetch },
            id,
            wake,
        );
    }

    fn link(&mut self, id: WorkerId) -> Option<&mut Link> {
        self.coordinator.as_mut()?.links.get_mut(&id)
    }

    fn receive(&mut self, id: WorkerId, report: wire::Report) {
        self.link_bytes[1] += report.chunk.as_ref().map_or(0, |chunk| chunk.data.len());
        let Some(link) = self.link(id) else { return };
        match link.inbox.receive(report.kind, report.chunk, usize::MAX).unwrap() {
            Some((report::Kind::Shared(shared), _)) => {
                assert!(shared.accepted);
                let (channel, inbox) = link.offers.remove(0).into_ends().unwrap();
                (link.channel, link.inbox) = (Some(channel), inbox);
                self.tell(Event::TransportChanged(id, Transport::SharedMemory));
            }
            Some((kind, mut tensor)) => {
                if matches!(kind, report::Kind::Snapshot(_)) {
                    tensor.make_mut();
                }
                self.tell(Event::Report(id, kind, tensor));
            }
            None => {}
        }
    }

    fn hang_up(&mut self, id: WorkerId) {
        if let Some(link) = self.coordinator.as_mut().and_then(|up| up.links.remove(&id)) {
            self.processes[link.process].deliver(&mut self.timeline, id, Wake::Closed, 0);
        }
    }

    fn act(&mut self) {
        let Some(Coordinator { cluster, started, .. }) = &mut self.coordinator else { return };
        let (started, actions) = (*started, cluster.act(self.timeline.now - *started));
        let has_stopped = cluster.has_stopped();
        for action in actions {
            match action {
                Action::Send(id, order, tensor) => self.order(id, order, tensor),
                Action::ResizeSharedMemory(id, lines) => self.offer_shared_memory(id, lines),
                Action::Disconnect(id, refusal) => {
                    self.refusals.extend(refusal);
                    self.hang_up(id);
                }
                Action::Update(run, mut update) => {
                    self.plant_bug(&mut update.parts[0].1);
                    let (folder, plan) = (self.shared_memory.path(), &update.job.plan);
                    let new = || Publisher::new(Some(folder.to_owned()), plan.published_lines());
                    let publishers = &mut self.coordinator.as_mut().unwrap().publishers;
                    let publisher = publishers.entry(run).or_insert_with(new);
                    let updated = Event::Updated(run, update.compute(Kernels::vector(), publisher));
                    let delay = self.timeline.up_to(self.update_time);
                    self.timeline.after(delay, Happening::Answer(started, updated));
                }
                Action::Effect(run, effect) => self.perform(run, effect),
            }
        }
        if has_stopped {
            self.crash();
        }
    }

    /// As in a real cluster, an order for a worker whose link has just broken goes nowhere.
    fn order(&mut self, id: WorkerId, order: order::Kind, tensor: Tensor) {
        let Coordinator { links, publishers, .. } = self.coordinator.as_ref().unwrap();
        let Some(&Link { process, ref channel, .. }) = links.get(&id) else { return };
        let payload = Payload::of_order(&order, tensor, channel.as_ref(), publishers.values());
        for order in payload.into_orders(order) {
            let bytes = order.chunk.as_ref().map_or(0, |chunk| chunk.data.len());
            self.link_bytes[0] += bytes;
            self.processes[process].deliver(&mut self.timeline, id, Wake::Order(order), bytes);
        }
    }

    fn offer_shared_memory(&mut self, id: WorkerId, lines: usize) {
        let process = self.link(id).unwrap().process;
        if self.processes[process].shares_memory {
            let offer = Offer::create(self.shared_memory.path(), lines).unwrap();
            self.order(id, order::Kind::Share(offer.message()), Tensor::default());
            self.link(id).unwrap().offers.push(offer);
        }
    }

    fn plant_bug(&mut self, sums: &mut [Sum]) {
        let Some(bug) = self.bug else { return };
        let copy = |sum: &Sum| Sum { values: sum.values.to_vec().into(), ..*sum };
        let last_sums = std::mem::replace(&mut self.last_sums, sums.iter().map(copy).collect());
        if self.status().workers.iter().any(|worker| worker.state.parse() == Ok(WorkerState::Lost))
        {
            bug(sums, &last_sums);
        }
    }

    fn perform(&mut self, run: RunId, effect: Effect) {
        let (timeline, coordinator) = (&mut self.timeline, self.coordinator.as_mut().unwrap());
        let (started, delay) = (coordinator.started, timeline.up_to(millis(300)));
        if let Effect::Open(ticket) = &effect {
            let index = self.jobs.iter().position(|stored| stored.job.id == ticket.id).unwrap();
            assert!(coordinator.runs.values().all(|&open| open != index), "a job is open twice");
            coordinator.runs.insert(run, index);
        }
        let stored = &mut self.jobs[coordinator.runs[&run]];
        match effect {
            Effect::Open(_) => {
                let opened = Event::Opened(run, Ok((stored.job.clone(), stored.newest())));
                coordinator.opened_at = coordinator.opened_at.max(timeline.now) + delay / 10;
                timeline.at(coordinator.opened_at, Happening::Answer(started, opened));
            }
            Effect::Evaluate { parameters, with_train } => {
                let scores = score(&stored.job, Kernels::vector(), &parameters, with_train);
                coordinator.evaluated_at = coordinator.evaluated_at.max(timeline.now) + delay;
                timeline.at(
                    coordinator.evaluated_at,
                    Happening::Answer(started, Event::Evaluated(run, scores)),
                );
            }
            Effect::Save(checkpoint) => {
                timeline.after(delay, Happening::Write(started, run, checkpoint))
            }
            Effect::Announce(Notice::Ended(Ending::Done { fingerprint, .. })) => {
                let (outcome, Checkpoint { state, history, curve }) =
                    (Some(Outcome::Done { fingerprint }), stored.newest());
                stored.result = Some(Progress { outcome, step: state.step, history, curve });
            }
            Effect::Announce(_) => {}
            Effect::Close(failure) => {
                stored.result = failure.or(stored.result.take());
                coordinator.runs.remove(&run);
                coordinator.publishers.remove(&run);
            }
        }
    }

    fn write(&mut self, run: RunId, checkpoint: &Checkpoint) -> Result<Option<String>, SaveError> {
        if self.now() < self.disk_full_until {
            return Err(SaveError { reason: "the disk is full".to_owned(), is_permanent: false });
        }
        let StoredJob { job, checkpoints, .. } =
            &mut self.jobs[self.coordinator.as_ref().unwrap().runs[&run]];
        checkpoints.push(encode_checkpoint(job, checkpoint));
        let is_end = checkpoint.state.step == job.plan.steps();
        Ok(is_end.then(|| job.model(&checkpoint.state).fingerprint()))
    }
}
