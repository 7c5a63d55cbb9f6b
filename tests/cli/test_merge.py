import json

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from harness.tensors import assert_same

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_weighted_average_is_rounded_once_and_keeps_the_first_counters(cli):
    a, b = (normal(40, 3).astype(ml_dtypes.bfloat16) for _ in range(2))
    tq.save("a", {"w": a, "steps": np.array(5)})
    tq.save("b.npz", {"w": b.astype("f4"), "steps": np.array(9)})
    tq.save("nan", {"w": np.full_like(a, np.nan), "steps": np.array(0)})
    assert cli("merge", "a", "b.npz", "nan", "--weights", "3,1,0", "-o", "out").status == 0
    expected = a.astype("f4") * 0.75 + b.astype("f4") * 0.25
    assert_same(tq.load("out"), {"w": expected.astype(a.dtype), "steps": np.array(5)})
    cli("merge", "a", "b.npz", "--dtype", "float32", "-o", "out")
    assert_same(tq.load("out")["w"], a.astype("f4") * 0.5 + b.astype("f4") * 0.5)


def test_integer_arrays_that_are_not_averaged_are_named(cli):
    tq.save("a", {"packed": np.ones((2, 2), "int8"), "scale": normal(2), "steps": np.array(5)})
    result = cli("merge", "a", "a", "-o", "out")
    assert result.status == 0
    assert "took 'packed' from the first source" in result.err


def test_a_result_that_does_not_fit_its_dtype_is_named(cli):
    tq.save("a", {"q.weight": np.full((1, 1), 6e4, "f2"), "mask": np.array([-np.inf], "f2")})
    tq.save("b", {"q.weight": np.full((1, 1), 9e4, "f4"), "mask": np.array([-np.inf], "f4")})
    save_adapter({f"q.lora_{factor}.weight": np.full((1, 1), 50, "f4") for factor in "AB"})
    for arguments in (["a", "b"], ["b", "a", "--dtype=float16"], ["a", "--lora", "lora"]):
        (warning,) = cli("merge", *arguments, "-o", "out").err.splitlines()
        assert "'q.weight' has values out of the range of float16" in warning
    assert cli("merge", "b", "a", "-o", "out").err == ""


def test_mismatches_are_listed(cli):
    tq.save("a", {"same": normal(2), "shape": normal(2), "kind": normal(1), "mine": normal(1)})
    tq.save("b", {"same": normal(2), "shape": normal(1), "kind": np.ones(1, int), "its": normal(1)})
    result = cli("merge", "a", "b", "-o", "out")
    assert result.status == 1
    for part in (
        "first: 'mine'",
        "second: 'its'",
        "'shape' is float32[2] and float32[1]",
        "'kind'",
    ):
        assert part in result.err
    assert "'same'" not in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "two or more"),
        (["a", "a", "--weights", "1"], "1 weights for 2"),
        (["a", "a", "--weights", "1,-1"], "add up to zero"),
        (["a", "a", "a", "--weights", "0.1,0.2,-0.3"], "add up to zero"),
        (["a", "a", "--weights", "nan,1"], "finite"),
        (["a", "a", "--weights", "1e308,1e308"], "finite"),
        (["a", "a", "--weights", ""], "add up to zero"),
        (["a", "a", "--weights", "x"], "list of numbers"),
        (["a", "a", "--lora", "x"], "one source"),
        (["a", "--lora", "a"], "adapter_config.json"),
    ],
)
def test_wrong_arguments_are_explained(cli, arguments, message):
    tq.save("a", {"w": normal(1)})
    result = cli("merge", *arguments, "-o", "out")
    assert result.status
    assert message in result.err


def save_adapter(tensors, encoding="utf-8", **config):
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    tq.save("lora/adapter_model.safetensors", named)
    with open("lora/adapter_config.json", "w", encoding=encoding) as file:
        json.dump({"peft_type": "LORA", "r": 4, "lora_alpha": 8, **config}, file)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 2),
        ({"encoding": "utf-8-sig", "use_rslora": True}, 4),
        ({"encoding": "utf-16", "alpha_pattern": {"q": 2}}, 0.5),
    ],
)
def test_lora_adds_the_scaled_product(cli, config, scale):
    weight, a, b, bias = normal(6, 5), normal(4, 5), normal(6, 4), normal(6)
    tq.save("base", {"h.q.weight": weight, "h.q.bias": bias})
    save_adapter({"model.h.q.lora_A.weight": a, "model.h.q.lora_B.weight": b}, **config)
    assert cli("merge", "base", "--lora", "lora", "-o", "out").status == 0
    merged = tq.load("out")
    np.testing.assert_allclose(merged["h.q.weight"], weight + scale * b @ a, atol=1e-5)
    assert_same(merged["h.q.bias"], bias)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"k.lora_A.weight": normal(4, 5), "k.lora_B.weight": normal(6, 4)}, {}, "no 'k.weight'"),
        ({"q.lora_A.weight": normal(4, 9), "q.lora_B.weight": normal(6, 4)}, {}, "[4, 9]"),
        ({"q.lora_A.weight": normal(4, 5)}, {}, "two matrices"),
        ({"q.lora_magnitude_vector": normal(6)}, {"use_dora": True}, "sets 'use_dora'"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"lora_alpha": "8"}, "must be a number"),
        ({}, {"alpha_pattern": {"(?i)q": 2}}, "not the configuration"),
    ],
)
def test_an_adapter_that_would_merge_wrongly_is_refused(cli, tensors, config, message):
    tq.save("base", {"q.weight": normal(6, 5)})
    save_adapter(tensors, **config)
    result = cli("merge", "base", "--lora", "lora/adapter_model.safetensors", "-o", "out")
    assert result.status == 1
    assert message in result.err


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
def test_a_quantised_base_is_refused(cli, dtype):
    tq.save("base", {"q.weight": normal(6, 5).astype(dtype), "q.weight_scale": normal(1)})
    save_adapter({"q.lora_A.weight": normal(4, 5), "q.lora_B.weight": normal(6, 4)})
    result = cli("merge", "base", "--lora", "lora", "-o", "out")
    assert result.status == 1
    assert "'q.weight' is quantised" in result.err


def test_only_the_chosen_tensors_must_agree_or_are_read(cli):
    a, b = normal(4), normal(4)
    tq.save("step", {"model": {"w": a}, "optimizer": {"moment": normal(1 << 19)}})
    tq.save("base", {"w": b})
    traffic = tq.metrics.Reader()
    options = ["--exclude=optimizer.*", "--strip-prefix=model."]
    assert cli("merge", "step", "base", "-o", "out", *options).status == 0
    assert traffic.read("tensors.bytes", direction="read") < 1000
    assert_same(tq.load("out"), {"w": a * 0.5 + b * 0.5})


def test_an_adapter_meets_the_base_under_its_new_names(cli):
    weight, a, b = normal(6, 5), normal(4, 5), normal(6, 4)
    tq.save("step", {"net": {"q.weight": weight}})
    save_adapter({"q.lora_A.weight": a, "q.lora_B.weight": b})
    assert cli("merge", "step", "--lora", "lora", "--strip-prefix=net.", "-o", "out").status == 0
    np.testing.assert_allclose(tq.load("out")["q.weight"], weight + 2 * b @ a, atol=1e-5)
