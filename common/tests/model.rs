//! Model files, whole and damaged.

use lockstep_common::{Data, Dataset, Job, Kernels, Model, Purpose, Random, Recipe};

const PERCEPTRON: &str = "hidden = [4]\nactivation = 'tanh'\npixel_range = [-1, 0.3]";
const CONVOLUTIONAL: &str = "layers = ['conv(2, (2, 3), padding=1)', 'batch_norm', 'dropout(0.5)']";

fn job(recipe: &str, start: Option<Model>) -> anyhow::Result<Job> {
    let data = Data { train: Dataset::synthetic(9, 1), test: Dataset::synthetic(9, 2) };
    Job::new(Recipe::parse(recipe, &[])?, data, start)
}

fn model_of(recipe: &str) -> Model {
    let job = job(recipe, None).unwrap();
    job.model(&job.first_state())
}

fn model() -> Model {
    model_of(PERCEPTRON)
}

#[test]
fn only_a_model_that_is_no_perceptron_has_format_2() {
    for (recipe, metadata) in [
        (PERCEPTRON, r#""format":1,"pixel_range":[-1.0,0.3],"activation":"tanh","output""#),
        ("layers = ['dense(4)', 'relu', 'dropout(0.5)']", r#""format":1,"#),
        ("layers = ['dense(4)', 'relu', 'dense(4)', 'tanh']", r#""format":2,"#),
        (CONVOLUTIONAL, r#""layers":["conv(2, (2, 3), padding=1)","batch_norm"],"#),
    ] {
        let (model, bytes) = (model_of(recipe), model_of(recipe).encode().unwrap());
        assert!(String::from_utf8_lossy(&bytes).replace('\\', "").contains(metadata), "{recipe}");
        assert_eq!(Model::decode(&bytes).unwrap(), model);
    }
}

#[test]
fn a_starting_model_must_have_the_same_layers_but_for_dropout() {
    let start = || Some(model_of(CONVOLUTIONAL));
    let same = job(&CONVOLUTIONAL.replace("0.5", "0.1"), start()).unwrap();
    assert_eq!(same.model(&same.first_state()), start().unwrap());
    let error = job(PERCEPTRON, start()).err().unwrap().to_string();
    assert!(
        error.contains("has layers = [\"conv(2, (2, 3)") && error.contains("hidden = [4]"),
        "{error}"
    );
}

#[test]
fn one_step_gives_the_running_statistics_of_its_samples() {
    let job = job("layers = ['batch_norm']\nsteps = 1\nbatch_size = 9", None).unwrap();
    let pixels = ndarray::Array1::from_iter(
        job.inputs().0.train.images().iter().map(|&p| f32::from(p) / 255.0),
    );
    let model = job.model(&job.train_alone(Kernels::vector()).unwrap());
    let (found, expected) = (&model.parameters[2..4], [pixels.mean().unwrap(), pixels.var(1.0)]);
    assert!((0..2).all(|index| (found[index] - expected[index]).abs() < 1e-6), "{found:?}");
}

#[test]
fn batch_norm_on_single_values_is_refused() {
    let error = job("layers = ['dense(3)', 'batch_norm']\nbatch_size = 4\nshards = 4", None);
    assert!(error.err().unwrap().to_string().contains("raise `batch_size` or lower `shards`"));
}

#[test]
fn filters_are_pictures_with_a_pixels_channels_side_by_side() {
    let colour = Dataset::unlabelled("2x3x3".parse().unwrap(), vec![0; 36]).unwrap();
    let train = colour.with_labels(&[0, 1]).unwrap();
    for (layers, first_pixel) in [("['conv(4, (1, 2))']", [0.0, 2.0, 4.0]), ("[]", [0.0, 1.0, 2.0])]
    {
        let recipe = Recipe::parse(&format!("layers = {layers}"), &[]).unwrap();
        let job =
            Job::new(recipe, Data { train: train.clone(), test: train.clone() }, None).unwrap();
        let mut model = job.model(&job.first_state());
        model.parameters = (0..model.parameters.len()).map(|index| index as f32).collect();
        let (shape, units) = model.first_weights();
        assert_eq!(units[0].dim(), (shape.height, shape.width, 3));
        assert!(units[0].iter().take(3).eq(&first_pixel), "{layers}");
    }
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
    let files = [PERCEPTRON, CONVOLUTIONAL].map(|recipe| model_of(recipe).encode().unwrap());
    let mut random = Random::new(0, Purpose::Testing, 0, 0);
    let load_model = |bytes: &[u8]| {
        std::fs::write(file.path(), bytes).unwrap();
        Model::load(file.path()).is_ok()
    };
    for saved in files.iter().cycle().take(1000) {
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
