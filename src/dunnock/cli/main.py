"""Choose a command, and turn its failures into messages and exit statuses."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import dunnock
from dunnock.cli import batch, bench, chat, check, eval, inspect, pack, run, serve, train_draft
from dunnock.cli.option_flags import with_values_attached
from dunnock.cli.terminal import report, show_notices
from dunnock.errors import DunnockError
from dunnock.notices import notice

_COMMANDS = {
    "run": run,
    "chat": chat,
    "serve": serve,
    "batch": batch,
    "eval": eval,
    "inspect": inspect,
    "check": check,
    "pack": pack,
    "train-draft": train_draft,
    "bench": bench,
}
_USER_ERROR, _INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DunnockError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="dunnock", description=dunnock.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dunnock {dunnock.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--quiet", action="store_true", help="Print only results and errors.")
        command.add_argument("--debug", action="store_true", help="Show an error's traceback.")
        command.set_defaults(execute=module.execute)
    if arguments and arguments[0] in commands.choices:
        return _parse_command(commands.choices[arguments[0]], arguments[1:])
    return parser.parse_args(arguments or ["--help"])


def _parse_command(command: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """A command may set `last_flag`. What follows that is another program's, and is in `rest`."""
    last_flag = command.get_default("last_flag")
    end = words.index(last_flag) + 1 if last_flag in words else len(words)
    # Only a command's own parser can take positional words on both sides of its flags.
    return command.parse_intermixed_args(
        with_values_attached(words[:end]), argparse.Namespace(rest=list(words[end:]))
    )


def main(arguments: Sequence[str] | None = None) -> int:
    debug = False
    try:
        parsed = _parse(sys.argv[1:] if arguments is None else arguments)
        debug = parsed.debug
        with show_notices(logging.ERROR if parsed.quiet else logging.INFO):
            if getattr(parsed, "compile", False):
                notice("--compile is not needed: Dunnock always runs on compiled kernels.")
            status: int = parsed.execute(parsed)
    except DunnockError as error:
        if debug:
            import traceback

            traceback.print_exc()
        report(error)
        return _USER_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has all that it wants. Python would flush again at exit, and complain.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 0
    return status
