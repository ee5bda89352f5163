"""Choose a command, and turn its failures into messages and exit statuses."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import dunnock
from dunnock.cli.option_flags import with_values_attached
from dunnock.cli.terminal import report, show_notices
from dunnock.errors import DunnockError
from dunnock.notices import notice

_COMMANDS = {
    "run": "Continue a prompt",
    "chat": "Hold a conversation",
    "serve": "Serve a model over OpenAI's API, with a playground",
    "batch": "Answer every row of a file",
    "eval": "Measure a model, or every checkpoint of a run",
    "inspect": "Show what a checkpoint is",
    "check": "Check a model's code",
    "pack": "Write one file that needs no PyTorch and no code",
    "train-draft": "Train a draft head, for the same text sooner",
    "bench": "Measure a model's speed on this machine",
}
_USER_ERROR, _INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DunnockError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def command_in(arguments: Sequence[str]) -> ModuleType | None:
    """Only the one that is named is imported, so the list of commands needs no engine."""
    if not arguments or arguments[0] not in _COMMANDS:
        return None
    return importlib.import_module(f"dunnock.cli.{arguments[0].replace('-', '_')}")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    if (module := command_in(arguments)) is None:
        _explain_commands(arguments)
    name = f"dunnock {arguments[0]}"
    command = _Parser(prog=name, description=module.__doc__, allow_abbrev=False)
    module.add_arguments(command)
    command.add_argument("--quiet", action="store_true", help="Print only results and errors.")
    command.add_argument("--debug", action="store_true", help="Show an error's traceback.")
    command.set_defaults(execute=module.execute)
    return _parse_command(command, arguments[1:])


def _explain_commands(arguments: Sequence[str]) -> NoReturn:
    """With the help, the version or an error."""
    parser = _Parser(prog="dunnock", description=dunnock.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dunnock {dunnock.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    parser.parse_known_args(arguments or ["--help"])
    parser.error("the command must come first")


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
