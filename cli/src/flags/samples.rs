//! Which samples of a data set are meant.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lockstep_common::{Purpose, Random};
use lockstep_formats::Split;

#[derive(Args)]
pub struct SampleFlags {
    /// [default: train for `data show`, and test for `predict`]
    #[arg(long, value_parser = split_parser())]
    pub split: Option<Split>,

    /// These samples, counted from 0
    #[arg(long, value_name = "I,J", value_delimiter = ',', conflicts_with = "random")]
    index: Vec<usize>,

    /// So many samples, at random
    #[arg(long, value_name = "N")]
    random: Option<usize>,
}

impl SampleFlags {
    /// The chosen ones out of `count` samples, or if none are chosen, the first `default_count`.
    pub fn indices(&self, count: usize, default_count: usize) -> Result<Vec<usize>> {
        let highest = self.index.iter().max().copied().unwrap_or(0);
        ensure!(highest < count, "there is no sample {highest}: the last is {}", count - 1);
        let mut indices: Vec<usize> = (0..count).collect();
        if self.random.is_some() {
            let seed = RandomState::new().hash_one(0);
            Random::new(seed, Purpose::Testing, 0, 0).shuffle(&mut indices);
        }
        indices.truncate(self.random.unwrap_or(default_count));
        Ok(if self.index.is_empty() { indices } else { self.index.clone() })
    }
}

fn split_parser() -> impl TypedValueParser<Value = Split> {
    let find = |name: String| Split::ALL.into_iter().find(|split| split.name() == name);
    PossibleValuesParser::new(Split::ALL.map(Split::name))
        .map(move |name| find(name).expect("clap has checked the name"))
}
