//! Workers with `--device cuda`. The ignored tests need a GPU, or `cuda/emulator/run`.

use std::process::Command;

use serde_json::Value;

use crate::support::{Process, Site, step, undisturbed};

/// Its activations take 170 GB, while a processor takes its shards a few at a time.
fn too_large() -> String {
    let hidden = ["65536"; 32].join(",1,");
    format!("--set hidden=[{hidden}] --set batch_size=10000 --set shards=1024")
}

/// As `Site::command`, but able to find the driver.
fn command(site: &Site, words: &str) -> Command {
    let mut command = site.command(&format!("{words} --device cuda"));
    let wanted = |name: &str| name == "LD_LIBRARY_PATH" || name.starts_with("CUDA_");
    command.envs(std::env::vars().filter(|(name, _)| wanted(name)));
    command
}

fn gpu_worker(site: &Site) -> Process {
    site.start(&mut command(site, "worker --name gpu"))
}

#[test]
fn asking_for_a_gpu_where_there_is_none_is_a_clear_error() {
    let site = Site::new();
    for words in ["worker", "train recipe.toml --data data"] {
        let mut command = site.command(&format!("{words} --device cuda"));
        site.start(command.env("CUDA_VISIBLE_DEVICES", "")).fails("NVIDIA driver");
    }
    assert!(!site.path("runs").exists());
}

#[test]
#[ignore = "needs a GPU"]
fn train_on_a_gpu_gives_the_processors_model_losses_and_scores() {
    let site = Site::new();
    let train = "train recipe.toml --data data --set validation=100 --eval-every 50 --out";
    site.succeed(&format!("{train} processor"));
    let mut on_gpu = site.start(&mut command(&site, &format!("{train} gpu")));
    assert!(on_gpu.exit().success(), "{}", on_gpu.log());
    let results = |folder: &str| {
        let epochs = site.table(&format!("{folder}/epochs.csv")).into_iter();
        let columns = ["loss", "validation_accuracy", "test_accuracy"];
        let epochs: Vec<_> = epochs.map(|row| columns.map(|column| row[column].clone())).collect();
        (epochs, site.bytes(&format!("{folder}/model.safetensors")))
    };
    assert!(results("gpu") == results("processor"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_shares_steps_or_takes_a_lease_and_is_killed() {
    for spread in ["all", "auto"] {
        let site = Site::new();
        let _coordinator = site.coordinator(&format!("--set epochs=1000 --spread {spread}"));
        let gpu = gpu_worker(&site);
        assert!(site.until_worker("gpu", "working")["workers"][0]["gpu"].is_string());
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
fn a_job_too_large_for_the_gpu_is_declined_and_the_next_is_trained() {
    let site = Site::new();
    let (_coordinator, _gpu) = (site.idle_coordinator(), gpu_worker(&site));
    let (large, small) = (site.submit(&too_large()), site.submit(""));
    assert_eq!(site.until_job_is(&small, "done")["fingerprint"], undisturbed(2));
    let reason = |item: &Value| item["reason"].to_string();
    site.until("the reason", |status| reason(&status["workers"][0]).contains("has declined job"));
    assert!(reason(&site.until_job_is(&large, "waiting")).contains("the GPU's free memory"));

    let train = format!("train recipe.toml --data data {}", too_large());
    site.start(&mut command(&site, &train)).fails("the GPU's free memory");
}
