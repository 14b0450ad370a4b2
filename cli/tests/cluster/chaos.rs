//! 200 random faults on real processes, over both transports and both spreads.

use std::process::Command;

use lockstep_common::{Purpose, Random};
use nix::sys::signal::Signal;

use crate::support::{Process, Site, step, undisturbed};

const FAULTS: u64 = 200;
const EPOCHS: u64 = 1000;
/// The coordinator's own faults end here, so that the rest shows whether one process's memory grows.
const LAST_RESTART: u64 = 100;

fn resident_kib(process: &Process) -> u64 {
    let output = Command::new("ps").args(["-o", "rss=", "-p", &process.id().to_string()]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().parse().unwrap()
}

#[test]
fn two_hundred_faults_end_on_the_undisturbed_fingerprint_with_flat_memory() {
    let site = Site::new();
    let mut random = Random::new(0, Purpose::Testing, 0, 0);
    let start = |spread| site.coordinator(&format!("--set epochs={EPOCHS} --spread {spread}"));
    let mut coordinator = start("all");
    let steps = site.until_job("waiting")["steps"].as_u64().unwrap();
    let survivor = site.worker("survivor");
    let (mut workers, mut frozen, mut memory) = (Vec::<Process>::new(), Vec::new(), Vec::new());

    for fault in 1..=FAULTS {
        // Paced by the job, so that the faults spread over it on a machine of any speed.
        let status =
            site.until("the next fault's turn", |status| step(status) >= steps * fault / 250);
        assert!(step(&status) < steps, "the job ended before fault {fault}");
        let victim = random.below(workers.len() as u64) as usize;
        match random.below(6) {
            _ if fault <= LAST_RESTART && fault % 10 == 0 => {
                coordinator.signal(if fault % 30 == 0 { Signal::SIGTERM } else { Signal::SIGKILL });
                coordinator.exit();
                // A lease is so much faster that it gets only a short turn.
                coordinator = start(if fault == 40 { "auto" } else { "all" });
            }
            choice if workers.is_empty() || (choice < 3 && workers.len() < 4) => {
                let transport = if choice == 0 { "grpc" } else { "auto" };
                let words = format!("worker --threads {} --transport {transport}", 1 + fault % 2);
                workers.push(site.start(&mut site.command(&words)));
                workers[workers.len() - 1].says("joined");
            }
            0 | 3 => drop(workers.swap_remove(victim)),
            1 | 4 => workers.swap_remove(victim).terminate(),
            _ => {
                workers[victim].signal(Signal::SIGSTOP);
                frozen.push((fault + random.below(4), workers.swap_remove(victim)));
            }
        }
        for (_, worker) in frozen.extract_if(.., |(until, _)| *until <= fault) {
            worker.signal(Signal::SIGCONT);
            workers.push(worker);
        }
        if fault == LAST_RESTART + 25 || fault == FAULTS {
            memory.push([&coordinator, &survivor].map(resident_kib));
        }
    }

    assert_eq!(site.until_job("done")["fingerprint"], undisturbed(EPOCHS));
    eprintln!("resident KiB of the coordinator and of a worker, earlier and later: {memory:?}");
    for (earlier, later) in memory[0].into_iter().zip(memory[1]) {
        assert!(later < earlier + earlier / 4, "{memory:?}");
    }
}
