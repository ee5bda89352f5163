"""A figure of each checkpoint, drawn over the course of training."""

import math
import os
from collections import defaultdict
from pathlib import Path
from string import digits
from typing import TYPE_CHECKING

from dunnock.errors import DunnockError, listed
from dunnock.extras import require_extra
from dunnock.notices import notice
from dunnock.text.streams import shared_length
from dunnock.tools.evaluation.saves import Stage, counts_by_epoch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_MARKED = 60
_MOST_NAMED = 12


def check_plot(path: Path) -> None:
    """Before the work, none of which should be lost to a slip in a name."""
    if path.suffix.lower() not in _SUFFIXES:
        raise DunnockError(f"--plot takes a file that ends in {listed(_SUFFIXES)}, not {path}.")
    if not os.path.isdir(path.parent) or os.path.isdir(path):
        raise DunnockError(f"Cannot write {path}. Name a file in a folder that exists.")
    require_extra("--plot", "eval", "matplotlib")


def save_plot(path: Path, figures: dict[Stage, float], title: str, measure: str) -> None:
    import matplotlib

    # A file's name is no formula, whatever dollar signs it has.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        try:
            drawn(figures, title, measure).savefig(path, dpi=150)
        except OSError as error:
            raise DunnockError(f"Cannot write {path}: {error.strerror}.") from error


def drawn(figures: dict[Stage, float], title: str, measure: str) -> "Figure":
    """One line for each run. `figures` is in the table's order."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

    axis, places = _places(list(figures))
    if unplaced := [stage.name for stage in figures if stage not in places]:
        notice(f"These have no known {axis.lower()}, so are not in the plot: {listed(unplaced)}.")
    runs = defaultdict(list)
    for stage in places:
        runs[stage.run].append(stage)
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for stages in runs.values():
        values = [figures[each] if math.isfinite(figures[each]) else math.nan for each in stages]
        axes.plot(
            [places[each] for each in stages],
            values,
            "D" if len(stages) == 1 else "o-" if len(stages) <= _MOST_MARKED else "-",
            markersize=5,
            label=_pattern([each.name for each in stages]),
        )
    if 1 < len(runs) <= _MOST_NAMED:
        axes.legend(frameon=False)
    axes.set(title=title, xlabel=axis, ylabel=measure)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _pattern(names: list[str]) -> str:
    """Such as `ckpt_*.pt`."""
    if len(names) == 1:
        return names[0]
    start, end = _shared_start(names), _shared_start([name[::-1] for name in names])
    return f"{start}*{end[::-1]}"


def _shared_start(names: list[str]) -> str:
    return names[0][: shared_length(min(names), max(names))].rstrip(digits)


def _places(stages: list[Stage]) -> tuple[str, dict[Stage, int]]:
    steps = {stage: stage.step for stage in stages if stage.step is not None}
    if steps and not counts_by_epoch(stages):
        return "Training step", steps
    if not steps and (epochs := {s: s.epoch for s in stages if s.epoch or "#" in s.run}):
        return "Epoch", epochs
    return "Row of the table", {stage: number for number, stage in enumerate(stages, 1)}
