//! Others' weights become the network that they were, or are refused.

use anyhow::Result;
use itertools::Itertools;
use lockstep_common::recipe::{Activation, LayerSpec};
use lockstep_common::{Functions, Model, Network, Purpose, Random, Recipe, Shape};
use lockstep_formats::export;
use ndarray::{ArrayD, Axis};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

#[derive(Clone, Copy, Debug)]
enum Layout {
    /// Weights as (outputs, inputs).
    Torch,
    /// Weights as (inputs, outputs).
    Keras,
    /// As `Keras`, with the biases as matrices of one row.
    Rows,
}
use Layout::{Keras, Rows, Torch};

/// Each parameter has a value of its own.
fn model(widths: &[usize]) -> Model {
    let layers = LayerSpec::perceptron(&widths[1..widths.len() - 1], Activation::Relu, 0.0);
    model_of(Shape::grey(1, widths[0]), &layers, widths[widths.len() - 1])
}

fn model_of(shape: Shape, layers: &[LayerSpec], classes: usize) -> Model {
    let network = Network::new(shape, layers, classes, Functions::of(&Recipe::default())).unwrap();
    Model {
        parameters: (1..=network.parameters()).map(|value| value as f32).collect(),
        network,
        shape,
        classes: (0..classes).map(|class| class.to_string()).collect(),
        centred_digits: false,
    }
}

/// Saves a network and imports it, and checks that what is accepted is that network. `names` are
/// each layer's weights and biases in turn, with `-` for biases that it lacks.
#[track_caller]
fn import(names: &str, widths: &[usize], layout: Layout, shape: Option<Shape>) -> Result<()> {
    let (model, mut arrays, mut expected) = (model(widths), Vec::new(), Vec::new());
    let names: Vec<_> = names.split(' ').collect();
    assert_eq!(names.len(), 2 * (widths.len() - 1));
    for ([(_, weights), (_, biases)], names) in
        model.tensors().as_chunks().0.iter().zip(names.chunks(2))
    {
        expected.extend(weights.iter().copied());
        expected.extend(biases.iter().map(|&bias| if names[1] == "-" { 0.0 } else { bias }));
        let (weights, biases) = (weights.to_owned().into_dyn(), biases.to_owned().into_dyn());
        let stored: [ArrayD<f32>; 2] = match layout {
            Torch => [weights, biases],
            Keras => [weights.reversed_axes(), biases],
            Rows => [weights.reversed_axes(), biases.insert_axis(Axis(0))],
        };
        for (name, array) in names.iter().zip(stored).filter(|(name, _)| **name != "-") {
            let bytes: Vec<u8> = array.iter().flat_map(|value| value.to_le_bytes()).collect();
            arrays.push((*name, array.shape().to_vec(), bytes));
        }
    }
    let views = arrays.iter().map(|(name, sizes, bytes)| {
        (name, TensorView::new(Dtype::F32, sizes.clone(), bytes).unwrap())
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, safetensors::serialize(views, None).unwrap()).unwrap();

    let found = lockstep_formats::import(file.path(), &Recipe::default(), shape)?;
    assert_eq!(found.network.to_string(), widths.iter().join("-"), "{names:?} {layout:?}");
    assert!(found.parameters == expected, "{names:?} {widths:?} {layout:?}");
    Ok(())
}

/// Few different widths, so that squares, mirror images and widths of 1 are common.
fn random_widths(seed: u64) -> Vec<usize> {
    let mut random = Random::new(seed, Purpose::Testing, 0, 0);
    let (layers, widest) = (1 + random.below(12), 1 + random.below(5));
    (0..=layers).map(|_| 1 + random.below(widest) as usize).collect()
}

#[test]
fn any_export_imports_as_the_same_model() {
    let folder = tempfile::tempdir().unwrap();
    let chosen = [vec![16, 8, 4, 8, 8, 3], vec![4; 66]];
    for (index, widths) in (0..300).map(random_widths).chain(chosen).enumerate() {
        let (model, path) = (model(&widths), folder.path().join(format!("{index}.npz")));
        std::fs::write(&path, export(&model, &path).unwrap()).unwrap();
        let found = lockstep_formats::import(&path, &Recipe::default(), Some(model.shape)).unwrap();
        assert!(found == model, "{widths:?}");
    }
}

#[test]
fn numbered_layers_are_refused_only_if_all_are_square() {
    for widths in (0..300).map(random_widths) {
        let is_square = widths.iter().all(|&width| width == widths[0]);
        let shape = Some(Shape::grey(1, widths[0]));
        let names = |pair: fn(usize) -> String| {
            (0..widths.len() - 1).map(pair).collect::<Vec<_>>().join(" ")
        };
        let lettered = names(|index| format!("W{index} b{index}"));
        let bare = names(|index| format!("W{index} -"));
        let unnamed = names(|index| format!("arr_{} arr_{}", 2 * index, 2 * index + 1));
        for (names, layout) in
            [(&lettered, Torch), (&lettered, Rows), (&bare, Keras), (&unnamed, Keras)]
        {
            let result = import(names, &widths, layout, shape);
            assert_eq!(result.is_err(), is_square, "{names} {widths:?}: {result:?}");
        }
    }
}

#[test]
fn names_order_the_layers_where_sizes_would_not() {
    for names in [
        "8.weight 8.bias 10.weight 10.bias 12.weight 12.bias",
        "fc1.weight fc1.bias fc2.weight - fc3.weight fc3.bias",
        "fc1.weight - fc2.weight fc2.bias out.weight out.bias",
        "input.weight input.bias hidden.weight hidden.bias classifier.weight classifier.bias",
        "dense/kernel:0 dense/bias:0 dense_1/kernel:0 dense_1/bias:0 dense_2/kernel:0 dense_2/bias:0",
        "dense/vars/0 dense/vars/1 dense_1/vars/0 dense_1/vars/1 dense_2/vars/0 dense_2/vars/1",
        "linear/w linear/b linear_1/w linear_1/b linear_2/w linear_2/b",
        "encoder.0.weight encoder.0.bias encoder.2.weight - decoder.0.weight decoder.0.bias",
        "arr_0 arr_3 arr_1 arr_4 arr_2 arr_5",
        "coefs_0 intercepts_0 coefs_1 intercepts_1 coefs_2 intercepts_2",
        "inputWeights hidden1Bias hiddenWeights hidden2Bias outputWeights outputBias",
        "wih - whh - who -",
    ] {
        for widths in [[9, 9, 9, 3], [9, 4, 4, 4], [4, 4, 4, 25], [9, 1, 1, 3]] {
            for layout in [Torch, Keras] {
                import(names, &widths, layout, None).unwrap();
            }
        }
    }
}

#[test]
fn sizes_decide_what_names_leave_open() {
    for (names, widths, layout) in [
        ("z.weight z.bias b.weight b.bias a.weight a.bias", &[16, 5, 5, 3][..], Torch),
        ("Wxh bh Why by", &[4, 5, 9], Rows),
        ("fc1.weight fc1.bias fc.weight fc.bias", &[16, 5, 3], Torch),
        ("second - other -", &[16, 5, 3], Keras),
        ("W -", &[16, 3], Keras),
        ("W b", &[4, 16], Keras),
        ("0.weight 0.bias 1.weight 1.bias", &[4, 4, 4], Torch),
        ("d_0/kernel d_0/bias d_1/kernel d_1/bias", &[4, 4, 4], Keras),
    ] {
        import(names, widths, layout, None).unwrap();
    }
}

#[test]
fn a_doubt_is_refused_with_what_to_do() {
    let unordered: Vec<_> = ('a'..='z').map(|letter| format!("x{letter} -")).collect();
    for (names, widths, cause) in [
        ("p.weight - q.weight - r.weight - s.weight -", &[16, 5, 5, 5, 3][..], "or as 16-5-5-5-3"),
        ("W1 b1", &[4, 4], "stored as (inputs, outputs)"),
        ("W -", &[16, 4], "--shape"),
        ("p - q -", &[12, 5, 4], "--shape"),
        ("arr_0 - arr_1 arr_2", &[16, 3, 3], "can be read as"),
        ("fc2.weight fc2.bias fc1.weight fc1.bias", &[16, 5, 3], "in the order of their names"),
        ("fc1.weight fc2.bias fc2.weight fc1.bias", &[16, 5, 3], "not just the weights"),
        ("fc1.weight norm.weight fc2.weight -", &[16, 5, 3], "not just the weights"),
        (&unordered.join(" "), &[4; 27], "too many ways"),
    ] {
        let error = format!("{:#}", import(names, widths, Torch, None).unwrap_err());
        assert!(error.contains(cause) && error.contains("layers.0.weight"), "{names}: {error}");
    }
    import("W -", &[16, 4], Torch, Some(Shape::grey(4, 4))).unwrap();
}

#[test]
fn a_model_that_lacks_parameters_is_not_exported() {
    let mut model = model(&[4, 3, 2]);
    model.parameters.truncate(5);
    for name in ["model.onnx", "model.npz"] {
        let error = export(&model, name.as_ref()).unwrap_err().to_string();
        assert!(error.contains("its layers have 23 parameters, but it has 5"), "{name}: {error}");
    }
}

const LAYERS: &str = "layers=['conv(2, 3, padding=1)', 'batch_norm', 'relu', 'conv(2, 3, padding=1)', \
    'batch_norm', 'max_pool(2)', 'dropout(0.5)', 'dense(3)', 'dense(3)']";

/// Saves a network of [`LAYERS`] with these names for its modules, and imports it with `layers`.
fn import_modules(names: &str, layers: &str, shape: Option<Shape>) -> Result<()> {
    let specs =
        LayerSpec::without_dropout(&Recipe::parse("", &[LAYERS.to_owned()]).unwrap().layers);
    let model = model_of(Shape { height: 4, width: 6, channels: 3 }, &specs, 3);
    let (names, tensors) = (names.split(' ').collect_vec(), model.tensors());
    let renamed = tensors.iter().map(|(name, array)| {
        let [_, number, tensor] = name.split('.').collect_array().unwrap();
        let bytes = bytemuck::cast_slice(array.as_slice().unwrap());
        let view = TensorView::new(Dtype::F32, array.shape().to_vec(), bytes).unwrap();
        (format!("{}.{tensor}", names[number.parse::<usize>().unwrap()]), view)
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), safetensors::serialize(renamed, None).unwrap()).unwrap();
    let recipe = Recipe::parse("", &[layers.to_owned()]).unwrap();
    assert_eq!(lockstep_formats::import(file.path(), &recipe, shape)?, model, "{names:?}");
    Ok(())
}

#[test]
fn a_state_dict_is_read_by_its_layers_or_the_cause_is_named() {
    let (shape, numbered) = (Some(Shape { height: 4, width: 6, channels: 3 }), "0 1 3 4 8 9 10");
    for names in [
        numbered,
        "layers.0 layers.1 layers.2 layers.3 layers.4 layers.5 layers.6",
        "head.0 head.1 body.0 body.1 fc1 fc2 fc3",
        "conv1 bn1 conv2 bn2 fc1 fc2 out",
        "features.0 features.1 features.3 features.4 classifier.1 classifier.9 classifier.10",
    ] {
        import_modules(names, LAYERS, shape).unwrap();
    }
    for (names, layers, shape, cause) in [
        ("a left b right c d1 d2", LAYERS, shape, "any of \"left\" [2], \"right\" [2]"),
        (numbered, LAYERS, None, "--shape"),
        (numbered, "seed=0", shape, "--set layers="),
        (
            numbered,
            LAYERS,
            Some(Shape::grey(4, 6)),
            "layer 1, conv(2, 3, padding=1): its weights are [2, 1, 3, 3]",
        ),
        (
            numbered,
            &LAYERS.replace("'batch_norm', 'relu'", "'relu'"),
            shape,
            "no place for \"4\" [2]",
        ),
        (numbered, &LAYERS.replace("']", "', 'dense(3)']"), shape, "which `layers` must leave out"),
    ] {
        let error = format!("{:#}", import_modules(names, layers, shape).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_exported_colour_network_without_maps_is_imported_as_it_was() {
    let recipe = Recipe::parse("layers = ['dense(5)', 'batch_norm']", &[]).unwrap();
    let model = model_of(Shape { height: 2, width: 4, channels: 3 }, &recipe.layers, 3);
    let file = tempfile::NamedTempFile::with_suffix(".npz").unwrap();
    std::fs::write(file.path(), export(&model, file.path()).unwrap()).unwrap();
    assert_eq!(lockstep_formats::import(file.path(), &recipe, Some(model.shape)).unwrap(), model);
}
