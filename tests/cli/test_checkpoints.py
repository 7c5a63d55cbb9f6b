"""``tensorquay checkpoints`` and ``tensorquay gc``."""

import json
import math
from datetime import datetime
from unittest import mock

import numpy as np
import pytest

import tensorquay as tq

ORPHAN = f"model-{'0' * 16}-00001-of-00001.safetensors"


@pytest.fixture
def run(tmp_path):
    manager = tq.CheckpointManager(tmp_path)
    with mock.patch("time.time", return_value=1e9):
        manager.save(900, np.ones(1024), metrics={"loss": math.nan, "\x1b[2J": 7})
        manager.save(1000, np.ones(1024), metrics={"loss": 0.25})
    (tmp_path / "step-000001100").mkdir()
    (tmp_path / "step-000001100" / ORPHAN).write_bytes(b"x" * 10)
    return tmp_path


def test_committed_steps_are_listed_with_sizes_times_and_metrics(cli, run):
    result = cli("checkpoints", run)
    saved = str(datetime.fromtimestamp(1e9)).split()
    assert [line.split() for line in result.out.splitlines()[1:]] == [
        ["900", "8.3", "KiB", *saved, "loss=nan", "\\x1b[2J=7"],
        ["1000", "8.3", "KiB", *saved, "loss=0.25"],
    ]
    rows = json.loads(cli("checkpoints", run, "--json").out, parse_constant=pytest.fail)
    assert [(row["step"], row["metrics"]["loss"]) for row in rows] == [(900, "nan"), (1000, 0.25)]


def test_a_damaged_step_is_listed_and_fails_the_command(cli, run):
    next(run.glob("step-000001000/*.safetensors")).unlink()
    result = cli("checkpoints", run)
    assert result.status == 1
    assert result.out.splitlines()[2].split()[:2] == ["1000", "damaged"]
    assert "step 1000" in result.err


def test_gc_honours_the_grace_and_the_dry_run(cli, run):
    orphan = run / "step-000001100" / ORPHAN
    assert cli("gc", run).out.startswith("Removed 0 ")
    assert cli("gc", run, "--grace", "1.5m", "--json").out.strip() == "[]"
    planned = cli("gc", run, "--grace", "0", "--dry-run").out
    assert str(orphan) in planned and "Would remove 2 " in planned and orphan.exists()
    assert "Removed 2 leftover(s), with 10 B" in cli("gc", run, "--grace", "0").out
    assert not orphan.parent.exists()


@pytest.mark.parametrize("grace", ["2", "-1h", "soon"])
def test_a_grace_needs_a_unit(cli, run, grace):
    result = cli("gc", run, f"--grace={grace}")
    assert result.status == 2 and "not a duration" in result.err


@pytest.mark.parametrize("command", ["checkpoints", "gc"])
def test_a_mistyped_uri_is_an_error(cli, tmp_path, command):
    result = cli(command, tmp_path / "absent")
    assert result.status == 1 and "absent" in result.err
