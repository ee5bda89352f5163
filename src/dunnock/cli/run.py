"""Continue a prompt, answer each line of a pipe, or with neither, ask for prompts."""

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
    add_option_flags(parser)
    group = add_output_flags(parser)
    group.add_argument("--raw", action="store_true", help="Short for --template '{prompt}'.")
    group.add_argument(
        "--echo",
        action=argparse.BooleanOptionalAction,
        help="Print the prompt first. Default: only if the text simply continues it.",
    )


def execute(arguments: argparse.Namespace) -> int:
    prompt = take_prompt(arguments)
    if arguments.raw:
        if arguments.template is not None:
            raise DunnockError("--raw and --template conflict. Give one of them.")
        arguments.template = [("--raw", "{prompt}")]
    if arguments.echo and arguments.json:
        raise DunnockError("--echo and --json conflict: a completion's text is only what is new.")
    return _Continuing(arguments).serve(prompt)


class _Continuing(Session):
    def respond(self, prompt: str, options: dict[str, Any], style: Style) -> None:
        model, echo = self.model, self.arguments.echo
        if echo is None:
            echo = model._speaker.template(style.options).is_continuation
        answer(model, model.submit(prompt, **options), prompt if echo else "", style)
