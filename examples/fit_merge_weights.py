"""Fits the weights of a model merge with the gradient tape, and compares it with the plain mean.

python examples/fit_merge_weights.py [DIRECTORY_URI]
"""

import sys

import numpy as np

import tensorquay as tq
from tensorquay.runtime import GradientTape, function, ops, tensor

SHAPES = {"w1": (8, 32), "b1": (32,), "w2": (32, 1)}


def predict(model, x):
    return ops.tanh(x @ model["w1"] + model["b1"]) @ model["w2"]


def loss_of(model, x, y):
    return ((predict(model, x) - y) ** 2).mean()


def merge(weights, models):
    """Works alike on tensors in memory and on stored ones."""
    return {k: sum(w * model[k] for w, model in zip(weights, models, strict=True)) for k in SHAPES}


@function
def step(logits, models, x, y):
    with GradientTape() as tape:
        tape.watch(logits)
        loss = loss_of(merge(ops.softmax(logits), models), x, y)
    return logits - 0.5 * tape.gradient(loss, logits)


def main(directory):
    """Returns the held-out losses of the plain mean and of the fitted merge."""
    rng = np.random.default_rng(0)

    def normal(shape, scale=1.0):
        return scale * rng.standard_normal(shape, dtype=np.float32)

    # Three runs that ended at different distances from the ideal model.
    ideal = {name: normal(shape, 0.4) for name, shape in SHAPES.items()}
    runs = [f"{directory}/run{index}.safetensors" for index in range(3)]
    for uri, noise in zip(runs, (0.03, 0.05, 0.3), strict=True):
        tq.save(uri, {name: value + normal(value.shape, noise) for name, value in ideal.items()})
    x, held_out = normal((256, 8)), normal((256, 8))

    models, y = [tq.load(uri) for uri in runs], predict(ideal, x)
    logits = tensor(np.zeros(len(runs), np.float32))
    for _ in range(150):
        logits = step(logits, models, x, y)

    def evaluate(name, weights):
        uri = f"{directory}/{name}.safetensors"
        tq.transform(lambda *stored: merge(weights, stored), runs, uri)
        loss = float(loss_of(tq.load(uri), held_out, predict(ideal, held_out)))
        print(f"{name:>6}: weights {np.round(weights, 2)}, held-out loss {loss:.4f}")
        return loss

    return evaluate("mean", [1 / 3] * 3), evaluate("fitted", ops.softmax(logits).tolist())


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "mem://merge")
