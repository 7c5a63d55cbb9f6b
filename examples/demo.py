"""Saves a model to disk, memory and S3, and loads it back, verified and bit for bit.

It needs no account: S3 is a mock on this machine. With no argument the model is random weights in
GPT-2's shapes; otherwise it is the checkpoint that the argument names.
"""

import sys
import tempfile
import time

import ml_dtypes
import numpy as np

import tensorquay as tq


def random_model(layers=2, width=768, vocabulary=8192):
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (1024, width)}
    for layer in range(layers):
        shapes[f"h.{layer}.ln_1.weight"] = (width,)
        shapes[f"h.{layer}.attn.c_attn.weight"] = (width, 3 * width)
        shapes[f"h.{layer}.mlp.c_fc.weight"] = (width, 4 * width)
        shapes[f"h.{layer}.mlp.c_proj.weight"] = (4 * width, width)
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def round_trip(uri, model):
    start = time.perf_counter()
    tq.save(uri, model)
    saved = time.perf_counter()
    loaded = tq.load(uri)
    done = time.perf_counter()
    if {k: v.tobytes() for k, v in loaded.items()} != {k: v.tobytes() for k, v in model.items()}:
        sys.exit(f"{uri} did not come back as it was saved")
    verified = len(tq.verify(uri).verified)
    print(f"{uri}\n  saved in {saved - start:.2f} s, loaded in {done - saved:.2f} s,", end=" ")
    print(f"{verified} tensors verified and identical")


def main():
    model = tq.load(sys.argv[1], framework="numpy") if sys.argv[1:] else random_model()
    print(f"{len(model)} tensors, {sum(a.nbytes for a in model.values()) / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as directory, tq.testing.mocked_s3_server() as bucket:
        for root in (f"file://{directory}", "mem://demo", bucket):
            round_trip(f"{root}/model.safetensors", model)

        name = next(name for name, array in model.items() if array.ndim == 2)
        traffic = tq.metrics.Reader()
        with tq.open_tensors(f"{bucket}/model.safetensors") as tensors:
            rows = np.asarray(tensors[name][:10])
        print(
            f"{len(rows)} rows of {name} from S3: {traffic.read('s3.requests'):.0f} requests,",
            end=" ",
        )
        print(f"{traffic.read('s3.bytes') / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
