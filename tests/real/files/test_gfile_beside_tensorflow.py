"""The same programs on TensorFlow's gfile, on disk, and on ours, on every backend."""

import inspect
import os
import random

import pytest
import tensorflow as tf

import tensorquay as tq

TEXT = "one\ntwo é\n\nlast"


@pytest.fixture(params=["file", "mem", "s3"])
def roots(request, tmp_path):
    """A directory for TensorFlow and one for us, with the same content."""
    ours = str(tmp_path / "ours")
    if request.param != "file":
        ours = request.getfixturevalue({"mem": "mem_root", "s3": "minio_s3"}[request.param]) + "/t"
    theirs = str(tmp_path / "theirs")
    for gfile, top in [(tf.io.gfile, theirs), (tq.gfile, ours)]:
        for name in ("", "/d", "/d/sub", "/e"):
            gfile.makedirs(top + name)
        for name in ("f", "g", ".hidden", "d/x", "d/sub/y"):
            with gfile.GFile(f"{top}/{name}", "w") as file:
                file.write(TEXT + name)
    return theirs, ours


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (tf.errors.OpError, tq.errors.Error) as error:
        return TypeError if isinstance(error, TypeError) else int(error.error_code)
    except TypeError:
        return TypeError


def snapshot(gfile, top):
    return sorted(
        (
            directory.removeprefix(top),
            sorted(directories),
            {name: gfile.GFile(gfile.join(directory, name), "rb").read() for name in files},
        )
        for directory, directories, files in gfile.walk(top)
    )


def call(gfile, top, name, *arguments):
    paths = [each if isinstance(each, bool) else f"{top}/{each}" for each in arguments]
    if name == "walk":
        return snapshot(gfile, *paths)
    result = outcome(getattr(gfile, name), *paths)
    if isinstance(result, list):
        return sorted(each.removeprefix(top) for each in result)
    if hasattr(result, "length"):
        return result.is_directory or result.length
    return result


def assert_same(roots, program):
    theirs, ours = roots
    for step in program:
        assert call(tq.gfile, ours, *step) == call(tf.io.gfile, theirs, *step), step
    assert snapshot(tq.gfile, ours) == snapshot(tf.io.gfile, theirs)


def test_every_name_and_signature_is_there():
    def parameters(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    names = [name for name in dir(tf.io.gfile) if not name.startswith("_")]
    assert sorted(tq.gfile.__all__) == names
    for name in names:
        assert parameters(getattr(tq.gfile, name)) == parameters(getattr(tf.io.gfile, name)), name
    for name, member in inspect.getmembers(tf.io.gfile.GFile):
        if not name.startswith("_"):
            ours = getattr(tq.gfile.GFile, name)
            assert not callable(member) or parameters(ours) == parameters(member), name
    for name in dir(tf.errors):
        if name.endswith("Error") and name != "OperatorNotAllowedInGraphError":
            assert issubclass(getattr(tq.errors, name), tq.errors.OpError)


def test_queries_agree(roots):
    paths = ["f", "d", "d/", "e", "d/sub/y", "none", "none/x"]
    queries = [(name, p) for name in ("exists", "isdir", "stat", "listdir", "walk") for p in paths]
    patterns = ["*", "*/*", "?", "[fg]", "[^f]", "[d-f]", "d/*/y", "**/x", "f", "no*", "none/*"]
    assert_same(roots, queries + [("glob", pattern) for pattern in patterns])


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_agree(roots, seed):
    choose, names = random.Random(seed).choice, ["f", "g", "d", "e", "n", "m"]
    for _ in range(40):
        name = choose(["mkdir", "makedirs", "remove", "rmtree", *["copy", "rename"] * 4])
        step = [name, choose(names)]
        if name in ("copy", "rename"):
            step += [choose([each for each in names if each != step[1]]), choose([True, False])]
            if name == "copy" and tf.io.gfile.isdir(f"{roots[0]}/{step[1]}"):
                continue  # TensorFlow empties the target before it fails
        assert_same(roots, [step])


@pytest.mark.parametrize(
    ("name", "mode", "steps"),
    [
        ("f", "r", "read(4) tell() readline() readlines() read() size() seekable() name"),
        ("f", "rb", "seek(4) next() seek(-2,1) read(99) seek(-3,2) read() next() close() read(2)"),
        ("f", "r", "seek(999) tell() seek(-1) read(-2) seek(0,5) seek() write('x') flush() mode"),
        ("f", "r", "seek(position=4) read(3) seek(1,position=1)"),
        ("none", "r", "read() size() seek(0) close()"),
        ("d", "r", "read()"),
        ("n", "w", "close()"),
        ("n", "w", "tell() close()"),
        ("n", "w", "write('é') write(b'x') tell() size() flush() size() write('y') read() seek(0)"),
        ("f", "wb", "write('a') write(5) close() write('again')"),
        ("f", "a", "tell() write('more') tell() flush() size()"),
        ("n", "a", "write('new')"),
        ("n", "w+", "write('ab') flush() read() seek(1) read()"),
        ("f", "a+", "read(3) write('more') flush() seek(0) tell()"),
        ("f", "r+", "read() seek(0) write('short')"),
    ],
)
def test_file_objects_agree(roots, name, mode, steps):
    def run(gfile, top):
        file, results = gfile.GFile(f"{top}/{name}", mode), []
        for step in steps.split():
            try:
                result = outcome(eval, f"file.{step}", {"file": file})
            except StopIteration:
                result = StopIteration
            results.append(result.removeprefix(top) if isinstance(result, str) else result)
        file.close()
        return results, snapshot(gfile, top)

    assert run(tq.gfile, roots[1]) == run(tf.io.gfile, roots[0])


def test_relative_and_empty_paths_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("d/x")
    for name, *arguments in [
        *[(name, "") for name in ("exists", "isdir", "glob", "listdir", "stat", "makedirs")],
        *[("glob", pattern) for pattern in ("*", "d/*", "*/x", "d", ["d/*", "d/x"])],
        ("join", "a://b", "c", "d/"),
        ("join", "a", "/b"),
    ]:
        theirs, ours = (getattr(gfile, name) for gfile in (tf.io.gfile, tq.gfile))
        assert outcome(ours, *arguments) == outcome(theirs, *arguments), (name, arguments)


def _raise_inside_with(gfile, path):
    with pytest.raises(KeyError), gfile.GFile(path, "w") as file:
        file.write("half")
        raise KeyError


def _update(gfile, path):
    with gfile.GFile(path, "r+") as file:
        file.write("é")


@pytest.mark.parametrize(
    "program",
    [
        _raise_inside_with,
        _update,
        lambda gfile, path: gfile.copy(path, path, overwrite=True),
        lambda gfile, path: outcome(gfile.copy, os.path.dirname(path), path, True),
        lambda gfile, path: path.write_bytes(gfile.GFile(path, "rb").readline()),
    ],
    ids=["exception", "r+", "copy onto itself", "copy a directory", "carriage returns"],
)
def test_we_keep_what_tensorflow_loses(tmp_path, program):
    path, content, kept = tmp_path / "f", "é\ra\r\n".encode(), []
    for gfile in (tf.io.gfile, tq.gfile):
        path.write_bytes(content)
        program(gfile, path)
        kept.append(path.read_bytes() == content)
    assert kept == [False, True]


def test_we_finish_a_character_that_tensorflow_cuts(tmp_path):
    (tmp_path / "f").write_bytes("é".encode())
    with pytest.raises(UnicodeDecodeError):
        tf.io.gfile.GFile(tmp_path / "f").read(1)
    assert tq.gfile.GFile(tmp_path / "f").read(1) == "é"
