"""Measure a model's speed on this machine."""

import argparse
import dataclasses
import json

from dunnock.cli.model_flags import add_model_flags, load_model
from dunnock.cli.terminal import Output
from dunnock.options import Integer, checked

_PROMPT_TOKENS, _NEW_TOKENS = 512, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("work")
    fitted = "Default: {}, or what fits the context.".format
    group.add_argument("--prompt-tokens", metavar="N", type=int, help=fitted(_PROMPT_TOKENS))
    group.add_argument("-n", "--max-tokens", metavar="N", type=int, help=fitted(_NEW_TOKENS))
    group.add_argument(
        "--sequences", metavar="N", type=int, default=16, help="In the batch. Default: 16."
    )
    group.add_argument(
        "--repeats", metavar="N", type=int, default=3, help="Runs per median. Default: 3."
    )
    group.add_argument("--json", action="store_true", help="Print one measurement per line.")


def execute(arguments: argparse.Namespace) -> int:
    from dunnock.tools.bench import bench

    for name in ("prompt_tokens", "max_tokens", "sequences", "repeats"):
        if (value := getattr(arguments, name)) is not None:
            checked(f"--{name.replace('_', '-')}", Integer(1, 1 << 24), value)
    model = load_model(arguments)
    context = model.info.context
    measurements = bench(
        model,
        prompt_tokens=arguments.prompt_tokens or min(_PROMPT_TOKENS, context),
        new_tokens=arguments.max_tokens or max(min(_NEW_TOKENS, context - 1), 1),
        sequences=arguments.sequences,
        repeats=arguments.repeats,
    )
    output = Output()
    if arguments.json:
        for measurement in measurements:
            output.write(json.dumps(dataclasses.asdict(measurement)) + "\n")
        return 0
    output.write(f"{model._how}; tokens a second, median of {arguments.repeats} (range)\n")
    for each in measurements:
        spread = f"({each.slowest:,.0f} to {each.fastest:,.0f})"
        output.write(f"{each.work:<26}{each.tokens_per_second:>10,.0f}  {spread}\n")
    return 0
