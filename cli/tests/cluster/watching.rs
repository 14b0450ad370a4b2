//! What the status and a job's history say of it, while it runs and afterwards.

use lockstep_proto::TIME_PARTS;
use lockstep_proto::wire::Usage;

use crate::support::{Site, model_bytes, undisturbed};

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
        // An epoch has 79 steps. A worker that is late may add some sums, and uneven shares too.
        let least = (79 * model_bytes()) as f64;
        assert!(number("bytes_sent") > least && number("bytes_received") > least, "{epoch}");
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
