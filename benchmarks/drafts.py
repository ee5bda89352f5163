"""What each drafter gains, beside the same model writing the same text without one."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from contest import Contest, Rival, Row
from entrants import STORED, Entrants
from results import Figure

import dunnock

_LARGE, _SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_MANNERS: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {}}
_UNPREDICTABLE = 0.93

_QUESTIONS = [
    "Explain in detail how bread rises, and what can go wrong.",
    "Write a story about a lighthouse keeper who finds a map.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Describe the causes of the French Revolution, and its effects on Europe.",
    "Give me a plan for learning to play the guitar in three months.",
    "How do vaccines work? Answer at length.",
    "Write a letter to a neighbour about sharing a garden.",
]
_PASSAGES = [
    "The ferry leaves the north pier at a quarter past seven, unless fog has closed the channel. "
    "Passengers with bicycles should board first and use the racks beside the engine room. Tea "
    "and sandwiches are sold on the upper deck until the boat passes the old lighthouse. On the "
    "island, a bus meets every sailing and stops at the harbour, the school and the bird "
    "sanctuary.",
    "Our bakery opened in a disused fire station, with one oven and a borrowed van. For two years "
    "we made only rye loaves and cardamom buns, which we sold at the market on Saturdays. When "
    "the mill upstream began to grind local wheat again, we added a white loaf and hired two "
    "apprentices. Both of them now run shops of their own, in towns along the same river.",
    "To replace the filter, switch off the pump and close the valve on the inlet pipe. Unscrew "
    "the clear housing by hand, keeping a bucket beneath it to catch the water. Rinse the "
    "housing, check the rubber ring for cracks, and push the new cartridge firmly into place. "
    "Open the valve slowly, and let the tap run for five minutes before you drink from it.",
]
_QUOTING = [f"Repeat this text exactly, word for word.\n\n{each}" for each in _PASSAGES]


def _scrambled(ids: Any, logits: Any) -> Any:
    """A drafter runs no processor. Mere heat would not mislead it, as it shares the noise."""
    return np.roll(logits, 1000)


class _Writer:
    """Each call answers the next prompt with the next seed, so two writers' rounds match."""

    def __init__(self, model: dunnock.Model, prompts: Sequence[str], **options: Any) -> None:
        self._model, self._options = model, options
        self._turns = enumerate(itertools.cycle(prompts))
        self.completions: list[dunnock.Completion] = []

    def __call__(self) -> float:
        """Tokens a second. A drafter's reading of the prompt counts, as it is part of decoding."""
        seed, prompt = next(self._turns)
        done = self._model.chat([{"role": "user", "content": prompt}], seed=seed, **self._options)
        self.completions.append(done)
        return (len(done.tokens) - (done.finish_reason != "stop")) / done.timing.decode_seconds


def _contest(
    work: str,
    model: dunnock.Model,
    draft: object,
    prompts: Sequence[str],
    target: float | None,
    **options: Any,
) -> Row:
    model.generate("Hello", max_tokens=0, draft=draft)  # loads the drafter
    ours, plain = (
        _Writer(model, prompts, draft=draft, **options),
        _Writer(model, prompts, **options),
    )
    yield Contest(work, ours, [Rival("no draft", {"": plain}, target)])
    if [each.tokens for each in ours.completions] != [each.tokens for each in plain.completions]:
        raise SystemExit(f"{work}: the draft changed the text.")
    if drafted := sum(each.timing.drafted for each in ours.completions):
        accepted = sum(each.timing.accepted for each in ours.completions)
        yield Figure(f"{work}: drafted tokens accepted", 100 * accepted / drafted, "%")


def drafts(entrants: Entrants) -> Row:
    large, model = dunnock.load(_LARGE, threads=entrants.threads), entrants.model(STORED)
    length = {"max_tokens": entrants.tokens}
    heads = [entrants.head] if entrants.head else []
    for work, drafted, draft, prompts, targets in [
        *(("A head, SmolLM2-135M", model, head, _QUESTIONS, (1.4, 1.2)) for head in heads),
        ("`lookup`, quoting the prompt", model, "lookup", _QUOTING, (2, 2)),
        ("`lookup`, open questions", model, "lookup", _QUESTIONS, (None, None)),
        ("`self`, SmolLM2-360M", large, "self", _QUESTIONS, (1.4, 1.25)),
        ("SmolLM2-135M for 360M", large, _SMALL, _QUESTIONS, (None, None)),
    ]:
        for (manner, options), target in zip(_MANNERS.items(), targets, strict=True):
            yield from _contest(
                f"{work}, {manner}", drafted, draft, prompts, target, **length, **options
            )
    # Last, so that each drafter begins with the confidence that good text gave it.
    for work, drafted, draft, options in [
        *(("A head", model, head, {"processors": _scrambled}) for head in heads),
        ("`lookup`", model, "lookup", {"no_repeat_ngram": 2}),
        ("`self`", large, "self", {"processors": _scrambled}),
        ("SmolLM2-135M for 360M", large, _SMALL, {"processors": _scrambled}),
    ]:
        yield from _contest(
            f"{work}, always wrong", drafted, draft, _QUESTIONS, _UNPREDICTABLE, **length, **options
        )
