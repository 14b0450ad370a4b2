//! Checks the fast passes and the optimizers against the layers' plain float64 references.

use ndarray::{Array1, Array2, Axis};

use super::job::Job;
use super::plan::Plan;
use super::recipe::{self, Recipe};
use super::tree::Node;
use crate::data::dataset::{Data, Dataset};
use crate::data::image::Shape;
use crate::kernels::Kernels;
use crate::random::{Purpose, Random};
use crate::tensor::Line;

/// Without shuffling, step `t` takes the samples from `t * batch_size` on.
const SAMPLES: usize = 230;
const BASE: &str = "shuffle = false\nsteps = 10\nbatch_size = 100\nshards = 4\nhidden = [130, 9]";

struct Plain {
    plan: Plan,
    data: Dataset,
}

impl Plain {
    /// The mean loss of a step's samples, and its gradient. In the places of the running statistics
    /// it has the step's own.
    fn loss_and_gradient(&self, parameters: &[f64], step: usize) -> (f64, Array1<f64>) {
        let (positions, shards) = (self.plan.positions(step as u64), self.plan.shards() as usize);
        let (mut loss, mut gradient) = (0.0, Array1::zeros(parameters.len()));
        for shard in 0..shards {
            let samples: Vec<_> =
                positions.clone().filter(|index| index % shards == shard).collect();
            if !samples.is_empty() {
                let epoch = step as u64 / self.plan.steps_per_epoch();
                let (own_loss, own_gradient) = self.shard_sums(parameters, epoch, &samples);
                (loss, gradient) = (loss + own_loss, gradient + own_gradient);
            }
        }
        (loss / positions.len() as f64, gradient / positions.len() as f64)
    }

    fn shard_sums(
        &self,
        mut parameters: &[f64],
        epoch: u64,
        samples: &[usize],
    ) -> (f64, Array1<f64>) {
        let Recipe { seed, pixel_range: [black, white], .. } = self.plan.recipe;
        let stream = |&sample: &usize| Random::new(seed, Purpose::Dropout, epoch, sample as u64);
        let mut streams: Vec<_> = samples.iter().map(stream).collect();
        let pixel = |(row, column): (usize, usize)| {
            black + (white - black) * f64::from(self.data.image(samples[row])[column]) / 255.0
        };

        let mut values = Array2::from_shape_fn((samples.len(), self.data.shape().pixels()), pixel);
        let mut backward_passes = Vec::new();
        for layer in self.plan.network.layers() {
            let own_count = layer.packing().map_or(0, |packing| packing.parameters());
            let own = parameters.split_off(..own_count).unwrap();
            let (outputs, backward) = layer.reference(own, &mut streams, values);
            values = outputs;
            backward_passes.push(backward);
        }

        let labels: Vec<_> = samples.iter().map(|&sample| self.data.labels()[sample]).collect();
        let (loss, mut deltas) = self.plan.recipe.criterion().reference(values, &labels);
        let mut gradient = Vec::new();
        for backward in backward_passes.into_iter().rev() {
            let (input_deltas, own) = backward(deltas);
            deltas = input_deltas;
            gradient.splice(..0, own);
        }
        (loss, gradient.into())
    }

    /// For each parameter, 1 if it is a running statistic and else 0.
    fn statistics(&self) -> Array1<f64> {
        let tensors = self.plan.network.parameter_shapes().map(|(name, shape)| {
            std::iter::repeat_n(f64::from(name.contains("running")), shape.iter().product())
        });
        tensors.flatten().collect()
    }

    fn train(&self, mut parameters: Array1<f64>) -> Array1<f64> {
        let Recipe { learning_rate: rate, weight_decay: decay, betas, batch_size, .. } =
            self.plan.recipe;
        let (mut first, mut second) = (&parameters * 0.0, &parameters * 0.0);
        for step in 0..10 {
            let (_, mut gradient) = self.loss_and_gradient(parameters.as_slice().unwrap(), step);
            let size = self.plan.positions(step as u64).len() as f64 / batch_size as f64;
            let share = 0.1 * size / (1.0 - 0.9f64.powi(step as i32 + 1));
            let running = &parameters * (1.0 - share) + &gradient * share;
            match self.plan.recipe.optimizer {
                recipe::Optimizer::AdamW => parameters *= 1.0 - rate * decay,
                _ => gradient += &(&parameters * decay),
            }
            if self.plan.recipe.optimizer == recipe::Optimizer::Sgd {
                first = first * self.plan.recipe.momentum + gradient;
                parameters -= &(&first * rate);
            } else {
                first = first * betas[0] + &gradient * (1.0 - betas[0]);
                second = second * betas[1] + gradient.pow2() * (1.0 - betas[1]);
                let [mean_bias, square_bias] = betas.map(|beta| 1.0 - beta.powi(step as i32 + 1));
                let spread = (&second / square_bias).sqrt() + self.plan.recipe.epsilon;
                parameters -= &(&first / mean_bias / spread * rate);
            }
            parameters = parameters * (1.0 - self.statistics()) + running * self.statistics();
        }
        parameters
    }
}

/// Every kind of layer, with sizes that fill no line and no mask.
const ALL_LAYERS: &str = "layers=['conv(6,(2,3),padding=1)','batch_norm','relu','dropout(0.2)',\
    'conv(19,3,stride=(1,2),padding=2)','max_pool(2)','tanh','batch_norm','conv(5,2,padding=1)',\
    'sigmoid','max_pool(3,1,1)','global_max_pool','dense(7)','batch_norm','relu']";

/// The word `colour` among the settings asks for speckled colour images, which have no ties.
fn both(settings: &str) -> (Job, Plain, Array1<f64>) {
    let mut data = Dataset::synthetic(SAMPLES, 1);
    if settings.contains("colour") {
        let (shape, mut random) =
            (Shape { height: 6, width: 5, channels: 3 }, Random::new(0, Purpose::Testing, 0, 0));
        let pixels = (0..SAMPLES * shape.pixels()).map(|_| random.below(256) as u8).collect();
        let labels: Vec<u32> = data.labels().iter().map(|&label| label.into()).collect();
        data = Dataset::unlabelled(shape, pixels).unwrap().with_labels(&labels).unwrap();
    }
    let settings = settings.split_whitespace().filter(|&word| word != "colour");
    let recipe = Recipe::parse(BASE, &settings.map(String::from).collect::<Vec<_>>()).unwrap();
    let job = Job::new(recipe, Data { train: data.clone(), test: data.clone() }, None).unwrap();
    let start = widen(&job.model(&job.first_state()).parameters);
    let plain = Plain { plan: job.plan.clone(), data };
    (job, plain, start)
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
        "hidden=[70,5] dropout=0.4 batch_size=8",
        "hidden=[17,5] dropout=0.4 activation=sigmoid",
        "hidden=[17,5] dropout=0.4 activation=tanh",
        "hidden=[9,70,4] batch_size=200 shards=1",
        "colour batch_size=5 shards=1 layers=['conv(4,3)']",
        "batch_size=40 shards=2 layers=['conv(17,(1,4),2,(0,3))','tanh','conv(2,1)']",
        "colour batch_size=8 layers=['conv(3,2)','relu','max_pool(2,1)','max_pool(2)']",
        "colour batch_size=8 layers=['max_pool(2,2,1)','conv(2,2)','global_max_pool']",
        "colour batch_size=36 shards=2 layers=['batch_norm','dropout(0.3)','dropout(0.1)']",
        "colour batch_size=8 layers=['dropout(0.3)','tanh','conv(2,5,padding=4)','tanh','sigmoid']",
        "batch_size=140 shards=1 layers=['dense(5)','dropout(0.2)','dense(4)','batch_norm','dense(3)']",
        "colour batch_size=9 shards=1 layers=['tanh','dense(3)','batch_norm']",
        "batch_size=5 layers=['dense(5)','batch_norm','tanh']",
        &format!("colour batch_size=6 shards=2 {ALL_LAYERS}"),
    ] {
        let (job, plain, start) = both(settings);
        let (plan, count) = (&job.plan, job.plan.positions(0).len() as f64);
        let mut sums = vec![Line([f32::NAN; 16]); plan.network.lines()];
        let parameters = job.first_state().parameters(plan);
        let root = Node::root(plan.shards());
        let mut trainer = job.trainer(Kernels::vector());
        let loss = trainer.compute_sum(&parameters, 0, root) / count;
        for lines in plan.network.cut(3) {
            trainer.write_sum(lines.clone(), &mut sums[lines]);
        }

        let loss_at = |index: usize, change: f64| {
            let mut moved = start.to_vec();
            moved[index] += change;
            plain.loss_and_gradient(&moved, 0).0
        };
        let slope = |index| (loss_at(index, 1e-7) - loss_at(index, -1e-7)) / 2e-7;
        let is_trained = 1.0 - plain.statistics();
        let slopes = Array1::from_shape_fn(start.len(), slope) * &is_trained;
        let error = largest(widen(&plan.network.unpack(&sums)) / count * is_trained - &slopes);
        assert!(error < 1e-5 * largest(slopes), "{settings}: {error}");
        assert!((loss - loss_at(0, 0.0)).abs() < 1e-6, "{settings}");
    }
}

#[test]
fn ten_steps_of_each_optimizer_agree_with_float64() {
    for settings in [
        "learning_rate=0.5",
        "learning_rate=0.5 dropout=0.3",
        "learning_rate=0.1 momentum=0.9 weight_decay=0.01",
        "optimizer=adam learning_rate=0.003 epsilon=1e-5",
        "optimizer=adam learning_rate=0.003 epsilon=1e-5 weight_decay=0.01",
        "optimizer=adamw learning_rate=0.003 epsilon=1e-5 weight_decay=0.5 betas=[0.8,0.9]",
        "learning_rate=0.1 batch_size=1 shards=1",
        "optimizer=adam epsilon=1e-5 batch_size=1 shards=1 activation=sigmoid",
        &format!("colour learning_rate=0.01 momentum=0.5 weight_decay=0.1 {ALL_LAYERS}"),
        &format!(
            "colour optimizer=adamw learning_rate=0.003 epsilon=1e-3 weight_decay=0.5 {ALL_LAYERS}"
        ),
        // Each epoch's last step has one sample in two shards, and none in the others.
        "batch_size=76 learning_rate=0.1 layers=['conv(2,3)','batch_norm','dense(5)','batch_norm']",
        "colour layers=['conv(130,2)','relu','conv(20,3,padding=1)','max_pool(2)','relu']",
        "batch_size=1 shards=1 layers=['conv(2,3)','batch_norm','relu']",
    ] {
        let (job, plain, start) = both(settings);
        let trained = widen(&job.model(&job.train_alone(Kernels::vector()).unwrap()).parameters);
        let expected = plain.train(start.clone());
        let (error, moved) = (largest(trained - &expected), largest(expected - start));
        assert!(error < 1e-4 * moved, "{settings}: off by {error} after moving by {moved}");
    }
}

/// Takes the differences of the fast loss itself, so it holds whichever units are dropped.
#[test]
fn gradients_under_dropout_agree_with_finite_differences() {
    for activation in ["relu", "sigmoid", "tanh"] {
        let (job, ..) =
            both(&format!("hidden=[9,5] dropout=0.4 activation={activation} batch_size=8"));
        let (network, mut trainer) = (&job.plan.network, job.trainer(Kernels::vector()));
        let mut sum = |parameters: &[f32]| {
            let (gradient, loss) = trainer.sum(&network.pack(parameters), 0, Node::root(4));
            (loss, widen(&network.unpack(&gradient.values)))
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
    let moved = &after.tensors()[2].1 - &before.tensors()[2].1;
    let moved = moved.index_axis(Axis(0), 0);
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
        let (_, weights) = &start.tensors()[0];
        assert!((weights.std(0.0) - deviation).abs() <= 0.02 * deviation, "{settings}");
        assert!(weights.iter().all(|weight| weight.abs() <= bound), "{settings}");
        let trained = job.model(&job.train_alone(Kernels::vector()).unwrap());
        for (_, biases) in [1, 3].map(|index| trained.tensors().remove(index)) {
            assert!(biases.iter().all(|&bias| bias == 0.0));
        }
    }
}
