"""The JAX peer on a GPU: one compiled scan per epoch, with the shuffle on the device."""

from typing import Any

import jax
from peer import Job, time_epochs
from peer_jax import Learner


def train(job: Job, *, precision: str, unroll: int) -> None:
    learner = Learner(job, is_bfloat16=precision == "bfloat16", is_transposed=False)
    state, key, size = learner.first_state, jax.random.key(1), job.workload.batch_size

    def epoch(state: Any, key: Any, images: Any, labels: Any) -> Any:
        key, own = jax.random.split(key)
        # One gather for the epoch costs less than one for each step.
        order = jax.random.permutation(own, len(labels)).reshape(-1, size)
        batches = images[order], labels[order]
        state, _ = jax.lax.scan(
            lambda state, batch: (learner.step(state, *batch), None), state, batches, unroll=unroll
        )
        return state, key

    jitted_epoch, correct = jax.jit(epoch, donate_argnums=0), jax.jit(learner.correct)

    def train_epoch() -> None:
        nonlocal state, key
        state, key = jitted_epoch(state, key, *learner.train)

    with jax.default_matmul_precision("default" if precision == "bfloat16" else precision):
        time_epochs(job, train_epoch, lambda: int(correct(state, *learner.test)))
