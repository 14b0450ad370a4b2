//! Gives out the work: sums of one step to several workers, or a lease to a lone one.
//!
//! At any time a shard's sum has either arrived or is expected from at most one valid assignment.
//! Before work goes to another worker, the assignment that had it is made void.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_common::{Node, Plan, Tensor};
use lockstep_proto::wire::{self, order};

use super::forecast::Forecast;
use super::worker::{Assignment, Work, Worker};
use super::{Action, Machine, Spread, Time, WorkerId};

/// The shortest deadlines. A late lease gets longer, because a second of work is lost with it.
const SUMS_PATIENCE: Duration = Duration::from_millis(250);
const LEASE_PATIENCE: Duration = Duration::from_millis(500);

impl Machine {
    pub(super) fn place(&mut self, now: Time) {
        let (plan, workers, typical) = (&self.job.plan, &self.workers, &self.typical_speed);
        self.team.heed(now, Forecast { plan, workers, typical });
        if self.placement.update(now, self.team.choose(&self.workers), &self.workers) {
            let reachable = self.workers.iter().filter(|(_, worker)| !worker.is_lost);
            let lists = reachable.map(|(&id, _)| (id, self.placement.to_hold(id, &self.workers)));
            for (id, shards) in lists.collect::<Vec<_>>() {
                self.order_hold(now, id, shards);
            }
        }
    }

    /// The job takes no more steps.
    pub(super) fn release_workers(&mut self) {
        self.sums.clear();
        for (&id, worker) in &mut self.workers {
            worker.is_recalled = true;
            self.actions.extend(void(id, worker));
        }
    }

    pub(super) fn recall_leases(&mut self) {
        for (&id, worker) in &mut self.workers {
            self.actions.extend(limit_lease(id, worker, 0));
        }
    }

    pub(super) fn dispatch(&mut self, now: Time) {
        // If nobody else can do a late worker's part, its answer is still the soonest to hope for.
        let Some(owners) = self.placement.owners() else { return };
        for (&id, worker) in self.workers.iter_mut().filter(|(_, worker)| worker.is_lost) {
            self.actions.extend(void(id, worker));
        }

        let may_lease = self.settings.spread == Spread::Auto || owners.len() == 1;
        let lessee =
            Some(owners[0]).filter(|id| may_lease && owners.iter().all(|owner| owner == id));
        let horizon = self.ledger.horizon();
        if let Some((&id, worker)) = self.workers.iter_mut().find(|(_, w)| w.lease().is_some()) {
            let until_step = if lessee == Some(id) { horizon } else { 0 };
            self.actions.extend(limit_lease(id, worker, until_step));
        } else if self.ledger.state().step < horizon {
            match lessee {
                Some(id) => self.order_lease(now, id, horizon),
                None => self.order_sums(now, &owners),
            }
        }
        if let Some(id) = self.team.understudy(now, &self.workers).filter(|id| !owners.contains(id))
        {
            self.order_rehearsal(now, id);
        }
    }

    fn order_lease(&mut self, now: Time, id: WorkerId, until_step: u64) {
        let is_step_open = self.workers.values().any(|worker| worker.valid().is_some());
        if is_step_open || self.workers[&id].assignment.is_some() {
            return;
        }
        self.sums.clear();
        let state = self.ledger.state();
        let lease = wire::Lease {
            assignment: self.workers[&id].next_assignment,
            job: self.job.id.clone(),
            totals: Some(state.into()),
            until_step,
        };
        self.actions.push(Action::Send(id, order::Kind::Lease(lease), state.values.clone()));
        let patience = lease_patience(&self.job.plan, &self.workers[&id]);
        self.assign(now, id, patience, Work::Lease { until_step });
        self.meter.dispatched(now);
    }

    fn order_sums(&mut self, now: Time, owners: &[WorkerId]) {
        let mut open: Vec<Option<WorkerId>> = owners.iter().copied().map(Some).collect();
        let expected =
            self.workers.values().filter_map(Worker::valid).flat_map(|a| match &a.work {
                Work::Sums { unanswered, .. } => &unanswered[..],
                Work::Lease { .. } => &[],
            });
        for node in expected.chain(self.sums.iter().map(|sum| &sum.node)) {
            node.shards().for_each(|shard| open[shard as usize] = None);
        }

        let is_free = |id: &WorkerId| self.workers[id].assignment.is_none();
        for id in open.iter().flatten().copied().filter(is_free).collect::<BTreeSet<_>>() {
            let nodes =
                Node::root(self.job.plan.shards()).cover(&|shard| open[shard as usize] == Some(id));
            self.order_nodes(now, id, nodes);
            self.meter.dispatched(now);
        }
    }

    /// Has a worker that stands by compute what the team computes too, only to time it.
    fn order_rehearsal(&mut self, now: Time, id: WorkerId) {
        let is_held = |shard| self.workers[&id].held.contains(&shard);
        let held = Node::root(self.job.plan.shards()).cover(&is_held);
        if let Some(largest) = held.into_iter().max_by_key(|node| node.count()) {
            self.order_nodes(now, id, vec![largest]);
            self.workers.entry(id).and_modify(|worker| drop(void(id, worker)));
        }
    }

    fn order_nodes(&mut self, now: Time, id: WorkerId, nodes: Vec<Node>) {
        let (plan, state) = (&self.job.plan, self.ledger.state());
        let samples = nodes.iter().map(|&node| plan.round_samples(state.step, node)).sum();
        let compute = wire::Compute {
            assignment: self.workers[&id].next_assignment,
            job: self.job.id.clone(),
            step: state.step,
            nodes: nodes.iter().map(|&node| node.into()).collect(),
        };
        self.actions.push(Action::Send(id, order::Kind::Compute(compute), state.parameters(plan)));
        let count = nodes.len();
        let patience = self.workers[&id].speed.patience(samples, 1 + count, SUMS_PATIENCE);
        let work = Work::Sums { unanswered: nodes, nodes: count, samples, compute: Duration::ZERO };
        self.assign(now, id, patience, work);
    }

    fn assign(&mut self, now: Time, id: WorkerId, patience: Duration, work: Work) {
        let assignment = Assignment {
            id: self.workers[&id].next_assignment,
            step: self.ledger.state().step,
            since: now,
            deadline: now + patience,
            is_void: false,
            work,
        };
        self.workers.entry(id).and_modify(|worker| {
            worker.assignment = Some(assignment);
            worker.next_assignment += 1;
        });
    }

    fn order_hold(&mut self, now: Time, id: WorkerId, shards: Vec<u32>) {
        if let Some(hold) = self.workers.get_mut(&id).and_then(|worker| worker.hold(now, shards)) {
            let hold = wire::Hold { plan: Some(self.wire_plan.clone()), ..hold };
            self.actions.push(Action::Send(id, order::Kind::Hold(hold), Tensor::default()));
        }
    }
}

/// Between two reports of a lease lie at most a round and the transfer of a state.
pub(super) fn lease_patience(plan: &Plan, worker: &Worker) -> Duration {
    worker.speed.patience(plan.most_round_samples(), plan.state_tensors(), LEASE_PATIENCE)
}

fn void(id: WorkerId, worker: &mut Worker) -> Option<Action> {
    worker.assignment.as_mut()?.is_void = true;
    limit_lease(id, worker, 0)
}

/// Moves the end of the worker's lease, if it has one. A recall, with 0, is final.
fn limit_lease(id: WorkerId, worker: &mut Worker, new: u64) -> Option<Action> {
    let assignment = worker.assignment.as_mut()?;
    let Work::Lease { until_step } = &mut assignment.work else { return None };
    (*until_step != new && *until_step != 0).then(|| {
        *until_step = new;
        let limit = wire::Limit { assignment: assignment.id, until_step: new };
        Action::Send(id, order::Kind::Limit(limit), Tensor::default())
    })
}
