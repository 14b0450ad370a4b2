//! What the status and a job's history say of it, while it runs and afterwards.

use lockstep_proto::TIME_PARTS;
use lockstep_proto::wire::Usage;
use serde_json::{Value, json};

use crate::support::{ENDLESS, Site, model_bytes, undisturbed};

#[test]
fn an_epoch_has_its_workers_its_time_split_and_its_bytes() {
    let site = Site::new();
    let events = site.json("train recipe.toml --data data --workers 3 --spread 2 --out out");
    assert_eq!(events[2]["fingerprint"], undisturbed(2));
    let rows = site.table("out/epochs.csv");
    assert_eq!(rows.len(), 2);
    for (epoch, row) in events.iter().zip(rows) {
        let number = |name: &str| epoch[name].as_f64().unwrap();
        assert!(
            Usage::COLUMNS.iter().all(|&name| row[name].parse() == Ok(number(name))),
            "{row:?}"
        );
        let parts = TIME_PARTS.map(|part| number(&format!("{part}_seconds")));
        assert!((parts.iter().sum::<f64>() - number("train_seconds")).abs() < 1e-6, "{epoch}");
        // An epoch has 79 steps. Each publishes the parameters once, and gets a sum from each worker.
        let least = (79 * model_bytes()) as f64;
        assert!(number("bytes_sent") >= least && number("bytes_received") > least, "{epoch}");
        assert_eq!(epoch["workers"], 2);
    }
}

#[test]
fn the_epochs_of_a_lease_outlast_the_job_and_the_coordinator() {
    let site = Site::new();
    let cluster = (site.idle_coordinator(), site.worker("only"));
    let events = site.json("submit recipe.toml --data data --spread 1 --wait");
    assert_eq!(events[1]["update_seconds"], 0.0);
    assert_eq!(events[1]["bytes_sent"], 3 * model_bytes());
    drop(cluster);

    let _coordinator = site.idle_coordinator();
    let epochs = site.get(&format!("jobs/{}/epochs", events[0]["id"].as_str().unwrap())).unwrap();
    for (index, printed) in events[1..3].iter().enumerate() {
        assert!(Usage::COLUMNS.iter().all(|&name| epochs[index][name] == printed[name]));
        assert!(
            printed["workers"] == 1
                && printed["bytes_received"].as_u64() >= Some(3 * model_bytes())
        );
    }
}

#[test]
fn a_job_shows_its_data_and_how_it_differs_from_its_recipe() {
    let site = Site::new();
    let _coordinator = site.idle_coordinator();
    std::fs::rename(site.path("data"), site.path("my\x1b[2Jdata")).unwrap();
    let settings = "--set epochs=2 --set hidden=[5,4] --set optimizer=sgd";
    site.succeed(&format!("submit recipe.toml --data my\x1b[2Jdata {settings}"));
    let job = site.until_job("waiting");
    assert_eq!(job["data"], json!({"name": "my [2Jdata", "samples": 5200, "bytes": 5200 * 35}));
    assert_eq!(job["changes"], json!(["hidden=[5,4]", "optimizer=sgd"]));
    let line = "my [2Jdata (5,200 samples, 177.73 KiB), with hidden=[5,4] optimizer=sgd";
    assert!(site.succeed("status").contains(line));

    site.write("invalid.toml", "shards = 3");
    site.succeed("submit invalid.toml --set shards=4");
    let job = site.until_job("waiting");
    assert_eq!([&job["data"]["name"], &job["changes"][0]], ["mnist", "shards=4"]);
}

#[test]
fn a_learning_curve_is_served_while_it_grows_and_carries_on_after_a_restart() {
    let site = Site::new();
    let (mut coordinator, _worker) = (site.idle_coordinator(), site.worker("only"));
    let curve = |id: &str| {
        let points = site.get(&format!("jobs/{id}/curve")).unwrap();
        points.as_array().unwrap().clone()
    };
    let done = site.submit("--eval-every 50 --wait");
    let mut printed = site.json("train recipe.toml --data data --eval-every 50");
    printed.retain_mut(|event| event.as_object_mut().unwrap().remove("event").unwrap() == "eval");

    let endless = site.submit(&format!("{ENDLESS} --eval-every 1000"));
    let end = |status: &Value| status["jobs"][0]["curve_end"]["step"].as_u64();
    site.until("two points", |status| end(status) >= Some(2000));
    let before = curve(&endless);
    assert!(site.succeed("status").contains(": training "));
    coordinator.terminate();

    let _coordinator = site.idle_coordinator();
    assert!(printed.len() == 3 && curve(&done) == printed);
    assert_eq!(site.until_job_is(&done, "done")["curve_end"], printed[2]);
    let resumed_at = end(&site.status().unwrap());
    site.until("another point", |status| end(status) > resumed_at);
    let after = curve(&endless);
    assert!(after.starts_with(&before) && after.len() > before.len());
    assert!(after.iter().zip(1..).all(|(point, number)| point["step"] == 1000 * number));
}

#[cfg(target_os = "linux")]
#[test]
fn the_status_says_when_threads_at_work_outnumber_the_cores() {
    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    use crate::support::wait_for;

    let site = Site::new();
    let _coordinator = site.idle_coordinator();
    // A process inherits the cores of the thread that starts it.
    let pinned = || {
        let mut one_core = CpuSet::new();
        one_core.set(sched_getcpu());
        sched_setaffinity(None, &one_core).unwrap();
        ["a", "b"].map(|name| site.worker(name))
    };
    let _workers = std::thread::scope(|scope| scope.spawn(pinned).join().unwrap());
    site.until_worker("a", "idle");
    assert_eq!(site.until_worker("b", "idle")["warnings"], json!([]));

    site.submit(&format!("{ENDLESS} --spread 2"));
    let warning = "have 2 threads at work on 1 core(s)";
    wait_for("the warning", || site.succeed("status").contains(warning).then_some(()));
}
