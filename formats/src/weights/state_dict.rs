//! Reads a PyTorch state dict into a network whose layers the user has listed.
//!
//! A file keeps no order, so each layer takes the module that has its sizes. Where several have,
//! their names must say which comes first.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use lockstep_common::recipe::LayerSpec;
use lockstep_common::{Functions, Network, Recipe, Shape, Stage};

use super::arrangements::NamedArray;
use super::names::Name;
use crate::data::array::Array;

/// The tensors whose names are alike up to the last dot.
struct Module {
    name: Name,
    tensors: BTreeMap<String, Array>,
}

pub(super) fn read(
    arrays: Vec<NamedArray>,
    recipe: &Recipe,
    shape: Shape,
) -> Result<(Network, Vec<f32>)> {
    let specs = LayerSpec::without_dropout(&recipe.layers);
    let network = |specs, classes| Network::new(shape, specs, classes, Functions::of(recipe));
    // Only the last layer's sizes depend on the classes, and the file says how many those are.
    // Messages count the layers as the user has listed them.
    let (listed, mut modules) = (network(&recipe.layers, 1)?, modules(arrays)?);
    let shapes: Vec<_> = listed.parameter_shapes().collect();
    let layers = shapes.chunk_by(|(a, _), (b, _)| split(a).0 == split(b).0);
    let stages = (1..).zip(listed.stages()).filter(|(_, stage)| stage.parameters > 0);
    let (mut parameters, mut classes, mut previous) = (Vec::new(), 0, String::new());
    for ((number, stage), tensors) in stages.zip_eq(layers) {
        let is_last = number == listed.stages().len();
        let mut module = take(&mut modules, &previous, stage, &tensors[0].1, is_last)
            .with_context(|| match is_last {
                true => "cannot find the last layer, which `layers` must leave out".to_owned(),
                false => format!("cannot find layer {number}, {}", stage.spec),
            })?;
        (classes, previous) = (module.sizes()[0], module.name.text.clone());
        for (name, sizes) in tensors {
            let (name, sizes) = (split(name).1, [&[classes], &sizes[1..]].concat());
            let Some(mut array) = module.tensors.remove(name) else {
                // A layer may have been made with `bias=False` or `affine=False`.
                ensure!(matches!(name, "weight" | "bias"), "{:?} has no {name}", module.name.text);
                parameters.extend(std::iter::repeat_n(f32::from(name == "weight"), classes));
                continue;
            };
            let (own, found) = (&module.name.text, &array.sizes);
            ensure!(
                *found == sizes,
                "expected the {name} of {own:?} as {sizes:?}, found {found:?}"
            );
            if parameters.is_empty() && listed.is_perceptron() {
                // PyTorch flattens channel by channel, and a perceptron has them side by side.
                array.sizes = vec![classes, shape.channels, shape.positions()];
                array = array.permuted(&[0, 2, 1]);
            }
            parameters.extend(array.values().map(|value| value as f32));
        }
        if let Some(name) = module.tensors.keys().next() {
            bail!("{:?} has a tensor {name:?}, which {} has not", module.name.text, stage.spec);
        }
    }
    ensure!(modules.is_empty(), "`layers` has no place for {}", describe(&modules));
    Ok((network(&specs, classes)?, parameters))
}

fn modules(arrays: Vec<NamedArray>) -> Result<Vec<Module>> {
    let mut modules = BTreeMap::<String, BTreeMap<String, Array>>::new();
    for NamedArray { name, array } in arrays {
        let (module, tensor) = split(&name.text);
        modules.entry(module.to_owned()).or_default().insert(tensor.to_owned(), array);
    }
    // With a word for the role, no part of the module's own name is taken for one.
    let name =
        |text: String| Name::new(&format!("{text}.weight")).map(|name| Name { text, ..name });
    modules.into_iter().map(|(text, tensors)| Ok(Module { name: name(text)?, tensors })).collect()
}

/// Removes the first module whose weights have these sizes. The last layer may have any outputs.
fn take(
    modules: &mut Vec<Module>,
    previous: &str,
    stage: &Stage,
    sizes: &[usize],
    is_last: bool,
) -> Result<Module> {
    let fits = |module: &Module| match module.sizes() {
        [_, inputs] if is_last => *inputs == sizes[1],
        own => own == sizes && module.is_batch_norm() == (stage.spec == LayerSpec::BatchNorm),
    };
    // The modules of one container run in a row, so the previous one's neighbours come first.
    let shared_parts = |&index: &usize| {
        let parts = modules[index].name.text.split('.').zip(previous.split('.'));
        parts.take_while(|(own, other)| own == other).count()
    };
    let fitting = modules.iter().positions(fits).max_set_by_key(shared_parts);
    let wanted = if is_last { format!("[classes, {}]", sizes[1]) } else { format!("{sizes:?}") };
    ensure!(
        !fitting.is_empty(),
        "its weights are {wanted}, and what is left is {}",
        describe(&*modules)
    );
    let is_first = |&&one: &&usize| {
        fitting
            .iter()
            .all(|&other| one == other || modules[one].name.precedes(&modules[other].name))
    };
    let Some(&first) = fitting.iter().find(is_first) else {
        let candidates = describe(fitting.iter().map(|&index| &modules[index]));
        bail!("it could be any of {candidates}; number their names in the order of the layers");
    };
    Ok(modules.remove(first))
}

impl Module {
    fn is_batch_norm(&self) -> bool {
        self.tensors.contains_key("running_mean")
    }

    /// Of its weights, or of its running means, which a batch normalization has even without those.
    fn sizes(&self) -> &[usize] {
        let array = self.tensors.get("running_mean").or(self.tensors.get("weight"));
        array.map_or(&[], |array| &array.sizes)
    }
}

/// A module's name, and its tensor's.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn describe<'a>(modules: impl IntoIterator<Item = &'a Module>) -> String {
    let one = |module: &Module| format!("{:?} {:?}", module.name.text, module.sizes());
    let text = modules.into_iter().map(one).join(", ");
    if text.is_empty() { "nothing".to_owned() } else { text }
}
