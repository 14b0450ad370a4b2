//! The GPU against the processor. These need a GPU, or `cuda/emulator/run`, and `--ignored`.

use lockstep_common::device::{Declined, Device};
use lockstep_common::{
    Data, Dataset, Diverged, Job, Kernels, Line, Node, Plan, Purpose, Random, Recipe, Shape, State,
    Trainer, add_losses, update_parts,
};
use lockstep_cuda::Gpu;

const RECIPES: [&str; 12] = [
    "epochs=2 hidden=[9] optimizer=adam batch_size=37 shards=4 sync_every=2 sync_warmup=1",
    "epochs=2 learning_rate=0.5",
    "epochs=1 hidden=[100] momentum=0.9 weight_decay=0.001 schedule=cosine shards=16 shuffle=false",
    "steps=2 hidden=[130,17,33] optimizer=adam batch_size=133 shards=1 weight_decay=0.1",
    "steps=3 hidden=[20] label_smoothing=0.1 optimizer=adamw weight_decay=0.1 rotation=180 scale=0.2 shift=1",
    "steps=3 hidden=[20] elastic_alpha=9 elastic_sigma=2 stretch=0.2 slant=0.3 pixel_range=[-1,1] loss=squared_error",
    "steps=9 hidden=[20] activation=sigmoid pixel_range=[0.01,1] batch_size=1 output=sigmoid",
    "steps=3 hidden=[70,21] activation=tanh pixel_range=[0,255] dropout=0.3",
    "steps=3 hidden=[30] output=sigmoid loss=squared_error targets=[0.01,0.99] biases=false init=normal",
    "steps=2 hidden=[3,3,3,3,3,3,3,3,3] activation=sigmoid dropout=0.1 batch_size=256 shards=256",
    "epochs=1 hidden=[5] batch_size=74 shards=2 sync_every=3 momentum=0.5 validation=1",
    "steps=2 hidden=[1,300] batch_size=1024 shards=1024 optimizer=adam",
];

/// Up to 16 classes have a kernel of their own.
const CLASSES: [u32; 2] = [10, 37];

fn gpu() -> Gpu {
    Gpu::new(Kernels::vector()).unwrap()
}

/// On 150 speckled colour images, which fill no tile and leave a short last step.
fn job(settings: &str, classes: u32) -> Job {
    let (shape, mut random) =
        (Shape { height: 3, width: 19, channels: 3 }, Random::new(0, Purpose::Testing, 0, 0));
    let pixels = (0..150 * shape.pixels()).map(|_| random.below(512).saturating_sub(256) as u8);
    let labels: Vec<u32> = (0..150).map(|index| index % classes).collect();
    let train = Dataset::unlabelled(shape, pixels.collect()).unwrap().with_labels(&labels).unwrap();
    let settings: Vec<String> = settings.split_whitespace().map(String::from).collect();
    Job::new(Recipe::parse("", &settings).unwrap(), Data { test: train.clone(), train }, None)
        .unwrap()
}

fn values(job: &Job, trainer: &Trainer) -> Vec<u32> {
    let mut values = vec![Line::ZERO; job.plan.state_lines()];
    trainer.write_values(&mut values).unwrap();
    bytemuck::cast_slice(&values).to_vec()
}

/// Takes each lease's steps on the GPU and on the processor, and compares all that they leave. A
/// lease is its end as the GPU first hears of it, and then as it hears of it after one run.
#[track_caller]
fn check_leases(gpu: &Gpu, job: &Job, ends: &[(u64, u64)], what: &str) {
    let [mut found, mut expected] = [gpu as &dyn Device, &Kernels::vector()].map(|device| {
        let (mut trainer, mut state) = (job.trainer(device).unwrap(), job.first_state());
        trainer.resume(&mut state).unwrap();
        (trainer, state)
    });
    for &(mut end, later_end) in ends {
        while found.1.step < end {
            found.0.advance(&mut found.1, end).unwrap();
            assert!(found.1.step <= end, "{what}");
            while expected.1.step < found.1.step {
                expected.0.advance(&mut expected.1, end).unwrap();
            }
            let totals = |state: &State| (state.step, state.epoch_loss);
            assert_eq!(totals(&found.1), totals(&expected.1), "{what}");
            assert!(values(job, &found.0) == values(job, &expected.0), "other values: {what}");
            if job.plan.is_epoch_end(found.1.step) {
                let correct = expected.0.count_correct().unwrap();
                assert_eq!(found.0.count_correct().unwrap(), correct, "{what}");
            }
            end = later_end;
        }
    }
}

#[track_caller]
fn check(gpu: &Gpu, job: &Job, what: &str) {
    check_leases(gpu, job, &[(job.plan.steps(), job.plan.steps())], what);
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_recipe_gives_the_processors_bits() {
    let gpus: Vec<_> = gpu().with_each_tile().collect();
    for (settings, gpu) in RECIPES.into_iter().zip(gpus.iter().cycle()) {
        for classes in CLASSES {
            check(gpu, &job(settings, classes), &format!("{settings}, {classes} classes"));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_tile_and_the_fastest_give_the_processors_bits() {
    let job =
        job("steps=2 hidden=[170,135] optimizer=adam dropout=0.1 batch_size=141 shards=16", 37);
    for (index, gpu) in gpu().with_each_tile().chain([gpu()]).enumerate() {
        check(&gpu, &job, &format!("tile {index}"));
    }
    check(&Gpu::without_overlap(Kernels::vector()).unwrap(), &job, "without overlap");
}

#[test]
#[ignore = "needs a GPU"]
fn sums_of_a_gpu_and_of_a_processor_add_up_to_the_same_step() {
    let (gpu, kernels) = (gpu().with_each_tile().last().unwrap(), Kernels::vector());
    for settings in ["hidden=[41] shift=1 dropout=0.1 optimizer=adam", "sync_every=2 biases=false"]
    {
        let job = job(&format!("steps=3 shards=8 {settings}"), 10);
        let mut trainers =
            [&kernels as &dyn Device, &gpu].map(|device| job.trainer(device).unwrap());
        let (plan, mut state) = (&job.plan, job.first_state());
        while state.step < plan.steps() {
            let nodes = [(0, 1), (1, 1), (2, 2), (4, 4)].map(|(a, b)| Node::new(a, b, 8).unwrap());
            let mut sum = |node: Node| {
                trainers[node.first().min(1) as usize].sum(&state.values, state.step, node).unwrap()
            };
            let (sums, losses): (Vec<_>, Vec<_>) = nodes.map(&mut sum).into_iter().unzip();
            assert!(update_parts(plan, kernels, state.step, &[(0, sums)], state.values.make_mut()));
            state.advance(plan, add_losses(nodes.into_iter().zip(losses)), true).unwrap();
        }
        let alone = job.train_alone(kernels).unwrap();
        assert!(*state.values == *alone.values && state.epoch_loss == alone.epoch_loss);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_leases_end_can_move_while_steps_are_under_way() {
    let job = job("epochs=4 hidden=[9] batch_size=10 momentum=0.5 validation=20", 10);
    let mut ends = vec![(1, 1), (52, 15), (52, 26)];
    ends.extend((27..=52).step_by(5).map(|end| (end, end)));
    check_leases(&gpu(), &job, &ends, "a few leases");
    // Runs of more lengths than there are graphs for.
    let job = self::job("epochs=2 batch_size=1", 10);
    let ends: Vec<_> = (1..24).map(|count| count * (count + 1) / 2).map(|end| (end, end)).collect();
    check_leases(&gpu(), &job, &ends, "many leases");
}

#[test]
#[ignore = "needs a GPU"]
fn a_job_diverges_at_the_same_step() {
    for classes in CLASSES {
        let job = job("hidden=[9] learning_rate=1e12", classes);
        let found = job.train_on(&gpu()).unwrap_err().downcast::<Diverged>().unwrap();
        assert_eq!(found, job.train_alone(Kernels::vector()).unwrap_err());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_job_that_does_not_fit_is_declined_and_leaves_the_device_as_it_was() {
    let recipe = Recipe::parse("hidden = [65536]\nbatch_size = 3000000\nshards = 1024", &[]);
    let huge = Plan::new(recipe.unwrap(), Shape::grey(1, 1), 2, 3_000_000).unwrap();
    let gpu = gpu();
    assert!(gpu.open(&huge, &[]).err().unwrap().is::<Declined>());
    check(&gpu, &job("steps=1", 10), "afterwards");
}

#[test]
#[ignore = "needs a GPU"]
fn what_the_kernels_cannot_compute_is_declined() {
    let gpu = gpu();
    for settings in [
        "layers=['conv(2,2)']",
        "layers=['dense(4)','batch_norm','relu']",
        "layers=['dropout(0.1)','dense(4)','relu']",
        "layers=['dense(4)','dropout(0.1)','tanh']",
        "layers=['dense(4)','dense(4)']",
        "mirror=true",
        "shift=1 edges=reflect",
    ] {
        assert!(
            gpu.open(&job(settings, 10).plan, &[]).err().unwrap().is::<Declined>(),
            "{settings}"
        );
    }
    check(
        &gpu,
        &job("steps=2 layers=['dense(5)','tanh','dropout(0.2)','dense(4)','relu']", 10),
        "mixed",
    );
}
