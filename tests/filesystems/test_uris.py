from pathlib import Path

import pytest

from tensorquay import errors
from tensorquay.filesystems import uris


@pytest.mark.parametrize(
    ("uri", "scheme", "rest", "parent", "basename"),
    [
        ("S3://b/a #1?x=%20", "s3", "b/a #1?x=%20", "S3://b", "a #1?x=%20"),
        ("mem://a", "mem", "a", "mem://", "a"),
        ("mem://", "mem", "", "mem://", ""),
        ("file:///a//", "file", "/a//", "file:///", "a"),
        ("/", "", "/", "/", ""),
        ("a", "", "a", ".", "a"),
        ("a/b://c", "", "a/b://c", "a/b:", "c"),
    ],
)
def test_taking_apart(uri, scheme, rest, parent, basename):
    assert uris.split(uri) == (scheme, rest)
    assert (uris.parent(uri), uris.basename(uri)) == (parent, basename)


@pytest.mark.parametrize("bad", ["", "a\0b", None, 3, Path("s3://bucket/key")])
def test_what_is_not_a_location_is_refused(bad):
    with pytest.raises(errors.InvalidArgumentError):
        uris.as_uri(bad)


def test_only_our_own_temporary_names_are_recognised():
    assert uris.is_staging_name(uris.staging_name("a\nb"))
    assert not any(map(uris.is_staging_name, [".a.tmp", "a.tq-0123456789abcdef.tmp"]))
