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
use lockstep_common::{Dataset, Job, Line, Node, Plan, Shards, State, Update};

use crate::arguments::{Sample, item};
use crate::device::{Device, Plain};
use crate::memory::{Buffer, Memory, address};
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
    results: Buffer<f32>,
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

    /// Writes the gradient of a node's samples in a step, and returns their loss. Both are sums.
    pub fn sum(
        &mut self,
        parameters: &[Line],
        step: u64,
        node: Node,
        gradient: &mut [Line],
    ) -> Result<f64> {
        // No state is kept between sums, so the second slot can take the gradient.
        let whole_rows = address(&self.slots[1].packed_state);
        let goal = Goal { shards: node.count(), gradient: Some(whole_rows) };
        self.load(goal, parameters)?;
        self.queue(goal, node, step..step + 1, 0)?;
        self.read_values(gradient)?;
        Ok(self.loss(node, 0, &self.results()?).0)
    }

    /// Makes `state` the one that [`Trainer::advance`] goes on from.
    pub fn begin(&mut self, state: &State) -> Result<()> {
        self.load(self.whole_steps(), &state.values)
    }

    /// Takes at least one step, and stops at an epoch's end or at `until_step` at the latest. Only
    /// the totals of `state` follow; [`Trainer::read_values`] has the rest. An error may be
    /// [`lockstep_common::Diverged`].
    pub fn advance(&mut self, state: &mut State, until_step: u64) -> Result<()> {
        let root = Node::root(self.site.plan.shards());
        while let first = self.queued.back().map_or(state.step, |run| run.end)
            && first < until_step
            && self.queued.len() < self.slots.len()
        {
            let end = self.site.plan.next_epoch_end(first).min(until_step);
            let steps = first..end.min(first + self.site.memory.run_steps as u64);
            let slot = (self.current + 1 + self.queued.len()) % self.slots.len();
            self.queue(self.whole_steps(), root, steps.clone(), slot)?;
            self.queued.push_back(steps);
        }
        let steps = self.queued.pop_front().context("no step is left to take")?;
        self.current = (self.current + 1) % self.slots.len();
        let results = self.results()?;
        for index in 0..steps.count() {
            let (loss, has_diverged) = self.loss(root, index, &results);
            state.count_step(&self.site.plan, loss, !has_diverged)?;
        }
        Ok(())
    }

    /// The parameters and the moments, as of the last [`Trainer::advance`].
    pub fn read_values(&self, values: &mut [Line]) -> Result<()> {
        let (slot, fetcher) = (&self.slots[self.current], &self.site.device.fetcher);
        let values: &mut [f32] = bytemuck::cast_slice_mut(values);
        fetcher.wait(&slot.finished)?;
        fetcher.memcpy_dtoh(&slot.packed_state.slice(..values.len()), values)?;
        Ok(fetcher.synchronize()?)
    }

    fn whole_steps(&self) -> Goal {
        Goal { shards: self.site.plan.shards(), gradient: None }
    }

    fn load(&mut self, goal: Goal, values: &[Line]) -> Result<()> {
        if !self.programs.contains_key(&goal) {
            self.programs.insert(goal, Program::new(&self.site, goal)?);
        }
        (self.current, self.queued) = (0, VecDeque::new());
        let (slot, stream) = (&mut self.slots[0], &self.site.device.stream);
        stream.memcpy_htod(bytemuck::cast_slice::<_, f32>(values), &mut slot.packed_state)?;
        slot.finished.record(stream)?;
        self.site.unpack(address(&slot.packed_state), values.len())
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
            *update = Plain(Update::new(plan, step));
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
            None => site.pack(site.memory.state, packed, plan.state_lines())?,
        }
        stream.memcpy_dtod(&site.memory.results, &mut slot.results)?;
        Ok(slot.finished.record(&stream)?)
    }

    /// Waits for the current slot's run.
    fn results(&self) -> Result<Vec<f32>> {
        let (slot, fetcher) = (&self.slots[self.current], &self.site.device.fetcher);
        slot.finished.synchronize()?;
        let results = fetcher.clone_dtoh(&slot.results)?;
        fetcher.synchronize()?;
        Ok(results.into_iter().map(|Plain(value)| value).collect())
    }

    /// Of one step of a run, and whether it left a parameter that is not finite.
    fn loss(&self, node: Node, step: usize, results: &[f32]) -> (f64, bool) {
        let (losses, has_diverged) = self.site.memory.results_of(step, results);
        (node.add_losses(losses.chunks(self.site.plan.shard_rows())), has_diverged)
    }
}

impl Slot {
    fn new(device: &Device, plan: &Plan, memory: &Memory) -> Result<Self> {
        let (stream, context) = (&device.stream, device.stream.context());
        // The host sleeps while it waits, and leaves its core to the coordinator.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC;
        Ok(Self {
            packed_state: stream.alloc_zeros(plan.state_lines() * Line::FLOATS)?,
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
