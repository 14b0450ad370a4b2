//! Checks local steps against what defines them: a plain job for each shard and round, and a mean.

use lockstep_common::{Data, Dataset, Diverged, Job, Kernels, Model, Recipe};

const BASE: &str = "shuffle = false\nhidden = [130, 9]\nlearning_rate = 0.02";

fn job(settings: &str, train: Dataset, start: Option<Model>) -> Job {
    let settings: Vec<String> = settings.split_whitespace().map(String::from).collect();
    let data = Data { test: train.clone(), train };
    Job::new(Recipe::parse(BASE, &settings).unwrap(), data, start).unwrap()
}

fn train(job: &Job) -> Model {
    job.model(&job.train_alone(Kernels::vector()).unwrap())
}

#[test]
fn a_round_is_the_mean_of_plain_jobs_that_start_from_the_published_model() {
    // Seven steps of 40 samples and one of 12, in rounds of five and of three.
    let data = Dataset::synthetic(292, 1);
    for optimizer in ["momentum=0.9", "optimizer=adamw weight_decay=0.1", "biases=false"] {
        let local =
            format!("{optimizer} epochs=2 batch_size=40 shards=4 sync_every=5 sync_warmup=1");
        let local = job(&local, data.clone(), None);
        let mut model = local.model(&local.first_state());
        for (positions, steps) in [(0..200, 5), (200..292, 3), (0..200, 5), (200..292, 3)] {
            let plain =
                format!("{optimizer} epochs=1 batch_size=10 warmup={}", 2.0 / f64::from(steps));
            let [a, b, c, d] = [0, 1, 2, 3].map(|shard| {
                let own = data.select(positions.clone().skip(shard).step_by(4));
                train(&job(&plain, own, Some(model.clone()))).parameters
            });
            model.parameters =
                (0..a.len()).map(|i| ((a[i] + b[i]) + (c[i] + d[i])) / 4.0).collect();
        }
        assert_eq!(train(&local).fingerprint(), model.fingerprint(), "{optimizer}");
    }
}

#[test]
fn a_shard_with_no_sample_in_a_round_keeps_the_published_model() {
    // The epoch's second round has one sample, which the first of the two shards takes.
    let data = Dataset::synthetic(21, 1);
    let local = "batch_size=10 shards=2 sync_every=2 weight_decay=0.1";
    let published = train(&job(&format!("{local} steps=2"), data.clone(), None));
    // A job needs two classes, so a second sample follows, which its one step never reaches.
    let plain = "batch_size=1 steps=1 weight_decay=0.1";
    let copy = train(&job(plain, data.select([20, 0].into_iter()), Some(published.clone())));
    let mean = copy.parameters.iter().zip(&published.parameters).map(|(a, b)| (a + b) / 2.0);
    assert!(mean.eq(train(&job(&format!("{local} steps=3"), data, None)).parameters));
}

#[test]
fn a_copy_that_diverges_fails_the_job_at_the_end_of_its_round() {
    let job = job(
        "learning_rate=1e30 batch_size=10 shards=2 sync_every=7",
        Dataset::synthetic(100, 1),
        None,
    );
    assert_eq!(job.train_alone(Kernels::vector()).unwrap_err(), Diverged { step: 7 });
}
