"""Makes the tiny files beside it with the real TensorFlow and torch, for tests that have neither.

Run it from the repository's root: ``python -m tests.formats.samples.generate``.
"""

import argparse
import fractions
import os
from pathlib import Path

import numpy as np

from harness.environment import isolate

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def tensorflow_files():
    import tensorflow as tf

    def save(prefix, *rows):
        names, slices, tensors = zip(*rows, strict=True)
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=list(tensors)
        )

    save(
        "bundle",
        ("dense/kernel", "", GRID),
        ("empty", "", tf.zeros((0, 3))),
        ("half", "", tf.constant([1.5, -2], tf.bfloat16)),
        ("step", "", tf.constant(7, tf.int64)),
        ("words", "", tf.constant([[b"a", b""], [b"\xff\0", b"x" * 200]])),
    )
    save("part0", ("table", "3 4 0,1:-", GRID[:1]), ("table", "3 4 1,2:0,3", GRID[1:, :3]))
    save("part1", ("table", "3 4 1,2:3,1", GRID[1:, 3:]))
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=["part0", "part1"], destination_prefix="parts", delete_old_dirs=False
    )
    tf.raw_ops.SaveSlices(
        filename="v1.ckpt", tensor_names=["w"], shapes_and_slices=[""], data=[GRID]
    )


def torch_files():
    import torch

    grid = torch.from_numpy(GRID)
    state = {
        "model": {
            "weight": torch.nn.Parameter(grid),
            "tied": grid.detach(),
            "transposed": grid.T,
            "corner": grid[1:, ::2],
            "half": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        },
        "step": 7,
        "args": argparse.Namespace(size=torch.Size([3, 4]), dtype=torch.float16, tags={"a"}),
        "rng": ("MT", np.arange(3, dtype=np.uint32), np.float64(0.5)),
    }
    torch.save(state, "state.pt")
    torch.save(state, "state-before-1.6.pt", _use_new_zipfile_serialization=False)
    torch.save({"weight": grid, "ratio": fractions.Fraction(1, 3)}, "foreign.pt")
    torch.serialization.set_crc32_options(False)
    torch.save({"weight": grid}, "no-crc.pt")


if __name__ == "__main__":
    isolate()
    os.chdir(Path(__file__).parent)
    tensorflow_files()
    torch_files()
