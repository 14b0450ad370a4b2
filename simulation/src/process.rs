//! A worker process and its link. A connection keeps its messages in order, as TCP does, but those
//! of different connections overtake each other freely.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;
use std::time::Duration;

use lockstep_common::{Dataset, Kernels};
use lockstep_coordinator::core::{Time, WorkerId};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Offer, Payload};
use lockstep_worker::core::task::{Computed, Computer, REPORTS_QUEUED, Report, Spent, Task};
use lockstep_worker::core::worker::{Action, Command, Worker};

use crate::timeline::{Happening, Timeline, Wake, millis};

/// The directions of a link.
const DOWN: usize = 0;
const UP: usize = 1;

pub struct Process {
    pub index: usize,
    pub is_alive: bool,
    pub time_per_sample: Duration,
    /// A message takes from once to twice this.
    pub latency: Duration,
    /// And its tensor, or a shard, this much more.
    pub time_per_byte: Duration,
    pub cache_bytes: u64,
    pub memory_bytes: u64,
    /// Whether it is on the coordinator's host.
    pub shares_memory: bool,
    /// Whether it opens a port for peers if it is on another host, and whether they can reach that.
    pub has_port: bool,
    pub is_reachable: bool,
    /// The peers that it has been told of, and the version of that order.
    pub peers: BTreeSet<WorkerId>,
    pub peers_version: u64,
    pub frozen_until: Time,
    /// When the last message in each direction arrives. A partition moves these into the future.
    pub busy_until: [Time; 2],
    /// Lines to leave out of each tensor that it sends.
    pub lines_cut: usize,
    pub connection: Option<WorkerId>,
    /// What came while it was frozen.
    pub backlog: Vec<(WorkerId, Wake)>,
    pub shards_fetched: usize,
    pub snapshots_sent: usize,
    pub parts_sent_to_peers: usize,

    worker: Worker,
    computer: Computer,
    /// The first is being carried out, unless `is_idle`.
    commands: VecDeque<Command>,
    is_idle: bool,
    /// The piece that is being computed, and the time that it takes.
    piece: Option<(Computed, Duration)>,
    /// When each queued report is taken by the link, and when the last tensor has gone out.
    queued: VecDeque<Time>,
    sending_until: Time,
}

/// What a process can reach besides its link.
pub struct Surroundings<'a> {
    pub timeline: &'a mut Timeline,
    pub shared_memory: &'a Path,
    /// A job's shard, if the coordinator has the job open.
    pub fetch: &'a dyn Fn(&str, u32) -> Option<Dataset>,
}

impl Process {
    pub fn new(time_per_sample: Duration) -> Self {
        Self {
            index: 0,
            is_alive: true,
            time_per_sample,
            latency: Duration::from_micros(100),
            time_per_byte: Duration::ZERO,
            cache_bytes: u64::MAX,
            memory_bytes: u64::MAX,
            shares_memory: false,
            has_port: true,
            is_reachable: true,
            peers: BTreeSet::new(),
            peers_version: 0,
            frozen_until: Time::ZERO,
            busy_until: [Time::ZERO; 2],
            lines_cut: 0,
            connection: None,
            backlog: Vec::new(),
            shards_fetched: 0,
            snapshots_sent: 0,
            parts_sent_to_peers: 0,
            worker: Worker::new(Kernels::vector()),
            computer: Computer::new(Kernels::vector()),
            commands: VecDeque::new(),
            is_idle: true,
            piece: None,
            queued: VecDeque::new(),
            sending_until: Time::ZERO,
        }
    }

    /// Sends it something of so many bytes over its link.
    pub fn deliver(&mut self, timeline: &mut Timeline, id: WorkerId, wake: Wake, bytes: usize) {
        let arrival = self.arrival(timeline, DOWN, bytes);
        timeline.at(arrival, Happening::Wake(self.index, id, wake));
    }

    pub fn kill(&mut self, timeline: &mut Timeline) {
        self.is_alive = false;
        if let Some(id) = self.connection.take() {
            let arrival = self.arrival(timeline, UP, 0);
            timeline.at(arrival, Happening::Broken(id));
        }
    }

    pub fn wake(&mut self, around: Surroundings, id: WorkerId, wake: Wake) {
        let timeline = around.timeline;
        if self.connection != Some(id) {
            return;
        }
        if timeline.now < self.frozen_until || !self.backlog.is_empty() {
            if self.backlog.is_empty() {
                timeline.at(self.frozen_until, Happening::Thaw(self.index));
            }
            return self.backlog.push((id, wake));
        }
        let mut actions = VecDeque::new();
        match wake {
            Wake::Order(order) => actions.extend(self.worker.receive(order).unwrap()),
            Wake::Fetched(job, shard) => {
                actions.extend(self.worker.fetched((around.fetch)(&job, shard)).unwrap());
            }
            Wake::Terminate if self.worker.is_leaving() => {}
            Wake::Terminate => actions.push_back(self.worker.leave()),
            Wake::Computed => actions.extend(self.finish_piece(timeline, id)),
            Wake::Parcel(..) | Wake::Reached(_) if self.worker.is_leaving() => {}
            Wake::Parcel(part, values) => actions.extend(self.worker.deliver(part, values)),
            Wake::Reached(reached) => {
                actions.push_back(Action::report(report::Kind::Reached(reached)))
            }
            Wake::Unblocked => self.is_idle = true,
            Wake::Closed => return self.disconnect(timeline),
        }
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Report(report) => self.send(timeline, id, report),
                Action::Listen => {
                    let listening = report::Kind::Listening(wire::Contact::default());
                    actions.extend(self.has_port.then(|| Action::report(listening)));
                }
                Action::ChangePeers(wire::Peers { version, added, removed }) => {
                    let is_new = std::mem::replace(&mut self.peers_version, version) != version;
                    self.peers.retain(|peer| !is_new && !removed.contains(peer));
                    for peer in added.into_keys() {
                        self.peers.insert(peer);
                        let reached = wire::Reached { version, peer, is_open: true };
                        timeline.after(4 * self.latency, Happening::Dial(self.index, id, reached));
                    }
                }
                Action::SendToPeer(peer, part, values) => {
                    self.parts_sent_to_peers += 1;
                    let left_at = self.transmit(timeline, UP, size_of_val(&values[..]));
                    timeline.at(left_at, Happening::Post(self.index, peer, part, values));
                }
                Action::Fetch(job, shard) => {
                    self.shards_fetched += 1;
                    let transfer = self.time_per_byte * job.plan.shard_bytes(shard) as u32;
                    let delay = transfer + timeline.up_to(millis(40));
                    timeline.after(
                        delay,
                        Happening::Wake(self.index, id, Wake::Fetched(job.id.clone(), shard)),
                    );
                }
                Action::OpenSharedMemory(share) => {
                    assert!(self.task().is_none(), "its memory changes while it computes");
                    actions.push_back(
                        self.worker.shared(Offer::accept(around.shared_memory, &share).ok()),
                    );
                }
                Action::Queue(command) => {
                    let is_task = matches!(command, Command::Compute(_));
                    assert!(!is_task || self.task().is_none(), "two assignments at once");
                    self.commands.push_back(command);
                }
            }
        }
        self.start_commands(timeline, id);
    }

    fn disconnect(&mut self, timeline: &mut Timeline) {
        self.is_alive &= !self.worker.is_leaving();
        self.worker.disconnect();
        (self.connection, self.piece, self.is_idle) = (None, None, true);
        self.commands.clear();
        self.peers.clear();
        timeline.after(millis(20), Happening::Connect(self.index));
    }

    fn task(&mut self) -> Option<&mut Task> {
        self.commands.iter_mut().find_map(|command| match command {
            Command::Compute(task) => Some(&mut **task),
            _ => None,
        })
    }

    /// A piece is computed at once, and reported when its time has passed.
    fn start_commands(&mut self, timeline: &mut Timeline, id: WorkerId) {
        while self.is_idle {
            match self.commands.front_mut() {
                None => return,
                Some(Command::Compute(task)) => {
                    let time = self.time_per_sample * task.next_samples() as u32;
                    (self.piece, self.is_idle) = (Some((self.computer.compute(task), time)), false);
                    return timeline.after(time, Happening::Wake(self.index, id, Wake::Computed));
                }
                Some(Command::Begin(start)) => self.computer.begin(start),
                Some(Command::FreeMemory) => self.computer.free_memory(),
                Some(Command::Leave) => {
                    self.send(timeline, id, (report::Kind::Leave(wire::Leave {}), Payload::None));
                }
            }
            self.commands.pop_front();
        }
    }

    /// Returns what follows from the reports of a task that has a route.
    fn finish_piece(&mut self, timeline: &mut Timeline, id: WorkerId) -> Vec<Action> {
        self.queued.retain(|&taken_at| taken_at > timeline.now);
        let ((piece, compute), is_link_busy) =
            (self.piece.take().unwrap(), !self.queued.is_empty());
        let (task, spent) = (self.task().unwrap(), Spent { compute, ..Spent::default() });
        let (has_route, (reports, is_over)) =
            (task.has_route, task.report(piece, spent, is_link_busy));
        let mut actions = Vec::new();
        for report in reports {
            match has_route {
                true if self.worker.is_leaving() => {}
                true => actions.extend(self.worker.computed(report)),
                false => self.send(timeline, id, report),
            }
        }
        if is_over {
            self.commands.pop_front();
        }
        // With more reports than its queue holds, the thread waits until they fit.
        match self.queued.iter().rev().nth(REPORTS_QUEUED).filter(|&&time| time > timeline.now) {
            Some(&time) => timeline.at(time, Happening::Wake(self.index, id, Wake::Unblocked)),
            None => self.is_idle = true,
        }
        actions
    }

    fn send(&mut self, timeline: &mut Timeline, id: WorkerId, (kind, mut payload): Report) {
        self.snapshots_sent += usize::from(matches!(kind, report::Kind::Snapshot(_)));
        self.queued.push_back(self.sending_until);
        if let Payload::Inline(tensor) = &mut payload {
            *tensor = tensor.slice(0..tensor.len() - self.lines_cut);
        }
        for report in payload.into_reports(kind) {
            let bytes = report.chunk.as_ref().map_or(0, |chunk| chunk.data.len());
            if bytes > 0 {
                self.sending_until = self.transmit(timeline, UP, bytes);
            }
            let arrival = self.arrival(timeline, UP, 0);
            timeline.at(arrival, Happening::Report(id, report));
        }
    }

    /// Returns when the last of these bytes has gone out.
    fn transmit(&mut self, timeline: &Timeline, direction: usize, bytes: usize) -> Time {
        let busy_until = &mut self.busy_until[direction];
        *busy_until = timeline.now.max(*busy_until) + self.time_per_byte * bytes as u32;
        *busy_until
    }

    fn arrival(&mut self, timeline: &mut Timeline, direction: usize, bytes: usize) -> Time {
        let unhindered = timeline.now + self.latency + timeline.up_to(self.latency);
        self.busy_until[direction] = unhindered.max(self.transmit(timeline, direction, bytes));
        self.busy_until[direction]
    }
}
