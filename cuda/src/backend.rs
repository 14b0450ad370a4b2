//! One job on the device, where its data and its state stay.
//!
//! Steps are queued in *runs*, two at a time. Each run has a slot of its own for what it is given and
//! what it leaves, so the host reads one run's results while the device is busy with the next.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaGraph};
use lockstep_common::device::{self, Backend, Shards, ShuffledShards, Stepped, shard_loss};
use lockstep_common::{Dataset, Line, Node, Plan, add_losses};

use crate::arguments::{Address, Sample, Update, item};
use crate::driver::{Driver, Launch, decline_if_full};
use crate::inputs::InputMaker;
use crate::memory::{Arena, Buffer};
use crate::passes::{Passes, Step};
use crate::tiles::{Tile, Tuner};

/// A run is as long as these allow. A lease reports only between runs, so one must stay far below a
/// lease's deadline on the slowest GPU.
const RUN_STEPS: usize = 1024;
const RUN_ROWS: usize = 1 << 20;
const RUN_ROWS_TIMES_PARAMETERS: usize = 100_000_000_000;
/// Inputs are made for as many steps together as have this many, which stay in the cache.
const INPUT_FLOATS: usize = 2 << 20;
/// Evaluation takes as many samples together as have this many activations.
const EVALUATION_FLOATS: usize = 32 << 20;
/// A job repeats only a few kinds of run. Any further kind is launched without a graph.
const GRAPHS_PER_SLOT: usize = 8;

pub struct GpuJob {
    driver: Arc<Driver>,
    plan: Plan,
    shards: ShuffledShards,
    images: BTreeMap<u32, Buffer>,
    inputs: InputMaker,
    passes: Passes,
    run_steps: usize,
    input_steps: usize,
    slots: [Slot; 2],
    /// The slot with the values that the caller knows of.
    current: usize,
    /// The steps of the runs under way. The first has the other slot.
    queued: VecDeque<Range<u64>>,
    evaluation_sets: usize,
    /// It is dropped last, and so returns all the job's memory to the system.
    _arena: Arena,
}

struct Slot {
    samples: Buffer,
    updates: Buffer,
    /// For each step, whether it has diverged, and then each row's loss.
    results: Buffer,
    /// The state or the gradient.
    packed: Buffer,
    /// For each evaluation set.
    correct: Buffer,
    evaluation: Vec<Launch>,
    is_evaluated: bool,
    graphs: HashMap<Run, CudaGraph>,
    finished: CudaEvent,
}

/// All that the launches of a run depend on, besides its slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Run {
    shards: u32,
    steps: usize,
    /// Otherwise it is one step, whose gradient is only written.
    updates: bool,
}

// SAFETY: a graph is the only part that is not `Send`. The driver lets any thread use one, provided
// that no two do at once, and launching takes `&mut self`.
#[allow(unsafe_code)]
unsafe impl Send for Slot {}

impl GpuJob {
    pub fn new(
        driver: Arc<Driver>,
        tiles: Vec<Tile>,
        plan: &Plan,
        evaluation_sets: &[Arc<Dataset>],
    ) -> Result<Self> {
        let step_rows = plan.shards() as usize * plan.shard_batch_size();
        let longest = (RUN_ROWS_TIMES_PARAMETERS / plan.network.parameters()).min(RUN_ROWS);
        let epoch_steps = plan.next_epoch_end(0) as usize;
        let run_steps = equal_parts(epoch_steps, RUN_STEPS.min(longest / step_rows));
        let input_steps = equal_parts(run_steps, INPUT_FLOATS / (step_rows * plan.shape.pixels()));
        let largest_set = evaluation_sets.iter().map(|set| set.len()).max().unwrap_or(1);
        let widths = plan.network.activation_lines();
        let evaluation_rows = equal_parts(largest_set, EVALUATION_FLOATS / Line::FLOATS / widths);

        let (mut arena, tuner) = (Arena::new(driver.clone()), Tuner::new(driver.clone(), tiles));
        let passes = Passes::new(&driver, &mut arena, tuner, plan, [step_rows, evaluation_rows])?;
        let rows = [input_steps * step_rows, evaluation_rows];
        let inputs = InputMaker::new(&driver, &mut arena, plan, rows, passes.dropout_words)?;
        let copy = |set: &Arc<Dataset>| Ok((copy_samples(&mut arena, set)?, set.len()));
        let sets = evaluation_sets.iter().map(copy).collect::<Result<Vec<_>>>()?;
        let slot = || Slot::new(&driver, plan, run_steps, step_rows, sets.len());
        let mut job = Self {
            slots: [slot()?, slot()?],
            driver,
            plan: plan.clone(),
            shards: ShuffledShards::default(),
            images: BTreeMap::new(),
            inputs,
            passes,
            run_steps,
            input_steps,
            current: 0,
            queued: VecDeque::new(),
            evaluation_sets: sets.len(),
            _arena: arena,
        };
        job.prepare_evaluation(&sets, evaluation_rows)?;
        // Timing the tiles applies updates, so it must be done before a state is loaded.
        job.slots[0].updates.write(&[Update::from(device::Update::of_step(plan, 0))])?;
        let shards = if plan.has_local_steps() { 1 } else { plan.shards() };
        job.launches(Run { shards, steps: 1, updates: true }, 0)?;
        Ok(job)
    }

    /// Each set is its samples on the device, and their number.
    fn prepare_evaluation(&mut self, sets: &[(Address, usize)], most_rows: usize) -> Result<()> {
        for Slot { correct, evaluation, .. } in &mut self.slots {
            for (index, &(samples, count)) in sets.iter().enumerate() {
                for first in (0..count).step_by(most_rows) {
                    let (samples, rows) =
                        (item::<Sample>(samples, first), most_rows.min(count - first));
                    let batch = self.inputs.for_evaluation(samples, rows, evaluation);
                    self.passes.evaluate(
                        batch,
                        item::<u32>(correct.address(), index),
                        evaluation,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Drops the runs under way, and makes so many lines of the state these values and then zeros.
    fn replace_state(&mut self, values: &[Line], lines: usize) -> Result<()> {
        self.driver.stream.synchronize()?;
        (self.current, self.queued) = (0, VecDeque::new());
        let slot = &mut self.slots[0];
        slot.is_evaluated = false;
        slot.packed.write(values)?;
        if values.len() < lines {
            slot.packed.queue_zeros::<Line>(values.len())?;
        }
        self.driver.queue(&[self.passes.repack(
            self.passes.state,
            slot.packed.address(),
            lines,
            false,
        )])?;
        Ok(slot.finished.record(&self.driver.stream)?)
    }

    /// Keeps both slots busy with the steps that are to come, and waits for the first run.
    fn next_run(
        &mut self,
        node: Node,
        steps: Range<u64>,
        update: &dyn Fn(u64) -> device::Update,
    ) -> Result<Vec<Stepped>> {
        if self.queued.front().is_some_and(|run| run.end > steps.end) {
            // The end has moved into a run that is under way.
            let mut values = vec![Line::ZERO; self.plan.optimizer_lines()];
            self.write_values(&mut values)?;
            self.load(&values)?;
        }
        while let first = self.queued.back().map_or(steps.start, |run| run.end)
            && first < steps.end
            && self.queued.len() < self.slots.len()
        {
            let end = self.plan.next_epoch_end(first).min(steps.end);
            let run = first..end.min(first + self.run_steps as u64);
            let slot = (self.current + 1 + self.queued.len()) % self.slots.len();
            let updates: Vec<Update> = run.clone().map(|step| update(step).into()).collect();
            self.slots[slot].finished.synchronize()?;
            self.slots[slot].updates.write(&updates)?;
            self.queue(node, run.clone(), true, slot)?;
            self.queued.push_back(run);
        }
        let run = self.queued.pop_front().expect("a step is left to take");
        self.current = (self.current + 1) % self.slots.len();
        self.results(node, run.count())
    }

    /// The steps lie in one epoch.
    fn queue(&mut self, node: Node, steps: Range<u64>, updates: bool, slot: usize) -> Result<()> {
        let samples = self.samples(node, steps.clone());
        self.slots[slot].samples.write(&samples)?;
        self.slots[slot].results.queue_zeros::<f32>(0)?;
        let run = Run { shards: node.count(), steps: steps.clone().count(), updates };
        let is_recorded = self.slots[slot].graphs.contains_key(&run);
        let launches = if is_recorded { Vec::new() } else { self.launches(run, slot)? };

        let (driver, slot) = (&self.driver, &mut self.slots[slot]);
        let has_room = slot.graphs.len() < GRAPHS_PER_SLOT;
        match slot.graphs.entry(run) {
            Entry::Occupied(known) => known.get().launch()?,
            Entry::Vacant(place) if has_room => place.insert(driver.record(&launches)?).launch()?,
            Entry::Vacant(_) => driver.queue(&launches)?,
        }
        slot.is_evaluated = false;
        if updates && !self.plan.has_local_steps() && self.plan.is_epoch_end(steps.end) {
            slot.queue_evaluation(driver)?;
        }
        Ok(slot.finished.record(&driver.stream)?)
    }

    /// For each step and each shard, as many rows as a shard can have.
    fn samples(&mut self, node: Node, steps: Range<u64>) -> Vec<Sample> {
        let (plan, shard_rows) = (&self.plan, self.plan.shard_batch_size());
        let (epoch, pixels) = ((steps.start / plan.steps_per_epoch()) as u32, plan.shape.pixels());
        plan.shuffle(&mut self.shards, steps.start, node);
        let step_rows = node.count() as usize * shard_rows;
        let mut samples = vec![Sample::default(); steps.clone().count() * step_rows];
        for (place, shard) in node.shards().enumerate() {
            let ((data, order), images) = (self.shards.get(shard), self.images[&shard].address());
            for (step, rows) in steps.clone().zip(samples.chunks_mut(step_rows)) {
                let items = &order[plan.items(step, shard)];
                for (row, &index) in rows[place * shard_rows..].iter_mut().zip(items) {
                    *row = Sample {
                        image: item::<u8>(images, index as usize * pixels),
                        number: plan.sample_number(shard, index),
                        epoch,
                        label: data.labels()[index as usize].into(),
                    };
                }
            }
        }
        samples
    }

    fn launches(&mut self, run: Run, slot: usize) -> Result<Vec<Launch>> {
        let (slot, mut launches) = (&self.slots[slot], Vec::new());
        let step_rows = run.shards as usize * self.plan.shard_batch_size();
        for first in (0..run.steps).step_by(self.input_steps) {
            let count = self.input_steps.min(run.steps - first);
            let samples = item::<Sample>(slot.samples.address(), first * step_rows);
            let batches = self.inputs.for_training(samples, count * step_rows, &mut launches);
            for index in first..first + count {
                let has_diverged = item::<f32>(slot.results.address(), index * (1 + step_rows));
                let update =
                    if run.updates { item::<Update>(slot.updates.address(), index) } else { 0 };
                let losses = item::<f32>(has_diverged, 1);
                let batch = batches.slice((index - first) * step_rows, step_rows);
                let step = Step { shards: run.shards, update, losses, has_diverged };
                self.passes.train(batch, step, &mut launches)?;
            }
        }
        let (result, lines) = match run.updates {
            true => (self.passes.state, self.plan.state_lines()),
            false => (self.passes.gradient, self.plan.network.lines()),
        };
        launches.push(self.passes.repack(result, slot.packed.address(), lines, true));
        Ok(launches)
    }

    /// Waits for the current slot's run, of so many steps.
    fn results(&self, node: Node, steps: usize) -> Result<Vec<Stepped>> {
        let (slot, shard_rows) = (&self.slots[self.current], self.plan.shard_batch_size());
        let per_step = 1 + node.count() as usize * shard_rows;
        let mut results = vec![0f32; steps * per_step];
        slot.finished.synchronize()?;
        slot.results.read(0..results.len(), &mut results)?;
        let stepped = |results: &[f32]| {
            let shards = node.split(1).zip(results[1..].chunks(shard_rows));
            let loss = add_losses(shards.map(|(shard, losses)| shard_loss(shard, losses)));
            Stepped { loss, is_finite: results[0] == 0.0 }
        };
        Ok(results.chunks(per_step).map(stepped).collect())
    }
}

impl Backend for GpuJob {
    fn hold(&mut self, shards: Shards) -> Result<()> {
        self.images.retain(|number, _| shards.contains_key(number));
        for (&number, data) in &shards {
            if !self.images.contains_key(&number) {
                let images = Buffer::of(&self.driver, data.images()).map_err(decline_if_full)?;
                self.images.insert(number, images);
            }
        }
        self.shards.hold(shards);
        Ok(())
    }

    fn propagate(&mut self, published: &[Line], step: u64, node: Node) -> Result<f64> {
        let lines = self.plan.network.lines();
        self.replace_state(&published[..lines], lines)?;
        self.queue(node, step..step + 1, false, 0).map_err(decline_if_full)?;
        Ok(self.results(node, 1)?[0].loss)
    }

    fn write_gradient(&self, lines: Range<usize>, out: &mut [Line]) -> Result<()> {
        self.slots[self.current].packed.read(lines, out)
    }

    fn load(&mut self, values: &[Line]) -> Result<()> {
        self.replace_state(values, self.plan.optimizer_lines())
    }

    fn take_steps(
        &mut self,
        node: Node,
        steps: Range<u64>,
        update: &dyn Fn(u64) -> device::Update,
    ) -> Result<Vec<Stepped>> {
        self.next_run(node, steps, update).map_err(decline_if_full)
    }

    fn write_values(&self, out: &mut [Line]) -> Result<()> {
        let slot = &self.slots[self.current];
        slot.finished.synchronize()?;
        slot.packed.read(0..out.len(), out)
    }

    fn count_correct(&mut self) -> Result<Vec<u64>> {
        let slot = &mut self.slots[self.current];
        if !slot.is_evaluated {
            assert!(self.queued.is_empty(), "the device has gone on to later steps");
            slot.queue_evaluation(&self.driver)?;
            self.driver.stream.synchronize()?;
        }
        let mut correct = vec![0u32; self.evaluation_sets];
        slot.correct.read(0..correct.len(), &mut correct)?;
        Ok(correct.into_iter().map(u64::from).collect())
    }
}

impl Slot {
    fn new(
        driver: &Driver,
        plan: &Plan,
        steps: usize,
        step_rows: usize,
        sets: usize,
    ) -> Result<Self> {
        // The host sleeps while it waits, and leaves its core to the coordinator.
        let sleeps = Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC);
        Ok(Self {
            samples: Buffer::zeros::<Sample>(driver, steps * step_rows)?,
            updates: Buffer::zeros::<Update>(driver, steps)?,
            results: Buffer::zeros::<f32>(driver, steps * (1 + step_rows))?,
            packed: Buffer::zeros::<Line>(driver, plan.optimizer_lines())?,
            correct: Buffer::zeros::<u32>(driver, sets)?,
            evaluation: Vec::new(),
            is_evaluated: false,
            graphs: HashMap::new(),
            finished: driver.stream.context().new_event(sleeps)?,
        })
    }

    fn queue_evaluation(&mut self, driver: &Driver) -> Result<()> {
        self.is_evaluated = true;
        self.correct.queue_zeros::<u32>(0)?;
        driver.queue(&self.evaluation)
    }
}

/// Copies an evaluation set to the device, and returns the address of its samples.
fn copy_samples(arena: &mut Arena, set: &Dataset) -> Result<Address> {
    let (images, pixels) = (arena.copy(set.images())?, set.shape().pixels());
    let sample = |(index, &label): (usize, &u16)| Sample {
        image: item::<u8>(images, index * pixels),
        label: label.into(),
        ..Sample::default()
    };
    arena.copy(&set.labels().iter().enumerate().map(sample).collect::<Vec<_>>())
}

/// The size of the fewest equal parts of `total` that are no larger than `most`, or else 1.
fn equal_parts(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most.max(1)))
}
