//! The files that commands write, and what they say of a result.

use crate::support::{Site, undisturbed};

const MODEL: &str = "out/model.safetensors";

fn trained() -> Site {
    let site = Site::new();
    site.succeed("train recipe.toml --data data --out out");
    site
}

#[test]
fn a_command_runs_again_and_replaces_another_file_only_by_force() {
    let site = trained();
    site.succeed(&format!("export {MODEL} --out weights.npz"));
    for (words, name) in [
        (format!("predict {MODEL} data --submission"), "answers.csv"),
        (format!("eval {MODEL} --data data --mistakes"), "mistakes.png"),
        ("data show data --out".to_owned(), "sheet.png"),
        ("data convert data --to npz --out".to_owned(), "data.npz"),
        (format!("export {MODEL} --out"), "model.onnx"),
        (format!("export {MODEL} --out"), "model.npz"),
        ("import weights.npz --shape 5x7 --out".to_owned(), "imported"),
    ] {
        let words = format!("{words} {name}");
        site.succeed(&words);
        site.succeed(&words);
        let written = site.bytes(name);
        for own in [b"the user's own".to_vec(), [&written[..], b"and more"].concat()] {
            site.write(name, &own);
            site.fail(&words, "pass --force");
            assert_eq!(site.bytes(name), own, "{words}");
        }
        site.succeed(&format!("{words} --force"));
        assert_eq!(site.bytes(name), written, "{words}");
    }
    site.write("notes", "the user's own");
    site.fail("coordinator --no-job --publish-token notes", "holds no token");
}

#[test]
fn no_command_replaces_one_of_its_inputs() {
    let site = trained();
    site.succeed("data convert data --to csv --out tables");
    site.succeed("data convert data --to npz --out data.npz");
    site.succeed("data show data --index 0 --out pictures/a/0.png");
    std::os::unix::fs::symlink("tables", site.path("link")).unwrap();
    site.write("own/full-recipe.toml", "epochs = 1");
    for (words, input) in [
        (format!("predict {MODEL} tables/test.csv --submission link/test.csv"), "tables/test.csv"),
        (format!("predict {MODEL} tables --submission tables/test.csv"), "tables/test.csv"),
        (format!("predict {MODEL} data --submission {MODEL}"), MODEL),
        (format!("eval {MODEL} --data pictures --mistakes pictures/a/0.png"), "pictures/a/0.png"),
        ("data show pictures --out pictures/a/0.png".to_owned(), "pictures/a/0.png"),
        ("data convert data.npz --to npz --flatten --out data.npz".to_owned(), "data.npz"),
        (format!("import {MODEL} --out {MODEL}"), MODEL),
        ("train own/full-recipe.toml --data data --out own".to_owned(), "own/full-recipe.toml"),
        (format!("train recipe.toml --data data --from {MODEL} --out out --fresh"), MODEL),
    ] {
        let before = site.bytes(input);
        site.fail(&format!("{words} --force"), "one of this command's inputs");
        assert_eq!(site.bytes(input), before, "{words}");
    }
    site.succeed(&format!("predict {MODEL} tables --submission tables/answers.csv"));
}

#[test]
fn training_is_refused_before_it_starts() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    for (index, (words, name)) in [
        ("train", "full-recipe.toml"),
        ("train --sweep seed=1,2", "sweep.csv"),
        ("submit --wait", "full-recipe.toml"),
        ("submit --wait --sweep seed=1,2", "sweep.csv"),
    ]
    .into_iter()
    .enumerate()
    {
        let (words, jobs) = (
            format!("{words} recipe.toml --data data --out {index}"),
            site.list("lockstep-state/jobs"),
        );
        site.write(&format!("{index}/{name}"), "# by hand");
        site.fail(&words, "pass --force");
        assert_eq!(
            (site.list(index.to_string()), site.list("lockstep-state/jobs")),
            (vec![name.to_owned()], jobs)
        );
        assert_eq!(site.read(&format!("{index}/{name}")), "# by hand");
        for flag in ["--force", "", "--fresh"] {
            site.succeed(&format!("{words} {flag}"));
        }
    }
    site.fail(
        "submit recipe.toml --data data --set seed=7 --wait --out recipe.toml",
        "cannot write",
    );
    assert_eq!(site.list("lockstep-state/jobs").len(), 3);
}

#[test]
fn a_jobs_id_stands_for_its_model_everywhere() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    let id = site.submit("--wait --out out");
    assert!(
        site.succeed("eval latest --data data")
            .contains(&format!("on data, fingerprint {}", undisturbed(2)))
    );
    site.succeed(&format!("export {id} --out model.onnx"));
    site.succeed(&format!("export {MODEL} --out model.onnx"));
    let fingerprints = [("train", MODEL), ("train", "latest"), ("submit --wait", &id[..6])].map(|(how, from)| {
        site.json(&format!("{how} recipe.toml --data data --from {from}")).pop().unwrap()["fingerprint"].take()
    });
    assert!(fingerprints.iter().all(|other| other.is_string() && *other == fingerprints[0]));
}

#[test]
fn eval_does_not_guess_a_models_data() {
    let site = Site::new();
    let row = |row: usize| format!("{}{}\n", row % 10, ",200".repeat(784));
    site.write("clothes.csv", (0..40).map(row).collect::<String>());
    site.succeed("train softmax --set steps=1 --data clothes.csv --out out");
    site.fail(&format!("eval {MODEL}"), "name its test set with --data");
    site.write("out/full-recipe.toml", "data = 'fashion-mnist'");
    let nobody = format!("http://{}", site.http);
    site.start(site.command(&format!("eval {MODEL}")).env("LOCKSTEP_MIRROR", nobody))
        .fails("cannot download fashion-mnist");

    site.succeed("train softmax --set steps=1 --out digits");
    assert!(site.succeed("eval digits/model.safetensors").contains("of 10000) on mnist"));
}

#[test]
fn the_time_is_that_of_the_training_and_not_of_the_wait() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    for how in ["train", "submit --wait"] {
        // More epochs than a history keeps.
        let job = format!("{how} recipe.toml --data data --set validation=4990 --set epochs=1010");
        let [first, again] = [(); 2].map(|()| site.json(&job));
        let seconds = first.last().unwrap()["seconds"].as_f64().unwrap();
        assert_eq!(again.last().unwrap()["seconds"], seconds);
        let epochs: Vec<_> =
            first.iter().filter_map(|event| event["train_seconds"].as_f64()).collect();
        if how == "train" {
            assert!(epochs.len() == 1010 && (epochs.iter().sum::<f64>() - seconds).abs() < 1e-9);
        }
    }
}

#[test]
fn a_recipes_name_makes_a_plain_folder_name() {
    let site = Site::new();
    site.write("a\x1b[2J\nb\u{202e}é.toml", site.read("recipe.toml"));
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    for how in ["train", "submit --wait --sweep seed=1,2"] {
        site.succeed(&format!("{how} a\x1b[2J\nb\u{202e}é.toml --data data"));
    }
    let folders = site.list("runs");
    assert!(
        folders.len() == 2 && folders.iter().all(|name| name.starts_with("a_[2J_b_é-")),
        "{folders:?}"
    );
}

#[test]
fn a_users_own_folder_of_checkpoints_stays_in_place() {
    let site = trained();
    site.write("own/checkpoints/start.safetensors", site.bytes(MODEL));
    for _ in 0..2 {
        site.succeed(
            "train recipe.toml --data data --from own/checkpoints/start.safetensors --out own",
        );
    }
    assert!(!site.path("own/previous-1").exists());
}
