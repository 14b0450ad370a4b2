//! Runs assignments, one at a time, on the worker's rayon pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_common::{Kernels, Node, State, Tensor, Trainer};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Outbox, Payload};
use tokio::sync::mpsc;

use crate::cache::{Job, Shards};
use crate::session::Reports;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);
/// The most work that is lost with a lease, unless its link is too slow for that.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Computer {
    tasks: mpsc::Sender<Task>,
}

pub(crate) enum Task {
    Assignment(Assignment, Work),
    /// Frees the job's memory.
    Rest,
    /// Says goodbye, after whatever came before.
    Leave(Reports),
}

pub(crate) struct Assignment {
    pub id: u64,
    pub job: Arc<Job>,
    pub shards: Shards,
    pub reports: Reports,
    pub outbox: Outbox,
}

pub(crate) enum Work {
    Sums { step: u64, nodes: Vec<Node>, parameters: Tensor },
    Lease { state: State, until_step: Arc<AtomicU64> },
}

impl Computer {
    pub fn start(threads: usize, kernels: Kernels) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("compute-{index}"))
            .build()
            .with_context(|| format!("cannot start {threads} threads"))?;
        let (tasks, mut queue) = mpsc::channel(8);
        // The loop lives on one of the pool's own threads, which saves waking a second per step.
        pool.spawn(move || {
            let mut current: Option<(String, Trainer)> = None;
            while let Some(task) = queue.blocking_recv() {
                match task {
                    Task::Assignment(mut assignment, work) => {
                        let Job { id, plan, .. } = &*assignment.job;
                        current.take_if(|(current, _)| current != id);
                        let (_, trainer) = current.get_or_insert_with(|| {
                            (id.clone(), Trainer::new(plan.clone(), kernels))
                        });
                        trainer.hold(std::mem::take(&mut assignment.shards));
                        assignment.run(trainer, work);
                    }
                    Task::Rest => current = None,
                    Task::Leave(reports) => {
                        let _ = reports
                            .blocking_send((report::Kind::Leave(wire::Leave {}), Payload::None));
                    }
                }
            }
        });
        Ok(Self { tasks })
    }

    pub async fn queue(&self, task: Task) -> Result<()> {
        self.tasks.send(task).await.ok().context("the compute thread has ended")
    }
}

impl Assignment {
    /// Ends early, with `None`, once the connection is gone.
    fn run(&self, trainer: &mut Trainer, work: Work) -> Option<()> {
        match work {
            Work::Sums { step, nodes, parameters } => self.sums(trainer, step, &nodes, parameters),
            Work::Lease { state, until_step } => self.lease(trainer, state, &until_step),
        }
    }

    fn sums(
        &self,
        trainer: &mut Trainer,
        step: u64,
        nodes: &[Node],
        parameters: Tensor,
    ) -> Option<()> {
        // The last clone goes before the last answer, so the next step finds their slot free.
        for (&node, parameters) in nodes.iter().zip(std::iter::repeat_n(parameters, nodes.len())) {
            let (start, mut loss) = (Instant::now(), 0.0);
            let gradient = self.outbox.fill(parameters.len(), |gradient| {
                loss = trainer.sum(&parameters, step, node, gradient);
            });
            drop(parameters);
            let compute_nanos = start.elapsed().as_nanos() as u64;
            let sum = wire::Sum {
                assignment: self.id,
                step,
                node: Some(node.into()),
                loss,
                compute_nanos,
            };
            self.report(report::Kind::Sum(sum), gradient)?;
        }
        Some(())
    }

    fn lease(&self, trainer: &mut Trainer, mut state: State, until_step: &AtomicU64) -> Option<()> {
        let (assignment, plan) = (self.id, &self.job.plan);
        let is_over =
            |state: &State| state.step >= until_step.load(Ordering::Relaxed).min(plan.steps());
        let (mut snapshot_at, mut compute) = (Instant::now(), Duration::ZERO);
        loop {
            let (start, epoch_end) = (Instant::now(), plan.next_epoch_end(state.step));
            while !is_over(&state) && state.step < epoch_end && start.elapsed() < PROGRESS_INTERVAL
            {
                if let Err(diverged) = trainer.step(&mut state) {
                    let diverged = wire::Diverged { assignment, step: diverged.step };
                    return self.report(report::Kind::Diverged(diverged), Payload::None);
                }
            }
            compute += start.elapsed();

            let is_last = is_over(&state);
            let must_report = is_last || state.step == epoch_end;
            // While the link is busy with the last state, more reports would only hold up the steps.
            if self.reports.capacity() < self.reports.max_capacity() && !must_report {
                snapshot_at = Instant::now();
                continue;
            }
            let compute_nanos = std::mem::take(&mut compute).as_nanos() as u64;
            let progress = wire::Progress { assignment, step: state.step, compute_nanos };
            self.report(report::Kind::Progress(progress), Payload::None)?;
            if must_report || snapshot_at.elapsed() >= SNAPSHOT_INTERVAL {
                let snapshot =
                    wire::Snapshot { assignment, totals: Some((&state).into()), is_last };
                self.report(
                    report::Kind::Snapshot(snapshot),
                    self.outbox.copy(state.values.clone()),
                )?;
                snapshot_at = Instant::now();
            }
            if is_last {
                return Some(());
            }
        }
    }

    fn report(&self, kind: report::Kind, payload: Payload) -> Option<()> {
        self.reports.blocking_send((kind, payload)).ok()
    }
}
