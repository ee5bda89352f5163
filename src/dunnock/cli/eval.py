"""Measure a model, or a folder of checkpoints: on a text, on prompts and answers, or on tasks."""

import argparse
import os
from pathlib import Path

from dunnock.cli.model_flags import add_model_flags, chosen_settings, chosen_source
from dunnock.cli.option_flags import add_option_flags
from dunnock.cli.option_values import flag_of
from dunnock.cli.row_flags import add_row_flags
from dunnock.errors import DunnockError
from dunnock.extras import require_extra
from dunnock.options import FIELDS

_OF_TEXTS = ("window", "stride", "specials", "kl_from")
_OF_PAIRS = (
    *("prompt", "answer_column", "raw", "chat", "system", "misses"),
    *FIELDS,
    *(f"no_{n}" for n in FIELDS),
)
_OF_FILES = (*_OF_TEXTS, *_OF_PAIRS, "plot", "json")
_OF_LOAD = (
    "tokenizer",
    "code",
    "bits",
    "device",
    "dtype",
    "cache_mb",
    "backend",
    "threads",
    "trust_remote_code",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] (FILE [flags] | [flags] --harness ...)"
    add_model_flags(parser, steps="every checkpoint of a folder")
    parser.add_argument(
        "file",
        metavar="FILE",
        nargs="?",
        help="Prompts and answers as .jsonl, .csv, .tsv or .parquet, for exact match. Any other "
        "file is a text, for perplexity and bits per byte.",
    )
    parser.add_argument(
        "--harness",
        action="store_true",
        help="In place of FILE: run lm-evaluation-harness, with all the arguments that follow.",
    )
    parser.add_argument("--json", action="store_true", help="Print one result per line.")
    parser.add_argument(
        "--plot",
        metavar="IMAGE",
        help="Draw a folder's results over training steps, as .png, .svg or .pdf.",
    )
    group = parser.add_argument_group("on a text")
    group.add_argument(
        "--window",
        metavar="N",
        type=int,
        help="Tokens that the model reads at once. Default: its context, up to 2,048; a recurrent "
        "model with no context reads straight through.",
    )
    group.add_argument(
        "--stride", metavar="N", type=int, help="Tokens from one window to the next. Default: half."
    )
    group.add_argument(
        "--specials", action="store_true", help="Read names such as <|endoftext|> as their tokens."
    )
    group.add_argument(
        "--kl-from",
        metavar="BITS",
        type=int,
        choices=(0, 8, 4),
        help="Measure the KL divergence of --bits from this width: 0 (as stored), 8 or 4.",
    )
    group = parser.add_argument_group(
        "on prompts and answers", "Decoding is greedy, unless the options below ask for a draw."
    )
    add_row_flags(group)
    group.add_argument("--answer-column", metavar="NAME", help="Default: answer.")
    group.add_argument("--misses", action="store_true", help="Print each wrong answer.")
    add_option_flags(parser)
    parser.set_defaults(last_flag="--harness", show=None)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.harness:
        return _hand_over(arguments)
    from dunnock.cli.eval_measures import OnPairs, OnText, OnWidths
    from dunnock.cli.eval_results import evaluate
    from dunnock.tools.rows import has_columns

    path = _take_file(arguments)
    if has_columns(path):
        _refuse(arguments, _OF_TEXTS, f"is for a text, and {path} holds prompts and answers")
        _refuse(arguments, ("logprobs", "explain"), "reports on tokens, which exact match does not")
        return evaluate(arguments, OnPairs(arguments, path))
    _refuse(arguments, _OF_PAIRS, f"is for prompts and answers, and {path} is scored as a text")
    return evaluate(arguments, (OnText if arguments.kl_from is None else OnWidths)(arguments, path))


def _take_file(arguments: argparse.Namespace) -> Path:
    """A lone positional is the file if it cannot well be the model."""
    from dunnock.tools.rows import has_columns

    if arguments.file is None and arguments.model is not None:
        path = Path(arguments.model)
        if (
            arguments.ckpt is not None
            or path.suffix.lower() in (".txt", ".md")
            or has_columns(path)
        ):
            arguments.model, arguments.file = None, arguments.model
    if arguments.file is None:
        raise DunnockError(
            "Name what to measure on, after the model: a text, a file of prompts and answers, or "
            "--harness with its tasks."
        )
    return Path(os.path.expanduser(arguments.file))


def _refuse(arguments: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if (value := getattr(arguments, name, None)) is not None and value is not False:
            typed = value[-1][0] if isinstance(value, list) else flag_of(name)
            raise DunnockError(f"{typed} {reason}. Drop it.")


def _hand_over(arguments: argparse.Namespace) -> int:
    _refuse(arguments, _OF_FILES, "is not for the harness, whose own flags follow --harness")
    if arguments.file is not None:
        raise DunnockError(f"The harness's tasks name their own data. Drop {arguments.file}.")
    if not arguments.rest:
        raise DunnockError("Give the harness's arguments after --harness, such as --tasks NAME.")
    require_extra("--harness", "eval", "lm_eval")
    defaults = argparse.ArgumentParser()
    add_model_flags(defaults)
    given = {
        name: value
        for name in _OF_LOAD
        if (value := getattr(arguments, name)) != defaults.get_default(name)
    }
    if settings := chosen_settings(arguments):
        given["settings"] = settings
    naming = (
        arguments.model,
        arguments.ckpt,
        arguments.source,
        arguments.model_tag,
        arguments.step,
    )
    if any(each is not None for each in naming):
        given = {"pretrained": str(chosen_source(arguments))} | given
    from dunnock.tools.evaluation.harness.handover import hand_over

    hand_over(arguments.rest, given)
    return 0
