//! Workers with `--device cuda`. The ignored tests need a GPU, or `cuda/emulator/run`.

use std::process::Command;

use crate::support::{Process, Site, step, undisturbed};

/// As `Site::command`, but able to find the driver.
fn command(site: &Site, words: &str) -> Command {
    let mut command = site.command(&format!("{words} --device cuda"));
    let wanted = |name: &str| name == "LD_LIBRARY_PATH" || name.starts_with("CUDA_");
    command.envs(std::env::vars().filter(|(name, _)| wanted(name)));
    command
}

fn gpu_worker(site: &Site) -> Process {
    site.start(&mut command(site, "worker --threads 1 --name gpu"))
}

#[test]
fn asking_for_a_gpu_where_there_is_none_is_a_clear_error() {
    let site = Site::new();
    for words in ["worker", "train recipe.toml --data data"] {
        let mut command = site.command(&format!("{words} --device cuda"));
        site.start(command.env("CUDA_VISIBLE_DEVICES", "")).fails("NVIDIA driver");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn train_on_a_gpu_gives_the_processors_fingerprint() {
    let site = Site::new();
    let mut train = site.start(&mut command(&site, "train recipe.toml --data data"));
    assert!(train.exit().success() && train.log().contains(&undisturbed(2)), "{}", train.log());
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_shares_steps_or_takes_a_lease_and_is_killed() {
    for spread in ["all", "auto"] {
        let site = Site::new();
        let _coordinator = site.coordinator(&format!("--set epochs=1000 --spread {spread}"));
        let gpu = gpu_worker(&site);
        site.until_worker("gpu", "working");
        let mut processor = None;
        if spread == "all" {
            processor = Some(site.worker("processor"));
            site.until_worker("processor", "working");
        }
        site.goes_on();
        site.until("an epoch", |status| !status["jobs"][0]["loss"].is_null());
        drop(gpu);
        assert!(step(&site.until_worker("gpu", "lost")) < 79_000, "the job ended too soon");
        let _processor = processor.unwrap_or_else(|| site.worker("processor"));
        assert_eq!(site.until_job("done")["fingerprint"], undisturbed(1000), "{spread}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_job_too_large_for_the_gpu_is_declined_and_the_next_is_taken() {
    let site = Site::new();
    let hidden = ["65536"; 32].join(",1,");
    let huge = format!(
        "--set hidden=[{hidden}] --set batch_size=5000 --set shards=128 --set optimizer=sgd"
    );
    let (coordinator, _gpu) =
        (site.coordinator(&format!("{huge} --state huge")), gpu_worker(&site));
    let status = site.until("a refusal", |status| {
        status["workers"][0]["reason"].to_string().contains("GPU's free memory")
    });
    assert_eq!(
        (&status["workers"][0]["state"], &status["jobs"][0]["state"]),
        (&"idle".into(), &"waiting".into())
    );
    drop(coordinator);

    let _coordinator = site.coordinator("");
    assert_eq!(site.until_job("done")["fingerprint"], undisturbed(2));
    site.start(&mut command(&site, &format!("train recipe.toml --data data {huge}"))).fails("room");
}
