"""Runs the code blocks of a Markdown page, in order, in the current directory.

Every ``python``, ``sh`` and ``console`` block runs, unless the line above its fence says:

    <!-- needs: torch -->               It runs only with the tests against real things.
    <!-- not run: it needs a GPU -->    It is only compiled, and its commands' flags checked.

A ``console`` block's output is compared. So is a comment that starts like a value, after a
`print` or a bare expression. What a page takes for granted is made in `page_setups`.
"""

import ast
import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.page_setups import SETUPS, Page
from tensorquay.cli import application

ROOT = Path(__file__).parents[1]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]

_BLOCK = re.compile(
    r"^(?: *<!-- (?:needs: (?P<needs>.+)|not run: (?P<excuse>.+)) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<code>(?:.*\n)*?)(?P=indent)```",
    re.M,
)
_CODE = ("python", "sh", "console")
_DATA = ("json", "toml", "text", "c", "")
_VALUE = re.compile(r"""  # ([\[({'"].*|(?:[-\d.]+|True|False|None)(?: [^a-zA-Z].*)?)$""")
# A command with no shell syntax, and which registers no scheme, can run in the page's own process.
_SIMPLE_COMMAND = re.compile(r"tensorquay (?!plugins)[^$|<>&;`\\]*")
# So that no page can change the environment that the tests run in, or reach an index.
_PIP = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
    "PIP_NO_DEPS": "1",
    "PIP_NO_INDEX": "1",
}


@dataclass(frozen=True)
class Block:
    line: int
    """That of the opening fence."""
    language: str
    code: str
    needs: str | None
    excuse: str | None


def blocks(page, replacements=None):
    """The blocks of code on `page`, a path from the repository's root."""
    text, found = (ROOT / page).read_text(), []
    for old, new in (replacements or {}).items():
        text = text.replace(old, new)
    for match in _BLOCK.finditer(text):
        if match["language"] in _CODE:
            code = re.sub(rf"^{match['indent']}", "", match["code"], flags=re.M)
            line = text.count("\n", 0, match.start("code"))
            found.append(Block(line, match["language"], code, match["needs"], match["excuse"]))
        elif match["language"] not in _DATA:
            raise ValueError(f"{page} has a {match['language']} block; use one of {_CODE + _DATA}")
    return found


def commands(block):
    """The lines of a shell block, without prompts and output."""
    pattern = r"^\$ (.*)" if block.language == "console" else r"^(?!#)(.+)"
    return re.findall(pattern, block.code.replace("\\\n", ""), re.M)


def run(page, scratch, bucket, *, real):
    """Runs `page` in a new process, since pages register schemes and change settings.

    `bucket` stands in for s3://bucket. Blocks with needs run only if `real`. The result is the
    directory that the page worked in.
    """
    work, site, programs = scratch / "work", scratch / "site", scratch / "bin"
    shutil.copytree(ROOT / "examples", work / "examples", ignore=shutil.ignore_patterns("*.so"))
    programs.mkdir()
    for name, module in {"python": "", "pip": "-m pip", "tensorquay": "-m tensorquay"}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {module} "$@"')
        (programs / name).chmod(0o755)
    paths = [site, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        **os.environ,
        **_PIP,
        "HF_HUB_OFFLINE": "1",
        "PIP_TARGET": str(site),
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "S3_ENDPOINT": os.environ["AWS_ENDPOINT_URL"],
        "TMPDIR": str(scratch),
    }
    replacements = {"s3://bucket": bucket, ":///tmp": f"://{scratch}"}
    result = subprocess.run(
        [sys.executable, "-m", "harness.pages", json.dumps([page, replacements, real])],
        cwd=(work / page).parent if page.startswith("examples/") else work,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return work


def _run_here(page, replacements, real):
    names = {"__name__": "__main__", "_expect": _expect}
    if setup := SETUPS.get(page):
        setup(Page(names, replacements, real))
    for block in blocks(page, replacements):
        if block.excuse or (block.needs and not real):
            continue
        print(f"-- {page}:{block.line}", flush=True)
        if block.language == "python":
            source = "\n" * block.line + block.code  # so that a traceback shows the page's lines
            tree = _CheckValues(source.splitlines()).visit(ast.parse(source))
            exec(compile(ast.fix_missing_locations(tree), str(ROOT / page), "exec"), names)
        elif block.language == "console":
            for session in re.split(r"^\$ ", block.code, flags=re.M)[1:]:
                command, _, shown = session.partition("\n")
                _expect(shown, _shell([command])[1])
        else:
            status, output = _shell(commands(block))
            assert status == 0, output


def _shell(lines):
    """The status and the output of `lines`, which stop at the first failure."""
    if not all(map(_SIMPLE_COMMAND.fullmatch, lines)):
        script = ["bash", "-exo", "pipefail", "-c", "\n".join(lines)]
        result = subprocess.run(script, stdout=subprocess.PIPE, text=True)
        return result.returncode, result.stdout
    # A process for each command would take most of the time.
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        for line in lines:
            print(f"+ {line}", file=sys.stderr)
            if status := application.run(shlex.split(line, comments=True)[1:]):
                break
    output.flush()
    return status, output.buffer.getvalue().decode(errors="replace")


def _expect(shown, actual):
    assert actual == shown, f"the page shows\n{shown}\nand the result is\n{actual}"


class _CheckValues(ast.NodeTransformer):
    def __init__(self, lines):
        self._lines = lines

    def visit_Expr(self, node):
        if not (shown := _VALUE.search(self._lines[node.end_lineno - 1])):
            return node
        code = ast.unparse(node)
        printed = code.startswith("print(")
        text = f"' '.join(map(str, [{code[6:-1]}]))" if printed else f"repr({code})"
        check = ast.parse(f"_expect({shown[1]!r}, {text})").body[0]
        return ast.increment_lineno(check, node.lineno - 1)


if __name__ == "__main__":
    _run_here(*json.loads(sys.argv[1]))
