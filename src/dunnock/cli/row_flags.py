"""The flags that turn a row of a file into a prompt, for `batch` and `eval`."""

import argparse

from dunnock.errors import DunnockError

SOME_INPUT_IS_BAD = 1  # the exit status of a command that went on past it


def add_row_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "-p",
        "--prompt",
        metavar="TEXT",
        help="Each row's prompt, with columns in braces, as in 'Translate: {english}'. --template "
        "takes columns too. Default: {prompt}.",
    )
    group.add_argument("--raw", action="store_true", help="Short for --template '{prompt}'.")
    group.add_argument("--chat", action="store_true", help="Send each prompt as a user's message.")
    group.add_argument("--system", metavar="TEXT", help="With --chat, a message before each.")


def check_row_flags(arguments: argparse.Namespace) -> None:
    wrappings = {"--raw": arguments.raw, "--template": arguments.template, "--chat": arguments.chat}
    if len(given := [flag for flag, value in wrappings.items() if value]) > 1:
        raise DunnockError(f"{given[0]} and {given[1]} conflict. Give one of them.")
    if arguments.system is not None and not arguments.chat:
        raise DunnockError("--system has no effect without --chat. Add that too.")
