"""What a command costs before it gives any text."""

import sys
from functools import partial

from commands import cost_of, dunnock_run, seconds_to_output
from contest import Contest, Rival, Row
from entrants import FOUR, Entrants, Width
from llama_cpp import LlamaCpp
from results import Figure

_PROMPT = "Once upon a time"


def _one_token(entrants: Entrants, width: Width) -> list[object]:
    """From a folder, as llama.cpp starts from a file."""
    flags = ("--bits", width.bits, "--threads", entrants.threads, "--no-echo")
    return dunnock_run(entrants.folder, "-p", _PROMPT, "-n", 1, *flags)


def first_token(width: Width, entrants: Entrants) -> Row:
    """llama.cpp's file is converted beforehand, and what Dunnock caches is cached."""
    ours = partial(seconds_to_output, *_one_token(entrants, width))
    ours()
    rivals = entrants.llama(width, LlamaCpp.first_token, 1, prompt=_PROMPT)
    yield Contest(f"Command to first token, {width.name}", ours, rivals, "s")


def four_bit_loads(entrants: Entrants) -> Row:
    command = _one_token(entrants, FOUR)
    entrants.use_empty_cache()
    for which, most_seconds, most_megabytes in (("First", 120, 3000), ("Later", None, 250)):
        cost = cost_of(*command)
        yield Figure(f"{which} 4-bit load, start to exit", cost.seconds, "s", most_seconds)
        yield Figure(f"{which} 4-bit load, peak memory", cost.peak_megabytes, "MB", most_megabytes)


def imports(entrants: Entrants) -> Row:
    def seconds(*arguments: str) -> float:
        return cost_of(sys.executable, *arguments).seconds

    numpy = Rival("`import numpy`", {"": partial(seconds, "-c", "import numpy")})
    for work, arguments in (
        ("dunnock --help", ("-m", "dunnock", "--help")),
        ("import dunnock", ("-c", "import dunnock")),
        ("from dunnock import load", ("-c", "from dunnock import load")),
    ):
        yield Contest(f"`{work}`", partial(seconds, *arguments), [numpy], "s")
