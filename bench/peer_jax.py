"""The JAX peer: a jitted scan per epoch, or with the option `steps` a jitted call per step.

With `bfloat16` the layers compute in that type, while the parameters, the loss and the optimizer
stay in float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from peer import Indices, Job, has_option, initial_layers, load_job, run_epochs


class Learner:
    """A workload's data and first state, and the pure functions that train and test on them."""

    def __init__(self, job: Job, *, is_bfloat16: bool, is_transposed: bool) -> None:
        self.dtype = jnp.bfloat16 if is_bfloat16 else jnp.float32
        self.train = jnp.asarray(job.train.images, self.dtype), jnp.asarray(job.train.labels)
        self.test = jnp.asarray(job.test.images, self.dtype), jnp.asarray(job.test.labels)
        make_optimizer = optax.adam if job.workload.optimizer == "adam" else optax.sgd
        self.optimizer = make_optimizer(job.workload.learning_rate)
        self.activate = getattr(jax.nn, job.workload.activation)
        self.turn: Any = (lambda weight: weight.T) if is_transposed else (lambda weight: weight)
        first = initial_layers(job.workload)
        layers = [(jnp.asarray(self.turn(w)), jnp.asarray(b)) for w, b in first]
        self.first_state = layers, self.optimizer.init(layers)

    def forward(self, layers: Any, x: Any) -> Any:
        layers = jax.tree.map(lambda array: array.astype(self.dtype), layers)
        for weight, bias in layers[:-1]:
            x = self.activate(x @ self.turn(weight) + bias)
        weight, bias = layers[-1]
        return (x @ self.turn(weight) + bias).astype(jnp.float32)

    def loss(self, layers: Any, images: Any, labels: Any) -> Any:
        logits = self.forward(layers, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(self, state: Any, images: Any, labels: Any) -> Any:
        layers, moments = state
        gradients = jax.grad(self.loss)(layers, images, labels)
        updates, moments = self.optimizer.update(gradients, moments)
        return optax.apply_updates(layers, updates), moments

    def correct(self, state: Any, images: Any, labels: Any) -> Any:
        return (self.forward(state[0], images).argmax(1) == labels).sum()


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    job, is_bfloat16 = load_job(), has_option("bfloat16")
    # XLA is faster with weights as (outputs, inputs) in float32, and the other way in bfloat16.
    learner = Learner(job, is_bfloat16=is_bfloat16, is_transposed=not is_bfloat16)
    state = learner.first_state

    # The data are arguments: captured, they would be compiled in as constants.
    def step(state: Any, images: Any, labels: Any, batch: Any) -> Any:
        return learner.step(state, images[batch], labels[batch])

    def epoch(state: Any, images: Any, labels: Any, batches: Any) -> Any:
        state, _ = jax.lax.scan(lambda s, b: (step(s, images, labels, b), None), state, batches)
        return state

    jitted_step, jitted_epoch = jax.jit(step, donate_argnums=0), jax.jit(epoch, donate_argnums=0)
    correct = jax.jit(learner.correct)

    def train_epoch(batches: Indices) -> None:
        nonlocal state
        if has_option("steps"):
            for batch in batches.astype(np.int32):
                state = jitted_step(state, *learner.train, batch)
        else:
            state = jitted_epoch(state, *learner.train, batches.astype(np.int32))

    run_epochs(job, train_epoch, lambda: int(correct(state, *learner.test)))


if __name__ == "__main__":
    main()
