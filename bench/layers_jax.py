"""A recipe's `layers` as pure JAX functions, with the channels last."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from layers import Conv, Dense, Dropout, Layer, MaxPool, Shape
from peer import Floats

# PyTorch's defaults for batch normalization.
MOMENTUM, EPSILON = 0.1, 1e-5
# A pair of arrays for each layer that has any, by the layer's index.
Pairs = dict[int, Any]


@dataclass(frozen=True)
class Network:
    layers: list[tuple[Layer, Shape]]
    dtype: Any
    is_transposed: bool  # Whether a dense layer's weight is kept as (outputs, inputs).
    pools_by_reshape: bool

    def first_state(self, weights: list[tuple[Floats, Floats]]) -> tuple[Pairs, Pairs]:
        """The parameters and the running statistics."""
        parameters, statistics, remaining = {}, {}, iter(weights)
        for index, (layer, inputs) in enumerate(self.layers):
            if isinstance(layer, Conv | Dense):
                weight, bias = next(remaining)
                weight = weight.T if isinstance(layer, Dense) and self.is_transposed else weight
                parameters[index] = jnp.asarray(weight), jnp.asarray(bias)
            elif layer == "batch_norm":
                parameters[index] = jnp.ones(inputs[-1]), jnp.zeros(inputs[-1])
                statistics[index] = jnp.zeros(inputs[-1]), jnp.ones(inputs[-1])
        return parameters, statistics

    def forward(
        self, parameters: Pairs, statistics: Pairs, x: Any, key: Any, *, is_training: bool
    ) -> tuple[Any, Pairs]:
        """The logits and the new running statistics. Only dropout in training needs `key`."""
        x, statistics = x.reshape(-1, *self.layers[0][1]), dict(statistics)
        for index, (layer, _) in enumerate(self.layers):
            match layer:
                case Conv() | Dense():
                    weight, bias = (array.astype(self.dtype) for array in parameters[index])
                    x = self._multiply(layer, x, weight) + bias
                case MaxPool():
                    x = self._max_pool(layer, x)
                case "global_max_pool":
                    x = x.max((1, 2), keepdims=True)
                case "batch_norm":
                    x, statistics[index] = _batch_norm(
                        x, parameters[index], statistics[index], is_training=is_training
                    )
                case "flatten":
                    x = x.reshape(len(x), -1)
                case Dropout(rate):
                    if is_training:
                        own = jax.random.fold_in(key, index)
                        x = jnp.where(jax.random.bernoulli(own, rate, x.shape), 0, x / (1 - rate))
                case _:
                    x = getattr(jax.nn, layer)(x)
        return x.astype(jnp.float32), statistics

    def _multiply(self, layer: Conv | Dense, x: Any, weight: Any) -> Any:
        if isinstance(layer, Dense):
            return x @ (weight.T if self.is_transposed else weight)
        padding = [(pad, pad) for pad in layer.padding]
        return jax.lax.conv_general_dilated(
            x, weight, layer.stride, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def _max_pool(self, layer: MaxPool, x: Any) -> Any:
        if self.pools_by_reshape and layer.stride == layer.kernel and layer.padding == (0, 0):
            (samples, height, width, channels), (tall, wide) = x.shape, layer.kernel
            rows, columns = height // tall, width // wide
            whole = x[:, : rows * tall, : columns * wide]
            return whole.reshape(samples, rows, tall, columns, wide, channels).max((2, 4))
        window, stride = (1, *layer.kernel, 1), (1, *layer.stride, 1)
        padding = [(pad, pad) for pad in (0, *layer.padding, 0)]
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, stride, padding)


def _batch_norm(x: Any, parameters: Any, running: Any, *, is_training: bool) -> tuple[Any, Any]:
    (scale, shift), (mean, variance) = parameters, running
    exact = x.astype(jnp.float32)
    if is_training:
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        # The mean of the squares needs no second pass over the input.
        mean = exact.mean(axes)
        variance = jnp.maximum(0, jnp.square(exact).mean(axes) - jnp.square(mean))
        pairs = zip(running, (mean, variance * count / (count - 1)), strict=True)
        running = tuple(old + MOMENTUM * (new - old) for old, new in pairs)
    normalized = (exact - mean) * (scale * jax.lax.rsqrt(variance + EPSILON)) + shift
    return normalized.astype(x.dtype), running
