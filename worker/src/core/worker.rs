//! Turns the coordinator's orders into shards to fetch, tasks to compute and reports to send.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::{once, repeat};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use lockstep_common::{Dataset, Kernels, Tensor};
use lockstep_proto::wire::{self, order, report};
use lockstep_proto::{Inbox, Outbox, Payload};

use super::exchange::{Exchange, Output};
use super::task::{HeadStart, JobInfo, Lease, Report, Sums, Task, TaskKind, Work};

/// Its shards outlive a connection, so a coordinator that restarts need not send them again.
pub struct Worker {
    kernels: Kernels,
    job: Option<Arc<JobInfo>>,
    shards: BTreeMap<u32, Arc<Dataset>>,
    connection: Connection,
}

#[derive(Default)]
struct Connection {
    inbox: Inbox,
    outbox: Outbox,
    /// The last order to hold shards.
    hold: wire::Hold,
    fetch: Option<Fetch>,
    /// The last lease's assignment, and the step at which it ends.
    lease: Option<(u64, Arc<AtomicU64>)>,
    exchange: Option<Exchange>,
    /// Parts from peers that have got their orders sooner, for assignments from this one on.
    early: Vec<(wire::Part, Tensor)>,
    next_assignment: u64,
    has_had_job: bool,
    is_leaving: bool,
}

/// The shard that is on its way, and the version of the order that asked for it.
struct Fetch {
    job: Arc<JobInfo>,
    shard: u32,
    version: u64,
}

/// What the worker needs its driver to do.
pub enum Action {
    Report(Report),
    /// To be answered with [`Worker::fetched`].
    Fetch(Arc<JobInfo>, u32),
    /// To be answered with [`Worker::shared`].
    OpenSharedMemory(wire::Share),
    /// Opens a port for peers and reports `Listening`, if the coordinator is on another host.
    Listen,
    /// To be answered with a `Reached` report whenever a connection to a peer opens or closes.
    ChangePeers(wire::Peers),
    /// For that peer's [`Worker::deliver`]. It is dropped if there is no connection.
    SendToPeer(u64, wire::Part, Tensor),
    /// Passes a command to the thread that computes.
    Queue(Command),
}

/// The thread that computes carries these out one after another.
pub enum Command {
    Begin(HeadStart),
    Compute(Box<Task>),
    FreeMemory,
    /// Sends the `Leave` report, after the reports of every earlier command.
    Leave,
}

impl Action {
    pub fn report(kind: report::Kind) -> Self {
        Self::Report((kind, Payload::None))
    }
}

impl Worker {
    pub fn new(kernels: Kernels) -> Self {
        Self { kernels, job: None, shards: BTreeMap::new(), connection: Connection::default() }
    }

    /// An error means that the coordinator has broken the protocol.
    pub fn receive(&mut self, order: wire::Order) -> Result<Vec<Action>> {
        if self.connection.is_leaving {
            return Ok(Vec::new());
        }
        let max_lines = self.job.as_ref().map_or(0, |job| job.plan.published_lines());
        let whole = self.connection.inbox.receive(order.kind, order.chunk, max_lines)?;
        let Some((order, tensor)) = whole else { return Ok(Vec::new()) };
        Ok(match order {
            order::Kind::Share(share) => vec![Action::OpenSharedMemory(share)],
            order::Kind::Hold(hold) => self.hold(hold)?,
            order::Kind::Compute(compute) => self.start_sums(compute, tensor)?,
            order::Kind::Part(part) => {
                let ready = report::Kind::Ready(wire::Ready { assignment: part.assignment });
                let receipt = self.connection.exchange(part.assignment).map(|_| ready);
                receipt.map(Action::report).into_iter().chain(self.deliver(part, tensor)).collect()
            }
            order::Kind::Abandon(wire::Abandon { assignment }) => {
                self.connection.exchange(assignment).into_iter().for_each(Exchange::abandon);
                self.connection.advance_exchange()
            }
            order::Kind::Peers(peers) => vec![Action::ChangePeers(peers)],
            order::Kind::Lease(lease) => vec![self.start_lease(lease, tensor)?],
            order::Kind::Limit(wire::Limit { assignment, until_step }) => {
                let lease = self.connection.lease.iter().filter(|(id, _)| *id == assignment);
                lease.for_each(|(_, end)| end.store(until_step, Ordering::Relaxed));
                Vec::new()
            }
        })
    }

    /// Takes a part from a peer.
    pub fn deliver(&mut self, part: wire::Part, values: Tensor) -> Vec<Action> {
        if part.assignment >= self.connection.next_assignment {
            self.connection.early.push((part, values));
        } else if let Some(exchange) = self.connection.exchange(part.assignment) {
            exchange.receive(part, values);
        }
        self.connection.advance_exchange()
    }

    /// Takes a report of a task that has a route.
    pub fn computed(&mut self, report: Report) -> Vec<Action> {
        self.connection.exchange.as_mut().expect("an exchange outlasts its task").computed(report);
        self.connection.advance_exchange()
    }

    /// Takes the worker's ends of the shared memory, or `None` if that could not be opened.
    pub fn shared(&mut self, ends: Option<(Outbox, Inbox)>) -> Action {
        let accepted = ends.is_some();
        if let Some(ends) = ends {
            (self.connection.outbox, self.connection.inbox) = ends;
        }
        Action::report(report::Kind::Shared(wire::Shared { accepted }))
    }

    /// Takes the shard that was asked for, or `None` if the coordinator no longer has the job open.
    pub fn fetched(&mut self, data: Option<Dataset>) -> Result<Vec<Action>> {
        let Fetch { job, shard, version } = self.connection.fetch.take().expect("it was asked for");
        let Some(data) = data else {
            // The job has ended or been paused, so a newer order has come or is on its way.
            let has_newer_order = self.connection.hold.version != version;
            return Ok(if has_newer_order { self.load() } else { Vec::new() });
        };
        let (expected, classes) = (job.plan.shard_samples(shard), job.plan.classes);
        ensure!(
            data.len() == expected && data.classes() <= classes,
            "expected {expected} samples of {classes} classes in shard {shard}, found {} of {}",
            data.len(),
            data.classes()
        );
        if self.has_shards_of(&job) && self.connection.hold.shards.contains(&shard) {
            self.shards.insert(shard, data.into());
        }
        Ok(self.load())
    }

    /// Hands back any lease, and takes no more orders.
    pub fn leave(&mut self) -> Action {
        self.connection.end_lease();
        self.connection.is_leaving = true;
        Action::Queue(Command::Leave)
    }

    pub fn is_leaving(&self) -> bool {
        self.connection.is_leaving
    }

    pub fn disconnect(&mut self) {
        self.connection = Connection::default();
    }

    fn hold(&mut self, mut hold: wire::Hold) -> Result<Vec<Action>> {
        self.connection.inbox.unmap_published();
        let Some(plan) = hold.plan.take() else {
            (self.job, self.shards, self.connection.hold) = (None, BTreeMap::new(), hold);
            return Ok(vec![Action::Queue(Command::FreeMemory)]);
        };
        let job = match self.job.clone() {
            Some(job) if job.id == plan.job => job,
            _ => Arc::new(JobInfo { plan: plan.check()?, id: plan.job, shards_id: plan.shards_id }),
        };
        ensure!(hold.shards.iter().all(|&shard| shard < job.plan.shards()), "no such shard");
        let (is_same_data, wanted) = (self.has_shards_of(&job), BTreeSet::from_iter(&hold.shards));
        self.shards.retain(|shard, _| is_same_data && wanted.contains(shard));
        let free_memory = hold.shards.is_empty().then_some(Action::Queue(Command::FreeMemory));
        (self.job, self.connection.hold) = (Some(job), hold);
        // By now it has been offered shared memory, which would show that it needs no peers.
        let is_first_job = !std::mem::replace(&mut self.connection.has_had_job, true);
        let listen =
            (is_first_job && !self.connection.outbox.is_shared()).then_some(Action::Listen);
        Ok(free_memory.into_iter().chain(self.load()).chain(listen).collect())
    }

    /// Reports what is held and fetches the next shard, unless one is on its way. The coordinator
    /// uses the time between two such reports as the time of one fetch.
    fn load(&mut self) -> Vec<Action> {
        let Connection { hold, fetch, is_leaving, .. } = &mut self.connection;
        let Some(job) = self.job.clone().filter(|_| fetch.is_none() && !*is_leaving) else {
            return Vec::new();
        };
        let (version, shards) = (hold.version, self.shards.keys().copied().collect());
        let mut actions = vec![Action::report(report::Kind::Held(wire::Held { version, shards }))];
        if let Some(&shard) = hold.shards.iter().find(|shard| !self.shards.contains_key(shard)) {
            *fetch = Some(Fetch { job: job.clone(), shard, version });
            actions.push(Action::Fetch(job, shard));
        }
        actions
    }

    fn start_sums(&mut self, order: wire::Compute, parameters: Tensor) -> Result<Vec<Action>> {
        let wire::Compute { assignment, job, step, nodes, parts, route } = order;
        let (job, has_route) = (self.job_named(&job)?, route.is_some());
        ensure!(self.connection.exchange.is_none(), "an order came before the last was answered");
        let nodes: Option<Vec<_>> = nodes.iter().map(|node| node.check(&job.plan)).collect();
        let nodes = nodes.filter(|nodes| !nodes.is_empty()).context("an order names no subtree")?;
        let (expected, found) = (job.plan.network.lines(), parameters.len());
        let fits = has_route || found == expected || found == job.plan.published_lines();
        ensure!(fits, "expected parameters of {expected} lines, found {found}");
        // An exchange cuts each sum by itself. It sends the rest while the trunk's part is computed.
        let (trunk, work) = (job.plan.trunk_lines(), once(Work::All).chain(repeat(Work::Nothing)));
        let cut = match has_route {
            true if trunk > 0 => {
                vec![(Work::AllButTrunk, trunk..expected), (Work::Trunk, 0..trunk)]
            }
            true => vec![(Work::All, 0..expected)],
            false => work.zip(job.plan.network.cut(parts as usize)).collect(),
        };
        let outbox = if has_route { Outbox::default() } else { self.connection.outbox.clone() };
        let shards = Some(self.held(nodes.iter().flat_map(|node| node.shards()))?);
        let kind = TaskKind::Sums(Sums::new(step, parameters, &nodes, &cut));
        let task = Box::new(Task { assignment, job, shards, outbox, kind, has_route });

        let connection = &mut self.connection;
        connection.next_assignment = assignment + 1;
        let due = connection.early.extract_if(.., |(part, _)| part.assignment <= assignment);
        let due: Vec<_> = due.filter(|(part, _)| part.assignment == assignment).collect();
        let Some(route) = route else { return Ok(vec![Action::Queue(Command::Compute(task))]) };
        let exchange = Exchange::new(route, parts as usize, task, self.kernels)?;
        let exchange = connection.exchange.insert(exchange);
        due.into_iter().for_each(|(part, values)| exchange.receive(part, values));
        let ready = Action::report(report::Kind::Ready(wire::Ready { assignment }));
        Ok([ready].into_iter().chain(connection.advance_exchange()).collect())
    }

    fn start_lease(&mut self, order: wire::Lease, values: Tensor) -> Result<Action> {
        let job = self.job_named(&order.job)?;
        let state = order.totals.unwrap_or_default().with_values(values, &job.plan)?;
        let until_step = Arc::new(AtomicU64::new(order.until_step));
        self.connection.lease = Some((order.assignment, until_step.clone()));
        let (shards, outbox) =
            (Some(self.held(0..job.plan.shards())?), self.connection.outbox.clone());
        let kind = TaskKind::Lease(Lease::new(state, until_step));
        let task =
            Task { assignment: order.assignment, job, shards, outbox, kind, has_route: false };
        Ok(Action::Queue(Command::Compute(task.into())))
    }

    fn held(&self, shards: impl Iterator<Item = u32>) -> Result<BTreeMap<u32, Arc<Dataset>>> {
        let held = |shard| Some((shard, self.shards.get(&shard)?.clone()));
        shards.map(held).collect::<Option<_>>().context("an order names a shard that is not held")
    }

    fn job_named(&self, id: &str) -> Result<Arc<JobInfo>> {
        self.job.clone().filter(|job| job.id == id).context("an order names an unknown job")
    }

    fn has_shards_of(&self, job: &JobInfo) -> bool {
        self.job.as_ref().is_some_and(|own| own.shards_id == job.shards_id)
    }
}

impl Connection {
    fn exchange(&mut self, assignment: u64) -> Option<&mut Exchange> {
        self.exchange.as_mut().filter(|exchange| exchange.assignment() == assignment)
    }

    /// Carries out what the exchange asks for, and ends its assignment once it has finished.
    fn advance_exchange(&mut self) -> Vec<Action> {
        let outputs = self.exchange.iter_mut().flat_map(|exchange| exchange.output.drain(..));
        let action = |output| match output {
            Output::Peer(peer, part, values) => Action::SendToPeer(peer, part, values),
            Output::Coordinator(report) => Action::Report(report),
            Output::Begin(start) => Action::Queue(Command::Begin(start)),
            Output::Compute(task) => Action::Queue(Command::Compute(task)),
        };
        let mut actions: Vec<_> = outputs.map(action).collect();
        if let Some(exchange) = self.exchange.take_if(|exchange| exchange.is_finished()) {
            let finished = wire::Finished { assignment: exchange.assignment() };
            actions.push(Action::report(report::Kind::Finished(finished)));
        }
        actions
    }

    fn end_lease(&self) {
        self.lease.iter().for_each(|(_, end)| end.store(0, Ordering::Relaxed));
    }
}

/// A lease is computed on another thread, which would otherwise go on with it.
impl Drop for Connection {
    fn drop(&mut self) {
        self.end_lease();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lockstep_common::{Data, Job, Recipe};

    use super::*;
    use crate::core::task::{Computer, Spent};

    fn job() -> Job {
        let data = Data { train: Dataset::synthetic(400, 1), test: Dataset::synthetic(9, 2) };
        Job::new(Recipe::parse("batch_size = 4\nshards = 2\nepochs = 1", &[]).unwrap(), data, None)
            .unwrap()
    }

    fn send(worker: &mut Worker, kind: order::Kind, tensor: Tensor) -> Result<Vec<Action>> {
        worker.receive(Outbox::default().copy(tensor).into_orders(kind).next().unwrap())
    }

    /// Orders these shards and serves the fetches. Returns the shards that were fetched.
    fn hold(worker: &mut Worker, job: &Job, shards: &[u32]) -> Vec<u32> {
        let plan = Some(wire::Plan::new(job, "data"));
        let order = order::Kind::Hold(wire::Hold { plan, version: 1, shards: shards.to_vec() });
        let (mut actions, mut fetched) =
            (send(worker, order, Tensor::default()).unwrap(), Vec::new());
        let fetch = |action| if let Action::Fetch(_, shard) = action { Some(shard) } else { None };
        while let Some(shard) = std::mem::take(&mut actions).into_iter().find_map(fetch) {
            fetched.push(shard);
            actions = worker.fetched(Some(job.shard(shard, 0..200))).unwrap();
        }
        fetched
    }

    fn lease(worker: &mut Worker, job: &Job) -> Result<Box<Task>> {
        let state = job.first_state();
        let totals = Some((&state).into());
        let lease = wire::Lease { assignment: 7, job: job.id.clone(), totals, until_step: 100 };
        match send(worker, order::Kind::Lease(lease), state.values)?.pop() {
            Some(Action::Queue(Command::Compute(task))) => Ok(task),
            _ => panic!("no task"),
        }
    }

    /// The steps at which a lease sends its state, if each takes 30 ms.
    fn snapshots(mut task: Box<Task>, is_link_busy: bool) -> Vec<u64> {
        let (mut computer, mut steps) = (Computer::new(Kernels::vector()), Vec::new());
        loop {
            let piece = computer.compute(&mut task);
            let spent = Spent { compute: Duration::from_millis(30), ..Spent::default() };
            let (reports, is_over) = task.report(piece, spent, is_link_busy);
            if let Some((report::Kind::Snapshot(snapshot), _)) = reports.last() {
                steps.push(snapshot.totals.unwrap().step);
            }
            if is_over {
                return steps;
            }
        }
    }

    #[test]
    fn shards_are_fetched_in_order_and_outlive_a_connection() {
        let (mut worker, job) = (Worker::new(Kernels::vector()), job());
        assert_eq!(hold(&mut worker, &job, &[1, 0]), [1, 0]);
        worker.disconnect();
        assert_eq!(hold(&mut worker, &job, &[0]), [0; 0]);
        assert!(lease(&mut worker, &job).err().unwrap().to_string().contains("not held"));
        assert_eq!(hold(&mut worker, &job, &[0, 1]), [1]);
    }

    #[test]
    fn a_lease_sends_its_state_each_second_unless_its_link_is_busy_and_at_once_when_it_leaves() {
        let (mut worker, job) = (Worker::new(Kernels::vector()), job());
        hold(&mut worker, &job, &[0, 1]);
        assert_eq!(snapshots(lease(&mut worker, &job).unwrap(), false), [34, 68, 100]);
        assert_eq!(snapshots(lease(&mut worker, &job).unwrap(), true), [100]);
        let task = lease(&mut worker, &job).unwrap();
        worker.leave();
        assert_eq!(snapshots(task, true), [0]);
    }
}
