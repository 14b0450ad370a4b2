//! How jobs share the workers.

use std::sync::Arc;
use std::time::Duration;

use lockstep_common::Job;
use lockstep_jobs::{DesiredState, Spread};

use crate::process::Process;
use crate::stored_job::job;
use crate::timeline::millis;
use crate::world::World;

/// Jobs of other numbers have the same shards. An epoch takes a worker 6.4 s.
fn numbered(number: usize, epochs: u64) -> Arc<Job> {
    job(&format!("hidden = [{}]\nbatch_size = 64\nshards = 8\nepochs = {epochs}", number + 1), 6400)
}

fn cluster(jobs: usize, epochs: u64, spread: Spread, workers: usize) -> World {
    let mut world = World::new(numbered(0, epochs), spread, 0);
    (1..jobs).for_each(|number| world.submit(numbered(number, epochs), spread));
    (0..workers).for_each(|_| _ = world.add(Process::new(millis(1))));
    world
}

/// How many workers work for each job, a little later.
fn working_workers(world: &mut World) -> Vec<usize> {
    world.run_for(millis(2000));
    let status = world.status();
    let working = || status.workers.iter().filter(|worker| worker.state == "working");
    status.jobs.iter().map(|job| working().filter(|worker| worker.job == job.id).count()).collect()
}

#[test]
fn a_sweep_scales_with_the_workers_and_each_fetches_the_data_once() {
    let seconds = |workers| {
        let mut world = cluster(8, 2, Spread::Auto, workers);
        world.run_for(Duration::from_secs(600));
        assert!(world.processes.iter().all(|process| process.shards_fetched == 8));
        world.now().as_secs_f64()
    };
    let [one, two, four] = [1, 2, 4].map(seconds);
    assert!(one < 1.02 * 8.0 * 12.8 && one / two > 1.95 && one / four > 3.8, "{one} {two} {four}");
}

#[test]
fn workers_move_between_jobs_as_those_come_and_go() {
    let mut world = cluster(1, 1000, Spread::All, 4);
    assert_eq!(working_workers(&mut world), [4]);
    world.submit(numbered(1, 1000), Spread::All);
    assert_eq!(working_workers(&mut world), [2, 2]);
    (2..5).for_each(|number| world.submit(numbered(number, 1000), Spread::All));
    assert_eq!(working_workers(&mut world), [1, 1, 1, 1, 0]);
    world.set_desired(0, DesiredState::Pause);
    assert_eq!(working_workers(&mut world), [0, 1, 1, 1, 1]);
    (2..5).for_each(|job| world.set_desired(job, DesiredState::Cancel));
    assert_eq!(working_workers(&mut world), [0, 4, 0, 0, 0]);
    world.set_desired(0, DesiredState::Run);
    assert_eq!(working_workers(&mut world), [2, 2, 0, 0, 0]);

    let frozen = world.status().workers[0].job.clone();
    for (index, worker) in world.status().workers.iter().enumerate() {
        world.processes[index].frozen_until =
            world.now() + millis(5000) * u32::from(worker.job == frozen);
    }
    assert_eq!(working_workers(&mut world), [1, 1, 0, 0, 0]);
}

#[test]
fn a_pause_loses_no_step() {
    let mut world = cluster(1, 1000, Spread::Auto, 1);
    world.run_for(millis(3000));
    let before = world.status().jobs[0].step;
    world.set_desired(0, DesiredState::Pause);
    world.run_for(millis(3000));
    let (job, saved) = (world.status().jobs.remove(0), world.jobs[0].newest().state.step);
    assert!(job.state == "paused" && job.step == saved && (before..before + 3).contains(&saved));
    assert_eq!(world.status().workers[0].reason, "there is no job to run");
}

#[test]
fn a_long_queue_keeps_few_jobs_in_memory() {
    let mut world = cluster(40, 1000, Spread::Auto, 2);
    assert_eq!(working_workers(&mut world)[..3], [1, 1, 0]);
    assert_eq!(world.coordinator.as_ref().unwrap().runs.len(), 3);
}

#[test]
fn jobs_that_do_not_fit_the_memory_together_take_turns() {
    let mut world = cluster(3, 1000, Spread::Auto, 3);
    world.memory_bytes = world.jobs[2].ticket.memory.at_coordinator(1);
    assert_eq!(working_workers(&mut world), [1, 0, 0]);
    world.set_desired(0, DesiredState::Pause);
    assert_eq!(working_workers(&mut world), [0, 1, 0]);
}

#[test]
fn a_job_waits_for_a_worker_that_is_large_enough_and_holds_up_no_other() {
    let mut world = World::new(numbered(200, 1000), Spread::Auto, 0);
    [201, 0].into_iter().for_each(|number| world.submit(numbered(number, 1000), Spread::Auto));
    let mut small = Process::new(millis(1));
    small.memory_bytes = world.jobs[2].ticket.memory.worker;
    world.add(small);
    assert_eq!(working_workers(&mut world), [0, 0, 1]);
    assert!(world.status().jobs[0].reason.contains("of memory at the largest worker"));
    world.add(Process::new(millis(1)));
    assert_eq!(working_workers(&mut world), [1, 0, 1]);
}

#[test]
fn a_long_update_holds_up_neither_the_status_nor_another_job() {
    let mut world = cluster(1, 1000, Spread::All, 2);
    world.submit(numbered(1, 1000), Spread::Auto);
    world.update_time = millis(20_000);
    world.run_for(millis(10_000));
    let steps: Vec<_> = world.status().jobs.iter().map(|job| job.step).collect();
    assert!(steps[0] < 5 && steps[1] > 130, "{steps:?}");
}
