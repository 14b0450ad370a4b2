//! Holds the tuned path against a plain network in float64, written from the definitions.

use lockstep_common::recipe::{Loss::*, Output::*};
use lockstep_common::{Data, Dataset, Job, Kernels, Line, Node, Recipe, recipe};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};

/// Without shuffling, step `t` takes the samples from `t * batch_size` on.
const SAMPLES: usize = 230;
const BASE: &str = "shuffle = false\nsteps = 10\nbatch_size = 100\nshards = 4\nhidden = [130, 9]";

struct Plain {
    recipe: Recipe,
    widths: Vec<usize>,
    data: Dataset,
}

impl Plain {
    fn layers<'a>(&self, mut rest: &'a [f64]) -> Vec<(ArrayView2<'a, f64>, ArrayView1<'a, f64>)> {
        let layer = |pair: &[usize]| {
            let weights = rest.split_off(..pair[0] * pair[1]).unwrap();
            let weights = ArrayView2::from_shape((pair[1], pair[0]), weights).unwrap();
            (weights, rest.split_off(..pair[1]).unwrap().into())
        };
        self.widths.windows(2).map(layer).collect()
    }

    /// The mean loss of a step's samples, and its gradient.
    fn loss_and_gradient(&self, parameters: &[f64], step: usize) -> (f64, Array1<f64>) {
        let batch = self.recipe.batch_size;
        let first = step % SAMPLES.div_ceil(batch) * batch;
        let (count, layers) = (batch.min(SAMPLES - first), self.layers(parameters));
        let [black, white] = self.recipe.pixel_range;
        let pixel = |(row, column): (usize, usize)| {
            black + (white - black) * f64::from(self.data.image(first + row)[column]) / 255.0
        };
        let [activate, slope]: [fn(f64) -> f64; 2] = match self.recipe.activation {
            recipe::Activation::Relu => [|x| x.max(0.0), |y| f64::from(y > 0.0)],
            recipe::Activation::Sigmoid => [|x| 1.0 / (1.0 + (-x).exp()), |y| y * (1.0 - y)],
            recipe::Activation::Tanh => [f64::tanh, |y| 1.0 - y * y],
        };
        let mut activations = vec![Array2::from_shape_fn((count, self.widths[0]), pixel)];
        for (index, (weights, biases)) in layers.iter().enumerate() {
            let sums = activations[index].dot(&weights.t()) + biases;
            activations.push(if index + 1 < layers.len() { sums.mapv(activate) } else { sums });
        }

        let exponentials = activations.pop().unwrap().exp();
        let row_sums = |values: &Array2<f64>| values.sum_axis(Axis(1)).insert_axis(Axis(1));
        let outputs = match self.recipe.output {
            Softmax => &exponentials / &row_sums(&exponentials),
            Sigmoid => &exponentials / (&exponentials + 1.0),
        };
        let (smoothing, [low, high]) = (self.recipe.label_smoothing, self.recipe.targets);
        let targets = Array2::from_shape_fn(outputs.dim(), |(row, class)| {
            let is_label = usize::from(self.data.labels()[first + row]) == class;
            let share =
                smoothing / outputs.ncols() as f64 + if is_label { 1.0 - smoothing } else { 0.0 };
            low + (high - low) * share
        });
        let errors = &outputs - &targets;
        let losses = match (self.recipe.loss, self.recipe.output) {
            (SquaredError, _) => errors.pow2() / 2.0,
            (CrossEntropy, Softmax) => -(&targets * outputs.ln()),
            (CrossEntropy, Sigmoid) => {
                -(&targets * outputs.ln() + (1.0 - &targets) * (1.0 - &outputs).ln())
            }
        };
        let deltas = match (self.recipe.loss, self.recipe.output) {
            (CrossEntropy, _) => errors,
            (SquaredError, Softmax) => &outputs * (&errors - &row_sums(&(&errors * &outputs))),
            (SquaredError, Sigmoid) => errors * &outputs * (1.0 - &outputs),
        };

        let (loss, mut deltas, mut gradient) =
            (losses.sum() / count as f64, deltas / count as f64, Vec::new());
        for ((weights, _), inputs) in layers.iter().zip(&activations).rev() {
            let by_weights = deltas.t().dot(inputs);
            gradient.splice(..0, by_weights.iter().copied().chain(deltas.sum_axis(Axis(0))));
            deltas = deltas.dot(weights) * inputs.mapv(slope);
        }
        (loss, gradient.into())
    }

    fn train(&self, mut parameters: Array1<f64>) -> Array1<f64> {
        let Recipe { learning_rate: rate, weight_decay: decay, betas, .. } = self.recipe;
        let (mut first, mut second) = (&parameters * 0.0, &parameters * 0.0);
        for step in 0..10 {
            let (_, mut gradient) = self.loss_and_gradient(parameters.as_slice().unwrap(), step);
            match self.recipe.optimizer {
                recipe::Optimizer::AdamW => parameters *= 1.0 - rate * decay,
                _ => gradient += &(&parameters * decay),
            }
            if self.recipe.optimizer == recipe::Optimizer::Sgd {
                first = first * self.recipe.momentum + gradient;
                parameters -= &(&first * rate);
            } else {
                first = first * betas[0] + &gradient * (1.0 - betas[0]);
                second = second * betas[1] + gradient.pow2() * (1.0 - betas[1]);
                let [mean_bias, square_bias] = betas.map(|beta| 1.0 - beta.powi(step as i32 + 1));
                let spread = (&second / square_bias).sqrt() + self.recipe.epsilon;
                parameters -= &(&first / mean_bias / spread * rate);
            }
        }
        parameters
    }
}

fn both(settings: &str) -> (Job, Plain, Array1<f64>) {
    let settings: Vec<String> = settings.split_whitespace().map(String::from).collect();
    let (recipe, data) = (Recipe::parse(BASE, &settings).unwrap(), Dataset::synthetic(SAMPLES, 1));
    let job =
        Job::new(recipe.clone(), Data { train: data.clone(), test: data.clone() }, None).unwrap();
    let start = widen(&job.model(&job.first_state()).parameters);
    let widths = job.plan.network.widths();
    (job, Plain { recipe, widths, data }, start)
}

fn widen(values: &[f32]) -> Array1<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

fn largest(values: Array1<f64>) -> f64 {
    assert!(values.iter().all(|value| value.is_finite()));
    values.abs().fold(0.0, |most, &value| value.max(most))
}

#[test]
fn gradients_agree_with_finite_differences() {
    for settings in [
        "hidden=[]",
        "hidden=[17,5] label_smoothing=0.1",
        "hidden=[17,5] activation=sigmoid pixel_range=[0.01,1]",
        "hidden=[17,5] activation=tanh pixel_range=[-3,3]",
        "hidden=[17] output=sigmoid label_smoothing=0.1",
        "hidden=[17] output=sigmoid loss=squared_error targets=[0.01,0.99]",
        "hidden=[17] loss=squared_error",
        "hidden=[113] batch_size=7",
        "hidden=[9,70,4] batch_size=200 shards=1",
    ] {
        let (job, plain, start) = both(settings);
        let (plan, count) = (&job.plan, job.plan.positions(0).len() as f64);
        let mut sums = vec![Line([f32::NAN; 16]); plan.network.lines()];
        let parameters = job.first_state().parameters(plan);
        let root = Node::root(plan.shards());
        let loss = job.trainer(Kernels::vector()).sum(&parameters, 0, root, &mut sums) / count;

        let loss_at = |index: usize, change: f64| {
            let mut moved = start.to_vec();
            moved[index] += change;
            plain.loss_and_gradient(&moved, 0).0
        };
        let slope = |index| (loss_at(index, 1e-7) - loss_at(index, -1e-7)) / 2e-7;
        let slopes = Array1::from_shape_fn(start.len(), slope);
        let error = largest(widen(&plan.network.unpack(&sums)) / count - &slopes);
        assert!(error < 1e-5 * largest(slopes), "{settings}: {error}");
        assert!((loss - loss_at(0, 0.0)).abs() < 1e-6, "{settings}");
    }
}

#[test]
fn ten_steps_of_each_optimizer_agree_with_float64() {
    for settings in [
        "learning_rate=0.5",
        "learning_rate=0.1 momentum=0.9 weight_decay=0.01",
        "optimizer=adam learning_rate=0.003 epsilon=1e-5",
        "optimizer=adam learning_rate=0.003 epsilon=1e-5 weight_decay=0.01",
        "optimizer=adamw learning_rate=0.003 epsilon=1e-5 weight_decay=0.5 betas=[0.8,0.9]",
        "learning_rate=0.1 batch_size=1 shards=1",
        "optimizer=adam epsilon=1e-5 batch_size=1 shards=1 activation=sigmoid",
    ] {
        let (job, plain, start) = both(settings);
        let trained = widen(&job.model(&job.train_alone(Kernels::vector()).unwrap()).parameters);
        let expected = plain.train(start.clone());
        let (error, moved) = (largest(trained - &expected), largest(expected - start));
        assert!(error < 1e-4 * moved, "{settings}: off by {error} after moving by {moved}");
    }
}

/// The plain network cannot know which units were dropped, so the tuned loss stands in for it.
#[test]
fn gradients_under_dropout_agree_with_finite_differences() {
    for activation in ["relu", "sigmoid", "tanh"] {
        let (job, ..) =
            both(&format!("hidden=[9,5] dropout=0.4 activation={activation} batch_size=8"));
        let (network, mut trainer) = (&job.plan.network, job.trainer(Kernels::vector()));
        let mut sum = |parameters: &[f32]| {
            let mut gradient = vec![Line::ZERO; network.lines()];
            let loss = trainer.sum(&network.pack(parameters), 0, Node::root(4), &mut gradient);
            (loss, widen(&network.unpack(&gradient)))
        };
        let start = job.model(&job.first_state()).parameters;
        let (loss, gradient) = sum(&start);
        let errors = Array1::from_shape_fn(start.len(), |index| {
            let [up, down] = [1e-3, -1e-3].map(|change| {
                let mut moved = start.clone();
                moved[index] += change;
                (sum(&moved).0 - loss) / f64::from(change)
            });
            // In float32 the step must be so long that one side of it may cross ReLU's kink.
            [up, down, (up + down) / 2.0]
                .map(|slope| (slope - gradient[index]).abs())
                .into_iter()
                .fold(f64::MAX, f64::min)
        });
        let error = largest(errors);
        assert!(error < 2e-3 * largest(gradient), "{activation}: {error}");
    }
}

#[test]
fn dropout_keeps_its_share_of_the_units() {
    let (job, ..) =
        both("hidden=[5000] activation=sigmoid dropout=0.3 batch_size=1 shards=1 steps=1");
    let [before, after] = [job.first_state(), job.train_alone(Kernels::vector()).unwrap()]
        .map(|state| job.model(&state));
    let moved = &after.layers()[1].0.row(0) - &before.layers()[1].0.row(0);
    assert!((1400..1600).contains(&moved.iter().filter(|&&change| change == 0.0).count()));
}

#[test]
fn initial_weights_are_as_the_manual_says() {
    for (settings, deviation, bound) in [
        ("init=uniform", (35f32 * 3.0).sqrt().recip(), 35f32.sqrt().recip()),
        ("init=normal", 35f32.sqrt().recip(), 1.0),
        ("init=normal init_sigma=outputs^-0.5", 0.05, 0.3),
        ("init=truncated_normal init_sigma=0.1", 0.088, 0.2),
        ("init=zeros", 0.0, 0.0),
    ] {
        let (job, ..) = both(&format!("hidden=[400] biases=false {settings}"));
        let start = job.model(&job.first_state());
        let weights = start.layers()[0].0;
        assert!((weights.std(0.0) - deviation).abs() <= 0.02 * deviation, "{settings}");
        assert!(weights.iter().all(|weight| weight.abs() <= bound), "{settings}");
        let trained = job.model(&job.train_alone(Kernels::vector()).unwrap());
        assert!(trained.layers().iter().all(|(_, biases)| biases.iter().all(|&bias| bias == 0.0)));
    }
}
