//! Random numbers that depend on what they are for, never on who draws them.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// What a stream is for. The number is part of its seed, so changing one changes fingerprints.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// Made-up data and simulated faults.
    Testing = 0,
    Weights = 1,
    /// Dealing the training samples to the shards, once per job.
    Deal = 2,
    /// Shuffling one shard, once per epoch.
    Shuffle = 3,
    Distortion = 4,
    Dropout = 5,
    /// Test samples taken from data that comes without any.
    HoldOut = 6,
}

/// One stream of numbers. The conversions are our own, since a library's may change.
pub struct Random(ChaCha8Rng);

impl Random {
    /// `item` is a layer, a shard or a sample, depending on the purpose.
    pub fn new(seed: u64, purpose: Purpose, epoch: u64, item: u64) -> Self {
        Self(ChaCha8Rng::from_seed(bytemuck::cast([seed, purpose as u64, epoch, item])))
    }

    /// Uniform in `-bound..bound`.
    #[inline]
    pub fn symmetric(&mut self, bound: f32) -> f32 {
        let unit = (self.0.next_u32() >> 8) as f32 / (1 << 23) as f32 - 1.0;
        unit * bound
    }

    /// Standard normal, by the Box-Muller method.
    pub fn normal(&mut self) -> f32 {
        let radius = (-2.0 * libm::logf(0.5 - self.symmetric(0.5))).sqrt();
        radius * libm::cosf(self.symmetric(std::f32::consts::PI))
    }

    pub(crate) fn fill(&mut self, numbers: &mut [u16]) {
        self.0.fill_bytes(bytemuck::cast_slice_mut(numbers));
    }

    /// Uniform in `0..bound`, with a bias of at most `bound` in 2^64.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.0.next_u64()) * u128::from(bound)) >> 64) as u64
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}
