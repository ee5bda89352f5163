"""Running the harness's own command line, with Dunnock among its models."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.__main__ import HarnessCLI
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.utils import setup_logging, simple_parse_args_string

from dunnock.errors import DunnockError, listed
from dunnock.tools.evaluation.harness.model import NAME
from dunnock.tools.locate import locate


def hand_over(words: Sequence[str], model_arguments: Mapping[str, object]) -> None:
    """`model_arguments` come from Dunnock's own flags, and join any `--model_args`."""
    setup_logging()
    command, own_words = HarnessCLI(), sys.argv
    # It reads nothing but `sys.argv`, and takes a lone --tasks=x for no command.
    is_run = words[0].startswith("-")
    sys.argv = ["lm-eval", *["run"] * is_run, *words]
    try:
        parsed = command.parse_args()
        if parsed.command == "run":
            _choose_model(parsed, model_arguments)
        elif model_arguments:
            raise DunnockError(f"The harness's {parsed.command} uses no model. Name none.")
        command.execute(parsed)
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:  # how it refuses a flag, a task or a file
        raise DunnockError(f"The harness stopped: {error}") from error
    finally:
        sys.argv = own_words


def _configured(path: str) -> dict[str, Any]:
    try:
        return dict(EvaluatorConfig.load_yaml_config(path))
    except TypeError as error:  # a file that is empty, or holds no mapping
        raise DunnockError(f"The harness stopped: {error}") from error


def _choose_model(parsed: argparse.Namespace, ours: Mapping[str, object]) -> None:
    flags = {name: value for name, value in vars(parsed).items() if value}
    given = (_configured(parsed.config) if parsed.config else {}) | flags
    if (model := given.get("model", NAME)) != NAME:
        if ours:
            raise DunnockError(
                f"What comes before --harness describes a Dunnock model, and the model is {model}. "
                "Drop one of the two."
            )
        return
    if not given.get("tasks"):
        raise DunnockError("Name the tasks with --tasks. `--harness ls tasks` lists them.")
    theirs = given.get("model_args") or {}
    theirs = simple_parse_args_string(theirs) if isinstance(theirs, str) else theirs
    names = [*ours, *theirs, *given.keys() & {"device"}]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise DunnockError(f"The model's {listed(twice)} is given twice. Give it once.")
    arguments = {**ours, **theirs}
    arguments.setdefault("pretrained", str(locate(None, None, None, None)))
    parsed.model, parsed.model_args = NAME, arguments
    # The harness's own default is the first GPU.
    parsed.device = given.get("device") or arguments.get("device", "cpu")
