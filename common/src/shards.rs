//! The shards that a trainer holds, and the order in which an epoch takes their samples.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::data::Dataset;
use crate::plan::Plan;
use crate::random::{Purpose, Random};
use crate::tree::Node;

#[derive(Default)]
pub(crate) struct Shards(BTreeMap<u32, Shard>);

struct Shard {
    data: Arc<Dataset>,
    /// The epoch that `order` was shuffled for.
    epoch: Option<u64>,
    order: Vec<u32>,
}

impl Shards {
    pub fn hold(&mut self, plan: &Plan, shards: BTreeMap<u32, Arc<Dataset>>) {
        self.0.retain(|number, _| shards.contains_key(number));
        for (number, data) in shards {
            assert_eq!(data.len(), plan.shard_samples(number));
            self.0.entry(number).or_insert(Shard { data, epoch: None, order: Vec::new() });
        }
    }

    /// Puts a node's shards in the order of an epoch, which is counted from 0.
    pub fn shuffle(&mut self, plan: &Plan, epoch: u64, node: Node) {
        for (&number, shard) in self.0.range_mut(node.shards()) {
            if shard.epoch.replace(epoch) != Some(epoch) {
                shard.order.clear();
                shard.order.extend(0..shard.data.len() as u32);
                if plan.recipe.shuffle {
                    let seed = plan.recipe.seed;
                    Random::new(seed, Purpose::Shuffle, epoch, number.into())
                        .shuffle(&mut shard.order);
                }
            }
        }
    }

    /// A shard's samples, and their order since the last shuffle.
    pub fn get(&self, number: u32) -> (&Dataset, &[u32]) {
        let shard = &self.0[&number];
        (&shard.data, &shard.order)
    }
}
