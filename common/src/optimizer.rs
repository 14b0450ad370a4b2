//! SGD, Adam and AdamW as PyTorch defines them, on one tile at a time.

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, SimdMask, dispatch, f32x16};

use crate::kernels::{Kernels, load, store};
use crate::plan::Plan;
use crate::recipe::Optimizer;
use crate::tensor::Line;

/// One tile of the parameters and of each moment. A moment that the optimizer lacks is empty.
pub(crate) struct Part<'a> {
    pub parameters: &'a mut [Line],
    pub first: &'a mut [Line],
    pub second: &'a mut [Line],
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
    pub fn new(plan: &Plan, step: u64) -> Self {
        let recipe = &plan.recipe;
        let mut rate = plan.learning_rate(step);
        let (decay, shrink) = match recipe.optimizer {
            Optimizer::AdamW => (0.0, 1.0 - rate * recipe.weight_decay),
            Optimizer::Sgd | Optimizer::Adam => (recipe.weight_decay, 1.0),
        };
        let rule = match recipe.optimizer {
            Optimizer::Sgd if recipe.momentum == 0.0 => Rule::Sgd,
            Optimizer::Sgd => Rule::Momentum(recipe.momentum as f32),
            Optimizer::Adam | Optimizer::AdamW => {
                let bias = recipe.betas.map(|beta| 1.0 - libm::pow(beta, (step + 1) as f64));
                rate /= bias[0];
                Rule::Adam {
                    keep: recipe.betas.map(|beta| beta as f32),
                    take: recipe.betas.map(|beta| (1.0 - beta) as f32),
                    unbias: (1.0 / bias[1].sqrt()) as f32,
                    epsilon: recipe.epsilon as f32,
                }
            }
        };
        let per_sample = 1.0 / plan.positions(step).len() as f32;
        Self { rule, per_sample, decay: decay as f32, shrink: shrink as f32, rate: rate as f32 }
    }

    /// Applies the gradient summed over the step's samples. False if a parameter is not finite.
    pub fn apply(self, kernels: Kernels, part: &mut Part, sums: &[Line]) -> bool {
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
        sums: &[Line],
        mut direction: impl FnMut(usize, f32x16<S>) -> f32x16<S>,
    ) -> bool {
        assert_eq!(parameters.len(), sums.len());
        let mut finite = f32x16::splat(simd, 0.0).simd_eq(0.0);
        for (index, (parameter, sum)) in parameters.iter_mut().zip(sums).enumerate() {
            let old = load(simd, parameter);
            let gradient = load(simd, sum) * self.per_sample + old * self.decay;
            let new = flush(simd, old * self.shrink - direction(index, gradient) * self.rate);
            finite &= new.abs().simd_lt(f32::INFINITY);
            *parameter = store(new);
        }
        finite.all_true()
    }
}

/// Makes tiny values and -0 into +0. What decays would else turn subnormal, which is slow, and the
/// sign of a zero depends on which zeros a kernel skipped.
#[inline(always)]
fn flush<S: Simd>(simd: S, value: f32x16<S>) -> f32x16<S> {
    value.abs().simd_lt(1e-30).select(f32x16::splat(simd, 0.0), value)
}
