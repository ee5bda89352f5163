"""Show what a checkpoint is, or at least what is inside it."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

from dunnock.cli.model_flags import add_model_flags, described_model
from dunnock.cli.terminal import Output

_ORDER = (
    *("file", "family", "step", "loss", "context", "backend", "bits", "mean_kl", "tokenizer"),
    *("parameters", "parts", "settings", "defaults", "assumptions", "contents", "tensors"),
    *("note", "problem"),
)
_FORMATS = {"parameters": "{:,}", "loss": "{:.4f}", "mean_kl": "{:.2g}"}
_LABEL = 13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, running=False)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def execute(arguments: argparse.Namespace) -> int:
    from dunnock.tools.inspection import inspect

    facts = inspect(described_model(arguments))
    lines = [json.dumps(facts, ensure_ascii=False)] if arguments.json else _lines(facts)
    Output().write("".join(f"{line}\n" for line in lines))
    return 0


def _lines(facts: Mapping[str, Any]) -> Iterator[str]:
    for key in _ORDER:
        if (value := facts.get(key)) is None:
            continue
        if key == "parts":
            total = sum(value.values())
            rows = [f"{part:<11}{size:>13,} {size / total:6.1%}" for part, size in value.items()]
        elif isinstance(value, dict):
            rows = [
                f"{name} = {json.dumps(each, ensure_ascii=False)}" for name, each in value.items()
            ]
        elif isinstance(value, list):
            rows = value
        else:
            rows = [_FORMATS.get(key, "{}").format(value)]
        label = "Mean KL" if key == "mean_kl" else key.capitalize()
        for number, row in enumerate(rows):
            yield f"{'' if number else label:<{_LABEL}}{row}"
