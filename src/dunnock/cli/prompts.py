"""The prompt on a command line, where the model may or may not come before it."""

import argparse
import os

from dunnock.errors import DunnockError

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".dunnock")


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [WORDS...] [-p TEXT] [flags]"
    parser.add_argument("words", metavar="WORDS", nargs="*", help="The prompt.")
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="The prompt, as one argument.")


def take_prompt(arguments: argparse.Namespace) -> str | None:
    """If the first positional turns out to be part of the prompt, it is no longer the model."""
    words, first = list(arguments.words), arguments.model
    if first is not None:
        is_sentence = " " in first and not _is_meant_as_a_path(first)
        if arguments.ckpt is not None or (is_sentence and arguments.prompt is None):
            words, arguments.model = [first, *words], None
    if words and arguments.prompt is not None:
        raise DunnockError(
            f"There are two prompts: -p, and the words from {words[0]!r} on. "
            "Put the whole prompt in quotes."
        )
    prompt: str | None = " ".join(words) if words else arguments.prompt
    return prompt


def _is_meant_as_a_path(text: str) -> bool:
    """A mistyped one would otherwise become the prompt of whatever model lies in this folder."""
    path = os.path.expanduser(text)
    folder = os.path.dirname(path)
    in_a_folder = bool(folder.strip("/\\")) and os.path.isdir(folder)
    return text.endswith(_SUFFIXES) or os.path.exists(path) or in_a_folder
