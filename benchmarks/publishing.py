"""Puts the figures into the docs."""

from benchmarks import chart, figures, machine, tables

FIGURES = "benchmarks/figures.json"
CHART = "docs/performance.svg"
BEGIN = "<!-- begin: written by make bench -->"
END = "<!-- end: written by make bench -->"


def record(root, suite, results):
    """Replaces one suite's figures in the repository at `root`, and all that shows them."""
    run = figures.Run(machine.hardware(), machine.software(), results)
    figures.write(root / FIGURES, figures.read(root / FIGURES) | {suite: run})
    render(root)


def render(root):
    for path, text in pages(root).items():
        path.write_text(text, encoding="utf-8")
    chart.draw(figures.read(root / FIGURES), root / CHART)


def pages(root):
    """The text that each page should have, by its path."""
    runs = figures.read(root / FIGURES)
    sections = {
        root / "docs/performance.md": f"{tables.setups(runs)}\n\n{tables.full(runs)}".strip(),
        root / "README.md": tables.headline(runs),
    }
    return {path: _with_section(path, section) for path, section in sections.items()}


def _with_section(path, section):
    before, _, rest = path.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{path} needs the lines {BEGIN} and {END}")
    return f"{before}{BEGIN}\n\n{section}\n\n{END}{after}"
