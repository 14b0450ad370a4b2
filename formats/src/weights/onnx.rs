//! A model as ONNX.

use lockstep_common::recipe::{Activation, LayerSpec, Output};
use lockstep_common::{BatchNorm, Model, PixelMap, Shape, Window};
use ndarray::{ArrayViewD, aview0};
use prost::Message;

/// The input `pixels` is float32 (N, inputs) from 0 to 255. The output is `probabilities`.
pub fn encode(model: &Model) -> Vec<u8> {
    let functions = model.network.functions;
    let PixelMap { scale, offset } = functions.pixel_map();
    let mut graph = Graph { name: "lockstep".to_owned(), ..Graph::default() };
    graph.input.push(matrix("pixels", model.shape.pixels()));
    graph.output.push(matrix("probabilities", model.classes.len()));
    graph.append("Mul", [constant("scale".to_owned(), aview0(&scale).into_dyn())]);
    graph.append("Add", [constant("offset".to_owned(), aview0(&offset).into_dyn())]);
    let mut tensors = model.tensors().into_iter();
    let mut next_tensor = || tensors.next().expect("every layer has its tensors");
    let mut is_map = !model.network.is_perceptron();
    if is_map {
        graph.make_map(model.shape);
    }
    for stage in model.network.stages() {
        if matches!(stage.spec, LayerSpec::Dense(_)) && std::mem::take(&mut is_map) {
            graph.append("Flatten", []);
        }
        let mut next_constant = |()| {
            let (name, values) = next_tensor();
            constant(name, values)
        };
        match stage.spec {
            LayerSpec::Convolution { window, .. } => {
                graph.append_with("Conv", [(); 2].map(&mut next_constant), attributes(window))
            }
            LayerSpec::MaxPool(window) => graph.append_with("MaxPool", [], attributes(window)),
            LayerSpec::GlobalMaxPool => graph.append("GlobalMaxPool", []),
            LayerSpec::BatchNorm => {
                let epsilon = Attribute { f: Some(BatchNorm::EPSILON), ..named("epsilon", FLOAT) };
                let constants = [(); 4].map(&mut next_constant);
                graph.append_with("BatchNormalization", constants, vec![epsilon]);
            }
            LayerSpec::Dense(_) => {
                let (name, weights) = next_tensor();
                graph.append("MatMul", [constant(format!("{name}_t"), weights.t())]);
                let (name, biases) = next_tensor();
                graph.append("Add", [constant(name, biases)]);
            }
            LayerSpec::Activation(Activation::Relu) => graph.append("Relu", []),
            LayerSpec::Activation(Activation::Sigmoid) => graph.append("Sigmoid", []),
            LayerSpec::Activation(Activation::Tanh) => graph.append("Tanh", []),
            LayerSpec::Dropout(_) => {}
        }
    }
    graph.append(if functions.output == Output::Softmax { "Softmax" } else { "Sigmoid" }, []);
    graph.node.last_mut().into_iter().for_each(|last| last.output = "probabilities".to_owned());
    let classes = serde_json::json!(model.classes).to_string();
    OnnxModel {
        ir_version: 7,
        producer_name: "Lockstep".to_owned(),
        graph: Some(graph),
        opset_import: Some(OperatorSet { version: 13 }),
        metadata_props: Some(Property { key: "classes".to_owned(), value: classes }),
    }
    .encode_to_vec()
}

fn constant(name: String, array: ArrayViewD<f32>) -> Tensor {
    let dims = array.shape().iter().map(|&size| size as u64).collect();
    let raw_data = bytemuck::cast_slice(&array.iter().copied().collect::<Vec<_>>()).to_vec();
    Tensor { dims, data_type: FLOAT, name, raw_data }
}

fn attributes(Window { kernel, stride, padding }: Window) -> Vec<Attribute> {
    let pads = [padding, padding].concat();
    vec![sizes("kernel_shape", &kernel), sizes("strides", &stride), sizes("pads", &pads)]
}

fn sizes(name: &str, sizes: &[usize]) -> Attribute {
    Attribute { ints: sizes.iter().map(|&size| size as i64).collect(), ..named(name, INTS) }
}

fn named(name: &str, kind: i32) -> Attribute {
    Attribute { name: name.to_owned(), r#type: kind, ..Attribute::default() }
}

/// Declares an input or an output: a matrix of floats with any number of rows.
fn matrix(name: &str, columns: usize) -> Value {
    let rows = Dimension { dim_value: None, dim_param: Some("N".to_owned()) };
    let dim = vec![rows, Dimension { dim_value: Some(columns as u64), dim_param: None }];
    let tensor_type = Some(TensorType { elem_type: FLOAT, shape: Some(TensorShape { dim }) });
    Value { name: name.to_owned(), r#type: Some(Type { tensor_type }) }
}

impl Graph {
    /// Applies an operator to the last result and to constants.
    fn append<const N: usize>(&mut self, operator: &str, constants: [Tensor; N]) {
        self.append_with(operator, constants, Vec::new());
    }

    fn append_with<const N: usize>(
        &mut self,
        operator: &str,
        constants: [Tensor; N],
        attribute: Vec<Attribute>,
    ) {
        let mut input = vec![self.node.last().map_or("pixels", |last| &last.output).to_owned()];
        input.extend(constants.iter().map(|constant| constant.name.clone()));
        self.initializer.extend(constants);
        let output = format!("{}_{}", operator.to_lowercase(), self.node.len());
        self.node.push(Node { input, output, op_type: operator.to_owned(), attribute });
    }

    /// Turns rows of pixels into (N, channels, height, width).
    fn make_map(&mut self, Shape { height, width, channels }: Shape) {
        let shape = [-1, height as i64, width as i64, channels as i64];
        let (name, raw_data) = ("image_shape".to_owned(), bytemuck::cast_slice(&shape).to_vec());
        self.append("Reshape", [Tensor { dims: vec![4], data_type: INT64, name, raw_data }]);
        self.append_with("Transpose", [], vec![sizes("perm", &[0, 3, 1, 2])]);
    }
}

// The fields of the ONNX format that a plain network needs, by their numbers in its specification.

/// A type of tensor, and of attribute.
const FLOAT: i32 = 1;
/// A type of tensor.
const INT64: i32 = 7;
/// A type of attribute.
const INTS: i32 = 7;

#[derive(Message)]
struct OnnxModel {
    #[prost(int64, tag = 1)]
    ir_version: i64,
    #[prost(string, tag = 2)]
    producer_name: String,
    #[prost(message, optional, tag = 7)]
    graph: Option<Graph>,
    #[prost(message, optional, tag = 8)]
    opset_import: Option<OperatorSet>,
    #[prost(message, optional, tag = 14)]
    metadata_props: Option<Property>,
}

#[derive(Message)]
struct OperatorSet {
    #[prost(int64, tag = 2)]
    version: i64,
}

#[derive(Message)]
struct Property {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 2)]
    value: String,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = 1)]
    node: Vec<Node>,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, repeated, tag = 5)]
    initializer: Vec<Tensor>,
    #[prost(message, repeated, tag = 11)]
    input: Vec<Value>,
    #[prost(message, repeated, tag = 12)]
    output: Vec<Value>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = 1)]
    input: Vec<String>,
    #[prost(string, tag = 2)]
    output: String,
    #[prost(string, tag = 4)]
    op_type: String,
    #[prost(message, repeated, tag = 5)]
    attribute: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(float, optional, tag = 2)]
    f: Option<f32>,
    #[prost(int64, repeated, tag = 8)]
    ints: Vec<i64>,
    #[prost(int32, tag = 20)]
    r#type: i32,
}

#[derive(Message)]
struct Tensor {
    #[prost(uint64, repeated, tag = 1)]
    dims: Vec<u64>,
    #[prost(int32, tag = 2)]
    data_type: i32,
    #[prost(string, tag = 8)]
    name: String,
    #[prost(bytes, tag = 9)]
    raw_data: Vec<u8>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(message, optional, tag = 2)]
    r#type: Option<Type>,
}

#[derive(Message)]
struct Type {
    #[prost(message, optional, tag = 1)]
    tensor_type: Option<TensorType>,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = 1)]
    elem_type: i32,
    #[prost(message, optional, tag = 2)]
    shape: Option<TensorShape>,
}

#[derive(Message)]
struct TensorShape {
    #[prost(message, repeated, tag = 1)]
    dim: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(uint64, optional, tag = 1)]
    dim_value: Option<u64>,
    #[prost(string, optional, tag = 2)]
    dim_param: Option<String>,
}
