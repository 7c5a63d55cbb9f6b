"""The first things that a user tries work as they are written."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize("page", ["README.md", "docs/tensors.md"])
def test_the_examples_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    assert (tmp_path / "model.safetensors").exists()
    for command in re.findall(r"^tensorquay (.*)", "".join(blocks(page, "sh")), re.M):
        assert cli(*shlex.split(command)).status == 0
    for session in "".join(blocks(page, "console")).split("$ tensorquay ")[1:]:
        command, _, shown = session.partition("\n")
        assert cli(*shlex.split(command)).out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
