"""The JAX peer: a jitted scan per epoch, or with the option `steps` a jitted call per step.

With `bfloat16` the layers compute in that type, while the parameters, the loss and the optimizer
stay in float32. With `reshape` a max pool is the maximum over two axes of its reshaped input.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from layers import Dropout, parse_layers
from layers_jax import Network
from peer import CLASSES, Indices, Job, has_option, initial_layers, load_job, run_epochs


class Learner:
    """A workload's data and first state, and the pure functions that train and test on them."""

    def __init__(
        self, job: Job, *, is_bfloat16: bool, is_transposed: bool, pools_by_reshape: bool = False
    ) -> None:
        self.dtype = jnp.bfloat16 if is_bfloat16 else jnp.float32
        self.train = jnp.asarray(job.train.images, self.dtype), jnp.asarray(job.train.labels)
        self.test = jnp.asarray(job.test.images, self.dtype), jnp.asarray(job.test.labels)
        make_optimizer = optax.adam if job.workload.optimizer == "adam" else optax.sgd
        self.optimizer = make_optimizer(job.workload.learning_rate)
        layers = parse_layers(job.workload.layer_texts, job.input_shape, CLASSES)
        self.network = Network(layers, self.dtype, is_transposed, pools_by_reshape)
        weights = initial_layers(job.workload, job.input_shape)
        parameters, statistics = self.network.first_state(weights)
        # Splitting a key costs time in every step, so only dropout gets one.
        has_dropout = any(isinstance(layer, Dropout) for layer, _ in layers)
        key = jax.random.key(0) if has_dropout else None
        self.first_state = parameters, statistics, self.optimizer.init(parameters), key

    def loss(self, parameters: Any, statistics: Any, images: Any, labels: Any, key: Any) -> Any:
        logits, statistics = self.network.forward(
            parameters, statistics, images, key, is_training=True
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    def step(self, state: Any, images: Any, labels: Any) -> Any:
        parameters, statistics, moments, key = state
        key, own = (None, None) if key is None else jax.random.split(key)
        differentiate = jax.grad(self.loss, has_aux=True)
        gradients, statistics = differentiate(parameters, statistics, images, labels, own)
        updates, moments = self.optimizer.update(gradients, moments)
        return optax.apply_updates(parameters, updates), statistics, moments, key

    def correct(self, state: Any, images: Any, labels: Any) -> Any:
        logits, _ = self.network.forward(state[0], state[1], images, None, is_training=False)
        return (logits.argmax(1) == labels).sum()


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    job, is_bfloat16 = load_job(), has_option("bfloat16")
    # XLA is faster with weights as (outputs, inputs) in float32, and the other way in bfloat16.
    learner = Learner(
        job,
        is_bfloat16=is_bfloat16,
        is_transposed=not is_bfloat16,
        pools_by_reshape=has_option("reshape"),
    )
    state = learner.first_state

    # The data are arguments: captured, they would be compiled in as constants.
    def step(state: Any, images: Any, labels: Any, batch: Any) -> Any:
        return learner.step(state, images[batch], labels[batch])

    def epoch(state: Any, images: Any, labels: Any, batches: Any) -> Any:
        state, _ = jax.lax.scan(lambda s, b: (step(s, images, labels, b), None), state, batches)
        return state

    jitted_step, jitted_epoch = jax.jit(step, donate_argnums=0), jax.jit(epoch, donate_argnums=0)
    correct, size = jax.jit(learner.correct), job.test_batch_size
    starts = range(0, len(job.test.labels), size)
    test_batches = [[array[start : start + size] for array in learner.test] for start in starts]

    def train_epoch(batches: Indices) -> None:
        nonlocal state
        if has_option("steps"):
            for batch in batches.astype(np.int32):
                state = jitted_step(state, *learner.train, batch)
        else:
            state = jitted_epoch(state, *learner.train, batches.astype(np.int32))

    run_epochs(job, train_epoch, lambda: sum(int(correct(state, *batch)) for batch in test_batches))


if __name__ == "__main__":
    main()
