"""GPT-2 from the files of other tools, beside those tools' own readers."""

import shutil
from functools import partial

import numpy as np

import tensorquay as tq
from benchmarks.limits import raw_read
from benchmarks.measuring import in_fresh_process, peak_growth, race
from benchmarks.models import gpt2
from benchmarks.results import Result
from harness.proxy import shaped_s3
from tensorquay.testing.s3 import pointed_at

ONE_TENSOR = "h.5.mlp.c_fc.weight"


def run(scratch):
    files = {
        "TensorFlow": scratch / "m.index",
        "PyTorch": scratch / "m.pt",
        "npz": scratch / "m.npz",
    }
    # Each framework gets a process of its own, so that its threads cannot slow another's turn.
    for program, path in zip((tensorflow, pytorch, numpy), files.values(), strict=True):
        yield in_fresh_process(program, path)
    with tq.open_tensors(files["npz"]) as tensors:
        sizes = {name: np.prod(t.shape) * t.dtype.itemsize / 1e6 for name, t in tensors.items()}
    for name, path in files.items():
        peak = peak_growth(_loader, path) / 1e6
        limit = {"tensor bytes": sum(sizes.values())}
        yield Result(f"Peak memory of a load, {name}", peak, limit=limit, unit="MB", within=1.1)
    yield from one_remote_tensor(scratch, files, sizes[ONE_TENSOR])


def tensorflow(path):
    import tensorflow as tf

    weights = gpt2()
    prefix = str(path.with_suffix(""))
    common = {
        "prefix": prefix,
        "tensor_names": list(weights),
        "shape_and_slices": [""] * len(weights),
    }
    tf.raw_ops.SaveV2(**common, tensors=list(weights.values()))
    restore = partial(tf.raw_ops.RestoreV2, **common, dtypes=[a.dtype for a in weights.values()])
    _check(tq.load(prefix), weights)
    load, files = partial(tq.load, prefix), path.parent.glob(f"{path.stem}.data-*")
    return compare("Load GPT-2, TensorFlow", load, "RestoreV2", restore, files, faster=2)


def pytorch(path):
    import torch

    weights = gpt2()
    torch.save({name: torch.from_numpy(array) for name, array in weights.items()}, path)
    _check(tq.load(path), weights)

    def mapped():  # a mapping reads nothing until it is touched, so it is copied, as a model would
        return {name: tensor.clone() for name, tensor in torch.load(path, mmap=True).items()}

    load, theirs = partial(tq.load, path, framework="torch"), [mapped, partial(torch.load, path)]
    details = {"faster": 2, "headline": "Load a PyTorch file"}
    return compare("Load GPT-2, PyTorch", load, "torch.load", theirs, [path], **details)


def numpy(path):
    weights = gpt2()
    np.savez(path, **weights)
    _check(tq.load(path), weights)
    load = partial(tq.load, path)
    return compare("Load GPT-2, npz", load, "np.load", lambda: dict(np.load(path)), [path])


def compare(job, ours, peer, theirs, files, **details):
    times = race({"ours": ours, peer: theirs, "raw read": raw_read(*files)}, memory=1 << 30)
    return Result(job, times.pop("ours"), {peer: times.pop(peer)}, times, **details)


def one_remote_tensor(scratch, files, megabytes):
    with shaped_s3(lean=True) as link:
        with pointed_at(link.direct_url):
            for path in scratch.glob("m.*"):
                with path.open("rb") as source, tq.open(f"{link.uri}/{path.name}", "wb") as target:
                    shutil.copyfileobj(source, target, 8 << 20)
        for name, path in files.items():
            before = link.traffic()
            loaded = tq.load(f"{link.uri}/{path.name}", keys=[ONE_TENSOR])
            cost = link.traffic() - before
            _check(loaded, tq.load(path, keys=[ONE_TENSOR]))
            job, limit = f"Bytes to get one tensor from S3, {name}", {"its size": megabytes}
            yield Result(job, cost.downloaded / 1e6, limit=limit, unit="MB", within=1.1)


def _loader(path):
    return partial(tq.load, path)


def _check(loaded, expected):
    if loaded.keys() != expected.keys() or not all(
        np.array_equal(loaded[name], array) for name, array in expected.items()
    ):
        raise AssertionError("the loaded weights are not the saved ones")
