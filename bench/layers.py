"""Reads a recipe's `layers`, with PyTorch's definitions and defaults. It needs no library."""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass

Pair = tuple[int, int]
Shape = tuple[int, ...]  # (height, width, channels) for a map, or (units,).


@dataclass(frozen=True)
class Conv:
    channels: int
    kernel: Pair
    stride: Pair
    padding: Pair


@dataclass(frozen=True)
class MaxPool:
    kernel: Pair
    stride: Pair
    padding: Pair


@dataclass(frozen=True)
class Dense:
    units: int


@dataclass(frozen=True)
class Dropout:
    rate: float


# A layer without arguments is its name: one of these, or the implied "flatten".
PLAIN_LAYERS = ("batch_norm", "global_max_pool", "relu", "sigmoid", "tanh")
Layer = Conv | MaxPool | Dense | Dropout | str


def parse_layers(texts: list[str], shape: Shape, classes: int) -> list[tuple[Layer, Shape]]:
    """Each layer with the shape of its input. It adds the flattening and the last dense layer."""
    layers: list[tuple[Layer, Shape]] = []
    for text in [*texts, f"dense({classes})"]:
        layer = parse_layer(text)
        if isinstance(layer, Dense) and len(shape) > 1:
            layers.append(("flatten", shape))
            shape = (math.prod(shape),)
        layers.append((layer, shape))
        output = _output_shape(layer, shape)
        if output is None or min(output) < 1:
            raise ValueError(f"the layer {text!r} does not fit its input of {shape}")
        shape = output
    return layers


def parse_layer(text: str) -> Layer:
    """A layer is written like a call in Python, so Python's own parser reads it."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(id=name) if name in PLAIN_LAYERS:
                return name
            case ast.Call(func=ast.Name(id=name), args=values, keywords=keywords):
                named = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                layer: Layer = _MAKERS[name](*map(ast.literal_eval, values), **named)
                return layer
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the layer {text!r}: {error}") from error
    raise ValueError(f"cannot read the layer {text!r}")


def _output_shape(layer: Layer, shape: Shape) -> Shape | None:
    match layer:
        case Conv() | MaxPool() | "global_max_pool" if len(shape) == 1:
            return None
        case Conv() | MaxPool():
            axes = zip(shape[:2], layer.kernel, layer.stride, layer.padding, strict=True)
            sides = [(side + 2 * pad - kernel) // stride + 1 for side, kernel, stride, pad in axes]
            return (*sides, layer.channels if isinstance(layer, Conv) else shape[2])
        case "global_max_pool":
            return 1, 1, shape[2]
        case Dense(units):
            return (units,)
    return shape


def _pair(size: int | Pair) -> Pair:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _conv(
    channels: int, kernel: int | Pair, stride: int | Pair = 1, padding: int | Pair = 0
) -> Conv:
    return Conv(channels, _pair(kernel), _pair(stride), _pair(padding))


def _max_pool(
    kernel: int | Pair, stride: int | Pair | None = None, padding: int | Pair = 0
) -> MaxPool:
    return MaxPool(_pair(kernel), _pair(kernel if stride is None else stride), _pair(padding))


_MAKERS: dict[str, Callable[..., Layer]] = {
    "conv": _conv,
    "max_pool": _max_pool,
    "dense": Dense,
    "dropout": Dropout,
}
