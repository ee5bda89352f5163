"""Talk with a model, in its own chat format."""

import argparse
from typing import Any

from dunnock.cli.answering import Style, answer
from dunnock.cli.model_flags import add_model_flags
from dunnock.cli.option_flags import SHOW, add_option_flags
from dunnock.cli.prompts import add_prompt_flags, take_prompt
from dunnock.cli.session import Session, add_output_flags
from dunnock.errors import DunnockError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_prompt_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="A system message to begin with.")
    add_option_flags(parser)
    add_output_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    prompt = take_prompt(arguments)
    return _Conversation(arguments).serve(prompt)


class _Conversation(Session):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        self.forget()

    def check(self, choices: dict[str, Any]) -> None:
        super().check(choices)
        if "template" in choices:
            raise DunnockError("A chat has its own format, so takes no template. Drop that option.")
        if choices.get("samples", 1) > 1 and not choices.keys() & {"rank", "utility", SHOW}:
            raise DunnockError(
                "A chat has one reply a turn, so samples need a rank or --show to choose it."
            )

    def forget(self) -> None:
        system = self.arguments.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def respond(self, prompt: str, options: dict[str, Any], style: Style) -> None:
        """A turn that fails or is stopped is left out of the conversation."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        request = self.model._submit_chat(messages, options)
        answer(self.model, request, "", style)
        self._messages = [*messages, {"role": "assistant", "content": request.result().text}]
