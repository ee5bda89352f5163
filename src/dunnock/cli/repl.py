"""The interactive loop."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dunnock.cli.option_flags import parse_option
from dunnock.cli.session import Session, piped_lines
from dunnock.cli.terminal import report, tell
from dunnock.errors import DunnockError, shown
from dunnock.notices import logger

if TYPE_CHECKING:
    from prompt_toolkit.history import History

_LEAVE = ("exit", "quit", "/exit", "/quit")
_HELP = """\
/set NAME VALUE  change an option, such as /set temperature 0.5; with no value, restore it
/set show N      print the best N candidates, with their scores
/set             show the options in force
/reload          load the newest checkpoint
/reset           in a chat, forget the conversation
An empty line repeats the last prompt. Start with // for a prompt that starts with /.
Ctrl-C stops the text in progress. exit, quit or Ctrl-D leaves."""


def repl(session: Session, first: str | None) -> None:
    logger.info("Type a prompt, or /help.")
    last = first
    for line in _lines(repeat_first=first is not None):
        if line.strip() in _LEAVE:
            return
        try:
            if line.startswith("/") and not line.startswith("//"):
                _command(session, line)
                continue
            last = line.removeprefix("/") if line.strip() else last
            if last is not None:
                session.turn(last)
        except KeyboardInterrupt:
            logger.info("Stopped.")
        except DunnockError as error:
            report(error)


def _command(session: Session, line: str) -> None:
    command, _, rest = line.strip().partition(" ")
    if command == "/set":
        if rest.strip():
            session.set(*parse_option(rest))
        tell(f"Options: {session.in_force()}")
    elif command == "/reload" and not rest:
        session.reload()
    elif command == "/reset" and not rest:
        session.forget()
    elif command == "/help":
        tell(_HELP)
    else:
        raise DunnockError(f"There is no command {shown(line)}. See /help, or start with //.")


def _lines(*, repeat_first: bool) -> Iterator[str]:
    if repeat_first:
        yield ""
    if sys.stdin is None or not sys.stdin.isatty():
        yield from piped_lines()
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    # Standard output carries only text, so that it can be redirected.
    editor: PromptSession[str] = PromptSession(history=_history(), output=create_output(sys.stderr))
    while True:
        try:
            yield editor.prompt("> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _history() -> "History":
    import platformdirs
    from prompt_toolkit.history import FileHistory, InMemoryHistory

    try:
        path = platformdirs.user_state_path("dunnock", ensure_exists=True) / "history"
        path.touch(mode=0o600)
    except OSError as error:
        logger.warning("Prompts will not be remembered after this run: %s.", error)
        return InMemoryHistory()
    return FileHistory(path)
