"""Trains on tq.runtime. Kill it whenever you like, and run it again: it ends the same.

Usage: python examples/resume_runtime.py URI [STEPS]
"""

import hashlib
import sys

import numpy as np

import tensorquay as tq
from tensorquay.runtime import GradientTape, ops, tensor


def as_tensors(arrays):
    return {name: tensor(array) for name, array in arrays.items()}


def train(uri, steps):
    rng = np.random.default_rng(0)
    initial = {"hidden": rng.normal(size=(16, 64)) / 4, "output": rng.normal(size=(64, 1)) / 8}
    weights = as_tensors(initial)
    momentum = {name: ops.zeros_like(weight) for name, weight in weights.items()}

    with tq.CheckpointManager(uri, keep_last=2, keep_best=1, metric="loss") as run:
        done = 0
        if run.latest_step() is not None:
            state = run.restore()
            weights, momentum = as_tensors(state["weights"]), as_tensors(state["momentum"])
            rng.bit_generator.state = state["rng"]
            done = run.restored_step
            print(f"resumed from step {done}", flush=True)

        for step in range(done + 1, steps + 1):
            inputs = tensor(rng.normal(size=(32, 16)))
            with GradientTape() as tape:
                tape.watch(weights)
                predictions = ops.tanh(inputs @ weights["hidden"]) @ weights["output"]
                loss = ((predictions - ops.sin(inputs).sum(axis=1, keepdims=True)) ** 2).mean()
            for name, gradient in tape.gradient(loss, weights).items():
                momentum[name] = 0.9 * momentum[name] + gradient
                weights[name] = weights[name] - 0.002 * momentum[name]
            if step % 10 == 0:
                state = {"weights": weights, "momentum": momentum, "rng": rng.bit_generator.state}
                run.save(step, state, metrics={"loss": loss}, background=True)
                print(f"step {step}: loss {loss:.4f}", flush=True)

    data = b"".join(np.asarray(weight).tobytes() for weight in weights.values())
    print(f"weights {hashlib.sha256(data).hexdigest()}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5000)
