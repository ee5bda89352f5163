"""Continue a prompt, or answer each line of standard input."""

import argparse
import dataclasses
import random
import sys
from collections.abc import Iterator

from dunnock.cli.answering import Style, answer
from dunnock.cli.model_flags import add_model_flags, load_model
from dunnock.cli.option_flags import add_option_flags, given_options, in_force
from dunnock.cli.terminal import report
from dunnock.errors import DunnockError
from dunnock.notices import logger
from dunnock.options import SEEDS, checked_options, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [WORDS...] [-p TEXT] [flags]"
    parser.add_argument("model", metavar="MODEL", help="A file, a folder or a hub name.")
    parser.add_argument("words", metavar="WORDS", nargs="*", help="The prompt.")
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="The prompt, as one argument.")
    add_model_flags(parser)
    add_option_flags(parser)
    group = parser.add_argument_group("output")
    group.add_argument("--raw", action="store_true", help="Short for --template '{prompt}'.")
    group.add_argument(
        "--echo",
        action=argparse.BooleanOptionalAction,
        help="Print the prompt first. Default: only if the text simply continues it.",
    )
    group.add_argument("--no-stream", action="store_true", help="Print each text once it is whole.")
    group.add_argument("--json", action="store_true", help="Print one completion per line.")


def execute(arguments: argparse.Namespace) -> int:
    prompt = _prompt(arguments)
    given = _options(arguments)
    model = load_model(arguments.model, arguments)
    options = resolve(given, model.info.defaults)
    continues = model._speaker.template(options).is_continuation
    echo = continues if arguments.echo is None else arguments.echo
    style = Style(echo, not arguments.no_stream, arguments.json)
    seed = random.SystemRandom().getrandbits(32) if options.seed is None else options.seed
    logger.info("Options: %s", in_force(dataclasses.replace(options, seed=seed)))
    if prompt is not None:
        answer(model, prompt, given | {"seed": seed}, style)
        return 0

    model._speaker.tasks([], given)  # a bad option is no fault of any line
    status = 0
    for index, (number, line) in enumerate(_piped_lines()):
        try:
            answer(model, line, given | {"seed": (seed + index) % SEEDS}, style)
        except DunnockError as error:
            if arguments.debug:
                raise
            report(f"Line {number}: {error}")
            status = 2
    return status


def _prompt(arguments: argparse.Namespace) -> str | None:
    if arguments.words and arguments.prompt is not None:
        raise DunnockError(
            f"There are two prompts: -p, and the words from {arguments.words[0]!r} on. "
            "Put the whole prompt in quotes."
        )
    prompt: str | None = " ".join(arguments.words) if arguments.words else arguments.prompt
    if prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        raise DunnockError("There is no prompt. Give one with -p, or pipe in one per line.")
    return prompt


def _options(arguments: argparse.Namespace) -> dict[str, object]:
    given = checked_options(given_options(arguments))
    if arguments.raw:
        if "template" in given:
            raise DunnockError("--raw and --template conflict. Give one of them.")
        given["template"] = "{prompt}"
    if "logprobs" in given and not arguments.json:
        raise DunnockError("--logprobs are printed only with --json. Add that flag.")
    if arguments.echo and arguments.json:
        raise DunnockError("--echo and --json conflict: a completion's text is only what is new.")
    return given


def _piped_lines() -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, as soon as it arrives."""
    if hasattr(sys.stdin, "reconfigure"):
        # Bytes that are not UTF-8 get through, to be refused with their line's number.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    for number, line in enumerate(sys.stdin, 1):
        if line.strip():
            yield number, line.removesuffix("\n")
