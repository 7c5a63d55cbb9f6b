"""Putting files in place, and seeing what a directory holds."""

import pytest

import tensorquay as tq
from tensorquay.filesystems import uris


@pytest.fixture
def fill():
    """``fill(uri, {"d/f": b"data", "empty/": None})`` creates those, and returns `uri`."""

    def fill(top, content):
        for name, data in content.items():
            tq.gfile.makedirs(f"{top}/{name}" if data is None else uris.parent(f"{top}/{name}"))
            if data is not None:
                with tq.open(f"{top}/{name}", "wb") as file:
                    file.write(data)
        return top

    return fill


@pytest.fixture
def held():
    """``held(uri)`` gives the files and the empty directories under it, as `fill` takes them."""

    def held(top):
        content = {}
        for directory, directories, files in tq.gfile.walk(top):
            prefix = f"{directory}/"[len(str(top)) + 1 :]
            if prefix and not directories and not files:
                content[prefix] = None
            for name in files:
                with tq.open(f"{directory}/{name}", "rb") as file:
                    content[prefix + name] = file.read()
        return content

    return held
