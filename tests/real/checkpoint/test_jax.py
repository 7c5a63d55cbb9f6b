"""JAX arrays, alone and among torch's and NumPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorquay as tq


def test_mixed_arrays_and_typed_keys_return_as_they_were(tmp_path):
    state = {
        "jax": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
        "keys": [jax.random.split(jax.random.key(3)), jax.random.key(4, impl="rbg")],
        "torch": torch.ones(2),
        "numpy": np.ones(2),
    }
    tq.save(tmp_path / "m.safetensors", state)
    loaded = tq.load(tmp_path / "m.safetensors")
    for actual, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(state), strict=True):
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
        assert (actual == expected).all()


def test_into_is_replaced_in_the_result(tmp_path):
    tq.save(tmp_path / "m", {"a": jnp.ones(3), "b": jnp.full(3, 2.0), "key": jax.random.key(7)})
    placeholder = jnp.zeros(3)
    into = {"a": placeholder, "b": placeholder, "key": jax.random.key(0)}
    loaded = tq.load(tmp_path / "m", into=into)
    assert (loaded["a"].sum(), loaded["b"].sum(), placeholder.sum()) == (3, 6, 0)
    assert loaded["key"] == jax.random.key(7)


def test_64_bits_are_never_narrowed(tmp_path):
    tq.save(tmp_path / "m", {"big": np.array([2**40])})
    with pytest.raises(tq.errors.InvalidArgumentError, match="'big'.*jax_enable_x64"):
        tq.load(tmp_path / "m", framework="jax")
    with jax.enable_x64():
        assert tq.load(tmp_path / "m", device=jax.devices()[0])["big"].item() == 2**40
