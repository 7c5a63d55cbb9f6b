"""Names are literal everywhere, and only `glob` expands patterns."""

from __future__ import annotations

import re

from tensorquay import errors
from tensorquay.filesystems import uris
from tensorquay.testing.conformance.sandbox import Sandbox, Topic, equal, expect

TOPIC = Topic("names")

_AWKWARD = ("a #1", "a?b", "a:b@c", "100%", "a%20b", "a b", "a+b", "a\tb", "é 日本", "a&<b>", " a ")


def _glob(box: Sandbox, pattern: str) -> list[str]:
    root = re.sub(r"[*?[\\]", r"\\\g<0>", box.root)
    found = box.fs.glob(uris.join(root, pattern))
    expect(all(uri.startswith(f"{box.root}/") for uri in found), f"not full URIs: {found}")
    return [uri.removeprefix(f"{box.root}/") for uri in found]


@TOPIC.check
def literal_when_reading(box: Sandbox) -> None:
    for name in _AWKWARD:
        box.put(name, name.encode())
    for name in _AWKWARD:
        box.holds(name, name.encode(), "under an awkward name")
    equal(box.names(), sorted(_AWKWARD), "the listing")


@TOPIC.check
def literal_when_moving(box: Sandbox) -> None:
    first, second, third = (f"{letter} #1?b%20+[c]*" for letter in "xyz")
    box.put(f"{first}/{first}")
    box.fs.copy_file(box.uri(f"{first}/{first}"), box.uri(f"{first}/{second}"))
    box.fs.rename_file(box.uri(f"{first}/{second}"), box.uri(f"{first}/{third}"))
    box.fs.rename_dir(box.uri(first), box.uri(second))
    equal((box.names(), box.names(second)), ([second], [first, third]), "the listings")
    box.holds(f"{second}/{third}", b"data", "after a copy and two renames")


@TOPIC.check
def deletes_do_not_expand_patterns(box: Sandbox) -> None:
    for name in ("a1", "a[1]", "a*", "d1/f", "d[1]/f"):
        box.put(name)
    box.fs.delete_file(box.uri("a[1]"))
    box.fs.delete_files([box.uri("a*"), box.uri("a?")])
    box.fs.delete_tree(box.uri("d[1]"))
    equal(box.names(), ["a1", "d1"], "what is left")
    box.holds("d1/f", b"data", "after deleting 'd[1]'")


@TOPIC.check
def reads_do_not_expand_patterns(box: Sandbox) -> None:
    box.put("a1", b"plain")
    box.put("a[1]", b"bracketed")
    box.holds("a[1]", b"bracketed", "beside 'a1'")
    box.holds("a*", None, "beside 'a1'")
    equal(box.fs.exists(box.uri("a?")), False, "whether 'a?' exists beside 'a1'")


@TOPIC.check
def trailing_slash_names_the_same_directory(box: Sandbox) -> None:
    box.put("d/f")
    equal(box.fs.canonical(box.uri("d/")), box.fs.canonical(box.uri("d")), "canonical")
    expect(box.fs.canonical(box.uri("d")) != box.fs.canonical(box.uri("e")), "d and e are one name")
    equal(box.names("d/"), ["f"], "the listing of 'd/'")
    equal([entry.name for entry in box.fs.list_tree(box.uri("d/"))], ["f"], "the tree of 'd/'")


@TOPIC.check
def file_onto_itself_loses_nothing(box: Sandbox) -> None:
    uri = box.put("f")
    scheme, rest = uris.split(uri)
    for spelling in (uri, f"{scheme.upper()}://{rest}" if scheme else f"file://{uri}"):
        for operation in (box.fs.copy_file, box.fs.rename_file):
            operation(uri, spelling)
            box.holds("f", b"data", f"after a copy or a rename onto {spelling}")


@TOPIC.check
def file_onto_another_spelling_loses_nothing(box: Sandbox) -> None:
    """Whether these name the same file is the backend's choice, but the bytes must be somewhere."""
    for spelling in ("d//f", "d/./f"):
        try:
            box.fs.rename_file(box.put("d/f"), box.uri(spelling))
        except errors.UnimplementedError:
            raise
        except errors.Error:
            box.holds("d/f", b"data", f"after a refused rename onto {spelling!r}")
        else:
            box.holds(spelling, b"data", "after a rename of 'd/f' onto it")
            box.fs.delete_file(box.uri(spelling))


@TOPIC.check
def glob_wildcards(box: Sandbox) -> None:
    for name in ("a1", "a2", "ab", ".hidden", "a*", "d/a1"):
        box.put(name)
    for pattern, expected in {
        "*": [".hidden", "a*", "a1", "a2", "ab", "d"],
        "a?": ["a*", "a1", "a2", "ab"],
        "a[0-1]": ["a1"],
        "a[^1*]": ["a2", "ab"],
        "a[!a-z*]": ["a1", "a2"],
        r"a\*": ["a*"],
        "*1": ["a1"],
        "z*": [],
    }.items():
        equal(_glob(box, pattern), expected, f"the matches of {pattern!r}")


@TOPIC.check
def glob_across_directories(box: Sandbox) -> None:
    for name in ("d1/f", "d2/f", "d2/sub/f", "d3"):
        box.put(name)
    for pattern, expected in {
        "d*/f": ["d1/f", "d2/f"],
        "*/*/?": ["d2/sub/f"],
        "d2?f": [],
        "d2/f": ["d2/f"],
        "d2/missing": [],
        "missing/*": [],
        "d3/*": [],
    }.items():
        equal(_glob(box, pattern), expected, f"the matches of {pattern!r}")
