"""The chart: every timed job against its best peer and against its limit."""

from dataclasses import dataclass

from benchmarks import tables
from benchmarks.suites import TITLES

_TIME_UNITS = ("s", "ms", "µs")
_GOOD, _SHORT, _BAD = "#0072b2", "#e69f00", "#c1272d"  # distinct with any colour blindness
_INK, _GRID = "#1f2328", "#e1e4e8"
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": _INK,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "tensorquay",  # the same ids in every run
}
_WIDTH, _LINE, _TOP, _BOTTOM = 10, 0.215, 0.8, 0.1  # inches
_REACH = 8  # longer bars are cut here, and their labels give the figure


@dataclass(frozen=True)
class Bar:
    ratio: float
    label: str
    target: float | None
    colour: str


def lines(runs):
    """From the top, each line's label and its two bars, either of which may be None.

    A suite's title has no bars at all.
    """
    found = []
    for suite, run in runs.items():
        timed = [r for r in run.results if r.unit in _TIME_UNITS and (r.peers or r.limit)]
        if timed:
            found.append((TITLES[suite], ()))
        found += [(result.job, (_peer_bar(result), _limit_bar(result))) for result in timed]
    return found or [("Not measured", ())]


def _peer_bar(result):
    if not result.peers:
        return None
    colour = _BAD if tables.lost(result) else _SHORT if tables.too_slow(result) else _GOOD
    return Bar(result.speedup, tables.ratio(result.speedup), result.faster, colour)


def _limit_bar(result):
    if not result.limit:
        return None
    colour = _SHORT if tables.too_costly(result) else "#8c959f"
    return Bar(result.overhead, tables.ratio(result.overhead), result.within, colour)


def draw(runs, path):
    """On a white card of its own, so that it reads the same on a dark page."""
    import matplotlib.style
    from matplotlib.figure import Figure

    rows = lines(runs)
    height = _TOP + _LINE * len(rows) + _BOTTOM
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((_WIDTH, height), facecolor="white")
        box = {"top": 1 - _TOP / height, "bottom": _BOTTOM / height, "left": 0.33, "right": 0.99}
        panels = figure.subplots(1, 2, width_ratios=(3, 2), gridspec_kw={**box, "wspace": 0.06})
        _frame(panels[0], "Speed-up over the best peer\n(more is better)", 1 / _REACH, len(rows))
        _frame(panels[1], "Cost over the limit\n(less is better)", 1 / 2, len(rows))
        margin = matplotlib.transforms.blended_transform_factory(
            figure.transFigure, panels[0].transData
        )
        texts = []
        for y, (label, bars) in enumerate(rows):
            x, weight = (0.022, "normal") if bars else (0.01, "bold")
            texts.append(figure.text(x, y, label, transform=margin, va="center", weight=weight))
            texts += [_draw_bar(panels[side], y, bar) for side, bar in enumerate(bars) if bar]
        for number, text in enumerate(texts):  # by which a test compares them with the figures
            text.set_gid(f"row-{number}")
        _legend(figure)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _frame(panel, title, least, count):
    panel.set_xscale("log", base=2)
    panel.set(xlim=(least / 2, _REACH * 2), ylim=(count - 0.5, -0.5), yticks=[])
    ticks = {1 / 8: "⅛x", 1 / 4: "¼x", 1 / 2: "½x", 1: "1x", 2: "2x", 4: "4x", 8: "8x"}
    ticks = {ratio: label for ratio, label in ticks.items() if ratio >= least}
    panel.set_xticks(list(ticks), ticks.values())
    panel.tick_params(labeltop=True, labelbottom=False, length=0)
    panel.set_title(title, fontsize=10, weight="bold", pad=20)
    panel.spines[:].set_visible(False)
    panel.set_axisbelow(True)
    panel.grid(axis="x", color=_GRID)
    panel.axvline(1, color=_INK, linewidth=0.8)


def _draw_bar(panel, y, bar):
    """Returns its label."""
    end = min(max(bar.ratio, 2 * panel.get_xlim()[0]), _REACH)
    panel.barh(y, end - 1, left=1, height=0.68, color=bar.colour)
    if bar.target:
        panel.plot(bar.target, y, "d", color="white", markeredgecolor=_INK, markersize=4.5)
    beyond = max(end, bar.target or 1) * 1.08 if end >= 1 else min(end, bar.target or 1) / 1.08
    weight = "bold" if bar.colour in (_SHORT, _BAD) else "normal"
    side = "left" if end >= 1 else "right"
    return panel.text(beyond, y, bar.label, ha=side, va="center", weight=weight)


def _legend(figure):
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    meanings = {_GOOD: "level or faster", _BAD: "slower", _SHORT: "short of the target"}
    handles = [Patch(color=colour, label=label) for colour, label in meanings.items()]
    handles.append(Line2D([], [], marker="d", ls="", color="white", mec=_INK, label="target"))
    figure.legend(handles=handles, loc="upper left", ncols=2, frameon=False)
