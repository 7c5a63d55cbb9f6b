"""Trains a small JAX model. Kill it whenever you like, and run it again: it ends the same.

Usage: python examples/resume_jax.py URI [STEPS]
"""

import functools
import hashlib
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp

import tensorquay as tq


class State(NamedTuple):
    weights: dict
    momentum: dict
    key: jax.Array


def initial_state():
    key, first, second = jax.random.split(jax.random.key(0), 3)
    weights = {
        "hidden": jax.random.normal(first, (16, 64)) / 4,
        "output": jax.random.normal(second, (64,)) / 8,
    }
    return State(weights, jax.tree.map(jnp.zeros_like, weights), key)


def loss_of(weights, inputs):
    predictions = jnp.tanh(inputs @ weights["hidden"]) @ weights["output"]
    return jnp.mean((predictions - jnp.sin(inputs).sum(axis=1)) ** 2)


# Donating the state is safe beside a background save, which has made its own copy.
@functools.partial(jax.jit, donate_argnums=0)
def update(state):
    key, batch_key = jax.random.split(state.key)
    inputs = jax.random.normal(batch_key, (32, 16))
    loss, gradients = jax.value_and_grad(loss_of)(state.weights, inputs)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state.momentum, gradients)
    weights = jax.tree.map(lambda w, m: w - 0.002 * m, state.weights, momentum)
    return State(weights, momentum, key), loss


def train(uri, steps):
    state, done = initial_state(), 0
    with tq.CheckpointManager(uri, keep_last=2, keep_best=1, metric="loss") as run:
        if run.latest_step() is not None:
            state = run.restore(into=state)  # `into` supplies the class, and the devices
            done = run.restored_step
            print(f"resumed from step {done}", flush=True)

        for step in range(done + 1, steps + 1):
            state, loss = update(state)
            if step % 10 == 0:
                run.save(step, state, metrics={"loss": loss}, background=True)
                print(f"step {step}: loss {loss:.4f}", flush=True)

    weights = b"".join(array.tobytes() for array in jax.tree.leaves(state.weights))
    print(f"weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5000)
