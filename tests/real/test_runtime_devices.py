"""The runtime on torch, on JAX and through XLA, held to its NumPy kernels."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorquay as tq
from harness.primitive_cases import CASES
from tensorquay import errors, runtime
from tensorquay.runtime import ops
from tensorquay.runtime.tensors import apply


@pytest.mark.parametrize("where", ["TORCH", "JAX", "xla"])
@pytest.mark.parametrize(("name", "arrays", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_every_primitive_agrees_with_numpy(where, name, arrays, attrs):
    def fn(*inputs):
        return apply(name, *inputs, **attrs)

    expected = fn(*map(runtime.tensor, arrays)).numpy()
    if where == "xla":
        got = runtime.function(fn, engine="xla")(*arrays)
    else:
        got = fn(*(runtime.tensor(array, device=where) for array in arrays))
        assert got.device.endswith(f"/device:{where}:0")
    assert (got.numpy().shape, got.numpy().dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got.numpy().astype("f8"), expected.astype("f8"), atol=1e-12)


@pytest.mark.parametrize("device", ["TORCH", "JAX"])
def test_gradients_on_a_device_match_torchs_own(device):
    x = torch.linspace(-1, 1, 12).reshape(3, 4).requires_grad_()
    (torch.log_softmax(torch.relu(x) @ x.T, -1)[:, 1:] ** 2).mean().backward()
    ours = runtime.tensor(x, device=device)
    with runtime.GradientTape() as tape:
        tape.watch(ours)
        loss = (ops.log_softmax(ops.relu(ours) @ ours.T)[:, 1:] ** 2).mean()
    np.testing.assert_allclose(tape.gradient(loss, ours), x.grad.numpy(), atol=1e-6)


@pytest.mark.parametrize("device", ["TORCH", "JAX"])
def test_bfloat16_crosses_both_ways(device):
    for source in (torch.ones(1000, dtype=torch.bfloat16), jnp.ones(1000, jnp.bfloat16)):
        total = (runtime.tensor(source, device=device) * 0.5).sum().numpy()
        assert (total.dtype.name, float(total)) == ("bfloat16", 500)


def test_the_jit_switch_compiles_with_xla_and_keeps_narrowing_casts(mem_root):
    x = np.linspace(0, 1, 100, dtype=np.float32)
    fn = runtime.function(lambda x: x.astype("bfloat16").astype("float32") - x)
    with runtime.run_options(jit=True, trace=f"{mem_root}/trace.json"):
        compiled = fn(x)
    with tq.open(f"{mem_root}/trace.json") as file:
        assert [event["name"] for event in json.load(file)["traceEvents"]] == ["xla"]
    assert compiled.tolist() == fn(x).tolist() != [0] * 100


def test_transform_keeps_each_tensors_framework_and_takes_their_arrays(mem_root):
    tq.save(f"{mem_root}/in", {"t": torch.ones(2), "j": jnp.ones(2)})

    def fn(a):
        return {"t": a["t"] + torch.ones(2), "j": a["j"].astype("bfloat16"), "new": torch.zeros(1)}

    tq.transform(fn, f"{mem_root}/in", f"{mem_root}/out")
    result = tq.load(f"{mem_root}/out")
    assert torch.equal(result["t"], torch.full([2], 2.0))
    assert (type(result["j"]), type(result["new"])) == (type(jnp.ones(1)), torch.Tensor)


def test_an_integer_divided_by_zero_gives_numpys_result_or_one_of_our_errors():
    x, y = runtime.tensor([5, -7]), runtime.tensor([0, 2])
    assert (x // y).tolist() == (x.to("JAX") // y).tolist() == [0, -4]
    with pytest.raises(errors.InvalidArgumentError, match="floor_divide"):
        x.to("TORCH") // y
