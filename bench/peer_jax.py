"""The JAX peer: a jitted scan per epoch, or with the option `steps` a jitted call per step.

With `bfloat16` the layers compute in that type, while the parameters, the loss and the optimizer
stay in float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from peer import Indices, has_option, initial_layers, load_job, run_epochs


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    job = load_job()
    is_bfloat16 = has_option("bfloat16")
    dtype = jnp.bfloat16 if is_bfloat16 else jnp.float32
    train = jnp.asarray(job.train.images, dtype), jnp.asarray(job.train.labels)
    test = jnp.asarray(job.test.images, dtype), jnp.asarray(job.test.labels)
    make_optimizer = optax.adam if job.workload.optimizer == "adam" else optax.sgd
    optimizer = make_optimizer(job.workload.learning_rate)

    # XLA is faster with weights as (outputs, inputs) in float32, and the other way in bfloat16.
    def turn(weight: Any) -> Any:
        return weight if is_bfloat16 else weight.T

    layers = [(jnp.asarray(turn(w)), jnp.asarray(b)) for w, b in initial_layers(job.workload)]
    state = layers, optimizer.init(layers)

    activate = getattr(jax.nn, job.workload.activation)

    def forward(layers: Any, x: Any) -> Any:
        layers = jax.tree.map(lambda array: array.astype(dtype), layers)
        for weight, bias in layers[:-1]:
            x = activate(x @ turn(weight) + bias)
        weight, bias = layers[-1]
        return (x @ turn(weight) + bias).astype(jnp.float32)

    def loss(layers: Any, images: Any, labels: Any) -> Any:
        logits = forward(layers, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    # The data are arguments: captured, they would be compiled in as constants.
    def step(state: Any, images: Any, labels: Any, batch: Any) -> Any:
        layers, moments = state
        gradients = jax.grad(loss)(layers, images[batch], labels[batch])
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(layers, updates), moments

    def epoch(state: Any, images: Any, labels: Any, batches: Any) -> Any:
        state, _ = jax.lax.scan(lambda s, b: (step(s, images, labels, b), None), state, batches)
        return state

    jitted_step, jitted_epoch = jax.jit(step, donate_argnums=0), jax.jit(epoch, donate_argnums=0)
    correct = jax.jit(lambda layers, x, labels: (forward(layers, x).argmax(1) == labels).sum())

    def train_epoch(batches: Indices) -> None:
        nonlocal state
        if has_option("steps"):
            for batch in batches.astype(np.int32):
                state = jitted_step(state, *train, batch)
        else:
            state = jitted_epoch(state, *train, batches.astype(np.int32))

    run_epochs(job, train_epoch, lambda: int(correct(state[0], *test)))


if __name__ == "__main__":
    main()
