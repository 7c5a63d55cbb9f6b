"""Random operations on each backend, against a model that is one dict."""

import itertools
from contextlib import nullcontext

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import tensorquay as tq
from tensorquay import errors
from tensorquay.filesystems import FsspecFileSystem, WriteOptions
from tensorquay.testing import CrashableFileSystem

NF, FP, AE = errors.NotFoundError, errors.FailedPreconditionError, errors.AlreadyExistsError

# Few names, so that operations collide; one is a prefix of the other, and a pattern for it.
NAMES = ["a", "a*"]
PATHS = ["/".join(p) for depth in (1, 2, 3) for p in itertools.product(NAMES, repeat=depth)]
paths = st.sampled_from(PATHS[:2] * 4 + PATHS[2:6] * 2 + PATHS[6:])
contents = st.binary(max_size=4)


def parents(path):
    return [path[:at] for at, character in enumerate(path) if character == "/"]


def under(path, top):
    return f"{path}/".startswith(f"{top}/")


class Machine(RuleBasedStateMachine):
    def __init__(self, fs, root):
        super().__init__()
        self.fs, self.root = fs, root
        self.real = fs.capabilities.real_directories
        self.nodes = {}  # a file's bytes, or None for a directory that was made explicitly
        self.readers = []
        fs.create_dir(root)

    def teardown(self):
        for reader, _ in self.readers:
            reader.close()
        self.fs.delete_tree(self.root)

    def uri(self, path):
        return f"{self.root}/{path}"

    def kind(self, path):
        if self.nodes.get(path) is not None:
            return "file"
        return "directory" if any(under(other, path) for other in self.nodes) else None

    def under_a_file(self, path):
        return "file" in map(self.kind, parents(path))

    def absent(self, path):
        return FP if self.real and self.under_a_file(path) else NF

    def not_a(self, kind, path):
        """The error of an operation that needs this kind of thing at `path`, if any."""
        return self.absent(path) if not self.kind(path) else None if self.kind(path) == kind else FP

    def bad_parent(self, path):
        return self.not_a("directory", parents(path)[-1]) if self.real and "/" in path else None

    def unwritable(self, path):
        return FP if self.kind(path) == "directory" else self.bad_parent(path)

    def unspecified(self, path):
        """With implied directories, a backend need not notice a file and a directory colliding."""
        blind = self.fs.capabilities.remote and self.kind(path) == "directory"
        return not self.real and (self.under_a_file(path) or blind)

    def attempt(self, act, *refusals):
        """Runs `act`, which must raise one of `refusals` if there are any. True if it did not."""
        expected = tuple(filter(None, refusals))
        with pytest.raises(expected) if expected else nullcontext():
            act()
        return not expected

    @rule(path=paths, data=contents, ending=st.sampled_from(["close", "close", "create", "abort"]))
    def write(self, path, data, ending):
        def act():
            options = WriteOptions(exclusive=ending == "create")
            with self.fs.open_write(self.uri(path), options) as file:
                file.append(data)
                if ending == "abort":
                    file.abort()

        if not self.unspecified(path):
            taken = AE if ending == "create" and self.kind(path) == "file" else None
            if self.attempt(act, self.unwritable(path), taken) and ending != "abort":
                self.nodes[path] = data

    @rule(path=paths, data=contents)
    def append(self, path, data):
        def act():
            with self.fs.open_append(self.uri(path)) as file:
                file.append(data)

        if not self.unspecified(path) and self.attempt(act, self.unwritable(path)):
            self.nodes[path] = self.nodes.get(path, b"") + data

    @rule(path=paths)
    def open_and_keep(self, path):
        def act():
            self.readers.append((self.fs.open_read(self.uri(path)), self.nodes.get(path)))

        self.attempt(act, self.not_a("file", path))

    @rule()
    def old_readers_give_their_version_or_raise(self):
        for reader, data in self.readers[-3:]:
            try:
                assert reader.read(0, 1000) == data
            except (errors.AbortedError, NF, FP):
                assert reader.size == len(data)

    @rule(path=paths)
    def create_dir(self, path):
        if self.real or not self.under_a_file(path):
            refusal = AE if self.kind(path) else self.bad_parent(path)
            if self.attempt(lambda: self.fs.create_dir(self.uri(path)), refusal):
                self.nodes[path] = None

    @rule(path=paths)
    def create_dirs(self, path):
        if self.real or not self.under_a_file(path):
            refusal = FP if self.kind(path) == "file" or self.under_a_file(path) else None
            existed = self.kind(path)
            if self.attempt(lambda: self.fs.create_dirs(self.uri(path)), refusal) and not existed:
                self.nodes.update(dict.fromkeys([path, *(parents(path) if self.real else ())]))

    @rule(path=paths)
    def delete_file(self, path):
        if self.attempt(lambda: self.fs.delete_file(self.uri(path)), self.not_a("file", path)):
            del self.nodes[path]

    @rule(path=paths)
    def delete_dir(self, path):
        full = any(path in parents(other) for other in self.nodes)
        refusal = self.not_a("directory", path) or (FP if full else None)
        if self.attempt(lambda: self.fs.delete_dir(self.uri(path)), refusal):
            del self.nodes[path]

    @rule(path=paths)
    def delete_tree(self, path):
        refusal = None if self.kind(path) else self.absent(path)
        if self.attempt(lambda: self.fs.delete_tree(self.uri(path)), refusal):
            self.nodes = {other: v for other, v in self.nodes.items() if not under(other, path)}

    @rule(data=st.data(), to=paths, move=st.booleans())
    def copy_or_move(self, data, to, move):
        source, target = data.draw(st.sampled_from([*self.nodes, "a"])), to
        operation = self.fs.rename_file if move else self.fs.copy_file
        if not self.unspecified(target) and self.attempt(
            lambda: operation(self.uri(source), self.uri(target)),
            self.not_a("file", source),
            self.unwritable(target),
        ):
            self.nodes[target] = self.nodes.pop(source) if move else self.nodes[source]

    @rule(ends=st.tuples(st.sampled_from(PATHS[:6]), st.sampled_from(PATHS[:6])))
    def move_directory(self, ends):
        source, target = ends
        if not self.real and self.under_a_file(target):
            return
        occupied = self.kind(target) == "file" or any(target in parents(o) for o in self.nodes)
        refusals = [self.not_a("directory", source)]
        if source != target:
            inside = errors.InvalidArgumentError if under(target, source) else None
            refusals += [inside, FP if occupied else None, self.bad_parent(target)]
        if self.attempt(lambda: self.fs.rename_dir(self.uri(source), self.uri(target)), *refusals):
            self.nodes = {
                target + path.removeprefix(source) if under(path, source) else path: value
                for path, value in self.nodes.items()
            }
            # Whether the implied directories that moved are now explicit is up to the backend.
            if not self.real and source != target:
                self.rebuild_from_files(target)

    def rebuild_from_files(self, top):
        files = {p: v for p, v in self.nodes.items() if under(p, top) and v is not None}
        self.check_contents()
        self.fs.delete_tree(self.uri(top))
        self.nodes = {p: v for p, v in self.nodes.items() if not under(p, top)}
        for path, data in files.items():
            self.write(path, data, "close")

    @invariant()
    def check_contents(self):
        entries = list(self.fs.list_tree(self.root))
        files = {path: data for path, data in self.nodes.items() if data is not None}
        sizes = {e.name: e.stat.size for e in entries if not e.stat.is_directory}
        assert sizes == {path: len(data) for path, data in files.items()}
        names = {name for e in entries for name in (e.name, *parents(e.name))}
        assert names == {name for path in self.nodes for name in (path, *parents(path))}
        for path, data in files.items():
            with self.fs.open_read(self.uri(path)) as file:
                assert file.read(0, 1000) == data


def exercise(fs, root, examples):
    roots = (f"{root}/{index}" for index in itertools.count())
    run_state_machine_as_test(
        lambda: Machine(fs, next(roots)),
        settings=settings(max_examples=examples, stateful_step_count=30),
    )


def test_a_built_in_backend_behaves_like_the_model(root):
    fs = tq.get_filesystem(root)
    exercise(fs, root, 4 if fs.capabilities.remote else 20)


def test_the_crashable_filesystem_behaves_like_the_model():
    exercise(CrashableFileSystem(), "x://", 10)


@pytest.mark.filterwarnings("ignore:fsspec has no atomic create")
def test_the_fsspec_adapter_behaves_like_the_model():
    exercise(FsspecFileSystem("memory"), "memory://model", 10)
