//! SGD, Adam and AdamW as PyTorch defines them, on one tile at a time.

use std::ops::Range;

use fearless_simd::{Bytes, Simd, SimdBase, SimdFloat, SimdMask, dispatch, f32x16, u32x16};
use rayon::prelude::*;

use super::plan::Plan;
use super::recipe::Optimizer;
use super::tree::Halves;
use crate::kernels::{Kernels, flush, load, store};
use crate::layers::dense::OuterProduct;
use crate::layers::packing::{Role, split_lines};
use crate::tensor::{Line, PARALLEL_LINES};

/// Some lines of the parameters and of each moment. A moment that the optimizer lacks is empty.
pub struct TileState<'a> {
    pub parameters: &'a mut [Line],
    first_moment: &'a mut [Line],
    second_moment: &'a mut [Line],
}

/// Calls `update` on each of these ascending ranges of the parameters and moments in `values`, and
/// returns whether it always returned true. `passes` estimates its cost per line, to decide whether
/// threads will pay.
pub fn update_tiles(
    plan: &Plan,
    values: &mut [Line],
    ranges: impl Iterator<Item = Range<usize>> + Clone,
    passes: usize,
    update: impl Fn(usize, TileState) -> bool + Sync,
) -> bool {
    let mut buffers = values.chunks_mut(plan.network.lines());
    let [parameters, mut first, mut second] =
        [(); 3].map(|()| split_lines(buffers.next().unwrap_or_default(), ranges.clone()));
    let state = |parameters| TileState {
        parameters,
        first_moment: first.next().unwrap_or_default(),
        second_moment: second.next().unwrap_or_default(),
    };
    let states: Vec<TileState> = parameters.map(state).collect();
    let lines: usize = states.iter().map(|state| state.parameters.len()).sum();
    // A pass is so short that a thread that had several tiles left would keep the others waiting.
    let chunk = if lines * passes > PARALLEL_LINES { 1 } else { usize::MAX };
    let states = states.into_par_iter().enumerate().with_min_len(chunk).with_max_len(chunk);
    states.all(|(index, state)| update(index, state))
}

/// A gradient, as a product and whatever is still to be added to it.
type Sums<'a> = (OuterProduct<'a>, Option<&'a [Line]>);

/// The constants of one step's update.
#[derive(Clone, Copy)]
pub struct Update {
    rule: Rule,
    /// One over the number of samples, which turns their summed gradient into the mean.
    per_sample: f32,
    /// Weight decay that is added to the gradient (SGD, Adam).
    decay: f32,
    /// Weight decay that scales the parameters directly (AdamW).
    shrink: f32,
    rate: f32,
    /// How far the running statistics move towards this step's.
    statistics_share: f32,
}

#[derive(Clone, Copy)]
enum Rule {
    Sgd,
    Momentum(f32),
    Adam { betas: [f32; 2], one_minus_betas: [f32; 2], bias_correction: f32, epsilon: f32 },
}

impl Update {
    /// For a step on the whole batch.
    pub fn of_step(plan: &Plan, step: u64) -> Self {
        Self::new(plan, step, plan.learning_rate(step), step + 1, plan.positions(step).len())
    }

    /// `count` is 1 for the first step after the moments were zero, 2 for the next, and so on.
    pub fn new(plan: &Plan, step: u64, mut rate: f64, count: u64, samples: usize) -> Self {
        let recipe = &plan.recipe;
        let (decay, shrink) = match recipe.optimizer {
            Optimizer::AdamW => (0.0, 1.0 - rate * recipe.weight_decay),
            Optimizer::Sgd | Optimizer::Adam => (recipe.weight_decay, 1.0),
        };
        let rule = match recipe.optimizer {
            Optimizer::Sgd if recipe.momentum == 0.0 => Rule::Sgd,
            Optimizer::Sgd => Rule::Momentum(recipe.momentum as f32),
            Optimizer::Adam | Optimizer::AdamW => {
                let bias = recipe.betas.map(|beta| 1.0 - libm::pow(beta, count as f64));
                rate /= bias[0];
                Rule::Adam {
                    betas: recipe.betas.map(|beta| beta as f32),
                    one_minus_betas: recipe.betas.map(|beta| (1.0 - beta) as f32),
                    bias_correction: (1.0 / bias[1].sqrt()) as f32,
                    epsilon: recipe.epsilon as f32,
                }
            }
        };
        Self {
            rule,
            per_sample: 1.0 / samples as f32,
            decay: decay as f32,
            shrink: shrink as f32,
            rate: rate as f32,
            statistics_share: plan.statistics_share(step) as f32,
        }
    }

    /// A running mean is a plain step too: it shrinks the old value, and adds a share of the new.
    pub(crate) fn for_role(self, role: Role) -> Self {
        let share = self.statistics_share;
        match role {
            Role::Weights | Role::Biases => self,
            Role::Statistics => {
                Self { rule: Rule::Sgd, decay: 0.0, shrink: 1.0 - share, rate: -share, ..self }
            }
        }
    }

    /// Applies a gradient that is summed over the samples. False if a parameter is not finite.
    pub fn apply(self, kernels: Kernels, state: TileState, (left, right): Halves) -> bool {
        self.apply_sums(kernels, state, ((&[1.0], left), right))
    }

    pub fn apply_product(self, kernels: Kernels, state: TileState, product: OuterProduct) -> bool {
        self.apply_sums(kernels, state, (product, None))
    }

    fn apply_sums(self, kernels: Kernels, state: TileState, sums: Sums) -> bool {
        let TileState { parameters, first_moment: first, second_moment: second } = state;
        dispatch!(kernels.0, simd => match self.rule {
            Rule::Sgd => self.descend(simd, parameters, sums, #[inline(always)] |_, gradient| gradient),
            Rule::Momentum(momentum) => {
                self.descend(simd, parameters, sums, #[inline(always)] |index, gradient| {
                    let velocity = flush(simd, load(simd, &first[index]) * momentum + gradient);
                    first[index] = store(velocity);
                    velocity
                })
            }
            Rule::Adam { betas, one_minus_betas: rest, bias_correction, epsilon } => {
                self.descend(simd, parameters, sums, #[inline(always)] |index, gradient| {
                    let mean = load(simd, &first[index]) * betas[0] + gradient * rest[0];
                    let square = load(simd, &second[index]) * betas[1] + gradient * gradient * rest[1];
                    let (mean, square) = (flush(simd, mean), flush(simd, square));
                    (first[index], second[index]) = (store(mean), store(square));
                    mean / (square.sqrt() * bias_correction + epsilon)
                })
            }
        })
    }

    /// Moves each line of parameters against `direction(its index, its mean gradient)`.
    #[inline(always)]
    fn descend<S: Simd>(
        self,
        simd: S,
        parameters: &mut [Line],
        ((factors, row), addend): Sums,
        mut direction: impl FnMut(usize, f32x16<S>) -> f32x16<S>,
    ) -> bool {
        assert_eq!(parameters.len(), factors.len() * row.len());
        // Without weight decay, skipping its terms changes no bit.
        let decays = self.decay != 0.0 || self.shrink != 1.0;
        // As integers, infinity and every NaN are larger than any finite absolute value.
        let (mut largest, mut index) = (u32x16::splat(simd, 0), 0);
        for (parameters, &factor) in parameters.chunks_mut(row.len()).zip(factors) {
            for (parameter, line) in parameters.iter_mut().zip(row) {
                let mut old = load(simd, parameter);
                let sum = load(simd, line) * factor;
                let sum = addend.map_or(
                    sum,
                    #[inline(always)]
                    |addend| sum + load(simd, &addend[index]),
                );
                let mut gradient = sum * self.per_sample;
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
