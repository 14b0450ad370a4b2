//! Runs assignments, one at a time, on the worker's rayon pool or its GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use lockstep_common::{Diverged, Kernels, Node, State, Tensor};
use lockstep_cuda::is_out_of_memory;
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Outbox, Payload};
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use crate::Options;
use crate::cache::{Job, Shards};
use crate::engine::{Device, Engine};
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
    /// Also returns where the failure of its device will show, after which it computes no more.
    pub fn start(options: &Options) -> Result<(Self, oneshot::Receiver<Error>)> {
        let (threads, kernels, device) = (options.threads, options.kernels, options.device.clone());
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("compute-{index}"))
            .build()
            .with_context(|| format!("cannot start {threads} threads"))?;
        let ((tasks, queue), (failed, failure)) = (mpsc::channel(8), oneshot::channel());
        // The loop lives on one of the pool's own threads, which saves waking a second per step.
        pool.spawn(move || {
            if let Err(error) = serve(queue, &device, kernels) {
                let _ = failed.send(error.context("the GPU has failed"));
            }
        });
        Ok((Self { tasks }, failure))
    }

    pub async fn queue(&self, task: Task) -> Result<()> {
        self.tasks.send(task).await.ok().context("the compute thread has ended")
    }
}

fn serve(mut queue: mpsc::Receiver<Task>, device: &Device, kernels: Kernels) -> Result<()> {
    let mut current: Option<(String, Engine)> = None;
    while let Some(task) = queue.blocking_recv() {
        match task {
            Task::Assignment(mut assignment, work) => {
                let job = assignment.job.clone();
                let kept = current.take().filter(|(id, _)| *id == job.id).map(|(_, engine)| engine);
                let engine =
                    kept.map_or_else(|| Engine::new(device, kernels, job.plan.clone()), Ok);
                match engine.and_then(|engine| assignment.run(engine, work)) {
                    Ok(engine) => current = Some((job.id.clone(), engine)),
                    Err(error) if is_out_of_memory(&error) => {
                        warn!("job {} does not fit the GPU's free memory", job.id);
                        let (job, reason) =
                            (job.id.clone(), "it does not fit the GPU's free memory".to_owned());
                        assignment.report(
                            report::Kind::Declined(wire::Declined { job, reason }),
                            Payload::None,
                        );
                    }
                    Err(error) => return Err(error),
                }
            }
            Task::Rest => current = None,
            Task::Leave(reports) => {
                let _ = reports.blocking_send((report::Kind::Leave(wire::Leave {}), Payload::None));
            }
        }
    }
    Ok(())
}

impl Assignment {
    /// Gives the engine back unless it has failed.
    fn run(&mut self, mut engine: Engine, work: Work) -> Result<Engine> {
        engine.hold(std::mem::take(&mut self.shards))?;
        let result = match work {
            Work::Sums { step, nodes, parameters } => {
                self.sums(&mut engine, step, &nodes, parameters)
            }
            Work::Lease { state, until_step } => self.lease(&mut engine, state, &until_step),
        };
        if let Err(error) = result {
            let Diverged { step } = error.downcast()?;
            self.report(
                report::Kind::Diverged(wire::Diverged { assignment: self.id, step }),
                Payload::None,
            );
        }
        Ok(engine)
    }

    fn sums(
        &self,
        engine: &mut Engine,
        step: u64,
        nodes: &[Node],
        parameters: Tensor,
    ) -> Result<()> {
        // The last clone goes before the last answer, so the next step finds their slot free.
        let clones = std::iter::repeat_n(parameters, nodes.len());
        for (&node, parameters) in
            nodes.iter().zip(clones).take_while(|_| !self.reports.is_closed())
        {
            let (start, mut loss) = (Instant::now(), Ok(0.0));
            let gradient = self.outbox.fill(parameters.len(), |gradient| {
                loss = engine.sum(&parameters, step, node, gradient);
            });
            drop(parameters);
            let sum = wire::Sum {
                assignment: self.id,
                step,
                node: Some(node.into()),
                loss: loss?,
                compute_nanos: start.elapsed().as_nanos() as u64,
            };
            self.report(report::Kind::Sum(sum), gradient);
        }
        Ok(())
    }

    fn lease(&self, engine: &mut Engine, mut state: State, until_step: &AtomicU64) -> Result<()> {
        let (assignment, plan) = (self.id, &self.job.plan);
        let end = || until_step.load(Ordering::Relaxed).min(plan.steps());
        engine.begin(&mut state)?;
        let (mut snapshot_at, mut compute) = (Instant::now(), Duration::ZERO);
        while !self.reports.is_closed() {
            let (start, epoch_end) = (Instant::now(), plan.next_epoch_end(state.step));
            while let end = end()
                && state.step < end.min(epoch_end)
                && start.elapsed() < PROGRESS_INTERVAL
            {
                engine.advance(&mut state, end)?;
            }
            compute += start.elapsed();

            let is_last = state.step >= end();
            let must_report = is_last || state.step == epoch_end;
            // While the link is busy with the last state, more reports would only hold up the steps.
            if self.reports.capacity() < self.reports.max_capacity() && !must_report {
                snapshot_at = Instant::now();
                continue;
            }
            let compute_nanos = std::mem::take(&mut compute).as_nanos() as u64;
            let progress = wire::Progress { assignment, step: state.step, compute_nanos };
            self.report(report::Kind::Progress(progress), Payload::None);
            if must_report || snapshot_at.elapsed() >= SNAPSHOT_INTERVAL {
                let snapshot =
                    wire::Snapshot { assignment, totals: Some((&state).into()), is_last };
                self.report(
                    report::Kind::Snapshot(snapshot),
                    engine.values(&state, plan, &self.outbox)?,
                );
                snapshot_at = Instant::now();
            }
            if is_last {
                break;
            }
        }
        Ok(())
    }

    /// Once the connection is gone, nobody needs it.
    fn report(&self, kind: report::Kind, payload: Payload) {
        let _ = self.reports.blocking_send((kind, payload));
    }
}
