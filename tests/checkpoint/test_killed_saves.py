"""A real kill -9, at any moment of an overwrite, leaves the old or the new state."""

import subprocess
import sys

import pytest

# The parent forks a child that overwrites the checkpoint and kills itself just before its n-th
# call into the operating system, for every n until the save gets through.
PROGRAM = """
import itertools, os, signal, sys, threading
import numpy as np
import tensorquay as tq

uri, sharded = sys.argv[1], not sys.argv[1].endswith(".safetensors")

def save(value):
    state = {name: np.full(70_000, value) for name in "ab"}
    tq.save(uri, state, max_shard_size=1 if sharded else None)

for n in itertools.count():
    save(0)
    if not (child := os.fork()):
        calls = itertools.count()
        def die(frame, event, function):
            if event == "c_call" and function.__module__ == "posix":
                if function.__name__ not in ("fspath", "getpid", "lstat") and next(calls) == n:
                    os.kill(os.getpid(), signal.SIGKILL)
        threading.setprofile(die), sys.setprofile(die)
        save(1)
        sys.setprofile(None)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    print(*{int(value) for array in tq.load(uri).values() for value in np.unique(array)}, sep="+")
    if not os.WIFSIGNALED(status):
        sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.mark.parametrize("name", ["m.safetensors", "m"])
def test_a_kill_before_any_system_call_leaves_the_old_or_the_new_state(tmp_path, name):
    command = [sys.executable, "-c", PROGRAM, tmp_path / name]
    survivors = subprocess.check_output(command, text=True).split()
    assert survivors.count("0") > 10
    assert survivors.count("1") > 1
    assert set(survivors) == {"0", "1"}
