"""Measure a model's speed on this machine."""

import argparse
import dataclasses
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dunnock.cli.model_flags import add_model_flags, load_model
from dunnock.cli.terminal import Output
from dunnock.options import Integer, checked

if TYPE_CHECKING:
    from dunnock.tools.profiling import Limits, Profile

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
    group.add_argument(
        "--profile", action="store_true", help="Show the time of each op, and the machine's limits."
    )
    group.add_argument("--json", action="store_true", help="Print one measurement per line.")


def execute(arguments: argparse.Namespace) -> int:
    from dunnock.tools.bench import bench, usual_cases

    for name in ("prompt_tokens", "max_tokens", "sequences", "repeats"):
        if (value := getattr(arguments, name)) is not None:
            checked(f"--{name.replace('_', '-')}", Integer(1, 1 << 24), value)
    model = load_model(arguments)
    context = model.info.context
    cases = usual_cases(
        model,
        prompt_tokens=arguments.prompt_tokens or min(_PROMPT_TOKENS, context),
        new_tokens=arguments.max_tokens or max(min(_NEW_TOKENS, context - 1), 1),
        sequences=arguments.sequences,
    )
    output = Output()
    if arguments.profile:
        from dunnock.tools.profiling import limits, profile

        machine, profiles = limits(model), profile(model, cases, arguments.repeats)
        output.write(
            _as_json([machine, *profiles])
            if arguments.json
            else _tables(model._how, machine, profiles)
        )
        return 0
    measurements = bench(cases, arguments.repeats)
    if arguments.json:
        output.write(_as_json(measurements))
        return 0
    output.write(f"{model._how}; tokens a second, median of {arguments.repeats} (range)\n")
    for each in measurements:
        spread = f"({each.slowest:,.0f} to {each.fastest:,.0f})"
        output.write(f"{each.work:<26}{each.tokens_per_second:>10,.0f}  {spread}\n")
    return 0


def _as_json(records: Iterable[Any]) -> str:
    return "".join(json.dumps(dataclasses.asdict(record)) + "\n" for record in records)


def _tables(how: str, machine: "Limits", profiles: "list[Profile]") -> str:
    peaks = (f"{name} {peak / 1e9:,.0f}" for name, peak in machine.multiply_adds_per_second.items())
    lines = [
        how,
        f"Memory: {machine.bytes_per_second / 1e9:,.1f} GB/s",
        f"Arithmetic, in GMAC/s: {', '.join(peaks)}",
    ]
    for each in profiles:
        work = f"{each.work}, {each.steps} step{'s' * (each.steps > 1)}"
        lines += ["", f"{work:<36}{'us/step':>12}{'share':>8}{'GB/s':>8}{'GMAC/s':>8}"]
        for op in [*each.ops, each.total]:
            rates = (
                f"{amount / op.seconds / 1e9:8,.1f}"
                for amount in (op.bytes, op.multiply_adds)
                if amount
            )
            micros, share = op.seconds / each.steps * 1e6, op.seconds / each.seconds
            lines.append(f"  {op.op:<34}{micros:12,.1f}{share:8.1%}{''.join(rates)}")
    return "\n".join(lines) + "\n"
