//! A job: one recipe on one data set, with its id, its shards and its first state.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::init::initial_parameters;
use super::plan::Plan;
use super::recipe::{LayerSpec, Recipe};
use super::state::{Diverged, State};
use super::trainer::Trainer;
use crate::data::dataset::{Data, Dataset, all_names};
use crate::kernels::Kernels;
use crate::limits;
use crate::model::file::Model;
use crate::model::network::Network;
use crate::model::prediction::evaluate;
use crate::random::{Purpose, Random};
use crate::tensor::Line;

pub struct Job {
    /// The hash of the resolved recipe, the decoded data and any starting weights.
    pub id: String,
    pub plan: Plan,
    pub test: Dataset,
    /// The samples held out from the training set, if the recipe asks for any.
    pub validation: Option<Dataset>,
    train: Dataset,
    /// Indices into `train`, without the validation samples. They are dealt to the shards in turn.
    deal: Vec<u32>,
    start: Option<Model>,
}

impl Job {
    pub fn new(recipe: Recipe, data: Data, start: Option<Model>) -> Result<Self> {
        let job = Self::with_id(String::new(), recipe, data, start)?;
        let id = job_id(&job.plan.recipe, [&job.train, &job.test], job.start.as_ref());
        Ok(Self { id, ..job })
    }

    /// For a job whose id is known. It saves the time that hashing the data takes.
    pub fn with_id(id: String, recipe: Recipe, data: Data, start: Option<Model>) -> Result<Self> {
        let (recipe, Data { train, test }) = (recipe.resolve()?, data);
        start.as_ref().map(Model::check).transpose()?;
        let (shape, other) = (train.shape(), test.shape());
        ensure!(other == shape, "the training images are {shape}, but the test images are {other}");
        shape.check(train.len().min(test.len()))?;
        ensure!(train.has_labels(), "the training data has no labels");
        ensure!(test.has_labels(), "the test data has no labels");
        let first = &train.names()[usize::from(train.labels()[0])];
        let varies = train.labels().iter().any(|&label| label != train.labels()[0]);
        ensure!(varies, "every training label is {first:?}; at least two classes are needed");
        if start.is_none() && !test.names().iter().any(|name| train.names().contains(name)) {
            let examples = format!("{:?} against {:?}", test.names()[0], train.names()[0]);
            bail!("the test data has none of the training data's classes: {examples}");
        }
        let start_names = start.as_ref().map(|start| start.classes.clone());
        let names = start_names.unwrap_or_else(|| all_names([&train, &test]));
        let (classes, limit) = (names.len(), limits::CLASSES);
        ensure!(classes <= limit, "{classes} classes are past the limit of {limit}");
        let (train, test) = (train.with_names(names.clone())?, test.with_names(names)?);

        let count = train.len();
        let mut deal: Vec<u32> = (0..count as u32).collect();
        if recipe.shuffle {
            Random::new(recipe.seed, Purpose::Deal, 0, 0).shuffle(&mut deal);
        }
        let held_out = match recipe.validation {
            share if share < 1.0 => libm::round(share * count as f64) as usize,
            samples => samples as usize,
        };
        ensure!(
            held_out < count,
            "`validation` holds out {held_out} of {count} samples, which leaves none to train on"
        );
        let indices = deal.split_off(count - held_out).into_iter().map(|index| index as usize);
        let validation = (held_out > 0).then(|| train.select(indices));

        let plan = Plan::new(recipe, shape, classes, deal.len())?;
        if let Some(start) = &start {
            start.check_shape(shape)?;
            let [found, expected] = [&start.network, &plan.network].map(Network::without_dropout);
            if found.specs() != expected.specs() {
                let (found, expected) = (as_keys(&found), as_keys(&expected));
                bail!("the starting model has {found}, but the recipe has {expected}");
            }
            if start.network.functions != plan.network.functions {
                let functions = serde_json::json!(start.network.functions);
                bail!("the starting model has {functions}; the recipe must have the same");
            }
        }
        Ok(Self { id, plan, test, validation, train, deal, start })
    }

    /// The data and the starting model that it was made from.
    pub fn inputs(&self) -> (Data, Option<Model>) {
        (Data { train: self.train.clone(), test: self.test.clone() }, self.start.clone())
    }

    /// A hash of how samples are dealt to shards. Jobs on the same images can share shards by it.
    pub fn deal_id(&self) -> String {
        let mut hasher = Sha256::new_with_prefix(self.plan.shards().to_le_bytes());
        hasher.update(bytemuck::cast_slice::<u16, u8>(self.train.labels()));
        hasher.update(bytemuck::cast_slice::<u32, u8>(&self.deal));
        format!("{:x}", hasher.finalize())
    }

    /// Some of a shard's samples, in the order in which they were dealt.
    pub fn shard(&self, shard: u32, items: Range<usize>) -> Dataset {
        let position = |item| item * self.plan.shards() as usize + shard as usize;
        self.train.select(items.map(|item| self.deal[position(item)] as usize))
    }

    pub fn first_state(&self) -> State {
        let network = &self.plan.network;
        let mut values = match &self.start {
            Some(model) => network.pack(&model.parameters),
            None => network.pack(&initial_parameters(network, &self.plan.recipe)),
        };
        values.resize(self.plan.state_lines(), Line::ZERO);
        State { step: 0, epoch_loss: 0.0, epoch_samples: 0, values: values.into() }
    }

    /// A trainer that holds every shard.
    pub fn trainer(&self, kernels: Kernels) -> Trainer {
        let mut trainer = Trainer::new(self.plan.clone(), kernels);
        let whole = |shard| (shard, self.shard(shard, 0..self.plan.shard_samples(shard)).into());
        trainer.hold((0..self.plan.shards()).map(whole).collect());
        trainer
    }

    /// Runs the whole job in this process, to the same final state as any cluster.
    pub fn train_alone(&self, kernels: Kernels) -> Result<State, Diverged> {
        let (mut trainer, mut state) = (self.trainer(kernels), self.first_state());
        while state.step < self.plan.steps() {
            trainer.step(&mut state)?;
        }
        Ok(state)
    }

    /// The accuracy on the samples that are trained on, without distortion or dropout.
    pub fn train_accuracy(&self, kernels: Kernels, parameters: &[Line]) -> f64 {
        let correct = |data| evaluate(kernels, &self.plan.network, parameters, data).correct();
        let held_out = self.validation.as_ref().map_or(0, correct);
        (correct(&self.train) - held_out) as f64 / self.plan.samples as f64
    }

    pub fn model(&self, state: &State) -> Model {
        let Plan { network, shape, .. } = &self.plan;
        Model {
            network: network.without_dropout(),
            shape: *shape,
            classes: self.train.names().to_vec(),
            centred_digits: self.train.has_centred_digits(),
            parameters: network.unpack(&state.parameters(&self.plan)),
        }
    }
}

/// A network's layers as a recipe would give them.
fn as_keys(network: &Network) -> String {
    match LayerSpec::as_perceptron(&network.specs()) {
        Some((hidden, None)) => format!("hidden = {hidden:?}"),
        Some((hidden, Some(activation))) => {
            format!("hidden = {hidden:?} and activation = {}", serde_json::json!(activation))
        }
        None => format!("layers = {}", serde_json::json!(network.specs())),
    }
}

fn job_id(recipe: &Recipe, splits: [&Dataset; 2], start: Option<&Model>) -> String {
    let mut hasher = Sha256::new_with_prefix(recipe.identity());
    for split in splits {
        let shape = split.shape();
        let sizes = [split.len(), shape.height, shape.width, shape.channels];
        sizes.iter().for_each(|&size| hasher.update((size as u64).to_le_bytes()));
        hasher.update(split.images());
        hasher.update(bytemuck::cast_slice::<u16, u8>(split.labels()));
    }
    hasher.update(serde_json::json!(splits[0].names()).to_string());
    if let Some(model) = start {
        hasher.update(bytemuck::cast_slice::<f32, u8>(&model.parameters));
    }
    format!("{:.12x}", hasher.finalize())
}
