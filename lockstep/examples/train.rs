//! Trains on the embedded MNIST, with a progress callback:
//!
//!     cargo run --release --example train

use lockstep::{Job, Recipe, datasets};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let recipe = Recipe::parse("hidden = [100]\nlearning_rate = 0.2\nepochs = 5", &[])?;
    let job = Job::new(recipe, datasets::load(datasets::MNIST.as_ref(), None, None)?, None)?;
    let model = lockstep::train(job, "runs/example".as_ref(), |epoch| {
        println!("epoch {}: test accuracy {}", epoch.epoch, epoch.scores.test_accuracy);
    })
    .await?;
    println!("runs/example/model.safetensors has the fingerprint {}", model.fingerprint());
    Ok(())
}
