//! What release 0.2 has stored still opens.
//!
//! The fixture holds a finished job, two sweeps that share two jobs and whose jobs all tie, a paused
//! job, and the folder of a `train`. `sweep.csv` is what the first sweep ended in.

use std::process::Command;

use crate::support::Site;

const FINISHED: &str = "e97c5f948525";
const FINGERPRINT: &str = "eb1d67973f65d5f7";
const PAUSED: &str = "70d88d66939d";
const SWEEPS: [&str; 2] = ["ef13604a2b18", "d63f9f6b09fb"];

fn site() -> Site {
    let (site, fixture) =
        (Site::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/release-0.2/."));
    assert!(
        Command::new("cp").arg("-R").arg(fixture).arg(site.path("")).status().unwrap().success()
    );
    site
}

#[test]
fn a_state_folder_opens_with_its_jobs_and_sweeps() {
    let site = site();
    let folder = format!("lockstep-state/jobs/{FINISHED}");
    let results = ["curves.svg", "epochs.csv", "full-recipe.toml", "model.safetensors"];
    let stored = results.map(|name| site.bytes(&format!("{folder}/{name}")));
    // The second start finds what the first has migrated.
    for _ in 0..2 {
        let _coordinator = site.idle_coordinator();
        assert_eq!(site.until_job_is(PAUSED, "paused")["step"], 1260);
        assert_eq!(site.status().unwrap()["latest"], PAUSED);
        let job = site.until_job_is(FINISHED, "done");
        assert!(job["fingerprint"] == FINGERPRINT && job["train_seconds"].as_f64() > Some(0.0));
        assert!(job["data"]["name"] == "old.csv" && job["data"]["samples"].is_null(), "{job}");
        let epoch = site.get(&format!("jobs/{FINISHED}/epochs")).unwrap()[0].take();
        assert!(epoch["epoch"] == 1 && epoch["workers"].is_null(), "{epoch}");
        site.succeed(&format!("fetch {FINISHED} --out out"));
        assert_eq!(results.map(|name| site.bytes(&format!("out/{name}"))), stored);
        let table = |id| site.succeed(&format!("fetch {id} --only sweep.csv --out -"));
        assert_eq!(table(SWEEPS[0]), site.read("sweep.csv"));
        assert!(table(SWEEPS[1]).contains("\n1,3cf46bf91b09,0.00003,done"));
    }
    assert!(
        !site.list(&folder).iter().any(|name| name.contains("v1") || name.contains("previous"))
    );

    let _cluster = (site.idle_coordinator(), site.worker("only"));
    site.succeed("resume latest");
    assert_eq!(site.until_job_is(PAUSED, "done")["fingerprint"], "ef85069fe4603c81");
    let rows = site.table(&format!("lockstep-state/jobs/{PAUSED}/epochs.csv"));
    assert_eq!([&rows[0]["workers"], &rows.last().unwrap()["workers"]], ["", "1"]);
    assert_eq!(site.succeed(&format!("remove {}", SWEEPS[0])).matches("kept for").count(), 2);
}

#[test]
fn a_model_without_a_checksum_is_still_checked() {
    let site = site();
    let path = |id: &str, name: &str| format!("lockstep-state/jobs/{id}/{name}");
    let whole = site.bytes(&path(FINISHED, "model.safetensors"));
    for id in [FINISHED, "13fb080bf5fa"] {
        site.write(&path(id, "model.safetensors"), "");
    }
    for id in ["13fb080bf5fa", "5e2a8eb678fc"] {
        std::fs::remove_dir_all(site.path(&path(id, "checkpoints"))).unwrap();
    }
    let _coordinator = site.idle_coordinator();
    site.succeed(&format!("fetch {FINISHED} --out out"));
    assert_eq!(site.bytes("out/model.safetensors"), whole);
    site.fail("fetch 13fb080bf5fa --out other", "is damaged, and cannot be rebuilt");
    site.succeed("fetch 5e2a8eb678fc --out other");
}

#[test]
fn a_model_and_the_folder_of_a_train_open() {
    let site = site();
    let answer = site.json("predict run/model.safetensors old.csv --index 0").remove(0);
    assert_eq!(answer["probabilities"][0], 0.5309529304504395);
    let events = site.json("train old.toml --data old.csv --out run");
    assert!(events.len() == 1 && events[0]["fingerprint"] == FINGERPRINT, "{events:?}");
    assert!(!site.path("run/previous-1").exists());
}
