import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import safetensors.numpy

import tensorquay as tq
from harness.tensors import flip

STATE = {"wte.weight": np.ones((512, 768), ml_dtypes.bfloat16), "step": np.array(3)}


def test_inspect_prints_a_table_from_headers_alone(root, cli):
    tq.save(f"{root}/m", STATE, max_shard_size=1, metadata={"run": "7"})
    traffic = tq.metrics.Reader()
    assert cli("inspect", f"{root}/m").out.splitlines() == [
        "name        dtype     shape            size",
        "wte.weight  bfloat16  [512, 768]  768.0 KiB",
        "step        int64     []                8 B",
        "2 tensors, 393,217 elements, 768.0 KiB (sharded)",
        "run: '7'",
    ]
    assert traffic.read("tensors.reads") == 0


def test_inspect_prints_json(tmp_path, cli):
    tq.save(tmp_path / "m.safetensors", STATE)
    report = json.loads(cli("inspect", "--json", tmp_path / "m.safetensors").out)
    assert (report["format"], report["nbytes"]) == ("safetensors", 786440)
    step = {"name": "step", "dtype": "int64", "shape": [], "nbytes": 8, "checksummed": True}
    assert report["tensors"][1] == {**step, "tied_to": None}


def test_a_tied_tensor_is_counted_once(tmp_path, cli):
    shared = np.ones(256, "float32")
    tq.save(tmp_path / "m", {"model": {"embed": shared, "head": shared}})
    *_, head, total = cli("inspect", tmp_path / "m").out.splitlines()
    assert head.split() == ["model.head", "float32", "[256]", "tied"]
    assert total == "2 tensors (1 tied), 256 elements, 1.0 KiB (sharded)"
    report = json.loads(cli("inspect", "--json", tmp_path / "m").out)
    assert (report["nbytes"], report["tensors"][1]["tied_to"]) == (1024, "model.embed")


def test_names_cannot_drive_the_terminal(tmp_path, cli):
    name = "\x1b[2J[bold]x\n"
    tq.save(tmp_path / "m.safetensors", {name: np.ones(1)}, metadata={name: name})
    out = cli("inspect", tmp_path / "m.safetensors").out
    assert out.count(r"\x1b[2J[bold]x\n") == 3
    assert "\x1b" not in out


def test_verify_says_what_it_could_not_check(tmp_path, cli):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "m.safetensors")
    result = cli("verify", tmp_path / "m.safetensors")
    assert result.status == 0
    assert "0 tensors verified; 1 have no checksum" in result.out
    assert cli("verify", "--require-checksums", tmp_path / "m.safetensors").status == 1


def test_damage_is_one_line_and_a_failure_from_the_real_command(tmp_path, cli):
    tq.save(tmp_path / "m.safetensors", STATE)
    assert "2 tensors verified" in cli("verify", tmp_path / "m.safetensors").out
    flip(tmp_path / "m.safetensors", -1)
    command = [sys.executable, "-m", "tensorquay", "verify", tmp_path / "m.safetensors"]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "m.safetensors is damaged: tensor 'wte.weight'" in line


def test_every_error_is_one_line(tmp_path, cli):
    for arguments, status in [
        (["inspect", tmp_path / "no\nsuch"], 1),
        (["verify", "nosuchscheme://x"], 1),
        (["inspect", ""], 1),
        (["inspect"], 2),
        (["nonsense"], 2),
    ]:
        result = cli(*arguments)
        assert (result.status, len(result.err.splitlines())) == (status, 1)


def test_help_lists_the_commands(cli):
    out = cli("--help").out
    assert {"inspect", "verify"} < set(out.split())
    assert "..." not in out.partition("Commands:")[2]  # no summary is cut short
