//! Computes a job's gradients and steps on the device, where its data and its state stay.
//!
//! Steps are queued in runs, two at a time. Each run ends by copying the state aside, so the host
//! can read one run's results while the device is busy with the next.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaSlice, PinnedHostSlice};
use lockstep_common::{Dataset, Job, Kernels, Line, Node, Plan, Shards, State, Update, sum_copies};

use crate::arguments::{Sample, item};
use crate::device::{Device, Plain};
use crate::memory::{Memory, address};
use crate::program::{Goal, Program, Site};

pub struct Trainer {
    site: Site,
    shards: Shards,
    images: BTreeMap<u32, CudaSlice<u8>>,
    programs: HashMap<Goal, Program>,
    slots: [Slot; 2],
    /// The slot with the state that the caller knows of.
    current: usize,
    /// The steps of the runs under way. The first has the other slot.
    queued: VecDeque<Range<u64>>,
    /// Dropped last, when all has been freed.
    _release: Release,
}

/// What one run is given, and what it leaves.
struct Slot {
    samples: PinnedHostSlice<Plain<Sample>>,
    updates: PinnedHostSlice<Plain<Update>>,
    packed_state: CudaSlice<f32>,
    results: CudaSlice<f32>,
    finished: CudaEvent,
}

/// Freed memory goes back to the system only when its stream is next waited for.
struct Release(Device);

impl Trainer {
    pub fn new(device: &Device, plan: Plan) -> Result<Self> {
        let _release = Release(device.clone());
        let memory = Memory::new(device, &plan)?;
        Ok(Self {
            slots: [Slot::new(device, &plan, &memory)?, Slot::new(device, &plan, &memory)?],
            site: Site { device: device.clone(), plan, memory },
            shards: Shards::default(),
            images: BTreeMap::new(),
            programs: HashMap::new(),
            current: 0,
            queued: VecDeque::new(),
            _release,
        })
    }

    /// Runs a whole job, to the same final state as [`Job::train_alone`].
    pub fn train_alone(device: &Device, job: &Job) -> Result<State> {
        let (mut trainer, mut state) = (Self::new(device, job.plan.clone())?, job.first_state());
        trainer.hold(job.all_shards())?;
        trainer.begin(&state)?;
        while state.step < job.plan.steps() {
            trainer.advance(&mut state, job.plan.steps())?;
        }
        trainer.read_values(state.values.make_mut())?;
        Ok(state)
    }

    /// See [`Shards::hold`].
    pub fn hold(&mut self, shards: BTreeMap<u32, Arc<Dataset>>) -> Result<()> {
        self.images.retain(|number, _| shards.contains_key(number));
        for (&number, data) in &shards {
            if !self.images.contains_key(&number) && !data.is_empty() {
                self.images.insert(number, self.site.device.stream.clone_htod(data.images())?);
            }
        }
        self.shards.hold(&self.site.plan, shards);
        Ok(())
    }

    /// See [`lockstep_common::Trainer::sum`].
    pub fn sum(
        &mut self,
        parameters: &[Line],
        step: u64,
        node: Node,
        sum: &mut [Line],
    ) -> Result<f64> {
        if self.site.plan.has_local_steps() {
            return sum_copies(Kernels::vector(), node, sum, &mut |shard, trained| {
                self.train_copy(parameters, step, shard, trained)
            });
        }
        // No state is kept between sums, so the second slot can take the gradient.
        let whole_rows = address(&self.slots[1].packed_state);
        let goal = Goal { shards: node.count(), gradient: Some(whole_rows) };
        self.load(goal, parameters)?;
        self.queue(goal, node, step..step + 1, 0)?;
        self.read_values(sum)?;
        Ok(self.results(node, 1)?[0].0)
    }

    /// Makes `state` the one that [`Trainer::advance`] goes on from.
    pub fn begin(&mut self, state: &State) -> Result<()> {
        let plan = &self.site.plan;
        self.load(
            Goal::steps(if plan.has_local_steps() { 1 } else { plan.shards() }),
            &state.values,
        )
    }

    /// Takes at least one round, and stops at an epoch's end or at `until_step` at the latest. Only
    /// the totals of `state` follow; [`Trainer::read_values`] has the rest. An error may be
    /// [`lockstep_common::Diverged`].
    pub fn advance(&mut self, state: &mut State, until_step: u64) -> Result<()> {
        if self.site.plan.has_local_steps() {
            // The copies are averaged on the host.
            let (plan, mut values) =
                (self.site.plan.clone(), vec![Line::ZERO; self.site.plan.state_lines()]);
            self.read_values(&mut values)?;
            state.values = values.into();
            state.take_round(&plan, Kernels::vector(), |from, step, root, sum| {
                self.sum(from, step, root, sum)
            })?;
            return self.begin(state);
        }
        let steps = self.next_run(Node::root(self.site.plan.shards()), state.step..until_step)?;
        Ok(steps
            .into_iter()
            .try_for_each(|(loss, finite)| state.count_round(&self.site.plan, loss, finite))?)
    }

    /// The parameters and the moments, as of the last [`Trainer::advance`].
    pub fn read_values(&self, values: &mut [Line]) -> Result<()> {
        let (slot, fetcher) = (&self.slots[self.current], &self.site.device.fetcher);
        let values: &mut [f32] = bytemuck::cast_slice_mut(values);
        fetcher.wait(&slot.finished)?;
        fetcher.memcpy_dtoh(&slot.packed_state.slice(..values.len()), values)?;
        Ok(fetcher.synchronize()?)
    }

    fn train_copy(
        &mut self,
        parameters: &[Line],
        step: u64,
        shard: Node,
        trained: &mut [Line],
    ) -> Result<f64> {
        self.load(Goal::steps(1), parameters)?;
        let (mut steps, mut loss) = (self.site.plan.local_steps(step, shard.first()), 0.0);
        while !steps.is_empty() {
            for (step_loss, _) in self.next_run(shard, steps.clone())? {
                (steps.start, loss) = (steps.start + 1, loss + step_loss);
            }
        }
        self.read_values(trained)?;
        Ok(loss)
    }

    /// Moments that are not given start from zero.
    fn load(&mut self, goal: Goal, values: &[Line]) -> Result<()> {
        if !self.programs.contains_key(&goal) {
            self.programs.insert(goal, Program::new(&self.site, goal)?);
        }
        (self.current, self.queued) = (0, VecDeque::new());
        let (slot, stream) = (&mut self.slots[0], &self.site.device.stream);
        stream.memset_zeros(&mut slot.packed_state)?;
        stream.memcpy_htod(bytemuck::cast_slice::<_, f32>(values), &mut slot.packed_state)?;
        slot.finished.record(stream)?;
        self.site.unpack(address(&slot.packed_state), self.site.plan.optimizer_lines())
    }

    /// Keeps both slots busy with the steps that are to come, and waits for the first run.
    fn next_run(&mut self, node: Node, steps: Range<u64>) -> Result<Vec<(f64, bool)>> {
        while let first = self.queued.back().map_or(steps.start, |run| run.end)
            && first < steps.end
            && self.queued.len() < self.slots.len()
        {
            let end = self.site.plan.next_epoch_end(first).min(steps.end);
            let run = first..end.min(first + self.site.memory.run_steps as u64);
            let slot = (self.current + 1 + self.queued.len()) % self.slots.len();
            self.queue(Goal::steps(node.count()), node, run.clone(), slot)?;
            self.queued.push_back(run);
        }
        let run = self.queued.pop_front().context("no step is left to take")?;
        self.current = (self.current + 1) % self.slots.len();
        self.results(node, run.count())
    }

    /// The steps lie in one epoch.
    fn queue(&mut self, goal: Goal, node: Node, steps: Range<u64>, slot: usize) -> Result<()> {
        let (Site { device, plan, memory }, slot) = (&mut self.site, &mut self.slots[slot]);
        let epoch = steps.start / plan.steps_per_epoch();
        self.shards.shuffle(plan, epoch, node);
        let tables = slot
            .samples
            .as_mut_slice()?
            .chunks_mut(memory.step_rows)
            .zip(slot.updates.as_mut_slice()?);
        for (step, (rows, update)) in steps.clone().zip(tables) {
            *update = Plain(Update::new(plan, step, node));
            rows.fill(Plain(Sample::default()));
            for (shard, rows) in node.shards().zip(rows.chunks_mut(plan.shard_rows())) {
                let ((data, order), images) =
                    (self.shards.get(shard), self.images.get(&shard).map_or(0, address));
                for (row, &index) in rows.iter_mut().zip(&order[plan.items(step, shard)]) {
                    *row = Plain(Sample {
                        image: item::<u8>(images, index as usize * plan.shape.pixels()),
                        number: plan.sample_number(shard, index),
                        epoch: epoch as u32,
                        label: data.labels()[index as usize].into(),
                    });
                }
            }
        }
        let stream = device.stream.clone();
        stream.memcpy_htod(&slot.samples, &mut memory.samples)?;
        stream.memcpy_htod(&slot.updates, &mut memory.updates)?;
        stream.memset_zeros(&mut memory.results)?;

        let (site, plan) = (&self.site, &self.site.plan);
        self.programs.get_mut(&goal).context("nothing is loaded")?.run(site, steps.count())?;
        let packed = address(&slot.packed_state);
        match goal.gradient {
            Some(gradient) => site.pack(gradient, packed, plan.network.lines())?,
            None => site.pack(site.memory.state, packed, plan.optimizer_lines())?,
        }
        stream.memcpy_dtod(&site.memory.results, &mut slot.results)?;
        Ok(slot.finished.record(&stream)?)
    }

    /// Waits for the current slot's run. Returns each step's loss, and whether it left the
    /// parameters finite.
    fn results(&self, node: Node, steps: usize) -> Result<Vec<(f64, bool)>> {
        let (slot, Site { device, plan, memory }) = (&self.slots[self.current], &self.site);
        slot.finished.synchronize()?;
        let results = device.fetcher.clone_dtoh(&slot.results)?;
        device.fetcher.synchronize()?;
        let of_step = |step| {
            let (losses, has_diverged) = memory.results_of(step, &results);
            (node.add_losses(losses.chunks(plan.shard_rows())), !has_diverged)
        };
        Ok((0..steps).map(of_step).collect())
    }
}

impl Slot {
    fn new(device: &Device, plan: &Plan, memory: &Memory) -> Result<Self> {
        let (stream, context) = (&device.stream, device.stream.context());
        // The host sleeps while it waits, and leaves its core to the coordinator.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC;
        Ok(Self {
            packed_state: stream.alloc_zeros(plan.optimizer_lines() * Line::FLOATS)?,
            results: stream.alloc_zeros(memory.results.len())?,
            // SAFETY: the host only writes them, and a run reads only what was written for it.
            samples: unsafe { context.alloc_pinned(memory.samples.len()) }?,
            // SAFETY: likewise.
            updates: unsafe { context.alloc_pinned(memory.updates.len()) }?,
            finished: context.new_event(Some(flags))?,
        })
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        // If the device has failed, the next use will say so.
        let _ = self.0.stream.synchronize();
    }
}
