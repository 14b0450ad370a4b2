//! Stored files that are damaged, unreadable or deleted.

use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;

use crate::support::{ENDLESS, Site, undisturbed};

fn replace(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let place = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    [&bytes[..place], new.as_bytes(), &bytes[place + old.len()..]].concat()
}

#[test]
fn damaged_results_are_rebuilt_and_never_delivered() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    let folder = format!("lockstep-state/jobs/{}", site.submit("--wait --out whole"));
    let (path, whole) =
        (format!("{folder}/model.safetensors"), site.bytes("whole/model.safetensors"));
    let mut flipped = whole.clone();
    flipped[whole.len() - 4] ^= 1;
    // The last keeps the fingerprint, and changes every answer.
    for damaged in [flipped, Vec::new(), replace(&whole, "relu", "tanh")] {
        for name in ["epochs.csv", "curves.svg", "full-recipe.toml"] {
            site.write(&format!("{folder}/{name}"), "damaged");
        }
        site.write(&path, damaged);
        // It would refuse to replace any file that differed.
        site.succeed("fetch latest --out whole");
        assert_eq!(site.bytes(&path), whole);
    }

    site.write(&path, "");
    std::fs::remove_dir_all(site.path(&format!("{folder}/checkpoints"))).unwrap();
    site.fail("fetch latest --out other", "submit the job with --fresh");
    site.fail("predict latest data", "is damaged");
    assert!(!site.path("other").exists());
    site.submit("--fresh --wait --out other");
    assert_eq!(site.bytes("other/model.safetensors"), whole);
}

#[test]
fn a_damaged_ticket_or_outcome_is_not_believed() {
    let site = Site::new();
    let cluster = (site.idle_coordinator(), site.worker("only"));
    let done = site.submit("--wait");
    drop(cluster.1);
    let waiting = site.submit("--set epochs=3");
    drop(cluster.0);
    for (id, name, old, new) in [
        (&done, "outcome.v2.json", &*undisturbed(2), "0123456789abcdef"),
        (&waiting, "ticket.v2.json", "seed = 0", "seed = 1"),
    ] {
        let path = format!("lockstep-state/jobs/{id}/{name}");
        site.write(&path, replace(&site.bytes(&path), old, new));
    }
    let (coordinator, _worker) = (site.idle_coordinator(), site.worker("only"));
    assert_eq!(site.until_job_is(&done, "done")["fingerprint"], undisturbed(2));
    coordinator.says(&format!("it is damaged; submit job {waiting} again"));
    site.submit("--set epochs=3");
    assert_eq!(site.until_job_is(&waiting, "done")["fingerprint"], undisturbed(3));
}

#[test]
fn a_checkpoint_that_cannot_be_read_is_left_alone() {
    let site = Site::new();
    let job = "train recipe.toml --data data --out out";
    site.succeed(job);
    let checkpoints = site.list("out/checkpoints");
    let newest = site.path(&format!("out/checkpoints/{}", checkpoints.last().unwrap()));
    // A folder can be opened, but not read.
    std::fs::rename(&newest, site.path("away")).unwrap();
    symlink(site.path("data"), &newest).unwrap();
    site.fail(job, "cannot read");
    assert_eq!(site.list("out/checkpoints"), checkpoints);
    std::fs::rename(site.path("away"), &newest).unwrap();
    assert_eq!(site.json(job).len(), 1, "it is not trained again");
}

#[test]
fn an_empty_job_id_is_written_again() {
    let site = Site::new();
    let job = "train recipe.toml --data data --out out";
    site.succeed(job);
    site.write("out/job-id", "");
    assert_eq!(site.json(job).len(), 1);

    let cluster = (site.idle_coordinator(), site.worker("only"));
    let id = site.submit("--set epochs=300");
    site.goes_on();
    site.succeed("pause latest");
    site.write(&format!("lockstep-state/jobs/{id}/job-id"), "");
    site.succeed("resume latest");
    assert_eq!(site.until_job_is(&id, "done")["fingerprint"], undisturbed(300));
    drop(cluster);
}

#[test]
fn a_folder_that_is_deleted_under_a_job_is_made_again_unless_another_has_taken_it() {
    let site = Site::new();
    let job = "train recipe.toml --data data --out out";
    for is_taken in [true, false] {
        let mut run = site.start(&mut site.command(&format!("{job} --set epochs=200 --fresh")));
        run.says("test accuracy");
        run.signal(Signal::SIGSTOP);
        std::fs::remove_dir_all(site.path("out")).unwrap();
        is_taken.then(|| site.succeed(job));
        run.signal(Signal::SIGCONT);
        match is_taken {
            true => run.fails("the results of a different run"),
            false => assert!(run.exit().success(), "{}", run.log()),
        }
        let score = site.succeed("eval out/model.safetensors --data data");
        assert!(score.contains(&undisturbed(if is_taken { 2 } else { 200 })));
    }
}

#[test]
fn a_coordinator_restores_a_jobs_folder_and_ends_without_its_own() {
    let site = Site::new();
    let (mut coordinator, _worker) = (site.coordinator(ENDLESS), site.worker("only"));
    let id = site.until_job("running")["id"].take();
    std::fs::rename(site.path("lockstep-state/jobs"), site.path("jobs")).unwrap();
    coordinator.says("is made again");
    assert!(
        site.path(&format!("lockstep-state/jobs/{}/ticket.v2.json", id.as_str().unwrap())).exists()
    );
    std::fs::rename(site.path("lockstep-state"), site.path("away")).unwrap();
    coordinator.fails("the state folder lockstep-state was deleted or moved");
}
