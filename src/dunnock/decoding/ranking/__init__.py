"""Ordering a request's candidates, once they are all complete."""

from collections.abc import Sequence
from typing import Any

from dunnock.decoding.ranking.keys import users_keys
from dunnock.decoding.ranking.risk import expected_utilities
from dunnock.decoding.results import Completion
from dunnock.options import Options

__all__ = ["ranked"]


def ranked(options: Options, prompt: str, completions: list[Completion]) -> list[Completion]:
    """Best first by `options.rank`. Equals keep their order."""
    if not completions:
        return []
    keys = _keys(options, prompt, completions)
    order = sorted(range(len(completions)), key=keys.__getitem__, reverse=True)
    return [completions[index] for index in order]


def _keys(options: Options, prompt: str, completions: list[Completion]) -> Sequence[Any]:
    if callable(options.rank):
        return users_keys(options.rank, prompt, completions)
    if options.rank == "mbr":
        return expected_utilities([each.text for each in completions], options.utility or "chrf")
    if options.rank == "regex":
        from dunnock.decoding.ranking.examples import examples_in
        from dunnock.decoding.ranking.regexes import merit

        examples = examples_in(prompt) if options.examples is None else options.examples
        merits = {text: merit(text, examples) for text in {each.text for each in completions}}
        return [(merits[each.text], each.score) for each in completions]
    return [each.score for each in completions]
