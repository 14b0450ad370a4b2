"""The NumPy peer: backpropagation written out, in place, in buffers that are allocated once."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from peer import PIXELS, Floats, Indices, initial_layers, load_job, run_epochs
from scipy.linalg.blas import sgemv, sger
from scipy.special import expit
from workload import Workload

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
ADAM_BLOCK = 1 << 15  # Elements per pass, so that Adam's many passes stay in the cache.


class Network:
    def __init__(self, workload: Workload) -> None:
        if workload.layers:
            raise ValueError("the NumPy peer implements hidden, not layers")
        arrays = [array for layer in initial_layers(workload) for array in layer]
        self.parameters = np.concatenate([array.ravel() for array in arrays])
        self.gradient = np.empty_like(self.parameters)
        self.layers = _layer_views(self.parameters, arrays)
        self.layer_gradients = _layer_views(self.gradient, arrays)
        self.outputs = self.buffers(workload.batch_size)
        self.deltas = self.buffers(workload.batch_size)
        self.is_relu = workload.activation == "relu"
        self.rows = np.arange(workload.batch_size)
        self.ones = np.ones(workload.batch_size, np.float32)

    def buffers(self, samples: int) -> list[Floats]:
        return [np.empty((samples, len(bias)), np.float32) for _, bias in self.layers]

    def activate(self, x: Floats) -> None:
        if self.is_relu:
            np.maximum(x, 0, out=x)
        elif x.ndim == 1:
            expit(x, out=x)  # One call beats four on a single sample; it is slower on a batch.
        else:
            np.exp(np.negative(x, out=x), out=x)
            x += 1
            np.reciprocal(x, out=x)

    def slope(self, outputs: Floats) -> Floats | NDArray[np.bool_]:
        return outputs > 0 if self.is_relu else outputs - np.square(outputs)

    def forward(self, x: Floats, outputs: list[Floats]) -> Floats:
        for (weight, bias), output in zip(self.layers, outputs, strict=True):
            x = np.matmul(x, weight, out=output)
            x += bias
            if output is not outputs[-1]:
                self.activate(x)
        return x

    def backpropagate(self, images: Floats, labels: Indices, scale: float) -> None:
        """Sets `gradient` to `scale` times the gradient of the summed loss."""
        delta = self.forward(images, self.outputs)
        delta -= delta.max(1, keepdims=True)
        np.exp(delta, out=delta)
        delta /= delta.sum(1, keepdims=True)
        delta[self.rows, labels] -= 1
        delta *= scale
        for layer in reversed(range(len(self.layers))):
            inputs = self.outputs[layer - 1] if layer else images
            weight_gradient, bias_gradient = self.layer_gradients[layer]
            np.matmul(inputs.T, delta, out=weight_gradient)
            np.matmul(self.ones, delta, out=bias_gradient)
            if layer:
                delta = np.matmul(delta, self.layers[layer][0].T, out=self.deltas[layer - 1])
                delta *= self.slope(inputs)


def sgd(network: Network, workload: Workload) -> Callable[[Floats, Indices], None]:
    def step(images: Floats, labels: Indices) -> None:
        # Scaling the ten logits' delta by the rate saves a pass over the gradient.
        network.backpropagate(images, labels, workload.learning_rate / workload.batch_size)
        network.parameters -= network.gradient

    return step


def online_sgd(network: Network, workload: Workload) -> Callable[[Floats, Indices], None]:
    """For a batch of one: BLAS adds each outer product to the weights in place."""
    layers = [(weight.T, bias) for weight, bias in network.layers]  # BLAS is column-major.

    def step(images: Floats, labels: Indices) -> None:
        outputs = [images[0]]
        for weight, bias in layers:
            if len(outputs) > 1:
                network.activate(outputs[-1])
            outputs.append(sgemv(1, weight, outputs[-1], 1, bias))
        delta = np.exp(outputs[-1] - outputs[-1].max())
        delta *= -workload.learning_rate / delta.sum()
        delta[labels[0]] += workload.learning_rate
        for layer in reversed(range(len(layers))):
            (weight, bias), inputs = layers[layer], outputs[layer]
            below = delta @ weight * network.slope(inputs) if layer else delta
            sger(1, delta, inputs, a=weight, overwrite_a=True)
            bias += delta
            delta = below

    return step


def adam(network: Network, workload: Workload) -> Callable[[Floats, Indices], None]:
    flat = network.parameters, network.gradient, *np.zeros((2, len(network.gradient)), np.float32)
    starts = range(0, len(network.gradient), ADAM_BLOCK)
    blocks = [[array[start : start + ADAM_BLOCK] for array in flat] for start in starts]
    steps = 0

    def step(images: Floats, labels: Indices) -> None:
        nonlocal steps
        steps += 1
        network.backpropagate(images, labels, 1 / workload.batch_size)
        # The moments leave out their factors 1 - beta, which join the bias corrections here.
        root = math.sqrt((1 - BETA2**steps) / (1 - BETA2))
        rate = workload.learning_rate * root * (1 - BETA1) / (1 - BETA1**steps)
        for parameters, gradient, first, second in blocks:
            first *= BETA1
            first += gradient
            second *= BETA2
            second += np.square(gradient, out=gradient)
            update = np.sqrt(second, out=gradient)
            update += EPSILON * root
            np.divide(first, update, out=update)
            update *= rate
            parameters -= update

    return step


def main() -> None:
    job = load_job()
    network = Network(job.workload)
    plain = online_sgd if job.workload.batch_size == 1 else sgd
    step = (adam if job.workload.optimizer == "adam" else plain)(network, job.workload)
    images = np.empty((job.workload.batch_size, PIXELS), np.float32)
    test_outputs = network.buffers(len(job.test.labels))

    def train_epoch(batches: Indices) -> None:
        for batch in batches:
            # The default mode would copy through a temporary.
            job.train.images.take(batch, axis=0, out=images, mode="clip")
            step(images, job.train.labels[batch])

    def count_correct() -> int:
        logits = network.forward(job.test.images, test_outputs)
        return int((logits.argmax(1) == job.test.labels).sum())

    run_epochs(job, train_epoch, count_correct)


def _layer_views(flat: Floats, like: list[Floats]) -> list[tuple[Floats, Floats]]:
    parts = np.split(flat, np.cumsum([array.size for array in like[:-1]]))
    views = [part.reshape(array.shape) for part, array in zip(parts, like, strict=True)]
    return list(zip(views[::2], views[1::2], strict=True))


if __name__ == "__main__":
    main()
