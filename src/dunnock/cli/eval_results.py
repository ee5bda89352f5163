"""Taking a measure of one model or of each checkpoint of a folder, and printing the results."""

import argparse
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from dunnock.cli.eval_measures import Figures, Measure, as_json
from dunnock.cli.model_flags import load_model
from dunnock.cli.row_flags import SOME_INPUT_IS_BAD
from dunnock.cli.terminal import Output
from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.notices import logger
from dunnock.tools.batch.repeats import each_note_once
from dunnock.tools.evaluation.plotting import check_plot, save_plot
from dunnock.tools.evaluation.saves import Stage, stages_in

_LEAST_WIDTH = 10


def evaluate(arguments: argparse.Namespace, measure: Measure) -> int:
    """Gives the exit status."""
    named = [each for each in (arguments.model, arguments.ckpt) if each is not None]
    stages = []
    if arguments.step is None and len(named) < 2:
        place = next(iter(named), None), arguments.source, arguments.model_tag
        stages = stages_in(*place, has_code=arguments.code is not None)
    with each_note_once():
        return _of_folder(arguments, measure, stages) if stages else _of_model(arguments, measure)


def _of_model(arguments: argparse.Namespace, measure: Measure) -> int:
    if arguments.plot is not None:
        raise DunnockError(
            "--plot draws several checkpoints, and here there is only one. Name a folder that "
            "holds those of several steps, or drop --plot."
        )
    figures = _taken(arguments, measure)
    width = max(len(column.label) for column in measure.columns)
    lines = (f"{label:<{width}}  {figures[key]:{form}}\n" for key, label, form in measure.columns)
    Output().write(as_json(figures) if arguments.json else "".join(lines))
    return SOME_INPUT_IS_BAD if figures.get("bad_rows") else 0


def _of_folder(arguments: argparse.Namespace, measure: Measure, stages: list[Stage]) -> int:
    if arguments.misses:
        raise DunnockError("--misses is for one checkpoint. Name its file, or give --step.")
    plot = None if arguments.plot is None else Path(os.path.expanduser(arguments.plot))
    if plot:
        check_plot(plot)
    output, table, status = Output(), _Table(measure, stages), 0
    plotted: dict[Stage, float] = {}
    for number, stage in enumerate(stages, 1):
        if number == 1 or not sys.stdout.isatty():  # or else the rows show it
            logger.info("Checkpoint %d of %d: %s", number, len(stages), stage.name)
        place = {"model": str(stage.path), "ckpt": None, "source": None, "model_tag": None}
        try:
            with _no_description() if number > 1 else contextlib.nullcontext():
                figures = _taken(argparse.Namespace(**vars(arguments) | place), measure)
            plotted[stage] = figures[measure.columns[0].key]
        except DunnockError as error:
            if arguments.debug:
                raise
            figures = {"file": str(stage.path), "error": str(error)}
        gc.collect()  # a model's cycles would keep its weights beside the next one's
        figures["step"] = stage.step
        if "error" in figures or figures.get("bad_rows"):
            status = SOME_INPUT_IS_BAD
        if number == 1 and not arguments.json:
            output.write(table.header)
        output.write(as_json(figures) if arguments.json else table.row(stage, figures))
    if not plotted:
        raise DunnockError("No checkpoint could be measured. Each one's row has the cause.")
    if plot:
        _, label, form = measure.columns[0]
        if is_share := form.endswith("%"):
            plotted = {stage: 100 * share for stage, share in plotted.items()}
        save_plot(plot, plotted, measure.path.name, label + ", %" * is_share)
        logger.info("Wrote %s", plot)
    return status


def _taken(arguments: argparse.Namespace, measure: Measure) -> Figures:
    model = load_model(arguments)

    def at_width(bits: int) -> Model:
        return load_model(argparse.Namespace(**vars(arguments) | {"bits": bits}))

    info = model.info
    return {"file": info.file, "step": info.step, "bits": info.bits} | measure.take(model, at_width)


class _Table:
    """Its widths are known beforehand, so each row can be printed as it comes."""

    def __init__(self, measure: Measure, stages: list[Stage]) -> None:
        self._columns = measure.columns
        self._name_width = max(len("Checkpoint"), *(len(stage.name) for stage in stages))
        labels = ["Step", *(column.label for column in self._columns)]
        self._widths = [max(len(label), _LEAST_WIDTH) for label in labels]
        self.header = self._line("Checkpoint", labels)

    def row(self, stage: Stage, figures: Figures) -> str:
        step = "-" if stage.step is None else f"{stage.step:,}"
        if "error" in figures:
            return self._line(stage.name, [step, "Failed: " + " ".join(figures["error"].split())])
        return self._line(
            stage.name, [step, *(f"{figures[c.key]:{c.form}}" for c in self._columns)]
        )

    def _line(self, name: str, cells: Sequence[str]) -> str:
        aligned = (cell.rjust(width) for cell, width in zip(cells, self._widths, strict=False))
        return "  ".join([name.ljust(self._name_width), *aligned]) + "\n"


@contextlib.contextmanager
def _no_description() -> Iterator[None]:
    """Lines about each model would break up the table. Notes and progress still show."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or record.getMessage().endswith("%")

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)
