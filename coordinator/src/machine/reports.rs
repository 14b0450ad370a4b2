//! Takes in the workers' reports. An error means that the worker broke the protocol; it is raised
//! before the job is touched.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Diverged, Node, Sum, Tensor};
use lockstep_proto::wire::{self, report::Kind};

use super::dispatch::lease_patience;
use super::meter::Advance;
use super::worker::{Assignment, Work, Worker};
use super::{Machine, Time, WorkerId};

impl Machine {
    pub(super) fn receive(
        &mut self,
        now: Time,
        id: WorkerId,
        report: Kind,
        tensor: Tensor,
    ) -> Result<()> {
        let worker = connected(&mut self.workers, id);
        match report {
            Kind::Held(held) => {
                worker.has_loaded(now, held, &self.job.plan);
                Ok(())
            }
            Kind::Sum(sum) => self.receive_sum(now, id, sum, tensor),
            Kind::Progress(progress) => self.receive_progress(now, id, progress),
            Kind::Snapshot(snapshot) => self.receive_snapshot(now, id, snapshot, tensor),
            Kind::Diverged(wire::Diverged { assignment, step }) => {
                if !lease(worker, assignment)?.is_void {
                    self.ledger.fail(Diverged { step });
                }
                worker.assignment = None;
                Ok(())
            }
            _ => bail!("a greeting came twice"),
        }
    }

    fn receive_sum(
        &mut self,
        now: Time,
        id: WorkerId,
        sum: wire::Sum,
        gradient: Tensor,
    ) -> Result<()> {
        let (plan, worker) = (&self.job.plan, connected(&mut self.workers, id));
        let (expected, found) = (plan.network.lines(), gradient.len());
        ensure!(found == expected, "expected a gradient of {expected} lines, found {found}");
        let unasked = "a sum came that was not asked for";
        let node = sum.node.and_then(|node| node.check(plan)).context(unasked)?;
        let answered = |open: &&mut Assignment| (open.id, open.step) == (sum.assignment, sum.step);
        let Some(Assignment {
            since,
            is_void,
            work: Work::Sums { unanswered, nodes, samples, compute },
            ..
        }) = worker.assignment.as_mut().filter(answered)
        else {
            bail!(unasked)
        };
        unanswered.swap_remove(unanswered.iter().position(|&open| open == node).context(unasked)?);
        *compute = compute.saturating_add(Duration::from_nanos(sum.compute_nanos));
        let (is_void, compute) = (*is_void, (*compute).min(now - *since));
        let transfer = now - *since - compute;
        if unanswered.is_empty() {
            let (samples, tensors) = (*samples as u64, 1 + *nodes as u64);
            for speed in [&mut worker.speed, &mut self.typical_speed] {
                speed.seconds_per_sample.record(compute, samples);
                speed.seconds_per_tensor.record(transfer, tensors);
            }
            worker.samples += if is_void { 0 } else { samples };
            (worker.assignment, worker.loaded_at) = (None, now);
        }
        if is_void {
            return Ok(());
        }

        self.sums.push(Sum { node, loss: sum.loss, values: gradient });
        if self.sums.iter().map(|sum| sum.node.count()).sum::<u32>() == plan.shards() {
            let steps = plan.round(sum.step).count() as u64;
            let samples = plan.round_samples(sum.step, Node::root(plan.shards())) as u64;
            self.sums.sort_by_key(|sum| sum.node);
            self.ledger.apply(self.kernels, &self.sums);
            self.sums.clear();
            self.measure(now, Advance { steps, samples, compute, transfer });
            self.chores.extend(self.ledger.evaluation(|| self.meter.end_epoch(now)));
        }
        Ok(())
    }

    fn receive_progress(
        &mut self,
        now: Time,
        id: WorkerId,
        progress: wire::Progress,
    ) -> Result<()> {
        let (plan, worker) = (&self.job.plan, connected(&mut self.workers, id));
        let Assignment { step, is_void, .. } = *lease(worker, progress.assignment)?;
        let is_in_order = (step..=plan.next_epoch_end(step)).contains(&progress.step);
        ensure!(is_in_order, "a lease went from step {step} to step {}", progress.step);
        let samples = plan.samples_in(progress.step) - plan.samples_in(step);
        let compute = Duration::from_nanos(progress.compute_nanos);
        for speed in [&mut worker.speed, &mut self.typical_speed] {
            speed.seconds_per_sample.record(compute, samples);
        }
        renew(worker, now, progress.step, lease_patience(plan, worker));
        if !is_void && samples > 0 {
            worker.samples += samples;
            let steps = progress.step - step;
            self.measure(now, Advance { steps, samples, compute, transfer: Duration::ZERO });
        }
        Ok(())
    }

    fn receive_snapshot(
        &mut self,
        now: Time,
        id: WorkerId,
        snapshot: wire::Snapshot,
        values: Tensor,
    ) -> Result<()> {
        let (plan, worker) = (&self.job.plan, connected(&mut self.workers, id));
        let Assignment { step, since, is_void, .. } = *lease(worker, snapshot.assignment)?;
        let state = snapshot.totals.unwrap_or_default().with_values(values, plan)?;
        ensure!(state.step == step, "a lease at step {step} sent the state of step {}", state.step);
        let tensors = plan.state_tensors() as u64;
        for speed in [&mut worker.speed, &mut self.typical_speed] {
            speed.seconds_per_tensor.record(now - since, tensors);
        }
        if !is_void && state.step != self.ledger.state().step {
            self.ledger.adopt(state)?;
            self.chores.extend(self.ledger.evaluation(|| self.meter.end_epoch(now)));
        }
        renew(worker, now, step, lease_patience(plan, worker));
        worker.assignment.take_if(|_| snapshot.is_last);
        Ok(())
    }

    fn measure(&mut self, now: Time, advance: Advance) {
        let gap = self.meter.advanced(now, &advance);
        if self.placement.is_as_wanted() {
            self.team.observe(now, gap.as_secs_f64() / advance.samples as f64, &self.workers);
        }
    }
}

fn connected(workers: &mut super::Workers, id: WorkerId) -> &mut Worker {
    workers.get_mut(&id).expect("the cluster has lent the worker to this job")
}

fn lease(worker: &Worker, assignment: u64) -> Result<&Assignment> {
    let is_meant =
        |open: &&Assignment| matches!(open.work, Work::Lease { .. }) && open.id == assignment;
    worker
        .assignment
        .as_ref()
        .filter(is_meant)
        .context("a report came of a lease that was not given")
}

/// A void lease stays late, so that its worker gets nothing new until it has let go.
fn renew(worker: &mut Worker, now: Time, step: u64, patience: Duration) {
    worker.loaded_at = now;
    if let Some(lease) = &mut worker.assignment {
        (lease.step, lease.since) = (step, now);
        if !lease.is_void {
            lease.deadline = now + patience;
        }
    }
}
