//! A simulated worker and its link. A connection keeps its messages in order, as TCP does, but
//! those of different connections overtake each other freely.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_common::{Node, State, Tensor};
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{Inbox, Offer, Outbox};

use super::world::{Happening, World, millis};
use crate::machine::{Time, WorkerId};

#[derive(Default)]
pub struct Process {
    pub is_alive: bool,
    pub time_per_sample: Duration,
    /// A message takes from once to twice this.
    pub latency: Duration,
    /// And its tensor, or a shard, this much more.
    pub time_per_byte: Duration,
    pub cache_bytes: u64,
    pub memory_bytes: u64,
    pub shares_memory: bool,
    pub frozen_until: Time,
    /// When the last message to it, and from it, arrives. A partition pushes them out.
    pub busy_until: [Time; 2],
    /// Lines to leave out of each tensor that it sends.
    pub lines_cut: usize,
    pub connection: Option<Connection>,

    /// The job of its last `Hold`, and the `shards_id` of what it holds.
    job: usize,
    shards_id: String,
    shards: BTreeSet<u32>,
    pub shards_fetched: usize,
    /// What came while it was frozen.
    pub backlog: Vec<(WorkerId, Wake)>,
}

pub struct Connection {
    pub id: WorkerId,
    ends: (Outbox, Inbox),
    hold: wire::Hold,
    is_loading: bool,
    is_leaving: bool,
    task: Option<Task>,
}

enum Task {
    Sums(wire::Compute, Tensor),
    Lease(wire::Lease, State),
}

pub enum Wake {
    Order(wire::Order),
    Closed,
    Loaded,
    Computed,
    Terminate,
}

impl Process {
    pub fn new(time_per_sample: Duration) -> Self {
        let latency = Duration::from_micros(100);
        Self {
            is_alive: true,
            time_per_sample,
            latency,
            cache_bytes: u64::MAX,
            memory_bytes: u64::MAX,
            ..Self::default()
        }
    }

    pub fn connect(&mut self, id: WorkerId) {
        let (ends, hold) = Default::default();
        self.connection =
            Some(Connection { id, ends, hold, is_loading: false, is_leaving: false, task: None });
    }
}

impl World {
    pub fn send(&mut self, index: usize, id: WorkerId, wake: Wake) {
        let arrival = self.arrival(index, 0);
        self.at(arrival, Happening::Wake(index, id, wake));
    }

    pub fn kill(&mut self, index: usize) {
        self.processes[index].is_alive = false;
        if let Some(Connection { id, .. }) = self.processes[index].connection.take() {
            let arrival = self.arrival(index, 1);
            self.at(arrival, Happening::Broken(id));
        }
    }

    pub fn wake(&mut self, index: usize, id: WorkerId, wake: Wake) {
        let process = &mut self.processes[index];
        let Some(connection) = process.connection.as_mut().filter(|open| open.id == id) else {
            return;
        };
        if self.now < process.frozen_until || !process.backlog.is_empty() {
            if process.backlog.is_empty() {
                let thaw = process.frozen_until;
                self.at(thaw, Happening::Thaw(index));
            }
            return self.processes[index].backlog.push((id, wake));
        }
        match wake {
            Wake::Order(order) => {
                let received = connection.ends.1.receive(order.kind, order.chunk, usize::MAX);
                if let Some((kind, tensor)) = received.unwrap().filter(|_| !connection.is_leaving) {
                    self.obey(index, id, kind, tensor);
                }
            }
            Wake::Closed => {
                process.is_alive &= !connection.is_leaving;
                process.connection = None;
                self.at(self.now + millis(20), Happening::Connect(index));
            }
            Wake::Loaded => {
                let missing =
                    connection.hold.shards.iter().find(|shard| !process.shards.contains(shard));
                process.shards_fetched += usize::from(missing.is_some());
                process.shards.extend(missing.copied());
                connection.is_loading = false;
                self.load(index, id);
            }
            Wake::Computed => self.compute(index, id),
            Wake::Terminate if connection.is_leaving => {}
            Wake::Terminate => {
                connection.is_leaving = true;
                if connection.task.is_none() {
                    self.report(index, report::Kind::Leave(wire::Leave {}), Tensor::default());
                }
            }
        }
    }

    fn obey(&mut self, index: usize, id: WorkerId, order: order::Kind, tensor: Tensor) {
        let process = &mut self.processes[index];
        let (job, connection) = (&self.jobs[process.job].job, process.connection.as_mut().unwrap());
        let plan = &job.plan;
        let (task, shards): (Task, Vec<u32>) = match order {
            order::Kind::Share(share) => {
                assert!(connection.task.is_none(), "its memory changes while it computes");
                // The offer is gone if the coordinator is.
                let Ok(ends) = Offer::accept(self.shared_memory.path(), &share) else {
                    return;
                };
                connection.ends = ends;
                let shared = report::Kind::Shared(wire::Shared { accepted: true });
                return self.report(index, shared, Tensor::default());
            }
            order::Kind::Hold(hold) => {
                let wire::Plan { job, shards_id, .. } = hold.plan.clone().unwrap_or_default();
                if let Some(next) = self.jobs.iter().position(|other| other.job.id == job) {
                    assert!(next == process.job || connection.task.is_none(), "two jobs at once");
                    process.job = next;
                }
                if std::mem::replace(&mut process.shards_id, shards_id) != process.shards_id {
                    process.shards.clear();
                }
                process.shards.retain(|shard| hold.shards.contains(shard));
                connection.hold = hold;
                return self.load(index, id);
            }
            order::Kind::Limit(limit) => {
                if let Some(Task::Lease(lease, _)) = &mut connection.task {
                    assert_eq!(lease.assignment, limit.assignment);
                    lease.until_step = limit.until_step;
                }
                return;
            }
            order::Kind::Compute(compute) => {
                assert_eq!(compute.job, job.id);
                let shards =
                    compute.nodes.iter().flat_map(|node| node.check(plan).unwrap().shards());
                (Task::Sums(compute.clone(), tensor), shards.collect())
            }
            order::Kind::Lease(lease) => {
                assert_eq!(lease.job, job.id);
                let state = lease.totals.unwrap().with_values(tensor, plan).unwrap();
                (Task::Lease(lease, state), (0..plan.shards()).collect())
            }
        };
        assert!(shards.iter().all(|shard| process.shards.contains(shard)), "a shard is not held");
        assert!(connection.task.replace(task).is_none(), "two assignments at once");
        self.begin_computing(index, id);
    }

    fn load(&mut self, index: usize, id: WorkerId) {
        let Process { connection, shards, .. } = &mut self.processes[index];
        let connection = connection.as_mut().unwrap();
        let held = wire::Held {
            version: connection.hold.version,
            shards: shards.iter().copied().collect(),
        };
        if shards.len() < connection.hold.shards.len() && !connection.is_loading {
            connection.is_loading = true;
            let Process { job, time_per_byte, .. } = self.processes[index];
            let transfer = time_per_byte * self.jobs[job].job.plan.shard_bytes(0) as u32;
            let time = self.now + transfer + self.up_to(millis(40));
            self.at(time, Happening::Wake(index, id, Wake::Loaded));
        }
        self.report(index, report::Kind::Held(held), Tensor::default());
    }

    /// The time for the next node of its task, or for the next step of its lease.
    fn compute_time(&self, index: usize) -> Duration {
        let process = &self.processes[index];
        let plan = &self.jobs[process.job].job.plan;
        let samples = match process.connection.as_ref().unwrap().task.as_ref().unwrap() {
            Task::Lease(_, state) => plan.round_samples(state.step, Node::root(plan.shards())),
            Task::Sums(order, _) => {
                plan.round_samples(order.step, order.nodes.last().unwrap().check(plan).unwrap())
            }
        };
        process.time_per_sample * samples as u32
    }

    fn begin_computing(&mut self, index: usize, id: WorkerId) {
        self.at(self.now + self.compute_time(index), Happening::Wake(index, id, Wake::Computed));
    }

    fn compute(&mut self, index: usize, id: WorkerId) {
        let (own, compute_nanos) =
            (self.processes[index].job, self.compute_time(index).as_nanos() as u64);
        let (job, trainer) = (self.jobs[own].job.clone(), &mut self.jobs[own].trainer);
        let connection = self.processes[index].connection.as_mut().unwrap();
        let is_leaving = connection.is_leaving;
        let rest = match connection.task.take().unwrap() {
            Task::Sums(mut order, parameters) => {
                let (node, mut gradient) = (order.nodes.pop(), parameters.to_vec());
                let checked = node.unwrap().check(&job.plan).unwrap();
                let loss = trainer.sum(&parameters, order.step, checked, &mut gradient);
                let sum = wire::Sum {
                    assignment: order.assignment,
                    step: order.step,
                    node,
                    loss,
                    compute_nanos,
                };
                self.report(index, report::Kind::Sum(sum), gradient.into());
                (!order.nodes.is_empty()).then_some(Task::Sums(order, parameters))
            }
            Task::Lease(lease, mut state) => {
                let is_over = |state: &State| is_leaving || state.step >= lease.until_step;
                // A recall may or may not come before the step has begun.
                if !is_over(&state) || self.random.below(2) == 0 {
                    trainer.step(&mut state).unwrap();
                }
                let (assignment, is_last) = (lease.assignment, is_over(&state));
                let progress = wire::Progress { assignment, step: state.step, compute_nanos };
                self.report(index, report::Kind::Progress(progress), Tensor::default());
                if is_last || job.plan.is_epoch_end(state.step) || self.random.below(4) == 0 {
                    let snapshot =
                        wire::Snapshot { assignment, totals: Some((&state).into()), is_last };
                    self.report(index, report::Kind::Snapshot(snapshot), state.values.clone());
                }
                (!is_last).then_some(Task::Lease(lease, state))
            }
        };
        if rest.is_some() {
            self.processes[index].connection.as_mut().unwrap().task = rest;
            self.begin_computing(index, id);
        } else if is_leaving {
            self.report(index, report::Kind::Leave(wire::Leave {}), Tensor::default());
        }
    }

    fn report(&mut self, index: usize, kind: report::Kind, tensor: Tensor) {
        let process = &self.processes[index];
        let Connection { id, ends, .. } = process.connection.as_ref().unwrap();
        let (id, tensor) = (*id, tensor.prefix(tensor.len().saturating_sub(process.lines_cut)));
        let (bytes, payload) = (size_of_val(&tensor[..]), ends.0.copy(tensor));
        self.occupy(index, 1, bytes);
        for report in payload.into_reports(kind) {
            let arrival = self.arrival(index, 1);
            self.at(arrival, Happening::Report(id, report));
        }
    }

    pub fn occupy(&mut self, index: usize, direction: usize, bytes: usize) {
        let Process { busy_until, time_per_byte, .. } = &mut self.processes[index];
        busy_until[direction] = busy_until[direction].max(self.now) + *time_per_byte * bytes as u32;
    }

    fn arrival(&mut self, index: usize, direction: usize) -> Time {
        let latency = self.processes[index].latency;
        let unhindered = self.now + latency + self.up_to(latency);
        let busy_until = &mut self.processes[index].busy_until[direction];
        *busy_until = unhindered.max(*busy_until);
        *busy_until
    }
}
