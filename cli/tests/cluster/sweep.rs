//! `--sweep`, on `train` and on `submit`.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Site, wait_for};

const GRID: &str = "recipe.toml --data data --set optimizer=sgd \
    --sweep learning_rate=0.1,1e30,0.0001 --sweep hidden=[4],[30,7]";

#[test]
fn a_grid_is_ranked_by_validation_and_each_job_has_the_fingerprint_that_it_has_alone() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("first"), site.worker("second"));
    let local = site.json(&format!("train {GRID} --out local --workers 2"));
    let table = site.succeed(&format!("submit {GRID} --wait --out fetched"));
    let csv = site.read("local/sweep.csv");
    assert_eq!(csv, site.read("fetched/sweep.csv"));

    let header =
        "rank,job,learning_rate,hidden,state,validation_accuracy,test_accuracy,loss,fingerprint";
    assert_eq!(csv.lines().next().unwrap(), header);
    let job_of = |row: &str| {
        let is_meant = |event: &&Value| {
            event["event"] == "job" && event["job"] == row.split(',').nth(1).unwrap()
        };
        local.iter().find(is_meant).unwrap()
    };
    let ranked: Vec<_> = csv.lines().skip(1).map(job_of).collect();
    let (done, failed) = ranked.split_at(4);
    assert!(
        failed.len() == 2
            && failed.iter().all(|job| job["reason"].to_string().contains("diverged"))
    );
    assert!(done.is_sorted_by_key(|job| -job["validation_accuracy"].as_f64().unwrap()));
    assert!(done[0]["validation_accuracy"].as_f64() > done[3]["validation_accuracy"].as_f64());
    for job in done {
        let [rate, hidden] = [0, 1].map(|axis| job["settings"][axis].as_str().unwrap());
        let flags = format!("--set optimizer=sgd --set {rate} --set {hidden} --set validation=0.1");
        let alone = site.json(&format!("train recipe.toml --data data {flags}")).pop().unwrap();
        assert_eq!(alone["fingerprint"], job["fingerprint"]);
        assert!(table.contains(job["fingerprint"].as_str().unwrap()), "{table}");
    }

    let best = local.last().unwrap();
    assert_eq!(best["job"], done[0]["job"]);
    for model in [best["model"].as_str().unwrap(), "fetched/model.safetensors"] {
        assert_eq!(
            site.json(&format!("eval {model} --data data"))[0]["fingerprint"],
            best["fingerprint"]
        );
    }
    let plot = site.read("local/sweep.svg");
    assert!(
        plot.contains("[30,7]") && plot.contains("0.0001") && plot.matches("<circle").count() == 8
    );
}

#[test]
fn a_sweep_keeps_the_recipes_own_validation_and_fails_if_no_job_is_done() {
    let site = Site::new();
    let job = "train recipe.toml --data data --set optimizer=sgd";
    let best =
        site.json(&format!("{job} --set validation=70 --sweep seed=1,2 --out out")).pop().unwrap();
    assert!(
        site.read(&format!("out/{}/full-recipe.toml", best["job"].as_str().unwrap()))
            .contains("validation = 70")
    );
    site.fail(&format!("{job} --sweep learning_rate=1e29,1e30"), "no job of sweep");
    site.fail(&format!("{job} --set validation=0.00001 --sweep seed=1,2"), "holds out no sample");
}

#[test]
fn a_sweep_that_is_interrupted_carries_on() {
    let site = Site::new();
    let sweep = "train recipe.toml --data data --sweep epochs=1,200 --workers 1";
    let mut run = site.start(&mut site.command(sweep));
    run.says("1/2  epochs=1");
    run.signal(Signal::SIGINT);
    assert_eq!(run.exit().code(), Some(130));
    let mut run = site.start(&mut site.command(sweep));
    assert!(run.exit().success() && run.log().contains("trained already"), "{}", run.log());
    assert!(run.log().contains("2/2  epochs=200"));
}

#[test]
fn a_sweeps_id_steers_all_its_jobs_and_overlapping_sweeps_share_theirs() {
    let site = Site::new();
    let _coordinator = site.idle_coordinator();
    let (first, second) = (site.submit("--sweep seed=1,2,3"), site.submit("--sweep seed=3,4"));
    assert_eq!(site.succeed(&format!("pause {first}")).matches("paused").count(), 3);
    let _worker = site.worker("only");
    site.until("one job", |status| status["jobs"][1]["state"] == "done");
    assert_eq!(site.succeed(&format!("cancel {second}")).matches("done, as it was").count(), 1);
    let csv = site.succeed(&format!("fetch {first} --only sweep.csv --out -"));
    assert_eq!([csv.matches("paused").count(), csv.matches("cancelled").count()], [2, 1]);
    assert_eq!(site.status().unwrap()["jobs"].as_array().unwrap().len(), 4);
}

/// A momentum this small changes the job, but not its accuracy.
const TIED: &str = "--set optimizer=sgd --set steps=2 --sweep momentum=";

#[test]
fn later_sweeps_take_nothing_from_an_earlier_one() {
    let site = Site::new();
    let (coordinator, _worker) = (site.idle_coordinator(), site.worker("only"));
    let first = site.submit(&format!("{TIED}2e-9,1e-9,3e-9 --wait --out first"));
    site.submit(&format!("{TIED}3e-9,1e-9 --wait"));
    for other in 10..19 {
        site.submit(&format!("{TIED}{other}e-9,2e-9 --wait"));
    }
    drop(coordinator);
    let _coordinator = site.idle_coordinator();
    site.succeed(&format!("fetch {first} --out again"));
    assert!(site.read("again/sweep.csv").lines().nth(1).unwrap().contains(",2e-9,"));
    for name in site.list("first") {
        assert_eq!(site.bytes(&format!("first/{name}")), site.bytes(&format!("again/{name}")));
    }
}

#[test]
fn a_crash_during_a_submission_leaves_all_of_the_sweep_or_none() {
    let site = Site::new();
    let seeds: Vec<_> = (0..256).map(|seed| seed.to_string()).collect();
    let grid = format!("--set steps=1 --sweep seed={}", seeds.join(","));
    let (coordinator, _worker) = (site.idle_coordinator(), site.worker("only"));
    let mut submit =
        site.start(&mut site.command(&format!("submit recipe.toml --data data {grid}")));
    wait_for("a ticket", || site.list("lockstep-state/jobs").pop());
    drop(coordinator);
    submit.exit();
    let is_stored =
        site.list("lockstep-state/submissions").iter().any(|name| name.ends_with("json"));

    let _coordinator = site.idle_coordinator();
    let jobs = || site.status().unwrap()["jobs"].as_array().unwrap().len();
    assert_eq!([jobs(), site.list("lockstep-state/jobs").len()], [256 * usize::from(is_stored); 2]);
    site.submit(&grid);
    assert_eq!(jobs(), 256);
}

#[test]
fn removing_a_sweep_leaves_the_jobs_of_other_submissions() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    let alone = site.submit("--set validation=0.1 --set seed=1 --wait");
    let [first, second] =
        ["1,2,3", "3,4"].map(|seeds| site.submit(&format!("--sweep seed={seeds} --wait")));
    let answer = site.succeed(&format!("remove {first}"));
    assert_eq!([answer.matches("kept for").count(), answer.matches("removed").count()], [2, 2]);
    site.fail(&format!("fetch {first} --out out"), "there is no job or sweep");
    let table = site.succeed(&format!("fetch {second} --only sweep.csv --out -"));
    assert_eq!(table.matches("done").count(), 2);

    let best = table.lines().nth(1).unwrap().split(',').nth(1).unwrap();
    site.succeed(&format!("remove {best}"));
    let mut fetch = site.start(&mut site.command(&format!("fetch {second} --out out")));
    assert!(fetch.exit().success() && fetch.log().contains("may lack some of its jobs"));
    site.succeed(&format!("remove {second}"));
    assert_eq!(site.status().unwrap()["latest"], alone);
    assert_eq!(site.list("lockstep-state/submissions"), [format!("{alone}.v1.json")]);
    assert_eq!(site.list("lockstep-state/jobs"), [alone]);
}

#[test]
fn one_more_value_in_the_same_folder_trains_only_that_one() {
    let site = Site::new();
    let sweep = "train recipe.toml --data data --out out --sweep seed=1,2";
    site.succeed(sweep);
    let earlier = site.read("out/sweep.csv");
    let mut run = site.start(&mut site.command(&format!("{sweep},3")));
    assert!(run.exit().success() && run.log().matches("trained already").count() == 2);
    assert_eq!(site.read("out/sweep.csv").lines().count(), 4);
    assert_eq!(site.read("out/previous-1/sweep.csv"), earlier);
}
