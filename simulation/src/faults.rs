//! Random clusters under random faults must end as an undisturbed job does.

use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Job, Kernels, Purpose, Random, Sum};
use lockstep_coordinator::core::{Event, Outcome, Progress, score};
use lockstep_jobs::{DesiredState, Epoch, Spread};
use rayon::prelude::*;

use crate::process::Process;
use crate::stored_job::job;
use crate::timeline::{Happening, Wake, millis};
use crate::world::{Bug, World};

/// Each epoch's number, samples, loss and accuracy, and then how the job has ended.
type Trace = (Vec<(u64, u64, f64, f64)>, Outcome);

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
        assert!(survives(seed, workers, 1, None), "seed {seed}");
    }
}

/// A bug counts as caught only if the results differ. A panic fails this test like any other.
#[test]
fn planted_bugs_are_caught() {
    let counts_a_late_answer: Bug = |sums, last_round| {
        let place = |sum: &Sum| (sum.node, sum.values.len());
        if let Some(late) = last_round.iter().find(|late| place(late) == place(&sums[0])) {
            sums[0] = late.clone();
        }
    };
    let counts_one_sum_twice: Bug = |sums, _| {
        if let [first, second, ..] = sums {
            second.values = first.values.clone();
        }
    };
    for bug in [counts_a_late_answer, counts_one_sum_twice] {
        let seed = (0..SEEDS).find(|&seed| !survives(seed, 6, 1, Some(bug))).unwrap();
        assert!(survives(seed, 6, 1, None), "seed {seed} fails without the bug too");
    }
}

#[test]
fn some_of_the_random_jobs_diverge_after_a_few_epochs() {
    let random_job = |seed| random_job(&mut Random::new(seed, Purpose::Testing, 0, 0), 0, false);
    let traces = (0..SEEDS).map(|seed| undisturbed(&random_job(seed)));
    let late = traces
        .filter(|(epochs, outcome)| matches!(outcome, Outcome::Failed { .. }) && epochs.len() > 1);
    assert!(late.count() >= 20);
}

fn failing_seeds(jobs: u64) -> Vec<u64> {
    let seeds = std::env::var("LOCKSTEP_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    (0..seeds).into_par_iter().filter(|&seed| !survives(seed, 6, jobs, None)).collect()
}

/// Whether every job ends as it does undisturbed.
fn survives(seed: u64, workers: u64, jobs: u64, bug: Option<Bug>) -> bool {
    let mut random = Random::new(seed, Purpose::Testing, 0, 0);
    let is_large = workers > 16;
    let spread = |number: u64| {
        if is_large || (seed + number).is_multiple_of(2) { Spread::All } else { Spread::Auto }
    };
    let mut world = World::new(random_job(&mut random, 0, is_large), spread(0), seed);
    for number in 1..jobs {
        world.submit(random_job(&mut random, number, is_large), spread(number));
    }
    (world.bug, world.update_time) = (bug, millis(random.below(3) * 20));
    world.jobs[0].ticket.settings.eval_every =
        std::num::NonZeroU64::new(random.below(4)).filter(|_| seed.is_multiple_of(5));
    let workers = if is_large { workers } else { 1 + random.below(workers) };
    disturb(&mut world, workers);
    assert_eq!(world.refusals, [""; 0], "seed {seed}: an honest worker was refused");
    world.jobs.iter().all(|stored| {
        let Some(Progress { outcome: Some(outcome), history, .. }) = stored.result.clone() else {
            panic!("seed {seed}: a job got stuck: {:?}", world.status())
        };
        let epoch =
            |epoch: &Epoch| (epoch.epoch, epoch.samples, epoch.loss, epoch.scores.test_accuracy);
        let expected = undisturbed(&stored.job);
        assert!(expected.0.iter().all(|epoch| epoch.1 == stored.job.plan.samples as u64));
        (history.iter().map(epoch).collect(), outcome) == expected
    })
}

/// Jobs of other numbers differ in size.
fn random_job(random: &mut Random, number: u64, is_large: bool) -> Arc<Job> {
    let shards = if is_large { 256 } else { 1 << random.below(5) };
    let batch = shards + random.below(20);
    let usual = ["'sgd'", "'sgd'\nmomentum = 0.9", "'adamw'\nshift = 1\ndropout = 0.2"];
    // This decay makes each step multiply the weights by -9.
    let diverging = "'sgd'\nweight_decay = 1000";
    let optimizer =
        if is_large || random.below(8) > 0 { usual[random.below(3) as usize] } else { diverging };
    let network = match optimizer.contains("momentum") {
        true => format!(
            "layers = ['conv({}, 3, 2)', 'batch_norm', 'max_pool(2)', 'dense(70)']",
            3 + number
        ),
        false => format!("hidden = [{}]", 6 + 11 * number),
    };
    let recipe = format!(
        "{network}\nepochs = {}\nbatch_size = {batch}\nshards = {shards}\noptimizer = {optimizer}\nsync_every = {}",
        if is_large { 4 } else { 8 },
        [1, 1, 1, 2, 3, 100][random.below(6) as usize]
    );
    job(&recipe, (batch * 4 + random.below(3 * batch)) as usize)
}

fn undisturbed(job: &Job) -> Trace {
    let (plan, kernels) = (&job.plan, Kernels::vector());
    let (mut trainer, mut state, mut epochs) =
        (job.trainer(kernels), job.first_state(), Vec::new());
    while state.step < plan.steps() {
        if let Err(diverged) = trainer.step(&mut state) {
            return (epochs, Outcome::Failed { reason: diverged.to_string() });
        }
        if plan.is_epoch_end(state.step) {
            let accuracy = score(job, kernels, &state.parameters(plan), false).test_accuracy;
            let loss = state.epoch_loss / state.epoch_samples as f64;
            epochs.push((plan.epochs_in(state.step), state.epoch_samples, loss, accuracy));
        }
    }
    (epochs, Outcome::Done { fingerprint: job.model(&state).fingerprint() })
}

fn disturb(world: &mut World, workers: u64) {
    (0..workers).for_each(|_| join(world));
    for _ in 0..40 {
        let pause = world.timeline.up_to(millis(800));
        world.run_for(pause);
        inject_fault(world);
    }
    // Once the faults end, one live worker must be enough.
    (0..world.jobs.len()).for_each(|job| world.set_desired(job, DesiredState::Run));
    if !world.processes.iter().any(|process| process.is_alive) {
        join(world);
    }
    world.run_for(Duration::from_secs(60));
    join(world);

    world.run_for(Duration::from_secs(600) * world.jobs.len() as u32);
}

fn join(world: &mut World) {
    let plan = world.jobs[0].job.plan.clone();
    let step_time = millis(50) + world.timeline.up_to(millis(400));
    let mut process = Process::new(step_time / plan.recipe.batch_size as u32);
    process.latency = world.timeline.up_to(millis(20));
    process.shares_memory = world.timeline.random.below(3) == 0;
    // Some links take up to two steps' time for the model, so that a lease's reports queue up.
    // Those are also what makes adders pay.
    if !process.shares_memory && world.timeline.random.below(2) == 0 {
        process.time_per_byte = world.timeline.up_to(2 * step_time) / plan.network.bytes() as u32;
    }
    process.has_port = world.timeline.random.below(8) > 0;
    process.is_reachable = world.timeline.random.below(5) > 0;
    if plan.shards() > 16 || world.timeline.random.below(3) == 0 {
        process.cache_bytes = world.timeline.random.below(4) * plan.shard_bytes(0) as u64;
    }

    world.add(process);
}

fn inject_fault(world: &mut World) {
    let alive: Vec<usize> =
        (0..world.processes.len()).filter(|&i| world.processes[i].is_alive).collect();
    let Some(&index) = alive.get(world.timeline.random.below(alive.len() as u64) as usize) else {
        return join(world);
    };
    let (now, until) = (world.now(), world.now() + world.timeline.up_to(millis(4000)));
    let kinds = if world.jobs.len() > 1 { 28 } else { 22 };
    let (fault, coin) =
        (world.timeline.random.below(kinds), world.timeline.random.below(2) as usize);
    let job = world.timeline.random.below(world.jobs.len() as u64) as usize;
    let process = &mut world.processes[index];
    let connection = process.connection;
    match (fault, connection) {
        (0..=1, _) => world.kill(index),
        (2..=3, Some(id)) => world.timeline.at(now, Happening::Wake(index, id, Wake::Terminate)),
        (4..=6, _) => process.frozen_until = process.frozen_until.max(until),
        // A partition in one direction, in both, and one that outlasts the connection.
        (7, _) => process.busy_until[coin] = process.busy_until[coin].max(until),
        (8, _) => process.busy_until = process.busy_until.map(|time| time.max(until)),
        (9, Some(id)) => {
            process.busy_until = process.busy_until.map(|time| time.max(until + millis(1)));
            world.timeline.at(until, Happening::Broken(id));
        }
        (10, _) if coin == 0 => process.time_per_sample /= 4,
        (10, _) => process.time_per_sample *= 4,
        (11, _) => world.crash(),
        (12, _) => world.tell(Event::Stop),
        (13, _) => world.disk_full_until = until,
        (14, _) if world.jobs[job].result.is_none() => {
            world.crash();
            world.jobs[job]
                .checkpoints
                .last_mut()
                .into_iter()
                .for_each(|bytes| bytes.truncate(bytes.len() / 2));
        }
        (20..=21, _) => {
            // It is cut off from one peer, in one direction or in both.
            let peer = alive[world.timeline.random.below(alive.len() as u64) as usize];
            let directions = [(index, peer), (peer, index)].into_iter().take(1 + coin);
            world.peer_network.cuts.extend(directions.map(|direction| (direction, until)));
        }
        (26..=27, _) => world.set_desired(job, [DesiredState::Pause, DesiredState::Cancel][coin]),
        (22..=24, _) => world.set_desired(job, DesiredState::Run),
        (25, _) => [DesiredState::Pause, DesiredState::Run]
            .into_iter()
            .for_each(|desired| world.set_desired(job, desired)),
        _ => join(world),
    }
}
