"""Native plugins to test with. probe.c says how its tables are chosen."""

import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

import tensorquay as tq
from harness.compiling import COMPILER, EXAMPLE, build_library
from tensorquay.plugins import registry


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A directory with example.so and probe.so."""
    if COMPILER is None or sys.platform != "linux":
        pytest.skip("native plugins need Linux and a C compiler")
    directory = tmp_path_factory.mktemp("plugins")
    build_library(EXAMPLE, directory / "example.so", "-pedantic")
    build_library(Path(__file__).with_name("probe.c"), directory / "probe.so")
    return directory


@pytest.fixture(autouse=True)
def forget_native_schemes(built):
    yield
    for scheme, origin in registry.registered().items():
        if origin.startswith("native plugin"):
            registry.unregister(scheme)


class Probe:
    """A copy of the probe that has never been loaded, and an empty directory for it."""

    def __init__(self, built, home, monkeypatch):
        self.path = Path(shutil.copy(built / "probe.so", home / "probe.so"))
        self.scheme = f"p{uuid.uuid4().hex[:8]}"
        self.directory = home / "data"
        self.directory.mkdir()
        self.root = f"{self.scheme}://{self.directory}"
        self._log = home / "log"
        self._log.touch()
        self._monkeypatch = monkeypatch
        self.set(LOG=self._log, SCHEMES=self.scheme)

    def set(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"PROBE_{name}", str(value))

    def load(self, edits=""):
        self.set(EDITS=edits)
        assert tq.load_plugin(self.path) == [self.scheme]
        return tq.get_filesystem(self.root)

    def put(self, name, data):
        (self.directory / name).write_bytes(data)
        return f"{self.root}/{name}"

    def events(self):
        return self._log.read_text().splitlines()

    def lifecycle(self):
        return [event for event in self.events() if event.endswith(("init", "cleanup"))]

    def live_allocations(self, scheme=None):
        uri = f"{scheme or self.scheme}:///live"
        return tq.get_filesystem(uri).stat(uri).size

    def run(self, program):
        """Runs Python text in a new process, with `tq`, `path` and `root` defined."""
        prelude = f"import tensorquay as tq\npath, root = {str(self.path)!r}, {self.root!r}\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(program)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture
def probe(built, tmp_path, monkeypatch):
    return Probe(built, tmp_path, monkeypatch)
