//! Model files, whole and damaged.

use lockstep_common::{Data, Dataset, Job, Kernels, Model, Purpose, Random, Recipe};

fn model() -> Model {
    let data = Data { train: Dataset::synthetic(9, 1), test: Dataset::synthetic(9, 2) };
    let job = Job::new(
        Recipe::parse("hidden = [4]\nactivation = 'tanh'\npixel_range = [-1, 0.3]", &[]).unwrap(),
        data,
        None,
    )
    .unwrap();
    job.model(&job.first_state())
}

#[test]
fn a_model_file_has_the_documented_tensors_and_loads_back() {
    let file = tempfile::NamedTempFile::new().unwrap();
    model().save(file.path()).unwrap();
    assert_eq!(Model::load(file.path()).unwrap(), model());
    let bytes = std::fs::read(file.path()).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let shape = |name| tensors.tensor(name).unwrap().shape().to_vec();
    assert_eq!([shape("layers.0.weight"), shape("layers.1.bias")], [vec![4, 35], vec![3]]);
}

#[test]
fn damage_never_panics_and_a_cut_never_passes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    model().save(file.path()).unwrap();
    let saved = std::fs::read(file.path()).unwrap();
    let mut random = Random::new(0, Purpose::Testing, 0, 0);
    let load_model = |bytes: &[u8]| {
        std::fs::write(file.path(), bytes).unwrap();
        Model::load(file.path()).is_ok()
    };
    for _ in 0..500 {
        let place = random.below(500) as usize;
        assert!(!load_model(&saved[..place]));
        let mut damaged = saved.clone();
        damaged[place] = random.below(256) as u8;
        load_model(&damaged);
    }
}

#[test]
fn an_empty_training_or_test_set_is_refused() {
    for counts in [[0, 9], [9, 0]] {
        let [train, test] = counts.map(|count| Dataset::synthetic(9, 1).select(0..count));
        let error = Job::new(Recipe::default(), Data { train, test }, None).err().unwrap();
        assert!(error.to_string().contains("0 images of 5 x 7 are no data"), "{error}");
    }
}

#[test]
fn fields_that_a_caller_has_changed_are_checked() {
    let data = || Data { train: Dataset::synthetic(50, 1), test: Dataset::synthetic(9, 2) };
    let recipe = Recipe::parse("hidden = [4]", &[]).unwrap();
    for (recipe, cause) in [
        (Recipe { batch_size: 1, ..recipe.clone() }, "at most `batch_size` (1)"),
        (Recipe { batch_size: 0, ..recipe.clone() }, "`batch_size` must be"),
        (Recipe { shards: Some(3), ..recipe.clone() }, "power of two"),
        (Recipe { sync_every: 0, ..recipe.clone() }, "`sync_every` must be"),
        (Recipe { steps: Some(5), ..recipe.clone() }, "not both"),
        (Recipe { validation: f64::NAN, ..recipe.clone() }, "`validation` must be"),
        (Recipe { seed: u64::MAX, ..recipe.clone() }, "`seed` must be"),
    ] {
        let error = Job::new(recipe, data(), None).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let job = Job::new(Recipe { hidden: vec![4], ..Recipe::default() }, data(), None).unwrap();
    assert_eq!(job.id, Job::new(recipe.clone(), data(), None).unwrap().id);

    let changes: [fn(&mut Model); 3] = [
        |model| model.parameters.truncate(5),
        |model| model.classes.truncate(2),
        |model| model.shape.width += 1,
    ];
    for change in changes {
        let mut model = job.model(&job.first_state());
        change(&mut model);
        assert!(model.encode().is_err() && model.predict(Kernels::vector(), &job.test).is_err());
        assert!(Job::new(recipe.clone(), data(), Some(model)).is_err());
    }
}
