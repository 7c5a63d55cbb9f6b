"""Both binary readers against `io.BytesIO`, under any sequence of calls."""

import io
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorquay as tq
from tensorquay.filesystems import MemoryFileSystem

DATA = b"\n".join(b"%d\r" % n * random.Random(n).choice([0, 1, 9, 20_000]) for n in range(30))
SIZES = st.sampled_from([-1, 0, 1, 7, 4096, 32_768, 140_000])
STEPS = st.one_of(
    st.tuples(st.sampled_from(["read", "readline", "readinto"]), SIZES),
    st.tuples(st.just("seek"), st.integers(0, len(DATA) + 9)),
)


def apply(file, name, argument):
    if name != "readinto":
        return getattr(file, name)(argument), file.tell()
    buffer = bytearray(max(argument, 0))
    return file.readinto(buffer), buffer, file.tell()


@pytest.fixture(params=["cached", "plain"])
def uri(request, mount):
    filesystem = MemoryFileSystem()
    filesystem.capabilities = replace(filesystem.capabilities, remote=request.param == "cached")
    with tq.open(mount(filesystem) + "f", "wb") as file:
        file.write(DATA)
    return file.name


@settings(max_examples=40)
@given(steps=st.lists(STEPS, max_size=25))
def test_a_reader_behaves_as_bytes_in_memory_do(uri, steps):
    tq.cache.clear()
    model = io.BytesIO(DATA)
    with tq.open(uri, "rb") as file:
        for step in steps:
            assert apply(file, *step) == apply(model, *step)
        assert DATA[file.tell() :].startswith(file.peek(1))


@pytest.mark.parametrize("name", ["read", "readline"])
def test_a_numpy_size_does_not_narrow_the_position(uri, name):
    model = io.BytesIO(DATA)
    with tq.open(uri, "rb") as file:
        for _ in range(30):
            assert apply(file, name, np.uint8(200)) == apply(model, name, 200)
    with tq.gfile.GFile(uri, "rb") as file:
        file.seek(250)
        file.seek(np.uint8(10), 1)
        assert file.tell() == 260


@pytest.mark.parametrize("name", ["read", "readline", "readinto", "seek"])
@pytest.mark.parametrize("size", [0, 1])
def test_a_closed_reader_refuses_even_what_it_had_buffered(uri, name, size):
    with tq.open(uri, "rb") as file:
        file.readline()
    with pytest.raises(ValueError):
        apply(file, name, size)


def test_a_plugins_own_descriptor_is_never_read_behind_its_back(mount, tmp_path):
    class Archive(MemoryFileSystem):
        def open_read(self, *arguments):
            member = super().open_read(*arguments)
            member.fileno = archive.fileno
            return member

    (tmp_path / "archive").write_bytes(b"one member, and then the others")
    with tq.open(mount(Archive()) + "f", "wb") as member:
        member.write(b"one member")
    with open(tmp_path / "archive", "rb") as archive, tq.open(member.name, "rb") as file:
        assert (file.read(), file.seek(0, io.SEEK_END)) == (b"one member", 10)
