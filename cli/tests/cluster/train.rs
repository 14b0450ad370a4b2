//! `train`, `eval` and `recipes`.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{ENDLESS, RECIPE, Site, data, signal, undisturbed, wait_for};

fn train(site: &Site, flags: &str) -> Vec<Value> {
    site.json(&format!("train {flags}"))
}

fn fingerprint(site: &Site, flags: &str) -> Value {
    train(site, flags).pop().unwrap()["fingerprint"].take()
}

#[track_caller]
fn assert_same_bits(job: &str, clusters: &[&str]) {
    let site = Site::new();
    let alone = fingerprint(&site, &format!("{job} --workers 1 --threads 1"));
    assert_eq!(alone.as_str().unwrap().len(), 16);
    for cluster in clusters {
        assert_eq!(fingerprint(&site, &format!("{job} --fresh {cluster}")), alone, "{cluster}");
    }
}

#[test]
fn the_default_run_reaches_99_percent_and_eval_agrees() {
    let site = Site::new();
    let events = train(&site, "");
    let (done, epochs) = events.split_last().unwrap();
    for (epoch, number) in epochs.iter().zip(1..) {
        assert!(
            epoch["event"] == "epoch" && epoch["epoch"] == number && epoch["samples"] == 60_000
        );
        assert!(epoch["loss"].as_f64() > Some(0.0) && epoch["train_seconds"].as_f64() > Some(0.0));
    }
    assert!(done["event"] == "done" && done["test_accuracy"].as_f64() >= Some(0.99), "{done}");

    let model = done["model"].as_str().unwrap();
    let eval: Value = serde_json::from_str(&site.succeed(&format!("eval {model} --json"))).unwrap();
    assert_eq!(
        (&eval["accuracy"], &eval["fingerprint"]),
        (&done["test_accuracy"], &done["fingerprint"])
    );
    let diagonal = (0..10).map(|class| eval["confusion"][class][class].as_u64().unwrap());
    assert!(eval["total"] == 10_000 && eval["correct"] == diagonal.sum::<u64>());

    let resumed = train(&site, &format!("--from {model} --set steps=1 --set learning_rate=1e-9"));
    assert_eq!(resumed[0]["test_accuracy"], done["test_accuracy"]);
    site.fail(
        &format!("train --from {model} --set hidden=[5]"),
        "the starting model has hidden = [512, 256]",
    );
    site.fail(&format!("eval {model} --data data"), "the data has images of 5 x 7");
}

#[test]
fn any_cluster_gives_the_same_bits_on_mnist() {
    assert_same_bits(
        "accurate --set hidden=[130,40] --set steps=8",
        &[
            "--spread all --workers 1",
            "--spread all --workers 2 --threads 2",
            "--spread all --workers 3 --transport grpc",
            "--spread all --workers 7",
            "--workers 1 --threads 2 --transport grpc",
            "--spread all --workers 2 --kernels portable",
        ],
    );
}

#[test]
fn so_does_a_batch_that_does_not_divide_the_data_with_more_workers_than_shards() {
    let job = "--set hidden=[20] --set epochs=2 --set batch_size=7001 --set shards=4";
    assert_same_bits(job, &["--spread all --workers 3", "--spread all --workers 7"]);
}

#[test]
fn so_does_a_model_of_50_mb() {
    let job = "--set hidden=[4096,2400] --set steps=2 --set batch_size=64 --set shards=4";
    assert_same_bits(
        job,
        &["--spread all --workers 3", "--spread all --workers 2 --transport grpc"],
    );
}

#[test]
fn bad_input_gets_its_cause_named() {
    let site = Site::new();
    std::fs::write(site.path("typo.toml"), "learning_rte = 1").unwrap();
    std::fs::write(site.path("utf16.toml"), b"\xff\xfes\0").unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listen_on_taken = format!("coordinator --listen {}", taken.local_addr().unwrap());
    for (words, cause) in [
        ("train typo.toml", "the nearest real one is `learning_rate`"),
        ("train utf16.toml", "not saved as UTF-8"),
        ("train quik", "there are quick, accurate"),
        ("train data", "Is a directory"),
        ("train --set epochs", "expected KEY=VALUE"),
        ("train --set hidden=[60000,60000]", "past the limit"),
        ("train --wrokers 2", "--workers"),
        ("train --workers 0", "--workers"),
        ("train --spread some", "auto, all"),
        ("train --spread 0", "from 1 to 1024"),
        ("train --data nowhere", "nowhere"),
        ("train --data shm", "has no train images"),
        ("train --test-data data", "the test images are 5 x 7"),
        ("train --from recipe.toml", "not a whole safetensors file"),
        ("train --out recipe.toml", "cannot create the folder recipe.toml"),
        ("eval missing.safetensors", "missing.safetensors"),
        ("recipes slow", "there are quick, accurate"),
        ("token", "has no credentials"),
        ("status", "cannot reach a coordinator"),
        ("worker --coordinator localhost", "HOST:PORT"),
        ("worker --join-timeout 0", "no coordinator of this user runs"),
        (&listen_on_taken, "cannot listen for gRPC"),
    ] {
        site.fail(words, cause);
    }
    assert_eq!(site.list("runs"), [""; 0]);
}

#[test]
fn a_diverging_run_fails_at_its_step_and_leaves_no_model() {
    let site = Site::new();
    let job =
        "train recipe.toml --data data --out out --set optimizer=sgd --set learning_rate=1e30";
    for cluster in ["--workers 1", "--workers 2 --spread all"] {
        site.fail(&format!("{job} {cluster}"), "diverged at step 2");
        assert!(!site.path("out/model.safetensors").exists());
    }
}

#[test]
fn results_are_never_overwritten() {
    let site = Site::new();
    let job = "recipe.toml --data data --out out";
    let first = train(&site, job);
    assert_eq!((first.len(), &first[2]["fingerprint"]), (3, &undisturbed(2).into()));
    let model = std::fs::read(site.path("out/model.safetensors")).unwrap();

    std::fs::remove_file(site.path("out/model.safetensors")).unwrap();
    assert_eq!(train(&site, job).len(), 1, "a finished job is not trained again");
    site.fail(&format!("train {job} --set seed=1"), "a different run");
    assert_ne!(fingerprint(&site, &format!("{job} --set seed=1 --fresh")), first[2]["fingerprint"]);
    assert_eq!(std::fs::read(site.path("out/previous-1/model.safetensors")).unwrap(), model);
    let again = fingerprint(&site, "out/previous-1/full-recipe.toml");
    assert_eq!(again, first[2]["fingerprint"]);

    std::fs::write(site.path("out/model.safetensors"), "the user's own").unwrap();
    train(&site, &format!("{job} --set seed=1"));
    assert_eq!(
        std::fs::read(site.path("out/previous-2/model.safetensors")).unwrap(),
        b"the user's own"
    );
}

#[tokio::test]
async fn the_library_trains_the_same_job_as_the_command() {
    let (site, mut epochs) = (Site::new(), Vec::new());
    let job = |settings: &[String]| {
        lockstep::Job::new(lockstep::Recipe::parse(RECIPE, settings).unwrap(), data(), None)
            .unwrap()
    };
    let model =
        lockstep::train(job(&[]), &site.path("out"), |epoch| epochs.push(epoch.epoch)).await;
    assert_eq!((model.unwrap().fingerprint(), epochs), (undisturbed(2), vec![1, 2]));
    assert_eq!(train(&site, "recipe.toml --data data --out out").len(), 1);

    let diverging = job(&["optimizer=sgd", "learning_rate=1e30"].map(String::from));
    let error = lockstep::train(diverging, &site.path("other"), |_| {}).await.unwrap_err();
    assert!(error.to_string().contains("diverged at step 2"), "{error}");
}

#[tokio::test]
async fn a_training_that_is_dropped_saves_and_frees_its_folder() {
    let site = Site::new();
    let (folder, mut first) = (site.path("out"), None);
    let job = || {
        let recipe = lockstep::Recipe::parse(RECIPE, &[]).unwrap();
        let mut job = lockstep::Job::new(recipe, data(), None).unwrap();
        job.plan.recipe.epochs = Some(300);
        job
    };
    let has_begun = tokio::sync::Notify::new();
    tokio::select! {
        biased;
        () = has_begun.notified() => {}
        _ = lockstep::train(job(), &folder, |_| has_begun.notify_one()) => panic!("it has ended"),
    }
    let model = lockstep::train(job(), &folder, |epoch| _ = first.get_or_insert(epoch.epoch)).await;
    assert!(model.unwrap().fingerprint() == undisturbed(300) && first > Some(1));
    assert_eq!(train(&site, "recipe.toml --data data --set epochs=300 --out out").len(), 1);
}

#[test]
fn a_printed_recipe_is_the_same_job() {
    let site = Site::new();
    assert!(site.succeed("recipes").contains("accurate"));
    std::fs::write(site.path("mine.toml"), site.succeed("recipes quick")).unwrap();
    let flags = "--data data --set steps=2 --out out";
    assert_eq!(train(&site, &format!("quick {flags}")).len(), 2);
    assert_eq!(train(&site, &format!("mine.toml {flags}")).len(), 1);
}

/// The live processes whose command line names the site's shared memory.
fn workers(site: &Site) -> Vec<u32> {
    let listing = Command::new("ps").args(["-A", "-ww", "-o", "pid=,args="]).output().unwrap();
    let (listing, folder) = (String::from_utf8_lossy(&listing.stdout), site.path("shm"));
    let lines = listing.lines().filter(|line| line.contains(folder.to_str().unwrap()));
    lines.map(|line| line.split_whitespace().next().unwrap().parse().unwrap()).collect()
}

#[test]
fn ctrl_c_saves_and_the_same_command_resumes() {
    let site = Site::new();
    let job = "train recipe.toml --data data --set epochs=150 --workers 2 --fresh";
    for spread in ["auto", "all"] {
        let mut run = site.start(&mut site.command(&format!("{job} --spread {spread}")));
        run.says("test accuracy");
        assert_eq!(workers(&site).len(), 2);
        run.signal(Signal::SIGINT);
        assert_eq!(run.exit().code(), Some(130));
        assert!(run.log().contains("resumes after step") && !run.log().contains("after step 0"));
        assert_eq!((workers(&site), site.list("shm")), (vec![], vec![]));
    }
    let rest = site.succeed(job);
    assert!(rest.contains(&undisturbed(150)) && !rest.contains("epoch   1/"), "{rest}");
}

#[test]
fn train_and_its_workers_end_together() {
    let site = Site::new();
    let job = format!("train recipe.toml --data data {ENDLESS} --workers 2");
    let run = site.start(&mut site.command(&job));
    run.says("test accuracy");
    drop(run);
    wait_for("the workers to end", || workers(&site).is_empty().then_some(()));

    let mut run = site.start(&mut site.command(&job));
    run.says("test accuracy");
    workers(&site).into_iter().for_each(|worker| signal(worker, Signal::SIGKILL));
    run.fails("the last worker has ended");

    let mut run = site.start(&mut site.command(&job));
    run.says("test accuracy");
    signal(workers(&site)[0], Signal::SIGSTOP);
    run.signal(Signal::SIGINT);
    assert_eq!(run.exit().code(), Some(130));
    wait_for("the frozen worker to end", || workers(&site).is_empty().then_some(()));
}

#[test]
fn every_built_in_recipe_gives_the_same_bits_on_any_cluster() {
    for name in ["softmax", "relu-dropout", "sigmoid-online", "sigmoid-deep", "fashion"] {
        assert_same_bits(
            &format!("{name} --data data --set steps=30"),
            &["--spread all --workers 3"],
        );
    }
}

#[test]
fn a_learning_curve_changes_no_bit_and_is_the_same_on_any_cluster() {
    let site = Site::new();
    let curves = ["--workers 1", "--workers 2 --spread all --fresh"].map(|cluster| {
        let mut events = train(&site, &format!("recipe.toml --data data --eval-every 7 {cluster}"));
        assert_eq!(events.last().unwrap()["fingerprint"], undisturbed(2));
        events.retain(|event| event["event"] == "eval");
        events
    });
    assert_eq!(curves[0], curves[1]);
    assert!(curves[0].iter().map(|point| point["step"].as_u64().unwrap()).eq((7..=158).step_by(7)));
    assert!(curves[0][21]["train_accuracy"].as_f64() > curves[0][0]["train_accuracy"].as_f64());
}
