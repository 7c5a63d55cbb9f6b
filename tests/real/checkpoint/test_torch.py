"""torch tensors and states, and the libraries that read what we write."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

import tensorquay as tq

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.complex64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16, torch.float8_e8m0fnu),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
]


def bits(state):
    return {
        name: (t.dtype, t.shape, t.detach().clone().flatten().view(torch.uint8).numpy().tobytes())
        for name, t in state.items()
    }


def test_every_dtype_and_shape_agrees_with_safetensors_both_ways(tmp_path):
    state = {
        f"{dtype} {shape}": (torch.rand(shape) * 4).to(dtype)
        for dtype in DTYPES
        for shape in [(), (3, 5)]
    } | {"empty": torch.ones(0, 3, dtype=torch.bfloat16)}
    tq.save(tmp_path / "ours.safetensors", state)
    safetensors.torch.save_file(state, tmp_path / "theirs.safetensors")
    assert bits(tq.load(tmp_path / "ours.safetensors")) == bits(state)
    assert bits(safetensors.torch.load_file(tmp_path / "ours.safetensors")) == bits(state)
    assert bits(tq.load(tmp_path / "theirs.safetensors", framework="torch")) == bits(state)


def test_views_are_saved_as_their_logical_values(tmp_path):
    complex_values = torch.randn(1100, 1024, dtype=torch.complex64)
    state = {
        "transposed": torch.randn(4, 6).bfloat16().T,
        "stepped": torch.randn(4, 6).to(torch.float8_e5m2)[:, ::2],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": complex_values.conj(),
        "negated": complex_values[:3].conj().imag,
        "one_of_many": torch.randn(10**7)[5:6],
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "expanded": torch.randn(3).expand(2, 3),
    }
    tq.save(tmp_path / "m.safetensors", state)
    loaded = tq.load(tmp_path / "m.safetensors")
    assert bits(loaded) == bits({name: tensor.contiguous() for name, tensor in state.items()})
    assert (tmp_path / "m.safetensors").stat().st_size < complex_values.nbytes + 20_000
    assert state["conjugate"].is_conj()


def test_each_tensor_returns_as_its_own_kind_unless_torch_is_missing(tmp_path):
    tq.save(tmp_path / "m", {"t": torch.ones(2, dtype=torch.bfloat16), "n": np.ones(2)})
    assert [type(v) for v in tq.load(tmp_path / "m").values()] == [torch.Tensor, np.ndarray]
    assert [type(v) for v in tq.load(tmp_path / "m", device="cpu").values()][1] is np.ndarray
    assert type(tq.load(tmp_path / "m", framework="numpy")["t"]) is np.ndarray
    assert tq.load(tmp_path / "m", device="meta")["t"].is_meta
    program = "import sys, tensorquay as tq; sys.modules['torch'] = None; "
    program += "print(tq.load(sys.argv[1])['t'].dtype.name)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "m"]) == b"bfloat16\n"


def test_into_fills_parameters_in_place_and_autograd_notices(tmp_path):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    tq.save(tmp_path / "m.safetensors", source.state_dict())
    address, stale = target.weight.data_ptr(), (target.weight**2).sum()
    tq.load(tmp_path / "m.safetensors", into=target.state_dict())
    assert bits(target.state_dict()) == bits(source.state_dict())
    assert target.weight.data_ptr() == address
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.ones(2, dtype=torch.complex128),
    ],
)
def test_a_tensor_with_no_storable_data_is_refused_by_name(tmp_path, make):
    with pytest.raises(tq.errors.InvalidArgumentError, match="'odd'"):
        tq.save(tmp_path / "m", {"odd": make()})


def test_training_state_resumes_bit_for_bit_in_fresh_objects(tmp_path):
    def build():
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])

    def train(model, optimizer, scheduler):
        for _ in range(3):
            model(torch.randn(8, 4)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
        return bits(model.state_dict())

    def state_of(parts):
        return [*(part.state_dict() for part in parts), torch.get_rng_state()]

    unbroken = build()
    train(*unbroken)
    tq.save(tmp_path / "m", state_of(unbroken))
    expected = train(*unbroken)
    resumed = build()
    *states, rng = tq.load(tmp_path / "m", into=state_of(resumed))
    assert states[0]._metadata == resumed[0].state_dict()._metadata
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    assert train(*resumed) == expected


@pytest.fixture(scope="module")
def small_gpt2():
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=99)
    return transformers.GPT2LMHeadModel(config)


def test_transformers_opens_our_directory(tmp_path, small_gpt2):
    small_gpt2.config.save_pretrained(tmp_path)
    tq.save(tmp_path, small_gpt2.state_dict(), max_shard_size="20kB")
    model, report = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert bits(model.state_dict()) == bits(small_gpt2.state_dict())
    loaded = tq.load(tmp_path)
    assert loaded["lm_head.weight"] is loaded["transformer.wte.weight"]


@pytest.mark.parametrize("max_shard_size", ["20KB", "1GB"])
def test_we_open_the_directory_of_transformers(tmp_path, small_gpt2, max_shard_size):
    small_gpt2.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    blank = copy.deepcopy(small_gpt2)
    for parameter in blank.parameters():
        parameter.data.zero_()
    tq.load(tmp_path, into=blank.state_dict())
    assert bits(blank.state_dict()) == bits(small_gpt2.state_dict())


def test_real_gpt2_comes_back_from_disk_memory_and_s3(tmp_path, mem_root, minio_s3):
    source = hf_hub_download("openai-community/gpt2", "model.safetensors")
    expected, weights = safetensors.torch.load_file(source), tq.load(source, framework="torch")
    for root in (f"file://{tmp_path}", mem_root, minio_s3):
        tq.save(f"{root}/model.safetensors", weights)
        loaded = tq.load(f"{root}/model.safetensors")
        assert loaded.keys() == expected.keys()
        for name, tensor in expected.items():
            assert torch.equal(loaded[name].view(torch.int32), tensor.view(torch.int32))
        assert len(tq.verify(f"{root}/model.safetensors").verified) == 160
        tq.get_filesystem(root).delete_file(f"{root}/model.safetensors")
