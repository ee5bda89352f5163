"""The README's chart: a panel of bars for each kind of work."""

import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Comparison, Results, rounded

_ROWS = ("decode-4", "decode-8", "decode-stored", "long-context", "prefill", "batch")
_COLUMNS = 2
# There is no background, and each colour has a contrast above 3.5 on both white and near black.
_OURS, _THEIRS = "#cc5f1a", "#737c87"
_STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": _THEIRS,
    "svg.fonttype": "none",  # text stays text, so the file is small
    "svg.hashsalt": "dunnock",  # the same figures give the same file
}


def _panel(axes: Axes, comparisons: list[Comparison], slots: int) -> None:
    ours = statistics.median(comparisons[0].ours)
    peers = sorted(comparisons, key=lambda each: -statistics.median(each.theirs))
    nearest = statistics.median(peers[0].ratios)
    bars = [("Dunnock", ours, f"{rounded(ours)}  ({nearest:.1f}\N{MULTIPLICATION SIGN})")]
    for peer in peers:
        speed = statistics.median(peer.theirs)
        bars.append((peer.peer, speed, rounded(speed)))
    longest = max(speed for _, speed, _ in bars)
    for place, (name, speed, label) in enumerate(bars):
        colour, weight = (_THEIRS, "normal") if place else (_OURS, "bold")
        text = {"color": colour, "weight": weight, "va": "center"}
        axes.barh(place, speed / longest, height=0.68, color=colour)
        axes.text(-0.04, place, name, ha="right", **text)
        axes.text(speed / longest + 0.04, place, label, **text)
    axes.text(-0.95, -1.1, comparisons[0].work, weight="bold", va="center")
    axes.set(xlim=(-0.95, 1.85), ylim=(slots - 0.2, -1.7))


def draw(results: Results, path: Path) -> None:
    panels = [results.comparisons[row] for row in _ROWS if row in results.comparisons]
    if not panels:
        raise SystemExit(f"The chart needs at least one of these rows: {', '.join(_ROWS)}.")
    lines = [panels[start : start + _COLUMNS] for start in range(0, len(panels), _COLUMNS)]
    slots = [1 + max(map(len, line)) for line in lines]  # bars in the fullest panel of each line
    heights = [count + 1.5 for count in slots]
    said = results.conditions
    caption = (
        f"Tokens a second, and Dunnock over the fastest peer. {Path(said['Model']).name},\n"
        f"{said['Threads']} threads of {said['CPU']}, {said['Instruction set']}."
    )
    with mpl.rc_context(_STYLE):
        figure = Figure((8.4, 0.25 * sum(heights) + 0.5))
        bottom = 0.5 / figure.get_figheight()
        grid = figure.add_gridspec(
            len(lines), _COLUMNS, height_ratios=heights, left=0.01, right=0.99, top=1, bottom=bottom
        )
        grid.update(wspace=0.04, hspace=0)
        for row, line in enumerate(lines):
            for column, comparisons in enumerate(line):
                axes = figure.add_subplot(grid[row, column])
                axes.set_axis_off()
                _panel(axes, comparisons, slots[row])
        figure.text(0.01, bottom / 2, caption, va="center", size=9, linespacing=1.4)
        metadata = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(path, transparent=True, metadata=metadata)
