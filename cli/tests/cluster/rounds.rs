//! Local steps on real processes.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Site, undisturbed_with};

const LOCAL: &str = "--set sync_every=30 --set sync_warmup=3";

fn expected(epochs: u64) -> String {
    undisturbed_with(&[format!("epochs={epochs}"), "sync_every=30".into(), "sync_warmup=3".into()])
}

#[test]
fn rounds_survive_a_kill_a_freeze_and_the_coordinators_crash() {
    let site = Site::new();
    let start = |spread| site.coordinator(&format!("{LOCAL} --set epochs=1500 --spread {spread}"));
    let coordinator = start("all");
    let [first, second, _third] = ["first", "second", "third"].map(|name| {
        let worker = site.worker(name);
        site.until_worker(name, "working");
        worker
    });
    drop(first);
    second.signal(Signal::SIGSTOP);
    site.until_worker("second", "lost");
    site.goes_on();
    second.signal(Signal::SIGCONT);
    let job = &site.until_worker("second", "working")["jobs"][0];
    assert_eq!(job["state"], "running");

    let checkpoints = format!("lockstep-state/jobs/{}/checkpoints", job["id"].as_str().unwrap());
    site.until("a checkpoint", |_| {
        site.list(&checkpoints).iter().any(|name| name.starts_with("step"))
    });
    drop(coordinator);
    let coordinator = start("auto");
    assert_eq!(site.until_job("done")["fingerprint"], expected(1500));
    coordinator.says("resuming after step");
}

#[test]
fn a_learning_curve_has_its_points_at_the_ends_of_rounds() {
    let site = Site::new();
    let output =
        site.succeed(&format!("train recipe.toml --data data {LOCAL} --eval-every 50 --json"));
    let events: Vec<Value> = output.lines().map(|line| line.parse().unwrap()).collect();
    let points = events.iter().filter(|event| event["event"] == "eval");
    // An epoch has 79 steps.
    assert_eq!(points.map(|point| &point["step"]).collect::<Vec<_>>(), [60, 109, 158]);
    assert_eq!(events.last().unwrap()["fingerprint"], expected(2));
}
