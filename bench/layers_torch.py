"""A recipe's `layers` as a PyTorch module."""

from layers import Conv, Dense, Dropout, Layer, MaxPool, Shape, parse_layers
from torch import nn


def build_sequential(texts: list[str], shape: Shape, classes: int) -> nn.Sequential:
    """`shape` is (height, width, channels), but the module takes PyTorch's order, channels first.

    It has one module for each layer, an `nn.Flatten` before the first dense layer, and the last
    dense layer.
    """
    modules: list[nn.Module] = []
    for layer, inputs in parse_layers(texts, shape, classes):
        # The backward pass of an activation needs its output, so nothing may overwrite that.
        spares_output = (nn.Conv2d, nn.MaxPool2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d)
        in_place = bool(modules) and isinstance(modules[-1], spares_output)
        modules.append(_module(layer, inputs, in_place=in_place))
    return nn.Sequential(*modules)


def _module(layer: Layer, inputs: Shape, *, in_place: bool) -> nn.Module:
    match layer:
        case Conv(channels, kernel, stride, padding):
            return nn.Conv2d(inputs[-1], channels, kernel, stride, padding)
        case MaxPool(kernel, stride, padding):
            return nn.MaxPool2d(kernel, stride, padding)
        case "global_max_pool":
            return nn.MaxPool2d(inputs[:2])
        case "batch_norm":
            return (nn.BatchNorm1d if len(inputs) == 1 else nn.BatchNorm2d)(inputs[-1])
        case Dense(units):
            return nn.Linear(inputs[0], units)
        case Dropout(rate):
            return nn.Dropout(rate)
        case "relu":
            return nn.ReLU(inplace=in_place)
        case _:
            return {"flatten": nn.Flatten, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}[layer]()
