"""The docs work as they are written. harness/pages.py says how a block is marked."""

import re
import shlex
import subprocess

import click
import pytest

from harness import pages
from tensorquay.cli.application import application


def runs_here(block):
    return not (block.needs or block.excuse)


@pytest.mark.parametrize("page", [p for p in pages.PAGES if any(map(runs_here, pages.blocks(p)))])
def test_the_examples_run(page, tmp_path, request):
    remote = any("s3://bucket" in block.code for block in filter(runs_here, pages.blocks(page)))
    bucket = request.getfixturevalue("mocked_s3") if remote else "s3://bucket"
    pages.run(page, tmp_path, bucket, real=False)


@pytest.mark.parametrize(
    "page", [p for p in pages.PAGES if not all(map(runs_here, pages.blocks(p)))]
)
def test_the_other_examples_compile(page):
    for block in pages.blocks(page):
        if block.language == "python":
            compile("\n" * block.line + block.code, page, "exec")
            continue
        lines = pages.commands(block)
        subprocess.run(["bash", "-n", "-c", "\n".join(lines)], check=True)
        for _, name, *arguments in (
            shlex.split(line, comments=True) for line in lines if line.startswith("tensorquay ")
        ):
            application.get_command(click.Context(application), name).make_context(name, arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```python\nprint(1 + 1, [2])  # 3 [2]\n```", "the result is\n2 [2]"),
        ("```python\nif True:\n    [1]  # [2]\n```", "the result is\n[1]"),
        ("```console\n$ tensorquay ls examples/c_plugin\nnone\n```", "disk.c"),
        ("- A list:\n  ```sh\n  cat absent\n  true\n  ```", "absent"),
        ("```sh\ntensorquay inspect absent\ntensorquay ls\n```", "absent"),
    ],
)
def test_a_wrong_example_fails(tmp_path, text, message):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=re.escape(message)):
        pages.run(str(tmp_path / "page.md"), tmp_path, "s3://bucket", real=False)


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    path, broken = pages.ROOT / page, []
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((name, anchor))
    assert broken == []
