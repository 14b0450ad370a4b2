//! One assignment, computed a piece at a time: the parts of its nodes' sums, or a lease's rounds.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lockstep_common::{Dataset, Diverged, Kernels, Node, Plan, State, Tensor, Trainer};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Outbox, Payload};

/// How many reports may wait for the link. With more, computing waits too.
pub const REPORTS_QUEUED: usize = 4;

/// How often a lease checks whether its link is free, and if so reports its progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);
/// How often a lease sends its state, if its link keeps up. A crash loses this much work.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(1);

pub type Report = (report::Kind, Payload);

/// What a worker has been told of a job.
pub struct JobInfo {
    pub id: String,
    pub plan: Plan,
    /// Jobs with the same `shards_id` have the same shards, so the worker keeps those between them.
    pub shards_id: String,
}

pub struct Task {
    pub(super) assignment: u64,
    pub(super) job: Arc<JobInfo>,
    /// The shards that it needs, until the trainer has taken them.
    pub(super) shards: Option<BTreeMap<u32, Arc<Dataset>>>,
    pub(super) outbox: Outbox,
    pub(super) kind: TaskKind,
    /// Its reports are for `Worker::computed`, and not for the coordinator.
    pub has_route: bool,
}

pub(super) enum TaskKind {
    Sums(Sums),
    Lease(Lease),
}

pub(super) struct Sums {
    step: u64,
    parameters: Tensor,
    /// The parts still to write, node after node.
    parts: VecDeque<(Node, Work, Range<usize>)>,
    /// Of the node that is being written.
    loss: f64,
    spent: Spent,
}

/// What must be computed before a part of a sum is written.
#[derive(Clone, Copy)]
pub(super) enum Work {
    All,
    AllButTrunk,
    Trunk,
    Nothing,
}

/// The start of a task, for which only the trunk's parameters have come. It reports nothing.
pub struct HeadStart {
    job: Arc<JobInfo>,
    shards: Option<BTreeMap<u32, Arc<Dataset>>>,
    trunk: Tensor,
    step: u64,
    node: Node,
}

pub(super) struct Lease {
    state: State,
    /// The coordinator may move it while a round is computed.
    until_step: Arc<AtomicU64>,
    /// Its computing time since it last checked its link, reported progress and sent its state.
    since_check: Duration,
    since_progress: Duration,
    since_snapshot: Duration,
}

/// The result of one piece of a task.
pub enum Computed {
    Part { node: Node, lines: Range<usize>, values: Payload },
    Round(Result<(), Diverged>),
}

/// The time that a piece has taken.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub compute: Duration,
    /// How long the worker waited for a core before it computed, and during `compute`.
    pub queued: Duration,
    pub preempted: Duration,
}

/// Computes tasks, and keeps one job's working memory from one to the next.
pub struct Computer {
    kernels: Kernels,
    trainer: Option<(String, Trainer)>,
}

impl Computer {
    pub fn new(kernels: Kernels) -> Self {
        Self { kernels, trainer: None }
    }

    pub fn free_memory(&mut self) {
        self.trainer = None;
    }

    /// The task that follows finds that much done.
    pub fn begin(&mut self, start: &mut HeadStart) {
        self.trainer(&start.job, start.shards.take()).begin_sum(
            &start.trunk,
            start.step,
            start.node,
        );
    }

    /// Computes a task's next piece, on the current rayon pool. [`Task::report`] must follow.
    pub fn compute(&mut self, task: &mut Task) -> Computed {
        let (plan, trainer) = (&task.job.plan, self.trainer(&task.job, task.shards.take()));
        match &mut task.kind {
            TaskKind::Sums(Sums { step, parameters, parts, loss, .. }) => {
                let (node, work, lines) = parts.pop_front().expect("the task is not over");
                match work {
                    Work::All => *loss = trainer.compute_sum(parameters, *step, node),
                    Work::AllButTrunk => {
                        *loss = trainer.compute_sum_but_trunk(parameters, *step, node)
                    }
                    Work::Trunk => trainer.finish_sum(parameters, *step, node),
                    Work::Nothing => {}
                }
                let values =
                    task.outbox.fill(lines.len(), |to| trainer.write_sum(lines.clone(), to));
                Computed::Part { node, lines, values }
            }
            TaskKind::Lease(lease) if lease.is_over(plan) => Computed::Round(Ok(())),
            TaskKind::Lease(lease) => Computed::Round(trainer.step(&mut lease.state)),
        }
    }

    fn trainer(
        &mut self,
        job: &JobInfo,
        shards: Option<BTreeMap<u32, Arc<Dataset>>>,
    ) -> &mut Trainer {
        self.trainer.take_if(|(id, _)| *id != job.id);
        let new = || (job.id.clone(), Trainer::new(job.plan.clone(), self.kernels));
        let (_, trainer) = self.trainer.get_or_insert_with(new);
        shards.into_iter().for_each(|shards| trainer.hold(shards));
        trainer
    }
}

impl Work {
    fn begins_a_sum(self) -> bool {
        matches!(self, Self::All | Self::AllButTrunk)
    }
}

impl Task {
    /// The nodes whose sums it has yet to begin, in their order.
    pub(super) fn nodes(&self) -> Vec<Node> {
        let TaskKind::Sums(Sums { parts, .. }) = &self.kind else { return Vec::new() };
        parts.iter().filter(|(_, work, _)| work.begins_a_sum()).map(|&(node, ..)| node).collect()
    }

    pub(super) fn head_start(&self, trunk: Tensor) -> HeadStart {
        let TaskKind::Sums(Sums { step, parts, .. }) = &self.kind else {
            unreachable!("a lease has no route")
        };
        let (job, shards) = (self.job.clone(), self.shards.clone());
        HeadStart { job, shards, trunk, step: *step, node: parts[0].0 }
    }

    /// A task that has a route is made before its parameters have come.
    pub(super) fn set_parameters(&mut self, parameters: Tensor) {
        if let TaskKind::Sums(sums) = &mut self.kind {
            sums.parameters = parameters;
        }
    }

    /// How many samples its next piece has.
    pub fn next_samples(&self) -> usize {
        let plan = &self.job.plan;
        match &self.kind {
            TaskKind::Sums(Sums { step, parts, .. }) => match parts[0] {
                (node, work, _) if work.begins_a_sum() => plan.round_samples(*step, node),
                _ => 0,
            },
            TaskKind::Lease(lease) if lease.is_over(plan) => 0,
            TaskKind::Lease(lease) => {
                plan.round_samples(lease.state.step, Node::root(plan.shards()))
            }
        }
    }

    /// Returns what to send after a piece, and whether the task is over.
    /// `is_link_busy` says that an earlier report is still waiting to be sent.
    pub fn report(
        &mut self,
        piece: Computed,
        spent: Spent,
        is_link_busy: bool,
    ) -> (Vec<Report>, bool) {
        let assignment = self.assignment;
        match (piece, &mut self.kind) {
            (Computed::Part { node, lines, values }, TaskKind::Sums(sums)) => {
                let first_line = lines.start as u64;
                let part = wire::Part { assignment, node: Some(node.into()), first_line };
                let mut reports = vec![(report::Kind::Part(part), values)];
                reports.extend(sums.report(assignment, node, spent));
                (reports, sums.parts.is_empty())
            }
            (Computed::Round(Err(Diverged { step })), _) => {
                let diverged = wire::Diverged { assignment, step };
                (vec![(report::Kind::Diverged(diverged), Payload::None)], true)
            }
            (Computed::Round(Ok(())), TaskKind::Lease(lease)) => {
                lease.report(assignment, &self.job.plan, &self.outbox, spent.compute, is_link_busy)
            }
            _ => unreachable!("a task reports only its own pieces"),
        }
    }
}

impl Sums {
    /// Each node's sum is written in these parts.
    pub(super) fn new(
        step: u64,
        parameters: Tensor,
        nodes: &[Node],
        cut: &[(Work, Range<usize>)],
    ) -> Self {
        let parts = nodes
            .iter()
            .flat_map(|&node| cut.iter().map(move |(work, lines)| (node, *work, lines.clone())));
        Self { step, parameters, parts: parts.collect(), loss: 0.0, spent: Spent::default() }
    }

    /// The `Sum` report, after a node's last part.
    fn report(&mut self, assignment: u64, node: Node, spent: Spent) -> Option<Report> {
        self.spent.compute += spent.compute;
        self.spent.queued += spent.queued;
        self.spent.preempted += spent.preempted;
        if self.parts.front().is_some_and(|(_, work, _)| !work.begins_a_sum()) {
            return None;
        }
        let Spent { compute, queued, preempted } = std::mem::take(&mut self.spent);
        let sum = wire::Sum {
            assignment,
            step: self.step,
            node: Some(node.into()),
            loss: self.loss,
            compute_nanos: compute.as_nanos() as u64,
            queued_nanos: queued.as_nanos() as u64,
            preempted_nanos: preempted.as_nanos() as u64,
        };
        Some((report::Kind::Sum(sum), Payload::None))
    }
}

impl Lease {
    pub(super) fn new(state: State, until_step: Arc<AtomicU64>) -> Self {
        let (since_check, since_progress, since_snapshot) = Default::default();
        Self { state, until_step, since_check, since_progress, since_snapshot }
    }

    fn is_over(&self, plan: &Plan) -> bool {
        self.state.step >= self.until_step.load(Ordering::Relaxed).min(plan.steps())
    }

    fn report(
        &mut self,
        assignment: u64,
        plan: &Plan,
        outbox: &Outbox,
        time: Duration,
        is_link_busy: bool,
    ) -> (Vec<Report>, bool) {
        for since in [&mut self.since_check, &mut self.since_progress, &mut self.since_snapshot] {
            *since += time;
        }
        let (step, is_last) = (self.state.step, self.is_over(plan));
        // The coordinator needs the state at each epoch's end, to evaluate it.
        let must_send_state = is_last || plan.is_epoch_end(step);
        if !must_send_state && self.since_check < PROGRESS_INTERVAL {
            return (Vec::new(), false);
        }
        self.since_check = Duration::ZERO;
        // While the link is busy with the last state, more reports would only hold up the steps.
        if !must_send_state && is_link_busy {
            self.since_snapshot = Duration::ZERO;
            return (Vec::new(), false);
        }
        let compute_nanos = std::mem::take(&mut self.since_progress).as_nanos() as u64;
        let progress = wire::Progress { assignment, step, compute_nanos };
        let mut reports = vec![(report::Kind::Progress(progress), Payload::None)];
        if must_send_state || self.since_snapshot >= SNAPSHOT_INTERVAL {
            self.since_snapshot = Duration::ZERO;
            let totals = Some((&self.state).into());
            let snapshot = report::Kind::Snapshot(wire::Snapshot { assignment, totals, is_last });
            reports.push((snapshot, outbox.copy(self.state.values.clone())));
        }
        (reports, is_last)
    }
}
