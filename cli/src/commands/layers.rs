//! `lockstep layers`: prints what a recipe's network is on its data.

use anyhow::Result;
use clap::Args;
use indicatif::HumanCount;
use lockstep_common::{Form, Job, Recipe};

use crate::flags::JobDefinition;
use crate::output::terminal;

/// Show each layer's output, parameters and work, for a recipe on its data
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lockstep layers cnn\n  lockstep layers mine.toml --data photos/"
)]
pub struct Layers {
    #[command(flatten)]
    job: JobDefinition,
}

impl Layers {
    pub async fn run(self) -> Result<()> {
        let (request, _) = self.job.load("quick", &[], None).await?;
        let recipe = Recipe::parse(&request.submission.variants[0].recipe, &[])?;
        let (data, start) = ((*request.inputs.data).clone(), request.inputs.start);
        let network = Job::with_id(String::new(), recipe, data, start)?.plan.network;

        let row = |name: String, output: String, parameters: usize, multiply_adds: u64| {
            let count =
                |count| if count == 0 { String::new() } else { HumanCount(count).to_string() };
            [name, output, count(parameters as u64), count(multiply_adds)]
        };
        let mut rows = vec![["layer", "output", "parameters", "multiply-adds"].map(String::from)];
        rows.push(row("image".to_owned(), Form::Map(network.image()).to_string(), 0, 0));
        for stage in network.stages() {
            let (name, output) = (stage.spec.to_string(), stage.output.to_string());
            rows.push(row(name, output, stage.parameters, stage.multiply_adds));
        }
        rows.push(row(
            "total".to_owned(),
            String::new(),
            network.parameters(),
            network.multiply_adds(),
        ));
        terminal::print(&terminal::table(rows))
    }
}
