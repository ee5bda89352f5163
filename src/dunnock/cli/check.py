"""Check a model's code: its capture, its causality, its step, and what fewer bits cost and gain."""

import argparse
import dataclasses
import json

from dunnock.cli.model_flags import add_model_flags, described_model
from dunnock.cli.terminal import Output

_FAILED = 1
_LABEL, _VERDICT = 8, 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, running=False)
    parser.add_argument("--bits", metavar="N", type=int, help="The width to measure: 8, or 4.")
    parser.add_argument("--threads", metavar="N", type=int, help="Default: one per usable core.")
    parser.add_argument("--json", action="store_true", help="Print one finding per line.")


def execute(arguments: argparse.Namespace) -> int:
    from dunnock.tools.check import check

    findings = check(described_model(arguments), arguments.threads, arguments.bits)
    output, status = Output(), 0
    for finding in findings:
        if finding.passed is False:
            status = _FAILED
        if arguments.json:
            output.write(json.dumps(dataclasses.asdict(finding), ensure_ascii=False) + "\n")
            continue
        verdict = {True: "ok", False: "FAIL", None: "-"}[finding.passed]
        output.write(
            f"{finding.check.capitalize():<{_LABEL}}{verdict:<{_VERDICT}}{finding.summary}\n"
        )
    return status
