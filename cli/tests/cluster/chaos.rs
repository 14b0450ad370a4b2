//! Random faults on real processes: over both transports and both spreads, and among adders.

use std::collections::BTreeSet;
use std::process::Command;

use lockstep_common::{Purpose, Random};
use nix::sys::signal::Signal;

use crate::remote::{REACHABLE, Remote, UNREACHABLE, is_adder};
use crate::support::{Process, Site, step, undisturbed};

const FAULTS: u64 = 200;
const EPOCHS: u64 = 1000;
/// The coordinator's own faults end here, so that the rest shows whether one process's memory grows.
const LAST_RESTART: u64 = 100;
const FAULTS_AMONG_ADDERS: u64 = 40;

/// The workers that come and go.
struct Victims {
    random: Random,
    running: Vec<(String, Process)>,
    /// Each with the fault at which it thaws.
    frozen: Vec<(u64, (String, Process))>,
}

impl Victims {
    fn new() -> Self {
        let random = Random::new(0, Purpose::Testing, 0, 0);
        Self { random, running: Vec::new(), frozen: Vec::new() }
    }

    /// Has a worker `join`, or sends one a signal, which `before` is told of.
    fn strike(
        &mut self,
        fault: u64,
        join: impl FnOnce(&str) -> Process,
        before: impl FnOnce(&str, Signal),
    ) {
        let Self { random, running, frozen } = self;
        let (victim, choice) = (random.below(running.len() as u64), random.below(6) as usize);
        if running.is_empty() || (choice < 3 && running.len() < 4) {
            let name = format!("worker-{fault}");
            let worker = join(&name);
            worker.says("joined");
            running.push((name, worker));
        } else {
            let (name, mut worker) = running.swap_remove(victim as usize);
            let signal = [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGSTOP][choice % 3];
            before(&name, signal);
            match signal {
                Signal::SIGKILL => drop(worker),
                Signal::SIGTERM => worker.terminate(),
                _ => {
                    worker.signal(signal);
                    frozen.push((fault + random.below(4), (name, worker)));
                }
            }
        }
        for (_, (name, worker)) in frozen.extract_if(.., |(until, _)| *until <= fault) {
            worker.signal(Signal::SIGCONT);
            running.push((name, worker));
        }
    }
}

fn resident_kib(process: &Process) -> u64 {
    let output = Command::new("ps").args(["-o", "rss=", "-p", &process.id().to_string()]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().parse().unwrap()
}

#[test]
fn two_hundred_faults_end_on_the_undisturbed_fingerprint_with_flat_memory() {
    let site = Site::new();
    let start = |spread| site.coordinator(&format!("--set epochs={EPOCHS} --spread {spread}"));
    let mut coordinator = start("all");
    let steps = site.until_job("waiting")["steps"].as_u64().unwrap();
    let survivor = site.worker("survivor");
    let (mut victims, mut memory) = (Victims::new(), Vec::new());

    for fault in 1..=FAULTS {
        // Paced by the job, so that the faults spread over it on a machine of any speed.
        let status =
            site.until("the next fault's turn", |status| step(status) >= steps * fault / 250);
        assert!(step(&status) < steps, "the job ended before fault {fault}");
        let join = |name: &str| {
            let (threads, transport) =
                (1 + fault % 2, if fault % 3 == 0 { "grpc" } else { "auto" });
            let words = format!("worker --name {name} --threads {threads} --transport {transport}");
            site.start(&mut site.command(&words))
        };
        if fault <= LAST_RESTART && fault % 10 == 0 {
            coordinator.signal(if fault % 30 == 0 { Signal::SIGTERM } else { Signal::SIGKILL });
            coordinator.exit();
            // A lease is so much faster that it gets only a short turn.
            coordinator = start(if fault == 40 { "auto" } else { "all" });
        } else {
            victims.strike(fault, join, |_, _| {});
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

#[test]
fn faults_among_adders_that_take_local_steps_end_on_the_undisturbed_fingerprint() {
    let site = Site::new();
    let remote = Remote::new(&site, "epochs=40 sync_every=3 sync_warmup=1");
    let _coordinator = remote.coordinator();
    let _survivors = [remote.worker("hidden", UNREACHABLE), site.worker("local")];
    let (mut victims, mut sent_to_adders) = (Victims::new(), BTreeSet::new());

    for fault in 1..=FAULTS_AMONG_ADDERS {
        // Every other fault waits until its victim is an adder. The rest strike during the recovery.
        let before = |name: &str, signal| {
            if fault % 2 == 0 {
                assert!(!is_adder(&remote.until_adders(&[name]), "hidden"));
                sent_to_adders.insert(signal);
            }
        };
        victims.strike(fault, |name| remote.worker(name, REACHABLE), before);
    }

    assert_eq!(sent_to_adders.len(), 3, "adders got only {sent_to_adders:?}");
    remote.finish();
}
