//! The shards that a trainer holds, and the order in which an epoch takes their samples.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::dataset::Dataset;
use crate::random::{Purpose, Random};

#[derive(Default)]
pub struct ShuffledShards(BTreeMap<u32, Shard>);

struct Shard {
    data: Arc<Dataset>,
    /// The epoch that `order` was shuffled for.
    epoch: Option<u64>,
    order: Vec<u32>,
}

impl ShuffledShards {
    /// Keeps exactly these shards. One that is already held keeps its order.
    pub fn hold(&mut self, shards: BTreeMap<u32, Arc<Dataset>>) {
        self.0.retain(|number, _| shards.contains_key(number));
        for (number, data) in shards {
            let unshuffled =
                || Shard { order: (0..data.len() as u32).collect(), epoch: None, data };
            self.0.entry(number).or_insert_with(unshuffled);
        }
    }

    /// Puts these shards in the order of an epoch, which is counted from 0.
    pub fn shuffle(&mut self, shards: Range<u32>, seed: u64, epoch: u64) {
        for (&number, shard) in self.0.range_mut(shards) {
            if shard.epoch.replace(epoch) != Some(epoch) {
                shard.order.clear();
                shard.order.extend(0..shard.data.len() as u32);
                Random::new(seed, Purpose::Shuffle, epoch, number.into()).shuffle(&mut shard.order);
            }
        }
    }

    /// A shard's samples, and their order since the last shuffle.
    pub fn get(&self, number: u32) -> (&Dataset, &[u32]) {
        let shard = &self.0[&number];
        (&shard.data, &shard.order)
    }
}
