//! The bits that every processor must give. If a change moves them, raise `ARITHMETIC_VERSION`.

use std::path::Path;

use lockstep_common::{
    Data, Job, Kernels, Line, Node, Recipe, State, Sum, add_losses, self_check, update_parts,
};
use lockstep_formats::{Source, Split};

const GOLDEN: [(&str, &str); 15] = [
    (
        "steps=7 hidden=[40] optimizer=adamw sync_every=4 sync_warmup=2 stretch=0.2 slant=0.2",
        "23d6aa0b8142a1d8",
    ),
    ("steps=20 learning_rate=0.5", "95c3101fef67c5b8"),
    ("steps=5 hidden=[100] momentum=0.9 weight_decay=0.001 schedule=cosine", "fa34dbb54fd0b305"),
    ("steps=3 hidden=[130,17,33] optimizer=adam batch_size=333 shards=2", "d3c9f8402d83f876"),
    (
        "steps=3 hidden=[120,20] batch_size=130 label_smoothing=0.1 optimizer=adamw \
         learning_rate=0.006 betas=[0.9,0.99] weight_decay=0.01 schedule=linear warmup=0.1 \
         rotation=10 scale=0.1 shift=1",
        "1b3c35fc791b18b6",
    ),
    ("steps=3 hidden=[40] elastic_alpha=30 pixel_range=[-1,1]", "536474e290430095"),
    (
        "steps=50 hidden=[200] activation=sigmoid pixel_range=[0.01,1] batch_size=1",
        "c273c42919b202eb",
    ),
    ("steps=3 hidden=[70,50] activation=tanh pixel_range=[0,255]", "a8d40f03f9363511"),
    ("steps=3 hidden=[70,50] dropout=0.3 init=truncated_normal init_sigma=0.1", "ee07e962797130ba"),
    (
        "steps=9 hidden=[30] output=sigmoid loss=squared_error targets=[0.01,0.99] biases=false init=normal",
        "e9c5624a1a752ce6",
    ),
    (
        "steps=3 batch_size=70 shards=4 optimizer=adamw weight_decay=0.1 layers=['conv(16,5,2)',\
         'max_pool(2)','batch_norm','relu','conv(32,3)','max_pool(2)','batch_norm','relu',\
         'dense(30)','batch_norm','relu']",
        "1ca8b70a7747f410",
    ),
    (
        "steps=2 batch_size=19 shards=2 momentum=0.9 shift=2 mirror=true edges=reflect layers=[\
         'conv(7,(3,5),(3,4),1)','tanh','batch_norm','dropout(0.2)','conv(37,2,padding=1)','relu',\
         'conv(120,3,3)','sigmoid','max_pool(3,1,1)','global_max_pool']",
        "027128414ae8e22a",
    ),
    (
        "steps=5 batch_size=9 shards=2 sync_every=3 optimizer=adam \
         layers=['max_pool(4)','conv(6,3)','batch_norm','relu','max_pool(2)']",
        "7e13d76dde744e34",
    ),
    (
        "steps=3 batch_size=5 shards=4 layers=['dense(20)','batch_norm','tanh','dense(9)']",
        "ae469ae06edad74f",
    ),
    // The same network as `hidden=[70,50] activation=tanh` above, and so the same bits.
    (
        "steps=3 layers=['dense(70)','tanh','dense(50)','tanh'] pixel_range=[0,255]",
        "a8d40f03f9363511",
    ),
];

/// On MNIST's test images, which load faster.
fn job(settings: &str) -> Job {
    let mnist = Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/mnist");
    let test = Source::new(mnist).read(Split::Test).unwrap();
    let settings: Vec<String> = settings.split_whitespace().map(String::from).collect();
    Job::new(Recipe::parse("", &settings).unwrap(), Data { train: test.clone(), test }, None)
        .unwrap()
}

/// Sums each shard apart from a published state, as the largest cluster would, and updates parts
/// that end inside tiles, out of order.
fn train_by_shard(job: &Job) -> State {
    let (plan, kernels) = (&job.plan, Kernels::vector());
    let (mut trainer, mut state) = (job.trainer(kernels), job.first_state());
    let mut published = state.parameters(plan);
    while state.step < plan.steps() {
        let nodes = (0..plan.shards()).map(|shard| Node::new(shard, 1, plan.shards()).unwrap());
        let (sums, losses): (Vec<Sum>, Vec<f64>) =
            nodes.clone().map(|node| trainer.sum(&published, state.step, node)).unzip();
        let part = |lines: std::ops::Range<usize>| {
            let slice = |sum: &Sum| Sum { values: sum.values.slice(lines.clone()), ..*sum };
            (lines.start, sums.iter().map(slice).collect())
        };
        let (lines, mut next) = (plan.network.lines(), vec![Line::ZERO; plan.published_lines()]);
        let (values, prepared) = next.split_at_mut(plan.state_lines());
        values.copy_from_slice(&state.values);
        for parts in [&[part(0..1), part(lines / 2..lines)][..], &[], &[part(1..lines / 2)]] {
            assert!(update_parts(plan, kernels, state.step, parts, values));
        }
        if !prepared.is_empty() {
            plan.network.prepare(kernels, values, prepared);
        }
        published = next.into();
        state.values = published.slice(0..plan.state_lines());
        state.advance(plan, add_losses(nodes.zip(losses)), true).unwrap();
    }
    state
}

#[test]
fn fingerprints_are_golden_on_any_kernels_and_threads() {
    let mut wrong = Vec::new();
    for (settings, golden) in GOLDEN {
        let job = job(settings);
        let mut states = vec![train_by_shard(&job)];
        for (threads, kernels) in Kernels::available().into_iter().enumerate() {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads + 1).build().unwrap();
            states.push(pool.install(|| job.train_alone(kernels)).unwrap());
        }
        let found = states.iter().map(|state| job.model(state).fingerprint());
        wrong.extend(found.filter(|found| found != golden).map(|found| (golden, found)));
    }
    assert_eq!(wrong, []);
}

#[test]
fn the_self_check_is_golden() {
    for kernels in Kernels::available() {
        assert_eq!(self_check(kernels).unwrap(), "60c1a2227040360f e6a71c9126ff8858");
    }
}

#[test]
fn a_batch_too_large_to_hold_at_once_gives_the_same_bits() {
    let job = job("hidden=[300] batch_size=9000 shards=32 epochs=1");
    let alone = job.train_alone(Kernels::vector()).unwrap();
    assert_eq!(job.model(&alone), job.model(&train_by_shard(&job)));
}

#[test]
fn a_sum_whose_trunk_is_begun_early_and_finished_late_is_the_same() {
    // Each shard is a group of its own.
    let job = job(
        "batch_size=128 layers=['conv(48,3)','dropout(0.1)','max_pool(4)','batch_norm','dense(9)']",
    );
    let (plan, parameters) = (&job.plan, job.first_state().parameters(&job.plan));
    let (trunk, lines) = (plan.trunk_lines(), plan.network.lines());
    assert!(trunk > 0 && plan.group_shards(1) == 1);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let (root, mut trainer) = (Node::root(2), job.trainer(Kernels::vector()));
    // Only the last head start fits what is then asked for.
    for (step, node) in [(0, root), (1, Node::new(1, 1, 2).unwrap()), (1, root)] {
        pool.install(|| {
            let (expected, loss) = trainer.sum(&parameters, 1, root);
            let mut found = vec![Line::ZERO; lines];
            trainer.begin_sum(&parameters[..trunk], step, node);
            assert_eq!(trainer.compute_sum_but_trunk(&parameters, 1, root), loss);
            trainer.write_sum(trunk..lines, &mut found[trunk..]);
            trainer.finish_sum(&parameters, 1, root);
            trainer.write_sum(0..trunk, &mut found[..trunk]);
            assert!(found == *expected.values, "{step}, {node:?}");
        });
    }
}

/// Folders are named by it, so a change would orphan what users have stored.
#[test]
fn a_job_id_is_golden() {
    assert_eq!(job("hidden=[3] seed=7").id, "fc14092be178");
}
