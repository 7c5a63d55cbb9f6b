"""A save that fails, is killed or loses power at any point leaves the old state or the new."""

import itertools

import numpy as np
import pytest

import tensorquay as tq
from tensorquay import errors
from tensorquay.filesystems import LocalFileSystem, MemoryFileSystem
from tensorquay.filesystems.local import system
from tensorquay.testing import CrashableFileSystem, FaultyFileSystem

STATES = {
    label: {name: np.arange(16, dtype=np.float32) * scale + ord(name) for name in "abc"}
    for label, scale in (("old", 1), ("new", 2))
}
LAYOUTS = {"file": ("m.safetensors", {}), "directory": ("run", {"max_shard_size": 64})}
FAULTS = {
    "refused": {},
    "full disk": {"error": errors.ResourceExhaustedError},
    "reply lost": {"after": True},
    "interrupted": {"after": True, "error": KeyboardInterrupt},
    "killed": {"forever": True},
    "killed after": {"after": True, "forever": True},
}

pytestmark = pytest.mark.filterwarnings("ignore:.* was saved, but its old shards remain")
layouts = pytest.mark.parametrize(("name", "options"), LAYOUTS.values(), ids=LAYOUTS)


def state_at(uri):
    """The label of the state there, or None if there is none. Anything else is a failure."""
    try:
        loaded = tq.load(uri)
    except errors.NotFoundError as error:
        assert not tq.get_filesystem(uri).exists(f"{uri}/model.safetensors.index.json"), error
        return None
    (label,) = [
        label
        for label, state in STATES.items()
        if loaded.keys() == state.keys() and all((loaded[k] == state[k]).all() for k in state)
    ]
    return label


def interrupted_saves(mount, make, name, options, fault, before="old"):
    """Fails each call of a save in turn; yields the filesystem, the URI, and if it returned."""
    for number in itertools.count(1):
        inner, top = make()
        fs = FaultyFileSystem(inner)
        uri = mount(fs) + top + name
        if before:
            tq.save(uri, STATES[before], **options)
        fs.fail(number, **fault)
        try:
            tq.save(uri, STATES["new"], **options)
            returned = True
        except (errors.Error, KeyboardInterrupt):
            assert fs.failed
            returned = False
        fs.heal()
        yield fs, uri, returned
        if not fs.failed:
            assert number > 4
            return


@layouts
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("before", ["old", None])
@pytest.mark.parametrize("kind", [MemoryFileSystem, CrashableFileSystem])
def test_a_failure_at_every_call(kind, before, fault, name, options, mount):
    seen = set()
    saves = interrupted_saves(mount, lambda: (kind(), ""), name, options, fault, before)
    for fs, uri, returned in saves:
        found = state_at(uri)
        assert found in ({"new"} if returned else {before, "new"}), fs.failed
        seen.add(found)
        tq.save(uri, STATES["old"], **options)  # and what is left does not get in the way
        assert state_at(uri) == "old"
    assert seen == {before, "new"}


@layouts
def test_a_full_disk_leaves_no_litter_unless_the_commit_is_in_doubt(name, options, mount):
    saves = interrupted_saves(
        mount, lambda: (MemoryFileSystem(), ""), name, options, FAULTS["full disk"]
    )
    for fs, uri, _ in saves:
        if state_at(uri) == "old" and not fs.failed[0].uri.endswith(".json"):
            files = [entry for entry in fs.list_tree("x://") if not entry.stat.is_directory]
            assert len(files) == (4 if options else 1), fs.failed


@layouts
def test_what_a_kill_leaves_on_disk_can_be_collected(name, options, mount, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "open_nameless", lambda *_: None)  # as on NFS
    directories = (f"{tmp_path}/{index}/" for index in itertools.count())
    collected = 0
    for fs, uri, _ in interrupted_saves(
        mount,
        lambda: (LocalFileSystem(), next(directories)),
        name,
        {**options, "durable": False},
        FAULTS["killed"],
    ):
        found = state_at(uri)
        top = uri.removesuffix(name)
        for staged in list(fs.list_staged(top)):
            fs.discard_staged(staged)
            collected += 1
        assert found == state_at(uri) in ("old", "new")
        names = [entry.name for entry in fs.list_tree(top) if "/.lease-" not in entry.name]
        assert all(name.endswith(("run", ".safetensors", ".json")) for name in names)
    assert collected


def states_after_a_crash(mount, disk, name, since=None):
    return {state_at(mount(survivor) + name) for survivor in disk.possible_crashes(since=since)}


@layouts
@pytest.mark.parametrize("before", ["old", None])
def test_a_power_loss_at_every_moment(before, name, options, mount):
    disk = CrashableFileSystem()
    name = f"new/parents/{name}"
    if before:
        tq.save(mount(disk) + name, STATES[before], **options)
    start = disk.moment
    tq.save(mount(disk) + name, STATES["new"], **options)
    assert states_after_a_crash(mount, disk, name, start) == {before, "new"}
    assert states_after_a_crash(mount, disk, name) == {"new"}


@layouts
@pytest.mark.parametrize("fault", ["refused", "reply lost"])
def test_a_power_loss_after_a_failure_at_every_call(fault, name, options, mount):
    for fs, _, returned in interrupted_saves(
        mount, lambda: (CrashableFileSystem(), ""), name, options, FAULTS[fault]
    ):
        found = states_after_a_crash(mount, fs.inner, name)
        assert found <= ({"new"} if returned else {"old", "new"}), fs.failed


@layouts
def test_the_crashes_do_break_a_save_that_is_not_durable(name, options, mount):
    disk = CrashableFileSystem()
    tq.save(mount(disk) + name, STATES["old"], **options)
    tq.save(mount(disk) + name, STATES["new"], durable=False, **options)
    with pytest.raises(errors.DataLossError):
        states_after_a_crash(mount, disk, name)


@pytest.mark.parametrize("existed", [False, True])
def test_a_failed_save_removes_its_directory_only_if_it_made_it(tmp_path, existed):
    class Unreadable:
        shape, dtype = (1,), "float32"

        def __tensorquay_blocks__(self):
            raise KeyboardInterrupt

    if existed:
        (tmp_path / "out").mkdir()
    with pytest.raises(KeyboardInterrupt):
        tq.save(tmp_path / "out", {"w": Unreadable()})
    assert [path.name for path in tmp_path.rglob("*")] == ["out"] * existed
