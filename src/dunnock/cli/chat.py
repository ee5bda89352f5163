"""Talk with a model, in its own chat format."""

import argparse
from typing import Any

from dunnock.cli.answering import Style, answer
from dunnock.cli.model_flags import add_model_flags
from dunnock.cli.option_flags import add_option_flags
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

    def check(self, options: dict[str, Any]) -> None:
        super().check(options)
        if options.get("samples", 1) > 1 or "template" in options:
            raise DunnockError(
                "A chat has its own format and one reply a turn, so takes no template or samples."
            )

    def forget(self) -> None:
        system = self.arguments.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def respond(self, prompt: str, options: dict[str, Any]) -> None:
        """A turn that fails or is stopped is left out of the conversation."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        request = self.model._submit_chat(messages, options)
        answer(request, prompt, Style(False, not self.arguments.no_stream, self.arguments.json))
        self._messages = [*messages, {"role": "assistant", "content": request.result().text}]
