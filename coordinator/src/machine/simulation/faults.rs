//! Random clusters under random faults must end as an undisturbed job does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Job, Kernels, Purpose, Random};
use rayon::prelude::*;

use super::process::{Process, Wake};
use super::shelf::job;
use super::world::{Happening, World, millis};
use crate::chores::score;
use crate::machine::{Cluster, DesiredState, Event, Spread};

/// Each epoch's number, samples, loss and accuracy, and then the fingerprint.
type Outcome = (Vec<(u64, u64, f64, f64)>, String);

const SEEDS: u64 = 400;

#[test]
fn any_faults_end_on_the_undisturbed_fingerprint() {
    assert_eq!(failing_seeds(1), [0; 0]);
}

#[test]
fn so_does_each_of_several_jobs_with_any_faults_and_pauses() {
    assert_eq!(failing_seeds(4), [0; 0]);
}

#[test]
fn so_do_clusters_of_up_to_256_workers() {
    for (seed, workers) in [(0, 64), (1, 100), (2, 256), (3, 256)] {
        assert!(survives(seed, workers, 1, |_| {}), "seed {seed}");
    }
}

#[test]
fn planted_bugs_are_caught() {
    let counts_late_answers: fn(&mut Cluster) = |cluster| {
        let workers =
            cluster.machines.values_mut().flat_map(|machine| machine.workers.values_mut());
        let assignments = workers.flat_map(|worker| &mut worker.assignment);
        assignments.for_each(|assignment| assignment.is_void = false);
    };
    // It breaks no rule of the protocol, so only the comparison of results can catch it.
    let mistakes_one_sum_for_another_after_a_loss: fn(&mut Cluster) = |cluster| {
        for machine in cluster.machines.values_mut().filter(|_| !cluster.departed.is_empty()) {
            if let [first, second] = &mut machine.sums[..] {
                second.values = first.values.clone();
            }
        }
    };
    for bug in [counts_late_answers, mistakes_one_sum_for_another_after_a_loss] {
        assert!((0..SEEDS).any(|seed| !survives(seed, 6, 1, bug)));
    }
}

fn failing_seeds(jobs: u64) -> Vec<u64> {
    let seeds = std::env::var("LOCKSTEP_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    (0..seeds).into_par_iter().filter(|&seed| !survives(seed, 6, jobs, |_| {})).collect()
}

fn survives(seed: u64, workers: u64, jobs: u64, bug: fn(&mut Cluster)) -> bool {
    let mut random = Random::new(seed, Purpose::Testing, 0, 0);
    let is_large = workers > 16;
    let spread = |number: u64| {
        if is_large || (seed + number).is_multiple_of(2) { Spread::All } else { Spread::Auto }
    };
    let mut world = World::new(random_job(&mut random, 0, is_large), spread(0), seed);
    for number in 1..jobs {
        world.submit(random_job(&mut random, number, is_large), spread(number));
    }
    world.bug = bug;
    world.jobs[0].ticket.settings.eval_every =
        std::num::NonZeroU64::new(random.below(4)).filter(|_| seed.is_multiple_of(5));
    let workers = if is_large { workers } else { 1 + random.below(workers) };
    catch_unwind(AssertUnwindSafe(|| disturbed(&mut world, workers))).is_ok_and(|outcomes| {
        world.jobs.iter().zip(outcomes).all(|(shelved, outcome)| {
            let expected = undisturbed(&shelved.job);
            assert!(expected.0.iter().all(|epoch| epoch.1 == shelved.job.plan.samples as u64));
            outcome == expected
        })
    })
}

/// Jobs of other numbers differ in size.
fn random_job(random: &mut Random, number: u64, is_large: bool) -> Arc<Job> {
    let shards = if is_large { 256 } else { 1 << random.below(5) };
    let batch = shards + random.below(20);
    let optimizer = ["'sgd'", "'sgd'\nmomentum = 0.9", "'adamw'\nshift = 1\ndropout = 0.2"]
        [random.below(3) as usize];
    let recipe = format!(
        "hidden = [{}]\nepochs = {}\nbatch_size = {batch}\nshards = {shards}\noptimizer = {optimizer}\nsync_every = {}",
        6 + 11 * number,
        if is_large { 4 } else { 8 },
        [1, 1, 1, 2, 3, 100][random.below(6) as usize]
    );
    job(&recipe, (batch * 4 + random.below(3 * batch)) as usize)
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

fn disturbed(world: &mut World, workers: u64) -> Vec<Outcome> {
    (0..workers).for_each(|_| join(world));
    for _ in 0..40 {
        let pause = world.up_to(millis(800));
        world.run_for(pause);
        inject_fault(world);
    }
    // Once the faults end, one live worker must be enough.
    (0..world.jobs.len()).for_each(|job| world.wish(job, DesiredState::Run));
    if !world.processes.iter().any(|process| process.is_alive) {
        join(world);
    }
    world.run_for(Duration::from_secs(60));
    join(world);

    world.run_for(Duration::from_secs(600) * world.jobs.len() as u32);
    assert_eq!(world.refusals, [""; 0], "an honest worker was refused");
    let outcome = |shelved: &super::shelf::Shelved| {
        let (history, fingerprint) = shelved
            .result
            .clone()
            .unwrap_or_else(|| panic!("a job got stuck: {:?}", world.status()));
        let epochs = history.iter().map(|e| (e.epoch, e.samples, e.loss, e.scores.test_accuracy));
        (epochs.collect(), fingerprint)
    };
    world.jobs.iter().map(outcome).collect()
}

fn join(world: &mut World) {
    let plan = world.jobs[0].job.plan.clone();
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
    let kinds = if world.jobs.len() > 1 { 26 } else { 20 };
    let (fault, coin) = (world.random.below(kinds), world.random.below(2) as usize);
    let job = world.random.below(world.jobs.len() as u64) as usize;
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
        (14, _) if world.jobs[job].result.is_none() => {
            world.crash();
            world.jobs[job]
                .disk
                .last_mut()
                .into_iter()
                .for_each(|bytes| bytes.truncate(bytes.len() / 2));
        }
        (20..=21, _) => world.wish(job, [DesiredState::Pause, DesiredState::Cancel][coin]),
        (22..=24, _) => world.wish(job, DesiredState::Run),
        (25, _) => [DesiredState::Pause, DesiredState::Run]
            .into_iter()
            .for_each(|wish| world.wish(job, wish)),
        _ => join(world),
    }
}
