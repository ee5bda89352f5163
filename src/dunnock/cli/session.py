"""A model and its options across several prompts, as `run` and `chat` both need."""

import argparse
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from dunnock.cli.model_flags import load_model
from dunnock.cli.option_flags import given_options, in_force
from dunnock.cli.terminal import report
from dunnock.errors import DunnockError
from dunnock.notices import logger
from dunnock.options import SEEDS, checked_options, resolve


def add_output_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("output")
    group.add_argument("--no-stream", action="store_true", help="Print each text once it is whole.")
    group.add_argument("--json", action="store_true", help="Print one completion per line.")
    group.add_argument("--repl", action="store_true", help="Keep asking for prompts.")
    return group


class Session(ABC):
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.options = checked_options(given_options(arguments))
        self.check(self.options)
        self.model = load_model(arguments)
        self.model._speaker.tasks([], self.options)  # a bad option is no fault of any prompt
        self.options.setdefault("seed", random.SystemRandom().getrandbits(32))
        logger.info("Options: %s", self.in_force())

    @abstractmethod
    def respond(self, prompt: str, options: dict[str, Any]) -> None: ...

    def check(self, options: dict[str, Any]) -> None:
        if "logprobs" in options and not self.arguments.json:
            raise DunnockError("logprobs are printed only with --json. Add that flag.")

    def forget(self) -> None:
        raise DunnockError("There is no conversation to forget. `dunnock chat` keeps one.")

    def in_force(self) -> str:
        return in_force(resolve(self.options, self.model.info.defaults))

    def set(self, name: str, value: object) -> None:
        """None restores the default."""
        changed = checked_options({**self.options, name: value})
        changed.setdefault("seed", random.SystemRandom().getrandbits(32))
        self.check(changed)
        self.model._speaker.tasks([], changed)
        self.options = changed

    def reload(self) -> None:
        """If the new checkpoint cannot be read, the old model stays."""
        self.model = load_model(self.arguments)

    def turn(self, prompt: str) -> None:
        options = self.options
        self.options = options | {"seed": (options["seed"] + 1) % SEEDS}
        self.respond(prompt, options)

    def serve(self, prompt: str | None) -> int:
        """Answers the prompt, or else a terminal or each line of a pipe. Gives the exit status."""
        on_terminal = sys.stdin is not None and sys.stdin.isatty()
        if prompt is not None and not self.arguments.repl:
            self.turn(prompt)
        elif on_terminal or self.arguments.repl:
            from dunnock.cli.repl import repl

            repl(self, prompt)
        else:
            return self._answer_lines()
        return 0

    def _answer_lines(self) -> int:
        status = 0
        for number, line in enumerate(piped_lines(), 1):
            try:
                if line.strip():
                    self.turn(line)
            except DunnockError as error:
                if self.arguments.debug:
                    raise
                report(f"Line {number}: {error}")
                status = 2
        return status


def piped_lines() -> Iterator[str]:
    """Each line as soon as it arrives."""
    if hasattr(sys.stdin, "reconfigure"):
        # Bytes that are not UTF-8 get through, to be refused with their line's number.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    for line in sys.stdin or ():
        yield line.removesuffix("\n")
