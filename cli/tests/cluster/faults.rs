//! Each fault in turn, on a coordinator with workers of its own.

use nix::sys::signal::Signal;

use crate::support::{ENDLESS, Site, state_of, step, undisturbed, wait_for};

#[test]
fn workers_join_die_freeze_and_leave() {
    let site = Site::new();
    let first = site.worker("first");
    first.says("trying again");
    let _coordinator = site.coordinator(&format!("{ENDLESS} --spread all"));
    assert_eq!(
        site.until_worker("first", "working")["workers"][0]["shards"].as_array().unwrap().len(),
        8
    );

    let (mut second, third) = (site.worker("second"), site.worker("third"));
    site.until_worker("second", "working");
    site.until_worker("third", "working");
    site.goes_on();
    let table = site.succeed("status");
    assert!(
        table.contains("running") && table.contains("shared-memory") && table.contains("compute"),
        "{table}"
    );

    drop(first);
    site.until_worker("first", "lost");
    site.goes_on();

    third.signal(Signal::SIGSTOP);
    site.until_worker("third", "lost");
    site.goes_on();
    third.signal(Signal::SIGCONT);
    site.until_worker("third", "working");

    second.terminate();
    site.until("second to be gone", |status| state_of(status, "second").is_empty());
    site.goes_on();

    drop(third);
    assert!(site.until_job("waiting")["reason"].as_str().unwrap().contains("no worker"));
    let _fourth = site.worker("fourth");
    site.goes_on();
    assert_eq!(site.list("shm"), [""; 0]);
}

#[test]
fn a_job_starts_with_its_minimum_of_workers_and_then_they_idle() {
    let site = Site::new();
    let coordinator = site.coordinator("--min-workers 2 --spread all");
    let _first = site.worker("first");
    let status = site.until_worker("first", "idle");
    assert!(
        step(&status) == 0 && status["jobs"][0]["reason"].as_str().unwrap().contains("1 of the 2")
    );
    let _second = site.worker("second");
    assert_eq!(site.until_job("done")["fingerprint"], undisturbed(2));
    coordinator.says("to train again");
    let status = site.until_worker("second", "idle");
    let samples = |index: usize| status["workers"][index]["samples"].as_u64().unwrap();
    assert!(samples(0) > 0 && samples(1) > 0 && samples(0) + samples(1) == 10_000);
}

#[test]
fn a_finished_job_is_not_trained_again_and_a_changed_recipe_is_a_new_one() {
    let site = Site::new();
    let (coordinator, worker) = (site.coordinator(""), site.worker("only"));
    let first = site.until_job("done");
    drop(coordinator);
    let mut coordinator = site.coordinator("--set epochs=3");
    let second = site.until_job("done");
    assert!(second["id"] != first["id"] && second["fingerprint"] == undisturbed(3));
    coordinator.terminate();

    drop(worker);
    let _coordinator = site.coordinator("");
    assert_eq!(site.until_job("done"), first);
    for job in [first, second] {
        let id = job["id"].as_str().unwrap();
        assert!(site.path(&format!("lockstep-state/jobs/{id}/model.safetensors")).exists());
    }
}

#[test]
fn a_restart_that_names_no_job_carries_on_with_the_last_one() {
    let site = Site::new();
    let coordinator = site.coordinator(ENDLESS);
    let id = site.until_job("waiting")["id"].take();
    site.fail(
        "coordinator --listen 127.0.0.1:0 --http 127.0.0.1:0",
        "another coordinator is using",
    );
    drop(coordinator);
    let _coordinator = site.start(&mut site.command("coordinator"));
    assert_eq!(site.until_job("waiting")["id"], id);
}

#[test]
fn checkpoints_outlast_a_stop_damage_and_a_disk_that_fails() {
    let site = Site::new();
    let (mut coordinator, worker) = (site.coordinator(ENDLESS), site.worker("only"));
    let id = site.until_job("running")["id"].take();
    let folder = format!("lockstep-state/jobs/{}/checkpoints", id.as_str().unwrap());
    let saved_steps = || -> Vec<u64> {
        site.list(&folder)
            .iter()
            .filter_map(|name| name.strip_prefix("step-")?.parse().ok())
            .collect()
    };
    // The first is known to be saved only once the second has begun.
    wait_for("two checkpoints", || saved_steps().get(1).copied());

    // Root may write anywhere, so a file takes the folder's place instead.
    coordinator.signal(Signal::SIGSTOP);
    std::fs::rename(site.path(&folder), site.path("away")).unwrap();
    site.write(&folder, "");
    coordinator.signal(Signal::SIGCONT);
    coordinator.says("is kept, and saving will be tried again");
    assert!(site.until_job("running")["reason"].as_str().unwrap().contains("checkpoints"));
    site.goes_on();
    coordinator.signal(Signal::SIGSTOP);
    std::fs::remove_file(site.path(&folder)).unwrap();
    std::fs::rename(site.path("away"), site.path(&folder)).unwrap();
    coordinator.signal(Signal::SIGCONT);
    coordinator.says("can be written again");

    let before_stop = step(&site.status().unwrap());
    coordinator.terminate();
    drop(worker);
    let [older, newest] = saved_steps()[..] else { panic!("{:?}", saved_steps()) };
    assert!(newest >= before_stop);
    let coordinator = site.coordinator(ENDLESS);
    assert_eq!(site.until_job("waiting")["step"], newest);
    drop(coordinator);

    let newest = site.path(&format!("{folder}/step-{newest:010}"));
    let mut bytes = std::fs::read(&newest).unwrap();
    let middle = bytes.len() - 100;
    bytes[middle] ^= 1;
    std::fs::write(&newest, bytes).unwrap();
    std::fs::write(site.path(&format!("{folder}/.unfinished-abc")), "cut short by a kill").unwrap();
    let coordinator = site.coordinator(ENDLESS);
    assert!(coordinator.log().contains("is damaged; falling back"));
    assert_eq!(site.until_job("waiting")["step"], older);
    assert_eq!(site.list(&folder), ["damaged".to_owned(), format!("step-{older:010}")]);

    drop(coordinator);
    let _cluster = (site.coordinator(&format!("{ENDLESS} --min-workers 9")), site.worker("only"));
    site.goes_on();
}

#[test]
fn a_coordinator_keeps_answering_after_its_job_has_failed() {
    let site = Site::new();
    let _cluster =
        (site.coordinator("--set optimizer=sgd --set learning_rate=1e30"), site.worker("only"));
    assert!(site.until_job("failed")["reason"].as_str().unwrap().contains("diverged at step 2"));
    site.until_worker("only", "idle");
}
