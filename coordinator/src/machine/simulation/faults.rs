//! Random clusters under random faults must end as an undisturbed job does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use lockstep_common::{Job, Kernels, Purpose, Random};
use rayon::prelude::*;

use super::process::{Process, Wake};
use super::world::{Happening, World, job, millis};
use crate::driver::score;
use crate::machine::{Event, Machine, Spread};

/// Each epoch's number, samples, loss and accuracy, and then the fingerprint.
type Outcome = (Vec<(u64, u64, f64, f64)>, String);

const SEEDS: u64 = 400;

#[test]
fn any_faults_end_on_the_undisturbed_fingerprint() {
    let seeds = std::env::var("LOCKSTEP_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let failed: Vec<u64> =
        (0..seeds).into_par_iter().filter(|&seed| !survives(seed, 6, |_| {})).collect();
    assert_eq!(failed, [0; 0], "these seeds failed");
}

#[test]
fn so_do_clusters_of_up_to_256_workers() {
    for (seed, workers) in [(0, 64), (1, 100), (2, 256), (3, 256)] {
        assert!(survives(seed, workers, |_| {}), "seed {seed}");
    }
}

#[test]
fn planted_bugs_are_caught() {
    let counts_late_answers: fn(&mut Machine) = |machine| {
        let assignments = machine.workers.values_mut().flat_map(|worker| &mut worker.assignment);
        assignments.for_each(|assignment| assignment.is_void = false);
    };
    // It breaks no rule of the protocol, so only the comparison of results can catch it.
    let mistakes_one_sum_for_another_after_a_loss: fn(&mut Machine) = |machine| {
        if let ([first, second], false) = (&mut machine.sums[..], machine.departed.is_empty()) {
            second.gradient = first.gradient.clone();
        }
    };
    for bug in [counts_late_answers, mistakes_one_sum_for_another_after_a_loss] {
        assert!((0..SEEDS).any(|seed| !survives(seed, 6, bug)));
    }
}

fn survives(seed: u64, workers: u64, bug: fn(&mut Machine)) -> bool {
    let mut random = Random::new(seed, Purpose::Testing, 0, 0);
    let is_large = workers > 16;
    let shards = if is_large { 256 } else { 1 << random.below(5) };
    let batch = shards + random.below(20);
    let optimizer = ["'sgd'", "'sgd'\nmomentum = 0.9", "'adamw'\nshift = 1\ndropout = 0.2"]
        [random.below(3) as usize];
    let recipe = format!(
        "hidden = [6]\nepochs = {}\nbatch_size = {batch}\nshards = {shards}\noptimizer = {optimizer}",
        if is_large { 4 } else { 8 }
    );
    let job = job(&recipe, (batch * 4 + random.below(3 * batch)) as usize);
    let spread = if is_large || seed.is_multiple_of(2) { Spread::All } else { Spread::Auto };
    let mut world = World::new(job.clone(), spread, seed);
    world.bug = bug;
    world.eval_every =
        std::num::NonZeroU64::new(random.below(4)).filter(|_| seed.is_multiple_of(5));
    let workers = if is_large { workers } else { 1 + random.below(workers) };
    catch_unwind(AssertUnwindSafe(|| disturbed(&mut world, workers))).is_ok_and(|outcome| {
        let expected = undisturbed(&job);
        assert!(expected.0.iter().all(|epoch| epoch.1 == job.plan.samples as u64));
        outcome == expected
    })
}

fn undisturbed(job: &Job) -> Outcome {
    let (plan, kernels) = (&job.plan, Kernels::vector());
    let (mut trainer, mut state, mut epochs) =
        (job.trainer(kernels), job.first_state(), Vec::new());
    while state.step < plan.steps() {
        trainer.step(&mut state).unwrap();
        if plan.is_epoch_end(state.step) {
            let accuracy = score(job, kernels, &state.parameters(plan), false).test_accuracy;
            let loss = state.epoch_loss / state.epoch_samples as f64;
            epochs.push((plan.epochs_in(state.step), state.epoch_samples, loss, accuracy));
        }
    }
    (epochs, job.model(&state).fingerprint())
}

fn disturbed(world: &mut World, workers: u64) -> Outcome {
    (0..workers).for_each(|_| join(world));
    for _ in 0..40 {
        let pause = world.up_to(millis(800));
        world.run_for(pause);
        inject_fault(world);
    }
    // Once the faults end, one live worker must be enough.
    if !world.processes.iter().any(|process| process.is_alive) {
        join(world);
    }
    world.run_for(Duration::from_secs(60));
    join(world);
    world.run_for(Duration::from_secs(600));
    assert_eq!(world.refusals, [""; 0], "an honest worker was refused");
    let (history, fingerprint) = world.result.take().expect("the job got stuck");
    let epochs = history.iter().map(|e| (e.epoch, e.samples, e.loss, e.scores.test_accuracy));
    (epochs.collect(), fingerprint)
}

fn join(world: &mut World) {
    let plan = world.job.plan.clone();
    let step_time = millis(50) + world.up_to(millis(400));
    let mut process = Process::new(step_time / plan.recipe.batch_size as u32);
    process.latency = world.up_to(millis(20));
    process.shares_memory = world.random.below(2) == 0;
    if plan.shards() > 16 || world.random.below(3) == 0 {
        process.cache_bytes = world.random.below(4) * plan.shard_bytes(0) as u64;
    }
    world.add(process);
}

fn inject_fault(world: &mut World) {
    let alive: Vec<usize> =
        (0..world.processes.len()).filter(|&i| world.processes[i].is_alive).collect();
    let Some(&index) = alive.get(world.random.below(alive.len() as u64) as usize) else {
        return join(world);
    };
    let (now, until) = (world.now, world.now + world.up_to(millis(4000)));
    let (fault, coin) = (world.random.below(20), world.random.below(2) as usize);
    let process = &mut world.processes[index];
    let connection = process.connection.as_ref().map(|connection| connection.id);
    match (fault, connection) {
        (0..=1, _) => world.kill(index),
        (2..=3, Some(id)) => world.at(now, Happening::Wake(index, id, Wake::Terminate)),
        (4..=6, _) => process.frozen_until = process.frozen_until.max(until),
        // A partition in one direction, in both, and one that outlasts the connection.
        (7, _) => process.busy_until[coin] = process.busy_until[coin].max(until),
        (8, _) => process.busy_until = process.busy_until.map(|time| time.max(until)),
        (9, Some(id)) => {
            process.busy_until = process.busy_until.map(|time| time.max(until + millis(1)));
            world.at(until, Happening::Broken(id));
        }
        (10, _) if coin == 0 => process.time_per_sample /= 4,
        (10, _) => process.time_per_sample *= 4,
        (11, _) => world.crash(),
        (12, _) => world.tell(Event::Stop),
        (13, _) => world.disk_full_until = until,
        (14, _) if world.result.is_none() => {
            world.crash();
            world.disk.last_mut().into_iter().for_each(|bytes| bytes.truncate(bytes.len() / 2));
        }
        _ => join(world),
    }
}
