//! Rounds that go through adders: what crosses the coordinator's link, and what a fault costs.

use std::time::Duration;

use lockstep_coordinator::core::Time;
use lockstep_jobs::Spread;

use crate::process::Process;
use crate::stored_job::job;
use crate::timeline::millis;
use crate::world::World;

/// A round computes for 16 ms on one worker, and the model takes 10 ms over each link.
fn new_cluster(workers: usize, recipe: &str, set_up: impl Fn(usize, &mut Process)) -> World {
    let recipe = format!("hidden = [800]\nbatch_size = 16\nshards = 16\nepochs = 100000\n{recipe}");
    let mut world = World::new(job(&recipe, 160), Spread::All, 0);
    for index in 0..workers {
        let mut process = Process::new(millis(1));
        process.time_per_byte = millis(10) / world.jobs[0].job.plan.network.bytes() as u32;
        set_up(index, &mut process);
        world.add(process);
    }
    world
}

/// The same once it has settled.
fn cluster(workers: usize, recipe: &str, set_up: impl Fn(usize, &mut Process)) -> World {
    let mut world = new_cluster(workers, recipe, set_up);
    world.run_for(millis(2000));
    world
}

fn adders(world: &World) -> Vec<bool> {
    world.status().workers.iter().map(|worker| worker.is_adder).collect()
}

/// How many models the coordinator sends and receives in a round, rounded to the nearest.
fn models_per_round(world: &mut World) -> [usize; 2] {
    let (step, bytes) = (world.status().jobs[0].step, world.link_bytes);
    world.run_for(millis(3000));
    let plan = &world.jobs[0].job.plan;
    let rounds = (world.status().jobs[0].step - step) / plan.recipe.sync_every;
    let all = rounds as usize * plan.network.bytes();
    [0, 1].map(|way| (world.link_bytes[way] - bytes[way] + all / 2) / all)
}

#[test]
fn the_coordinators_link_carries_one_model_each_way_for_any_number_of_workers() {
    for (workers, recipe) in [(2, ""), (3, ""), (16, ""), (4, "sync_every = 2")] {
        let mut world = cluster(workers, recipe, |_, _| {});
        assert_eq!(models_per_round(&mut world), [1, 1], "{workers} workers");
        assert_eq!(adders(&world), vec![true; workers]);
    }
    assert_eq!(
        models_per_round(&mut cluster(4, "", |_, process| process.has_port = false)),
        [4, 4]
    );
}

#[test]
fn a_worker_that_cannot_be_reached_is_no_adder_and_still_dials_out() {
    let mut world = cluster(4, "", |index, process| process.is_reachable = index != 1);
    assert_eq!(adders(&world), [true, false, true, true]);
    assert_eq!(models_per_round(&mut world), [1, 1]);
    let mut world = cluster(4, "", |_, process| process.is_reachable = false);
    assert_eq!(models_per_round(&mut world), [4, 4]);
}

#[test]
fn workers_on_the_coordinators_host_share_a_round_with_a_route_and_get_no_peers() {
    let mut world = cluster(4, "", |index, process| {
        (process.shares_memory, process.time_per_sample) = (index % 2 == 0, millis(40));
    });
    world.run_for(millis(3000));
    assert_eq!(adders(&world), [false, true, false, true]);
    assert_eq!(models_per_round(&mut world), [1, 1]);
    let peers: Vec<_> = world.processes.iter().map(|process| process.peers.len()).collect();
    assert_eq!(peers, [0, 1, 0, 1]);
}

#[test]
fn a_small_model_on_a_long_link_takes_no_second_hop() {
    let world = cluster(2, "", |_, process| process.latency = millis(20));
    assert_eq!(adders(&world), [false; 2]);
}

#[test]
fn an_adder_that_fails_barely_pauses_the_job() {
    type Fault = fn(&mut World);
    let kill: Fault = |world| world.kill(0);
    let freeze: Fault = |world| world.processes[0].frozen_until = Time::MAX;
    let cut: Fault = |world| _ = world.peer_network.cuts.insert((0, 1), Time::MAX);
    for (fault, longest, expected) in [
        (kill, millis(120), &[true, true, true, false][..]),
        (freeze, millis(350), &[false, true, true, true]),
        (cut, millis(350), &[false, false, true, true]),
    ] {
        // The fault strikes in each phase of a round.
        for delay in (0..30).step_by(4).map(Duration::from_millis) {
            let mut world = cluster(4, "", |_, _| {});
            world.run_for(delay);
            fault(&mut world);
            let stall = world.stall();
            assert!(stall < longest, "{stall:?} after {delay:?}");
            assert_eq!(adders(&world), expected);
        }
    }
}

#[test]
fn a_link_that_heals_is_used_again_and_a_worker_without_a_job_has_no_peers() {
    let mut world = cluster(2, "", |_, _| {});
    world.peer_network.cuts.insert((1, 0), world.now() + millis(2000));
    world.run_for(millis(1500));
    assert_eq!(adders(&world), [false; 2]);
    world.run_for(millis(1500));
    assert_eq!(adders(&world), [true; 2]);
    world.set_desired(0, lockstep_jobs::DesiredState::Pause);
    world.run_for(millis(1500));
    assert!(world.processes.iter().all(|process| process.peers.is_empty()));
}

#[test]
fn routes_that_never_work_cost_under_5_percent() {
    let [without_ports, with_losses] = [false, true].map(|has_port| {
        let mut world = cluster(2, "", |_, process| process.has_port = has_port);
        world.peer_network.loses_parts = true;
        let before = world.status().jobs[0].step;
        world.run_for(millis(60_000));
        world.status().jobs[0].step - before
    });
    assert!(with_losses as f64 > 0.95 * without_ports as f64, "{with_losses}, {without_ports}");
}

#[test]
fn a_freeze_in_a_workers_first_transfer_does_not_lengthen_the_next_faults_stall() {
    let mut world = new_cluster(2, "", |_, _| {});
    // Until their dialling is answered, the workers' sums go straight to the coordinator.
    world.peer_network.cuts.extend([((0, 1), millis(2500)), ((1, 0), millis(2500))]);
    let run_until = |world: &mut World, holds: fn(&World) -> bool| {
        let is_reached = (0..60_000).any(|_| {
            world.run_for(millis(1));
            holds(world)
        });
        assert!(is_reached);
    };
    run_until(&mut world, |world| {
        world.status().workers.get(1).is_some_and(|w| w.state == "working")
    });
    world.processes[1].frozen_until = world.now() + millis(3000);
    run_until(&mut world, |world| adders(world) == [true; 2]);
    world.processes[0].frozen_until = world.now() + millis(60_000);
    let stall = world.stall();
    assert!(stall < millis(1000), "{stall:?}");
}
