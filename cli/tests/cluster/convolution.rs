//! Convolutional networks on real processes.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{Site, undisturbed_with};

const LAYERS: &str = "layers=['conv(5,(2,3),padding=1)','max_pool(2)','batch_norm','relu',\
    'conv(17,2)','tanh','dropout(0.1)','dense(9)','batch_norm']";

/// A job's flags and its fingerprint. Shards have up to 18 samples, and so two blocks. In an epoch's
/// last step some have one sample, and some none.
fn job(settings: &str) -> (String, String) {
    let settings = format!("{LAYERS} batch_size=135 mirror=true edges=reflect {settings}");
    let settings: Vec<_> = settings.split(' ').map(String::from).collect();
    (format!("--set {}", settings.join(" --set ")), undisturbed_with(&settings))
}

#[test]
fn any_cluster_gives_the_same_bits() {
    let site = Site::new();
    for settings in ["epochs=2", "epochs=1 sync_every=8"] {
        let (flags, expected) = job(settings);
        for cluster in [
            "--workers 1 --threads 3",
            "--spread all --workers 2 --threads 2",
            "--spread all --workers 3 --transport grpc",
            "--spread all --workers 7 --threads 1",
        ] {
            let words = format!("train recipe.toml --data data {flags} --fresh {cluster}");
            assert_eq!(site.json(&words).pop().unwrap()["fingerprint"], expected, "{cluster}");
        }
    }
}

#[test]
fn a_job_survives_a_kill_a_freeze_and_the_coordinators_crash() {
    let (site, (flags, expected)) = (Site::new(), job("epochs=100"));
    let start = |spread| site.coordinator(&format!("{flags} --spread {spread}"));
    let coordinator = start("all --min-workers 3");
    let [killed, frozen, _spared] = ["killed", "frozen", "spared"].map(|name| site.worker(name));
    site.until_worker("frozen", "working");
    site.goes_on();
    drop(killed);
    frozen.signal(Signal::SIGSTOP);
    site.until_worker("frozen", "lost");
    frozen.signal(Signal::SIGCONT);
    assert_eq!(site.until_worker("frozen", "working")["jobs"][0]["state"], "running");
    drop(coordinator);
    let _coordinator = start("1");
    assert_eq!(site.until_job("done")["fingerprint"], expected);
}

#[test]
fn a_swept_model_is_scored_and_trained_further() {
    let site = Site::new();
    let sweep = "--sweep layers=['conv(2,3)','batch_norm'],['conv(4,2,stride=2)','batch_norm']";
    site.succeed(&format!("train recipe.toml --data data {sweep} --out sweep"));
    assert_eq!(site.table("sweep/sweep.csv").len(), 2);

    let train =
        format!("train recipe.toml --data data {}", job("epochs=1 learning_rate=0.02 shift=0").0);
    let done = site.json(&format!("{train} --out first")).pop().unwrap();
    let scored = &site.json("eval first/model.safetensors --data data")[0];
    assert_eq!(scored["accuracy"], done["test_accuracy"]);
    assert!(done["test_accuracy"].as_f64() > Some(0.8), "{done}");
    let further = site.json(&format!("{train} --from first/model.safetensors"));
    assert!(further[0]["loss"].as_f64() < site.table("first/epochs.csv")[0]["loss"].parse().ok());
    site.fail("train recipe.toml --data data --from first/model.safetensors", "has layers = [");
}

#[test]
fn layers_shows_shapes_and_work_and_names_a_layer_that_cannot_work() {
    let site = Site::new();
    let table = site.succeed("layers cnn");
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect())
        .collect();
    assert_eq!(json!(rows[2]), json!(["conv(16, 5)", "16 x 24 x 24", "416", "239,616"]));
    assert_eq!(json!(rows.last()), json!(["total", "109,578", "807,434"]));
    for command in ["layers", "train"] {
        site.fail(
            &format!("{command} cnn --data data"),
            "layer 2, max_pool(2), cannot take 16 x 1 x 3",
        );
    }
}
