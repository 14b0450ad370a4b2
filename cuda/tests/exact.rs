//! The GPU against the processor. These need a GPU, or `cuda/emulator/run`, and `--ignored`.

use lockstep_common::{
    Data, Dataset, Diverged, Job, Kernels, Line, Node, Purpose, Random, Recipe, Shape, State, Sum,
};
use lockstep_cuda::{Device, Trainer, is_out_of_memory};

const RECIPES: [&str; 10] = [
    "epochs=2 hidden=[9] optimizer=adam batch_size=37 shards=4 sync_every=2 sync_warmup=1",
    "epochs=2 learning_rate=0.5",
    "epochs=1 hidden=[100] momentum=0.9 weight_decay=0.001 schedule=cosine shards=16",
    "steps=2 hidden=[130,17,33] optimizer=adam batch_size=133 shards=1 weight_decay=0.1",
    "steps=3 hidden=[20] label_smoothing=0.1 optimizer=adamw weight_decay=0.1 rotation=180 scale=0.2 shift=1",
    "steps=3 hidden=[20] elastic_alpha=9 elastic_sigma=2 stretch=0.2 slant=0.3 pixel_range=[-1,1] loss=squared_error",
    "steps=9 hidden=[20] activation=sigmoid pixel_range=[0.01,1] batch_size=1 output=sigmoid",
    "steps=3 hidden=[70,20] activation=tanh pixel_range=[0,255] dropout=0.3",
    "steps=3 hidden=[30] output=sigmoid loss=squared_error targets=[0.01,0.99] biases=false init=normal",
    "steps=2 hidden=[3,3,3,3,3,3,3,3,3] activation=sigmoid dropout=0.1 batch_size=256 shards=256",
];

/// On 150 speckled colour images of 37 classes, which fill no tile and leave a short last step.
fn job(settings: &str) -> Job {
    let (shape, mut random) =
        (Shape { height: 3, width: 19, channels: 3 }, Random::new(0, Purpose::Testing, 0, 0));
    let pixels = (0..150 * shape.pixels()).map(|_| random.below(512).saturating_sub(256) as u8);
    let labels: Vec<u32> = (0..150).map(|index| index % 37).collect();
    let train = Dataset::unlabelled(shape, pixels.collect()).unwrap().with_labels(&labels).unwrap();
    let settings: Vec<String> = settings.split_whitespace().map(String::from).collect();
    Job::new(Recipe::parse("", &settings).unwrap(), Data { test: train.clone(), train }, None)
        .unwrap()
}

fn assert_as_on_the_processor(job: &Job, found: State, what: &str) {
    let expected = job.train_alone(Kernels::vector()).unwrap();
    let bytes = |state: &State| AsRef::<[u8]>::as_ref(&state.values).to_vec();
    assert!(bytes(&found) == bytes(&expected), "other parameters or moments: {what}");
    assert_eq!((found.step, found.epoch_loss), (expected.step, expected.epoch_loss), "{what}");
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_recipe_gives_the_processors_bits() {
    let device = Device::open().unwrap();
    for (settings, device) in RECIPES.into_iter().zip(device.with_each_tile().skip(2)) {
        let job = job(settings);
        assert_as_on_the_processor(&job, Trainer::train_alone(&device, &job).unwrap(), settings);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_tile_and_the_fastest_give_the_processors_bits() {
    let (device, job) = (
        Device::open().unwrap(),
        job("steps=2 hidden=[170] optimizer=adam dropout=0.1 batch_size=141"),
    );
    for (index, device) in device.with_each_tile().chain([device.clone()]).enumerate() {
        let state = Trainer::train_alone(&device, &job).unwrap();
        assert_as_on_the_processor(&job, state, &format!("tile {index}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sums_of_a_gpu_and_of_a_processor_add_up_to_the_same_step() {
    let job = job("steps=3 hidden=[40] shards=8 shift=1 dropout=0.1 optimizer=adam");
    let (plan, kernels) = (&job.plan, Kernels::vector());
    let mut gpu =
        Trainer::new(&Device::open().unwrap().with_each_tile().last().unwrap(), plan.clone())
            .unwrap();
    gpu.hold(job.all_shards()).unwrap();
    let (mut processor, mut state) = (job.trainer(kernels), job.first_state());
    while state.step < plan.steps() {
        let sums = [(0, 1), (1, 1), (2, 2), (4, 4)].map(|(first, count)| {
            let (node, mut gradient) =
                (Node::new(first, count, 8).unwrap(), vec![Line::ZERO; plan.network.lines()]);
            let loss = match first {
                0 => processor.sum(&state.parameters(plan), state.step, node, &mut gradient),
                _ => gpu.sum(&state.parameters(plan), state.step, node, &mut gradient).unwrap(),
            };
            Sum { node, loss, gradient: gradient.into() }
        });
        state.apply(plan, kernels, &sums).unwrap();
    }
    assert_as_on_the_processor(&job, state, "sums");
}

#[test]
#[ignore = "needs a GPU"]
fn a_lease_can_be_read_and_dropped_while_steps_are_under_way() {
    let job = job("epochs=5 hidden=[9] batch_size=50 momentum=0.5");
    let mut trainer = Trainer::new(&Device::open().unwrap(), job.plan.clone()).unwrap();
    trainer.hold(job.all_shards()).unwrap();
    let mut state = job.first_state();
    for (until_step, reached) in [(1, 1), (15, 3), (15, 6), (8, 8), (15, 9), (15, 12), (15, 15)] {
        trainer.begin(&state).unwrap();
        trainer.advance(&mut state, until_step).unwrap();
        trainer.read_values(state.values.make_mut()).unwrap();
        assert_eq!(state.step, reached);
    }
    assert_as_on_the_processor(&job, state, "lease");
}

#[test]
#[ignore = "needs a GPU"]
fn a_job_diverges_at_the_same_step() {
    let job = job("hidden=[9] learning_rate=1e12");
    let found = Trainer::train_alone(&Device::open().unwrap(), &job).unwrap_err();
    assert_eq!(
        found.downcast::<Diverged>().unwrap(),
        job.train_alone(Kernels::vector()).unwrap_err()
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_job_that_does_not_fit_leaves_the_device_as_it_was() {
    let (device, small) = (Device::open().unwrap(), job("steps=1"));
    let recipe =
        Recipe::parse("hidden = [65536]\nbatch_size = 3000000\nshards = 1024", &[]).unwrap();
    let huge = lockstep_common::Plan::new(recipe, Shape::grey(1, 1), 2, 3_000_000).unwrap();
    assert!(is_out_of_memory(&Trainer::new(&device, huge).err().unwrap()));
    assert_as_on_the_processor(
        &small,
        Trainer::train_alone(&device, &small).unwrap(),
        "afterwards",
    );
}
