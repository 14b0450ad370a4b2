//! Loads a model and a data set, and predicts, with no runtime and no network:
//!
//!     cargo run --release -p lockstep-formats --example predict -- MODEL DATA

use anyhow::{Result, bail};
use lockstep_common::{Kernels, Model};
use lockstep_formats::{Source, Split};

fn main() -> Result<()> {
    let [_, model, data] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: predict MODEL DATA")
    };
    let model = Model::load(model.as_ref())?;
    let test = Source::new(data).read(Split::Test)?;
    for (index, prediction) in model.predict(Kernels::vector(), &test)?.iter().enumerate().take(5) {
        let (class, probability) =
            (&model.classes[prediction.class], prediction.probabilities[prediction.class]);
        println!("image {index} is a {class}, with probability {probability:.3}");
    }
    println!("accuracy: {}", model.evaluate(Kernels::vector(), &test)?.accuracy());
    Ok(())
}
