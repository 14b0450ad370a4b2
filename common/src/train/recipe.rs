//! The recipe: every setting that decides a job's result.

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::data::distortion::Distortion;
pub use crate::data::distortion::Edges;
pub use crate::layers::activation::Activation;
use crate::layers::output::Criterion;
pub use crate::layers::output::{Loss, Output};
pub use crate::layers::spec::LayerSpec;
use crate::limits;
use crate::model::network::Functions;

/// The built-in recipes' names and TOML texts.
pub const BUILT_IN: &[(&str, &str)] = &[
    ("quick", include_str!("../../../recipes/quick.toml")),
    ("accurate", include_str!("../../../recipes/accurate.toml")),
    ("scalable", include_str!("../../../recipes/scalable.toml")),
    ("distant", include_str!("../../../recipes/distant.toml")),
    ("record", include_str!("../../../recipes/record.toml")),
    ("softmax", include_str!("../../../recipes/softmax.toml")),
    ("relu-dropout", include_str!("../../../recipes/relu-dropout.toml")),
    ("sigmoid-online", include_str!("../../../recipes/sigmoid-online.toml")),
    ("sigmoid-deep", include_str!("../../../recipes/sigmoid-deep.toml")),
    ("fashion", include_str!("../../../recipes/fashion.toml")),
    ("cnn", include_str!("../../../recipes/cnn.toml")),
    ("cnn-accurate", include_str!("../../../recipes/cnn-accurate.toml")),
    ("fashion-cnn", include_str!("../../../recipes/fashion-cnn.toml")),
    ("cifar", include_str!("../../../recipes/cifar.toml")),
];

/// Each pair of keys is two ways to say one thing, so a setting of one replaces either.
pub const ALTERNATIVES: [[&str; 2]; 2] = [["epochs", "steps"], ["hidden", "layers"]];

/// See `docs/recipes.md` for what each key means.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    /// What to train on unless the caller says otherwise. The data itself decides the job's id.
    pub data: Option<String>,
    pub hidden: Vec<usize>,
    pub layers: Vec<LayerSpec>,
    pub activation: Activation,
    pub pixel_range: [f64; 2],
    pub output: Output,
    pub biases: bool,
    pub init: Init,
    pub init_sigma: Sigma,
    pub dropout: f64,
    pub loss: Loss,
    pub targets: [f64; 2],
    pub label_smoothing: f64,
    pub optimizer: Optimizer,
    pub learning_rate: f64,
    pub momentum: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub schedule: Schedule,
    pub warmup: f64,
    pub batch_size: usize,
    pub shards: Option<u32>,
    pub sync_every: u64,
    pub sync_warmup: u64,
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    pub seed: u64,
    pub shuffle: bool,
    pub validation: f64,
    pub rotation: f64,
    pub scale: f64,
    pub stretch: f64,
    pub slant: f64,
    pub shift: f64,
    pub elastic_alpha: f64,
    pub elastic_sigma: f64,
    pub mirror: bool,
    pub edges: Edges,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Init {
    Uniform,
    Normal,
    TruncatedNormal,
    Zeros,
}

/// The standard deviation of the initial weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(expecting = "a number, \"inputs^-0.5\" or \"outputs^-0.5\"")]
pub enum Sigma {
    #[serde(rename = "inputs^-0.5")]
    ByInputs,
    #[serde(rename = "outputs^-0.5")]
    ByOutputs,
    #[serde(untagged)]
    Fixed(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Sgd,
    Adam,
    AdamW,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Default for Recipe {
    /// Job ids leave out the keys that have these values, so the values must never change.
    fn default() -> Self {
        Self {
            data: None,
            hidden: Vec::new(),
            layers: Vec::new(),
            activation: Activation::Relu,
            pixel_range: [0.0, 1.0],
            output: Output::Softmax,
            biases: true,
            init: Init::Uniform,
            init_sigma: Sigma::ByInputs,
            dropout: 0.0,
            loss: Loss::CrossEntropy,
            targets: [0.0, 1.0],
            label_smoothing: 0.0,
            optimizer: Optimizer::Sgd,
            learning_rate: 0.01,
            momentum: 0.0,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            schedule: Schedule::Constant,
            warmup: 0.0,
            batch_size: 100,
            shards: None,
            sync_every: 1,
            sync_warmup: 0,
            epochs: None,
            steps: None,
            seed: 0,
            shuffle: true,
            validation: 0.0,
            rotation: 0.0,
            scale: 0.0,
            stretch: 0.0,
            slant: 0.0,
            shift: 0.0,
            elastic_alpha: 0.0,
            elastic_sigma: 5.0,
            mirror: false,
            edges: Edges::Blank,
        }
    }
}

impl Functions {
    pub fn of(recipe: &Recipe) -> Self {
        Self { pixel_range: recipe.pixel_range.map(|end| end as f32), output: recipe.output }
    }
}

impl Recipe {
    /// Reads TOML, applies `KEY=VALUE` settings on top, and resolves the result.
    pub fn parse(text: &str, settings: &[String]) -> Result<Self> {
        let mut table: Table = text.parse()?;
        for setting in settings {
            apply_setting(&mut table, setting)?;
        }
        table.keys().try_for_each(|key| check_key(key))?;
        let one_line = |e: toml::de::Error| anyhow!(e.to_string().trim().replace('\n', " "));
        table.try_into::<Recipe>().map_err(one_line)?.resolve()
    }

    /// Checks every key, and fills in the number of shards, and that of epochs unless `steps` is
    /// given. The fields are public, so whatever takes a recipe from a caller calls this first.
    pub(crate) fn resolve(mut self) -> Result<Self> {
        self.check()?;
        self.shards.get_or_insert(self.batch_size.div_ceil(64).min(256).next_power_of_two() as u32);
        if self.steps.is_none() {
            self.epochs.get_or_insert(10);
        }
        Ok(self)
    }

    /// Every key, as TOML that [`Recipe::parse`] reads back to the same recipe.
    pub fn to_toml(&self) -> String {
        self.table().to_string()
    }

    /// Its `layers`, or those that `hidden` is short for.
    pub fn layer_specs(&self) -> Vec<LayerSpec> {
        let perceptron = LayerSpec::perceptron(&self.hidden, self.activation, self.dropout);
        [perceptron, self.layers.clone()].concat()
    }

    pub(crate) fn criterion(&self) -> Criterion {
        let Self { output, loss, targets, label_smoothing, .. } = *self;
        Criterion { output, loss, targets, label_smoothing }
    }

    pub(crate) fn distortion(&self) -> Distortion {
        let Self { rotation, scale, stretch, slant, shift, elastic_alpha, elastic_sigma, .. } =
            *self;
        let Self { mirror, edges, .. } = *self;
        Distortion {
            rotation,
            scale,
            stretch,
            slant,
            shift,
            elastic_alpha,
            elastic_sigma,
            mirror,
            edges,
        }
    }

    /// The text that goes into a job's id: the keys that differ from their default, in alphabetical
    /// order. A release that adds a key then leaves the ids of stored jobs as they are.
    pub(crate) fn identity(&self) -> String {
        let defaults = Recipe::default().table();
        let mut changed: Vec<_> = (self.table().into_iter())
            .filter(|(key, value)| key != "data" && defaults.get(key) != Some(value))
            .collect();
        changed.sort_by(|a, b| a.0.cmp(&b.0));
        serde_json::to_string(&changed).expect("TOML values are JSON values")
    }

    fn table(&self) -> Table {
        Table::try_from(self).expect("a checked recipe's numbers fit TOML")
    }

    fn check(&self) -> Result<()> {
        let smallest = f64::from(f32::MIN_POSITIVE);
        let largest = f64::from(f32::MAX);
        let fraction = (0.0..1.0, "at least 0 and below 1");
        let positive = (smallest..largest, "above 0, and a 32-bit float");
        let not_negative = (0.0..largest, "at least 0, and a 32-bit float");
        let pixels = (0.0..1e4, "at least 0 and below 10000");
        let input = (-1e4..1e4, "between -10000 and 10000");
        let share = (0.0..1f64.next_up(), "from 0 to 1");
        let sigma = if let Sigma::Fixed(sigma) = self.init_sigma { sigma } else { 1.0 };
        for (key, value, (range, meaning)) in [
            ("init_sigma", sigma, &(smallest..1e4, "above 0 and below 10000")),
            ("dropout", self.dropout, &(0.0..0.999, "at least 0 and below 0.999")),
            ("targets", self.targets[0], &share),
            ("targets", self.targets[1], &share),
            ("label_smoothing", self.label_smoothing, &fraction),
            ("learning_rate", self.learning_rate, &positive),
            ("pixel_range", self.pixel_range[0], &input),
            ("pixel_range", self.pixel_range[1], &input),
            ("momentum", self.momentum, &fraction),
            ("betas", self.betas[0], &fraction),
            ("betas", self.betas[1], &fraction),
            ("epsilon", self.epsilon, &positive),
            ("weight_decay", self.weight_decay, &not_negative),
            ("warmup", self.warmup, &(0.0..1.0, "a share of the steps, at least 0 and below 1")),
            ("validation", self.validation, &not_negative),
            ("rotation", self.rotation, &(0.0..180f64.next_up(), "from 0 to 180 degrees")),
            ("scale", self.scale, &fraction),
            ("stretch", self.stretch, &fraction),
            ("slant", self.slant, &fraction),
            ("shift", self.shift, &pixels),
            ("elastic_alpha", self.elastic_alpha, &pixels),
            ("elastic_sigma", self.elastic_sigma, &(0.5..1e4, "at least 0.5 and below 10000")),
        ] {
            ensure!(range.contains(&value), "`{key}` must be {meaning}, not {value:?}");
        }
        let limit = limits::LAYER_WIDTH;
        if let Some(width) = self.hidden.iter().find(|width| !(1..=limit).contains(width)) {
            bail!("a `hidden` width must be from 1 to {limit}, not {width}");
        }
        if !self.layers.is_empty() {
            ensure!(self.hidden.is_empty(), "give `hidden` or `layers`, not both");
            ensure!(
                self.activation == Activation::Relu && self.dropout == 0.0,
                "`activation` and `dropout` belong to `hidden`; with `layers`, leave them at \"relu\" \
                 and 0, and list layers such as \"tanh\" and \"dropout(0.25)\""
            );
        }
        let [black, white] = self.pixel_range;
        ensure!(black != white, "`pixel_range` must have two different ends");
        ensure!(self.targets[0] < self.targets[1], "`targets` must have the lower one first");
        if (self.output, self.loss) == (Output::Softmax, Loss::CrossEntropy) {
            let is_default = self.targets == [0.0, 1.0];
            ensure!(is_default, "softmax cross-entropy takes `label_smoothing`, not `targets`");
        }
        if self.init_sigma != Sigma::ByInputs {
            let is_normal = matches!(self.init, Init::Normal | Init::TruncatedNormal);
            ensure!(is_normal, "`init_sigma` needs an `init` of `normal` or `truncated_normal`");
        }
        let Self { validation, batch_size, sync_every, sync_warmup, epochs, steps, .. } = *self;
        let meaning = "a share below 1 or a whole number of samples";
        let is_allowed = validation < 1.0 || validation.fract() == 0.0;
        ensure!(is_allowed, "`validation` must be {meaning}, not {validation}");

        for (key, count, limit) in [
            ("batch_size", Some(batch_size as u64), limits::SAMPLES as u64),
            ("epochs", epochs, limits::EPOCHS),
            ("steps", steps, u64::from(u32::MAX)),
            ("sync_every", Some(sync_every), u64::from(u32::MAX)),
            ("shards", self.shards.map(u64::from), u64::from(limits::SHARDS)),
        ] {
            let count = count.unwrap_or(1);
            ensure!((1..=limit).contains(&count), "`{key}` must be from 1 to {limit}, not {count}");
        }
        if sync_warmup >= sync_every {
            bail!("`sync_warmup` must be below `sync_every` ({sync_every}), not {sync_warmup}");
        }
        ensure!(self.seed <= i64::MAX as u64, "`seed` must be at most {}", i64::MAX);
        ensure!(epochs.is_none() || steps.is_none(), "give `epochs` or `steps`, not both");
        let shards = self.shards.unwrap_or(1);
        ensure!(
            shards.is_power_of_two() && shards as usize <= batch_size,
            "`shards` must be a power of two and at most `batch_size` ({batch_size}), not {shards}"
        );
        Ok(())
    }
}

fn apply_setting(table: &mut Table, setting: &str) -> Result<()> {
    let Some((key, value)) = setting.split_once('=') else {
        bail!("expected KEY=VALUE, found {setting:?}")
    };
    let (key, value) = (key.trim(), value.trim());
    for pair in ALTERNATIVES {
        table.retain(|other, _| !(pair.contains(&key) && pair.contains(&other)));
    }
    let is_readable = key != "layers" || value.parse::<Value>().is_ok();
    ensure!(
        is_readable,
        r#"quote each of the `layers`, as in --set 'layers=["conv(8, 3)", "relu"]'"#
    );
    // Words need no quotes on a command line.
    table.insert(key.to_owned(), value.parse().unwrap_or_else(|_| Value::from(value)));
    Ok(())
}

fn check_key(key: &str) -> Result<()> {
    let every_key = Recipe {
        data: Some(String::new()),
        shards: Some(1),
        epochs: Some(1),
        steps: Some(1),
        ..Recipe::default()
    };
    let known = every_key.table();
    if known.contains_key(key) {
        return Ok(());
    }
    if let Some(nearest) = nearest_key(key, known.keys()) {
        bail!("unknown key {key:?}; the nearest real one is `{nearest}`");
    }
    let keys: Vec<_> = known.keys().map(String::as_str).collect();
    bail!("unknown key {key:?}; the keys are {}", keys.join(", "))
}

/// The key of which `word` is a misspelling, a part or the initials, if there is one.
fn nearest_key<'a>(word: &str, keys: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    const MIN_SIMILARITY: f64 = 0.85;
    let word = word.to_lowercase();
    let similarity = |key: &str| {
        let initials: String = key.split('_').flat_map(|part| part.chars().next()).collect();
        let is_part = key.split('_').any(|part| part == word);
        let floor = if initials == word { 1.0 } else { MIN_SIMILARITY * f64::from(is_part) };
        strsim::jaro_winkler(&word, key).max(floor)
    };
    let alike = keys.filter(|key| similarity(key) >= MIN_SIMILARITY);
    alike.max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, settings: &[&str]) -> Result<Recipe> {
        Recipe::parse(text, &settings.iter().map(|s| s.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("learning_rte = 0.1", "`learning_rate`"),
            ("lr = 0.1", "`learning_rate`"),
            ("Epoch = 3", "`epochs`"),
            ("decay = 0.1", "`weight_decay`"),
            ("batch = 5", "`batch_size`"),
            ("patience = 5", "the keys are data, hidden"),
            ("layers = 5", "`layers`"),
            ("layers = ['conv(8, 3)', 'rleu']", "cannot use the layer \"rleu\""),
            ("layers = ['relu']\nhidden = [5]", "`hidden` or `layers`, not both"),
            ("layers = ['relu']\ndropout = 0.5", "belong to `hidden`"),
            ("hidden = [0]", "width must be from 1 to 65536"),
            ("precision = 'int8'", "the keys are"),
            ("hidden = 5", "`hidden`"),
            ("init = 'normal'\ninit_sigma = 'big'", "outputs^-0.5"),
            ("init_sigma = 0.1", "needs an `init`"),
            ("targets = [0.1, 0.9]", "takes `label_smoothing`"),
            ("dropout = 1", "`dropout` must be"),
            ("epochs = -1", "`epochs`"),
            ("epochs = 0", "`epochs` must be from 1"),
            ("optimizer = 'adagrad'", "`sgd`, `adam`, `adamw`"),
            ("learning_rate = nan", "`learning_rate` must be above 0"),
            ("learning_rate = 0,1", "line 1"),
            ("betas = [0.9, 1.0]", "`betas` must be"),
            ("shards = 3", "power of two"),
            ("shards = 128", "at most `batch_size` (100)"),
            ("epochs = 1\nsteps = 1", "not both"),
            ("sync_every = 0", "`sync_every` must be from 1"),
            ("sync_warmup = 5", "below `sync_every` (1)"),
            ("validation = 1.5", "whole number"),
        ] {
            let error = format!("{:#}", parse(text, &[]).unwrap_err());
            assert!(error.contains(message), "{text}: {error}");
        }
    }

    #[test]
    fn settings_override_the_file() {
        let settings = ["steps=7", "optimizer=adamw", "hidden=[3, 4]", "learning_rate=1"];
        let recipe = parse("epochs = 2\nhidden = [9]", &settings).unwrap();
        assert_eq!((recipe.epochs, recipe.steps), (None, Some(7)));
        assert_eq!((recipe.optimizer, recipe.learning_rate), (Optimizer::AdamW, 1.0));
        assert_eq!(recipe.hidden, [3, 4]);
        let recipe = parse("hidden = [9]", &["layers=['dense(3)']"]).unwrap();
        assert_eq!(recipe.layer_specs(), [LayerSpec::Dense(3)]);
        assert!(
            parse("", &["layers=[conv(8,3),relu]"]).unwrap_err().to_string().contains("quote each")
        );
    }

    #[test]
    fn default_shards_leave_at_most_64_samples_each() {
        for (batch, shards) in [(1, 1), (64, 1), (65, 2), (500, 8), (2000, 32), (60000, 256)] {
            let recipe = parse(&format!("batch_size = {batch}"), &[]).unwrap();
            assert_eq!(recipe.shards, Some(shards), "{batch}");
        }
    }

    #[test]
    fn built_in_recipes_survive_a_round_trip_and_a_windows_editor() {
        for (_, text) in BUILT_IN {
            let recipe = parse(text, &[]).unwrap();
            assert_eq!(parse(&recipe.to_toml(), &[]).unwrap(), recipe);
            let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(parse(&saved, &[]).unwrap(), recipe);
        }
    }

    #[test]
    fn spelling_out_a_plain_value_changes_no_identity() {
        let identity = |text| parse(text, &[]).unwrap().identity();
        assert_eq!(identity(""), identity("shuffle = true\nshards = 2\nepochs = 10"));
        assert_ne!(identity(""), identity("seed = 1"));
    }
}
