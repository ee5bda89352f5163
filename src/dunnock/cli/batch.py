"""Answer every row of a file. Run it again to resume."""

import argparse
import copy
import functools
import os
import time
from typing import TYPE_CHECKING

from dunnock.cli.model_flags import add_model_flags, chosen_source, load_model
from dunnock.cli.option_flags import SHOW, add_option_flags, given_options, in_force
from dunnock.cli.option_values import kind_of
from dunnock.cli.row_flags import SOME_INPUT_IS_BAD, add_row_flags, check_row_flags
from dunnock.cli.showing import checked_choices, options_for, with_k_settled
from dunnock.cli.terminal import report
from dunnock.errors import DunnockError
from dunnock.notices import logger
from dunnock.options import FIELDS, Function, Integer, Several, checked

if TYPE_CHECKING:
    from dunnock.tools.batch.asking import Asking
    from dunnock.tools.batch.identity import Identity
    from dunnock.tools.batch.job import Answering, Job, Outcome
    from dunnock.tools.batch.prompts import Prompts

_MOST_WORKERS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] INPUT -o OUTPUT [flags]"
    add_model_flags(parser)
    parser.add_argument(
        "input", metavar="INPUT", help="Rows: a .txt, .jsonl, .csv, .tsv or .parquet file."
    )
    group = parser.add_argument_group("rows")
    group.add_argument(
        "-o",
        "--output",
        metavar="OUTPUT",
        required=True,
        help="The same rows with their answers, in the format that its extension names.",
    )
    add_row_flags(group)
    group.add_argument(
        "--show",
        metavar="N",
        type=int,
        help="Add a column of the best N candidates. Adds beams or samples if need be.",
    )
    group = parser.add_argument_group("Ray")
    group.add_argument(
        "--ray",
        metavar="ADDRESS",
        nargs="?",
        const="local",
        help="Run on Ray Data: at HOST:PORT, on a running cluster (auto), or by default on one "
        "that is started on this machine.",
    )
    group.add_argument(
        "--workers",
        metavar="N",
        type=int,
        help="Copies of the model on Ray, each with --threads threads, or one. Default: as many "
        "as the cluster has room for.",
    )
    add_option_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    if arguments.ray is None:
        return _run(arguments)
    from dunnock.tools.batch.cluster import environment_for

    with environment_for(arguments.ray):
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    from dunnock.tools.batch.identity import identity_of
    from dunnock.tools.batch.job import Job
    from dunnock.tools.batch.prompts import prompts_of
    from dunnock.tools.batch.repeats import each_note_once

    choices = checked_choices(given_options(arguments))
    job = Job(arguments.input, arguments.output)
    template = "{prompt}" if arguments.raw else choices.get("template")
    prompts = prompts_of(job.table, arguments.prompt, template)
    with each_note_once():
        asking = _asking(arguments, prompts)
        logger.info("Options: %s", in_force(asking.resolved))
        identity, columns = identity_of(asking, job.input_digest), asking.columns
        answering = _answering(arguments, asking, identity)
        del asking  # on Ray, this process needs the model no longer
        started = time.perf_counter()
        outcome = job.run(prompts, columns, identity, choices.get("seed"), answering, report)
    return _summed_up(job, outcome, time.perf_counter() - started)


def _check_flags(arguments: argparse.Namespace) -> None:
    check_row_flags(arguments)
    if arguments.ray is None:
        if arguments.workers is not None:
            raise DunnockError("--workers has no effect without --ray. Add that too.")
        return
    from dunnock.tools.batch.cluster import check_address

    check_address(arguments.ray)
    if arguments.workers is not None:
        checked("--workers", Integer(1, _MOST_WORKERS), arguments.workers)
    if arguments.device.startswith("cuda:"):
        raise DunnockError("Ray gives each worker a GPU of its own. Use --device cuda.")


def _asking(arguments: argparse.Namespace, prompts: "Prompts") -> "Asking":
    """Loads the model, here or in a worker."""
    from dunnock.tools.batch.asking import Asking

    choices = checked_choices(given_options(arguments))
    choices.pop("template", None)  # it is in `prompts`
    model = load_model(arguments)
    choices = with_k_settled(choices, model.info.defaults)
    options = options_for(choices, model.info.defaults)
    manner = arguments.chat, arguments.system, choices.get(SHOW)
    asking = Asking(model, prompts, options, _functions(arguments), *manner)
    asking.check()
    return asking


def _functions(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Each file.py:function that an option names."""
    named = {}
    for name in FIELDS:
        kind = kind_of(name)
        each = kind.each if isinstance(kind, Several) else kind
        if isinstance(each, Function):
            texts = [text for _, text in getattr(arguments, name) or ()]
            in_use = texts if isinstance(kind, Several) else texts[-1:]
            if files := [text for text in in_use if text not in each.names]:
                named[name] = files
    return named


def _answering(
    arguments: argparse.Namespace, asking: "Asking", identity: "Identity"
) -> "Answering":
    if arguments.ray is None:
        from dunnock.tools.batch.sliding import answers_to

        return lambda questions, _, seed: answers_to(questions, asking, seed)
    from dunnock.tools.batch.identity import device_of
    from dunnock.tools.batch.spreading import Spreading

    theirs, threads = copy.copy(arguments), arguments.threads or 1
    # A folder's newest checkpoint may be another by the time that a worker starts.
    source = os.fspath(chosen_source(arguments))
    theirs.model = asking.model.info.file if os.path.exists(os.path.expanduser(source)) else source
    theirs.ckpt = theirs.source = theirs.model_tag = theirs.step = None
    theirs.threads = None if arguments.backend == "numpy" else threads
    ask = functools.partial(_asking, theirs, asking.prompts)
    gpus = int((device := device_of(asking.model)) is not None and device.place.type == "cuda")
    return Spreading(arguments.ray, arguments.workers, threads, gpus, ask, identity)


def _summed_up(job: "Job", outcome: "Outcome", seconds: float) -> int:
    count = job.table.count
    if outcome.was_finished:
        logger.info("The job is finished already: %s is whole, and is unchanged.", job.output)
    else:
        logger.info("Wrote %s in %.1f s", job.output, seconds)
    if not outcome.bad_rows:
        return 0
    where = "is an empty line" if job.has_no_columns else "has the cause in its error column"
    again = " To try them again, delete it or name another output." * outcome.was_finished
    report(
        f"Rows with no answer: {outcome.bad_rows:,} of {count:,}. In {job.output}, each {where}."
        + again
    )
    return SOME_INPUT_IS_BAD
