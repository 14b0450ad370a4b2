//! Who gets which work, and how long the job pauses. Simulated time makes the figures exact.

use std::time::Duration;

use lockstep_common::{State, Tensor};
use lockstep_coordinator::core::Event;
use lockstep_jobs::Spread;
use lockstep_proto::wire::{self, report};

use crate::process::Process;
use crate::stored_job::job;
use crate::timeline::{Happening, Wake, millis};
use crate::world::World;

/// A step takes 64 ms on one worker of this speed.
const USUAL: Duration = Duration::from_millis(1);

fn cluster(spread: Spread, times_per_sample: &[Duration]) -> World {
    let mut world =
        World::new(job("batch_size = 64\nshards = 16\nepochs = 100000", 6400), spread, 0);
    times_per_sample.iter().for_each(|&time| _ = world.add(Process::new(time)));
    world.run_for(millis(3000));
    world
}

fn shares(world: &World) -> Vec<usize> {
    world.status().workers.iter().map(|worker| worker.shards.len()).collect()
}

fn states(world: &World) -> Vec<String> {
    world.status().workers.into_iter().map(|worker| worker.state).collect()
}

/// The steps taken in the next minute.
fn steps(world: &mut World) -> u64 {
    let before = world.status().jobs[0].step;
    world.run_for(millis(60_000));
    world.status().jobs[0].step - before
}

#[test]
fn a_join_a_death_and_a_freeze_barely_pause_the_job() {
    let mut world = cluster(Spread::All, &[USUAL; 3]);
    world.add(Process::new(USUAL));
    assert!(world.stall() < millis(30));
    assert_eq!(shares(&world), [4, 4, 4, 4]);

    world.kill(0);
    assert!(world.stall() < millis(50));
    world.processes[1].frozen_until = world.now() + millis(3000);
    assert!(world.stall() < millis(300));
    assert_eq!(states(&world), ["lost", "working", "working", "lost"]);
    world.run_for(millis(1500));
    assert_eq!(states(&world), ["working", "working", "working", "lost"]);
}

#[test]
fn a_lease_moves_to_the_worker_that_stands_by() {
    let mut world = cluster(Spread::Auto, &[USUAL]);
    world.add(Process::new(USUAL));
    world.run_for(millis(700));
    assert_eq!(states(&world), ["working", "idle"]);
    world.kill(0);
    assert!(world.stall() < millis(70));
}

#[test]
fn a_number_limits_the_team_and_another_worker_fills_a_gap() {
    let mut world = cluster("2".parse().unwrap(), &[USUAL; 4]);
    assert_eq!(shares(&world), [8, 8, 0, 0]);
    assert_eq!(world.status().workers[3].reason, "the job was given --spread 2");
    world.kill(0);
    assert!(world.stall() < millis(70));
    assert_eq!(shares(&world), [8, 8, 0, 0]);
    assert_eq!(states(&world), ["working", "working", "idle", "lost"]);
    assert_eq!(shares(&cluster("99".parse().unwrap(), &[USUAL; 2])), [8, 8]);
}

#[test]
fn an_epoch_counts_its_workers_and_every_tensor_that_travelled() {
    // An epoch has 10 steps. A lease gets the state once, and sends it back at each epoch's end.
    for (spread, expected) in [("4", [(4, 40, 40); 2]), ("1", [(1, 0, 1); 2])] {
        let job = job("batch_size = 64\nshards = 16\nepochs = 20", 640);
        let bytes = job.plan.network.bytes() as u64;
        let mut world = World::new(job, spread.parse().unwrap(), 0);
        for _ in 0..5 {
            let mut process = Process::new(USUAL);
            // With adders, the coordinator would move a quarter as many.
            process.has_port = false;
            world.add(process);
        }
        world.run_for(millis(60_000));
        let history = &world.jobs[0].result.as_ref().unwrap().history;
        let found = [&history[10], &history[11]].map(|epoch| {
            let usage = epoch.usage.unwrap();
            assert!(usage.compute_seconds > 0.9 * 0.64 / f64::from(usage.workers), "{usage:?}");
            assert!((usage.parts().iter().sum::<f64>() - epoch.train_seconds).abs() < 1e-9);
            (usage.workers, usage.bytes_sent / bytes, usage.bytes_received / bytes)
        });
        assert_eq!(found, expected, "{spread}");
    }
}

#[test]
fn a_slow_worker_gets_fewer_shards() {
    assert_eq!(shares(&cluster(Spread::All, &[USUAL, 3 * USUAL])), [12, 4]);
    let mut world = cluster(Spread::All, &[USUAL, 100 * USUAL]);
    // Its first answer takes this long.
    world.run_for(millis(3200));
    assert_eq!(shares(&world), [15, 1]);
}

#[test]
fn auto_finds_the_fastest_team() {
    let slow = 100 * USUAL;
    for (times, expected) in [
        (&[USUAL; 4][..], &[4, 4, 4, 4][..]),
        (&[slow, USUAL], &[0, 16]),
        (&[USUAL, slow, USUAL], &[8, 0, 8]),
    ] {
        let mut world = cluster(Spread::Auto, times);
        world.run_for(millis(300_000));
        let mostly = (0..100).filter(|_| {
            world.run_for(millis(1000));
            shares(&world) == expected
        });
        assert!(mostly.count() >= 90, "{times:?}: {:?}", shares(&world));
    }
}

#[test]
fn under_auto_useless_workers_cost_under_5_percent() {
    let alone = steps(&mut cluster(Spread::Auto, &[USUAL]));
    let mut world = cluster(Spread::Auto, &[USUAL]);
    for _ in 0..15 {
        let mut distant = Process::new(USUAL);
        distant.latency = millis(50);
        world.add(distant);
    }
    let crowded = steps(&mut world);
    assert!(crowded as f64 > 0.95 * alone as f64, "{crowded} steps against {alone}");
    assert!(world.status().workers[15].reason.contains("faster"));
}

#[test]
fn a_worker_behind_a_slow_link_never_pauses_the_job() {
    // The second is large enough to begin on two workers.
    for (recipe, time_per_sample) in [
        ("batch_size = 64\nshards = 16", USUAL),
        ("batch_size = 64\nshards = 2\nhidden = [850]\nsync_every = 25", USUAL / 20),
    ] {
        let job = job(&format!("{recipe}\nepochs = 100000"), 6400);
        let tensor_bytes = job.plan.network.bytes();
        let mut world = World::new(job, Spread::Auto, 0);
        world.add(Process::new(time_per_sample));
        let mut distant = Process::new(time_per_sample);
        distant.time_per_byte = millis(200) / tensor_bytes as u32;
        world.add(distant);
        world.run_for(millis(1000));
        assert!((0..40).all(|_| world.stall() < millis(100)), "{recipe}");
        assert_eq!((states(&world)[0].as_str(), world.status().workers[1].samples), ("working", 0));
    }
}

#[test]
fn a_far_faster_worker_behind_a_slow_link_is_found_and_takes_the_lease() {
    let mut world = cluster(Spread::Auto, &[USUAL]);
    let mut distant = Process::new(USUAL / 4);
    (distant.latency, distant.time_per_byte) = (millis(30), Duration::from_micros(10));
    world.add(distant);
    world.run_for(millis(45_000));
    assert_eq!(shares(&world), [0, 16]);
}

#[test]
fn a_lease_keeps_computing_while_a_slow_link_carries_its_state() {
    let [fast, slow] = [0, 3000].map(|state_millis| {
        let job = job("batch_size = 64\nshards = 16\nepochs = 100000", 64_000);
        let (mut process, bytes) = (Process::new(USUAL), job.plan.network.bytes());
        let mut world = World::new(job, Spread::Auto, 0);
        process.latency = millis(1);
        world.add(process);
        world.run_for(millis(3000));
        world.processes[0].time_per_byte = millis(state_millis) / bytes as u32;
        (steps(&mut world), world.processes[0].snapshots_sent)
    });
    // The status lags by the state that is on its way.
    assert!(slow.0 as f64 > 0.9 * fast.0 as f64, "{slow:?} against {fast:?}");
    assert!((10..20).contains(&slow.1) && fast.1 > 55, "{slow:?} against {fast:?}");
}

#[test]
fn workers_on_the_coordinators_host_share_a_step_whatever_their_link() {
    let mut world = cluster(Spread::Auto, &[]);
    for _ in 0..4 {
        let mut process = Process::new(USUAL);
        // Tensors would take most of a step on this link.
        (process.shares_memory, process.time_per_byte) = (true, Duration::from_micros(20));
        world.add(process);
    }
    world.run_for(millis(30_000));
    assert!(world.status().workers.iter().all(|worker| worker.transport == "shared-memory"));
    // One alone takes 940 steps a minute.
    assert!(steps(&mut world) > 3300);
}

#[test]
fn local_steps_make_the_same_link_worth_having() {
    let mut world = World::new(
        job("batch_size = 64\nshards = 2\nsync_every = 50\nepochs = 1000", 6400),
        Spread::Auto,
        0,
    );
    for _ in 0..2 {
        let mut distant = Process::new(USUAL);
        distant.latency = millis(100);
        world.add(distant);
    }
    world.run_for(millis(60_000));
    // One alone takes 940 steps a minute.
    assert!(steps(&mut world) >= 1500);
    assert_eq!(shares(&world), [1, 1]);
}

#[test]
fn a_reply_of_the_wrong_size_is_refused_and_the_job_goes_on() {
    for (spread, reason) in
        [(Spread::All, "expected a gradient"), (Spread::Auto, "expected a state")]
    {
        let mut world = cluster(spread, &[USUAL]);
        world.add(Process::new(USUAL));
        world.processes[0].lines_cut = 1;
        assert!(steps(&mut world) > 500);
        assert!(world.refusals[0].contains(reason), "{:?}", world.refusals);
    }
}

#[test]
fn a_lease_whose_last_snapshot_skips_an_epoch_is_refused() {
    let mut world = cluster(Spread::Auto, &[USUAL]);
    let id = world.processes[0].connection.unwrap();
    // An epoch has 100 steps, and the worker is still in the first.
    for step in [100, 200] {
        let progress = wire::Progress { assignment: 0, step, compute_nanos: 1 };
        world.tell(Event::Report(id, report::Kind::Progress(progress), Tensor::default()));
    }
    let state = State { step: 200, epoch_samples: 6400, ..world.jobs[0].job.first_state() };
    let snapshot = wire::Snapshot { assignment: 0, totals: Some((&state).into()), is_last: true };
    world.tell(Event::Report(id, report::Kind::Snapshot(snapshot), state.values));
    assert!(world.refusals[0].contains("to step 200 without a snapshot"), "{:?}", world.refusals);
    assert!(steps(&mut world) > 500);
}

#[test]
fn a_month_of_comings_and_goings_leaves_little_behind() {
    let mut world = World::new(job("batch_size = 8\nepochs = 100000", 8), Spread::All, 0);
    for _ in 0..100 {
        let index = world.add(Process::new(USUAL));
        world.run_for(millis(3000));
        world.kill(index);
    }
    world.run_for(millis(5000));
    assert_eq!(world.status().workers.len(), 16);
    assert_eq!(world.status().jobs[0].state, "waiting");
    let last = world.jobs[0].newest();
    assert!(last.state.step > 1500);
    assert_eq!(last.history.len(), 1000);
    assert_eq!(world.next_deadline(), None, "an idle coordinator sleeps");
}

#[test]
fn a_worker_that_joins_again_before_its_old_connection_ends_is_listed_once() {
    let mut world = cluster(Spread::All, &[USUAL, USUAL]);
    let old = world.processes[1].connection.unwrap();
    world.timeline.at(world.now(), Happening::Wake(1, old, Wake::Closed));
    world.run_for(millis(100));
    world.tell(Event::Disconnected(old, "its connection broke".to_owned()));
    let names: Vec<_> = world.status().workers.into_iter().map(|worker| worker.name).collect();
    assert_eq!(names, ["0", "1"]);
}
