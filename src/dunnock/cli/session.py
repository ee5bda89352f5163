"""A model and its options across several prompts, as `run` and `chat` both need."""

import argparse
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from dunnock.cli.answering import Style
from dunnock.cli.model_flags import load_model
from dunnock.cli.option_flags import SHORT_K, SHOW, given_options, in_force
from dunnock.cli.option_values import FileText
from dunnock.cli.showing import checked_choices, options_for, with_k_settled
from dunnock.cli.terminal import report
from dunnock.errors import DunnockError
from dunnock.notices import logger
from dunnock.options import SEEDS, resolve


def add_output_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--show",
        metavar="N",
        type=int,
        help="Print the best N candidates with their scores. Adds beams or samples if need be.",
    )
    group.add_argument("--no-stream", action="store_true", help="Print each text once it is whole.")
    group.add_argument("--json", action="store_true", help="Print one completion per line.")
    group.add_argument("--repl", action="store_true", help="Keep asking for prompts.")
    return group


class Session(ABC):
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        choices = checked_choices(given_options(arguments))
        self.check(choices)
        self.model = load_model(arguments)
        self._adopt(choices)
        logger.info("Options: %s", self.in_force())

    @abstractmethod
    def respond(self, prompt: str, options: dict[str, Any], style: Style) -> None: ...

    def check(self, choices: dict[str, Any]) -> None:
        if "logprobs" in choices and not (self.arguments.json or choices.get("explain")):
            raise DunnockError("logprobs are printed only with --json or --explain. Add one.")

    def forget(self) -> None:
        raise DunnockError("There is no conversation to forget. `dunnock chat` keeps one.")

    def in_force(self) -> str:
        defaults, show = self.model.info.defaults, self._choices.get(SHOW)
        line = in_force(resolve(options_for(self._choices, defaults), defaults))
        return f"{line}, show={show}" if show else line

    def set(self, name: str, value: object) -> None:
        """None restores the default."""
        choices = {**self._choices, name: value}
        if name == SHORT_K:
            defaults = self.model.info.defaults
            has_beams = resolve(options_for(self._choices, defaults), defaults).beams > 1
            choices[SHOW if has_beams else "top_k"] = choices.pop(name)
        choices = checked_choices(choices)
        self.check(choices)
        self._adopt(choices)

    def _adopt(self, choices: dict[str, Any]) -> None:
        """They are tried at once, as a bad option is no fault of any prompt."""
        defaults = self.model.info.defaults
        choices = with_k_settled(choices, defaults)
        options = options_for(choices, defaults)
        try:
            self.model._speaker.tasks([], options)
        except DunnockError as error:
            for name, value in options.items():
                if isinstance(value, FileText):
                    self.model._speaker.tasks([], options | {name: None})  # is the fault elsewhere?
                    raise DunnockError(f"{value.path}: {error}") from error
            raise
        self._choices = {"seed": random.SystemRandom().getrandbits(32)} | choices

    def reload(self) -> None:
        """If the new checkpoint cannot be read, the old model stays."""
        self.model = load_model(self.arguments)

    def turn(self, prompt: str) -> None:
        choices, defaults, arguments = self._choices, self.model.info.defaults, self.arguments
        self._choices = choices | {"seed": (choices["seed"] + 1) % SEEDS}
        options = options_for(choices, defaults)
        resolved = resolve(options, defaults)
        style = Style(resolved, choices.get(SHOW), not arguments.no_stream, arguments.json)
        self.respond(prompt, options, style)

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
