//! A layer as a recipe or a model file writes it, such as `conv(32, 3, padding=1)`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::activation::Activation;
use super::window::Window;
use crate::limits;

/// Each kind of layer, and the names of its arguments in their order.
const KINDS: [(&str, &[&str]); 9] = [
    ("conv", &["channels", "kernel", "stride", "padding"]),
    ("max_pool", &["kernel", "stride", "padding"]),
    ("global_max_pool", &[]),
    ("batch_norm", &[]),
    ("dense", &["units"]),
    ("dropout", &["rate"]),
    ("relu", &[]),
    ("sigmoid", &[]),
    ("tanh", &[]),
];

/// The arguments and their defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum LayerSpec {
    Convolution { channels: usize, window: Window },
    MaxPool(Window),
    GlobalMaxPool,
    BatchNorm,
    Dense(usize),
    Dropout(f64),
    Activation(Activation),
}

impl LayerSpec {
    /// The hidden layers of a multilayer perceptron. A `dropout` of 0 adds no layer.
    pub fn perceptron(hidden: &[usize], activation: Activation, dropout: f64) -> Vec<Self> {
        let layers =
            |&units| [Self::Dense(units), Self::Activation(activation), Self::Dropout(dropout)];
        hidden.iter().flat_map(layers).filter(|layer| *layer != Self::Dropout(0.0)).collect()
    }

    /// The widths and the activation that [`LayerSpec::perceptron`] would make these layers of,
    /// without dropout. No layers have no activation.
    pub fn as_perceptron(layers: &[Self]) -> Option<(Vec<usize>, Option<Activation>)> {
        let [_, Self::Activation(activation), ..] = *layers else {
            return layers.is_empty().then_some((Vec::new(), None));
        };
        let units = |pair: &[Self]| match *pair {
            [Self::Dense(units), Self::Activation(own)] if own == activation => Some(units),
            _ => None,
        };
        Some((layers.chunks(2).map(units).collect::<Option<_>>()?, Some(activation)))
    }

    /// What a model keeps of these layers.
    pub fn without_dropout(layers: &[Self]) -> Vec<Self> {
        layers.iter().copied().filter(|layer| !matches!(layer, Self::Dropout(_))).collect()
    }

    /// Checks what does not depend on the layer's inputs.
    pub(crate) fn check(self) -> Result<()> {
        let within = |name: &str, sizes: &[usize], least: usize| {
            let most = limits::LAYER_WIDTH;
            match sizes.iter().find(|size| !(least..=most).contains(size)) {
                Some(size) => bail!("its {name} must be from {least} to {most}, not {size}"),
                None => Ok(()),
            }
        };
        if let Self::Convolution { window, .. } | Self::MaxPool(window) = self {
            within("kernel", &window.kernel, 1)?;
            within("stride", &window.stride, 1)?;
            within("padding", &window.padding, 0)?;
        }
        match self {
            Self::Convolution { channels, .. } => within("channels", &[channels], 1)?,
            Self::Dense(units) => within("width", &[units], 1)?,
            Self::MaxPool(Window { kernel, padding, .. }) => {
                let fits = (0..2).all(|axis| 2 * padding[axis] <= kernel[axis]);
                ensure!(fits, "its padding must be at most half its kernel");
            }
            Self::Dropout(rate) => {
                ensure!((0.0..0.999).contains(&rate), "its rate must be at least 0 and below 0.999")
            }
            Self::GlobalMaxPool | Self::BatchNorm | Self::Activation(_) => {}
        }
        Ok(())
    }

    fn parse(text: &str) -> Result<Self> {
        let (kind, list) = match text.split_once('(') {
            Some((kind, rest)) => {
                (kind, rest.trim().strip_suffix(')').context("it lacks its closing bracket")?)
            }
            None => (text, ""),
        };
        let arguments = Arguments::new(kind.trim(), list)?;
        let window = |stride: Option<[usize; 2]>| {
            let kernel = arguments.pair("kernel", None)?;
            let stride = arguments.pair("stride", stride.or(Some(kernel)))?;
            anyhow::Ok(Window { kernel, stride, padding: arguments.pair("padding", Some([0; 2]))? })
        };
        Ok(match kind.trim() {
            "conv" => {
                let channels = number("channels", arguments.required("channels")?)?;
                Self::Convolution { channels, window: window(Some([1; 2]))? }
            }
            "max_pool" => Self::MaxPool(window(None)?),
            "global_max_pool" => Self::GlobalMaxPool,
            "batch_norm" => Self::BatchNorm,
            "dense" => Self::Dense(number("units", arguments.required("units")?)?),
            "dropout" => {
                let rate = arguments.required("rate")?;
                Self::Dropout(rate.parse().map_err(|_| anyhow!("its rate {rate:?} is no number"))?)
            }
            "relu" => Self::Activation(Activation::Relu),
            "sigmoid" => Self::Activation(Activation::Sigmoid),
            "tanh" => Self::Activation(Activation::Tanh),
            kind => unreachable!("{kind} is among the kinds, but has no layer"),
        })
    }
}

/// The arguments that are given, each with its name.
struct Arguments<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Arguments<'a> {
    /// It fails unless `kind` is one of [`KINDS`].
    fn new(kind: &str, list: &'a str) -> Result<Self> {
        let Some(&(_, names)) = KINDS.iter().find(|(known, _)| *known == kind) else {
            let kinds = KINDS.map(|(known, _)| known).join(", ");
            bail!("there is no layer {kind:?}; the layers are {kinds}, and flattening is implied");
        };
        let takes = if names.is_empty() { "no arguments".to_owned() } else { names.join(", ") };
        // A comma inside brackets belongs to a pair.
        let mut is_in_pair = false;
        let words = list.split(|character| {
            is_in_pair = character == '(' || (is_in_pair && character != ')');
            character == ',' && !is_in_pair
        });
        let mut given = Vec::new();
        for (index, word) in words.filter(|_| !list.trim().is_empty()).enumerate() {
            let by_place = (names.get(index).copied().unwrap_or_default(), word);
            let (name, value) = word.split_once('=').unwrap_or(by_place);
            let name = name.trim();
            ensure!(names.contains(&name), "{:?} does not fit; it takes {takes}", word.trim());
            ensure!(given.iter().all(|(other, _)| *other != name), "its {name} is given twice");
            given.push((name, value.trim()));
        }
        Ok(Self(given))
    }

    fn required(&self, name: &str) -> Result<&'a str> {
        let found = self.0.iter().find(|(own, _)| *own == name);
        found.map(|(_, value)| *value).with_context(|| format!("it needs its {name}"))
    }

    /// One number for both axes, or `(height, width)`.
    fn pair(&self, name: &str, default: Option<[usize; 2]>) -> Result<[usize; 2]> {
        let text = match (self.required(name), default) {
            (Err(_), Some(default)) => return Ok(default),
            (text, _) => text?,
        };
        let inside = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let (height, width) = inside.and_then(|pair| pair.split_once(',')).unwrap_or((text, text));
        Ok([number(name, height)?, number(name, width)?])
    }
}

fn number(name: &str, text: &str) -> Result<usize> {
    text.trim().parse().map_err(|_| anyhow!("its {name} must be a whole number, not {text:?}"))
}

impl FromStr for LayerSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let checked = Self::parse(text).and_then(|layer| layer.check().map(|()| layer));
        checked.map_err(|error| anyhow!("cannot use the layer {text:?}: {error}"))
    }
}

/// It leaves out the arguments that have their default.
impl fmt::Display for LayerSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = |[height, width]: [usize; 2]| match height == width {
            true => height.to_string(),
            false => format!("({height}, {width})"),
        };
        let arguments = |Window { kernel, stride, padding }, default_stride| {
            let named = [("stride", stride, default_stride), ("padding", padding, [0; 2])];
            let changed = named.into_iter().filter(|(_, sizes, default)| sizes != default);
            changed.fold(pair(kernel), |text, (name, sizes, _)| {
                format!("{text}, {name}={}", pair(sizes))
            })
        };
        match *self {
            Self::Convolution { channels, window } => {
                write!(f, "conv({channels}, {})", arguments(window, [1; 2]))
            }
            Self::MaxPool(window) => write!(f, "max_pool({})", arguments(window, window.kernel)),
            Self::GlobalMaxPool => f.write_str("global_max_pool"),
            Self::BatchNorm => f.write_str("batch_norm"),
            Self::Dense(units) => write!(f, "dense({units})"),
            Self::Dropout(rate) => write!(f, "dropout({rate})"),
            Self::Activation(Activation::Relu) => f.write_str("relu"),
            Self::Activation(Activation::Sigmoid) => f.write_str("sigmoid"),
            Self::Activation(Activation::Tanh) => f.write_str("tanh"),
        }
    }
}

impl From<LayerSpec> for String {
    fn from(layer: LayerSpec) -> Self {
        layer.to_string()
    }
}

impl TryFrom<String> for LayerSpec {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_layer_is_written_back_in_one_way() {
        for (text, written) in [
            (" conv ( 16,5 ) ", "conv(16, 5)"),
            ("conv(32, 3, stride=1, padding=1)", "conv(32, 3, padding=1)"),
            ("conv(8, (1, 5), 2, (0, 2))", "conv(8, (1, 5), stride=2, padding=(0, 2))"),
            ("conv(kernel = 3, channels = 4)", "conv(4, 3)"),
            ("max_pool(2, 2)", "max_pool(2)"),
            ("max_pool(3, stride=1, padding=1)", "max_pool(3, stride=1, padding=1)"),
            ("global_max_pool()", "global_max_pool"),
            ("batch_norm", "batch_norm"),
            ("dropout(.25)", "dropout(0.25)"),
            ("dense(128)", "dense(128)"),
            ("relu", "relu"),
            ("sigmoid", "sigmoid"),
            ("tanh", "tanh"),
        ] {
            let layer: LayerSpec = text.parse().unwrap();
            assert_eq!(layer.to_string(), written);
            assert_eq!(written.parse::<LayerSpec>().unwrap(), layer);
        }
    }

    #[test]
    fn slips_are_named() {
        for (text, cause) in [
            ("maxpool(2)", "the layers are conv, max_pool"),
            ("", "there is no layer"),
            ("conv(16, 5", "closing bracket"),
            ("conv(16)", "it needs its kernel"),
            ("conv(16, 3, pad=1)", "it takes channels, kernel, stride, padding"),
            ("conv(16, 3, 1, 1, 1)", "\"1\" does not fit"),
            ("conv(16, 3, kernel=3)", "kernel is given twice"),
            ("conv(16, 3, padding=same)", "whole number, not \"same\""),
            ("conv(16, (3, 3, 3))", "whole number"),
            ("conv(0, 3)", "channels must be from 1"),
            ("conv(1, 3, stride=0)", "stride must be from 1"),
            ("conv(1, 3, padding=99999999999)", "padding must be from 0"),
            ("max_pool(2, padding=2)", "half its kernel"),
            ("relu(3)", "it takes no arguments"),
            ("dropout(1)", "below 0.999"),
            ("dropout(nan)", "below 0.999"),
            ("dense(-4)", "whole number"),
        ] {
            let error = text.parse::<LayerSpec>().unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains(text), "{error}");
        }
    }
}
