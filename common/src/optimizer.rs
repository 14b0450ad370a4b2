//! SGD, Adam and AdamW as PyTorch defines them, on one tile at a time.

use fearless_simd::{Bytes, Simd, SimdBase, SimdFloat, SimdMask, dispatch, f32x16, u32x16};
use rayon::prelude::*;

use crate::kernels::{Kernels, flush, load, store};
use crate::network::Tile;
use crate::plan::Plan;
use crate::recipe::Optimizer;
use crate::tensor::{Line, PARALLEL_LINES};
use crate::tree::Node;

/// One tile of the parameters and of each moment. A moment that the optimizer lacks is empty.
pub(crate) struct Part<'a> {
    pub parameters: &'a mut [Line],
    pub first: &'a mut [Line],
    pub second: &'a mut [Line],
}

/// Calls `change` on each tile of the parameters and their moments, in parallel, and returns whether
/// it always found them finite. It costs about as much as so many `passes` over the tile.
pub(crate) fn change_tiles(
    plan: &Plan,
    values: &mut [Line],
    passes: usize,
    change: impl Fn(&Tile, &mut Part) -> bool + Sync,
) -> bool {
    let network = &plan.network;
    let mut buffers = values.chunks_mut(network.lines());
    let [parameters, mut first, mut second] =
        [(); 3].map(|()| network.split(buffers.next().unwrap_or_default()));
    let part = |parameters| Part {
        parameters,
        first: first.next().unwrap_or_default(),
        second: second.next().unwrap_or_default(),
    };
    let parts: Vec<Part> = parameters.map(part).collect();
    let per_thread = if network.lines() * passes > PARALLEL_LINES { 1 } else { usize::MAX };
    parts.into_par_iter().zip(&network.tiles).with_min_len(per_thread).all(|(mut part, tile)| {
        let is_frozen = !plan.recipe.biases && network.is_biases(tile);
        is_frozen || change(tile, &mut part)
    })
}

/// One tile's gradient, summed over the step's samples: `lines` times each of `factors` in turn.
#[derive(Clone, Copy)]
pub(crate) struct Gradient<'a> {
    pub factors: &'a [f32],
    pub lines: &'a [Line],
}

impl<'a> From<&'a [Line]> for Gradient<'a> {
    fn from(lines: &'a [Line]) -> Self {
        Self { factors: &[1.0], lines }
    }
}

/// The constants of one step's update.
#[derive(Clone, Copy)]
pub(crate) struct Update {
    rule: Rule,
    per_sample: f32,
    /// Weight decay as a part of the gradient (SGD, Adam).
    decay: f32,
    /// Weight decay apart from the gradient (AdamW).
    shrink: f32,
    rate: f32,
}

#[derive(Clone, Copy)]
enum Rule {
    Sgd,
    Momentum(f32),
    Adam { keep: [f32; 2], take: [f32; 2], unbias: f32, epsilon: f32 },
}

impl Update {
    /// For a step on the samples of a node: the root, or with local steps one shard.
    pub fn new(plan: &Plan, step: u64, node: Node) -> Self {
        let recipe = &plan.recipe;
        // The number of this step since the moments were zero.
        let (age, samples) = match plan.has_local_steps() {
            true => (step - plan.round(step).start + 1, plan.items(step, node.first()).len()),
            false => (step + 1, plan.positions(step).len()),
        };
        let warmth = (age as f64 / (recipe.sync_warmup + 1) as f64).min(1.0);
        let mut rate = plan.learning_rate(step) * warmth;
        let (decay, shrink) = match recipe.optimizer {
            Optimizer::AdamW => (0.0, 1.0 - rate * recipe.weight_decay),
            Optimizer::Sgd | Optimizer::Adam => (recipe.weight_decay, 1.0),
        };
        let rule = match recipe.optimizer {
            Optimizer::Sgd if recipe.momentum == 0.0 => Rule::Sgd,
            Optimizer::Sgd => Rule::Momentum(recipe.momentum as f32),
            Optimizer::Adam | Optimizer::AdamW => {
                let bias = recipe.betas.map(|beta| 1.0 - libm::pow(beta, age as f64));
                rate /= bias[0];
                Rule::Adam {
                    keep: recipe.betas.map(|beta| beta as f32),
                    take: recipe.betas.map(|beta| (1.0 - beta) as f32),
                    unbias: (1.0 / bias[1].sqrt()) as f32,
                    epsilon: recipe.epsilon as f32,
                }
            }
        };
        let per_sample = 1.0 / samples as f32;
        Self { rule, per_sample, decay: decay as f32, shrink: shrink as f32, rate: rate as f32 }
    }

    /// False if a parameter is not finite.
    pub fn apply(self, kernels: Kernels, part: &mut Part, sums: Gradient) -> bool {
        let Part { parameters, first, second } = part;
        dispatch!(kernels.0, simd => match self.rule {
            Rule::Sgd => self.descend(simd, parameters, sums, #[inline(always)] |_, gradient| gradient),
            Rule::Momentum(momentum) => {
                self.descend(simd, parameters, sums, #[inline(always)] |index, gradient| {
                    let velocity = flush(simd, load(simd, &first[index]) * momentum + gradient);
                    first[index] = store(velocity);
                    velocity
                })
            }
            Rule::Adam { keep, take, unbias, epsilon } => {
                self.descend(simd, parameters, sums, #[inline(always)] |index, gradient| {
                    let mean = load(simd, &first[index]) * keep[0] + gradient * take[0];
                    let square = load(simd, &second[index]) * keep[1] + gradient * gradient * take[1];
                    let (mean, square) = (flush(simd, mean), flush(simd, square));
                    (first[index], second[index]) = (store(mean), store(square));
                    mean / (square.sqrt() * unbias + epsilon)
                })
            }
        })
    }

    #[inline(always)]
    fn descend<S: Simd>(
        self,
        simd: S,
        parameters: &mut [Line],
        sums: Gradient,
        mut direction: impl FnMut(usize, f32x16<S>) -> f32x16<S>,
    ) -> bool {
        assert_eq!(parameters.len(), sums.factors.len() * sums.lines.len());
        // Without weight decay its terms change no bit.
        let decays = self.decay != 0.0 || self.shrink != 1.0;
        // As integers, infinity and every NaN are larger than any finite size.
        let (mut largest, mut index) = (u32x16::splat(simd, 0), 0);
        for (parameters, &factor) in parameters.chunks_mut(sums.lines.len()).zip(sums.factors) {
            for (parameter, line) in parameters.iter_mut().zip(sums.lines) {
                let mut old = load(simd, parameter);
                let mut gradient = load(simd, line) * factor * self.per_sample;
                if decays {
                    (old, gradient) = (old * self.shrink, gradient + old * self.decay);
                }
                let new = old - direction(index, gradient) * self.rate;
                largest = largest.max(new.abs().bitcast::<u32x16<S>>());
                *parameter = store(flush(simd, new));
                index += 1;
            }
        }
        largest.simd_lt(f32::INFINITY.to_bits()).all_true()
    }
}
