"""Speed on this machine, measured through the public interface with the default sampler."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.notices import Progress
from dunnock.options import Options

# The general defaults, whatever the model's own are, and never an early end.
_SAMPLING: dict[str, Any] = {
    "temperature": Options.temperature,
    "top_k": Options.top_k,
    "ignore_eos": True,
    "overflow": "stop",
}

Case = Callable[[], float]  # runs once, and gives tokens a second
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Measurement:
    work: str
    tokens_per_second: float  # the median
    slowest: float
    fastest: float


class Workloads:
    """Each method runs once and gives tokens a second.

    Prompts are new each time, so that no cached prefix flatters the result.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._random = random.Random()
        self._vocabulary = model._speaker.vocabulary
        model.logits([0])  # the first step also starts the threads

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self._vocabulary), k=length)

    def prefill(self, tokens: int) -> float:
        prompt = self._prompt(tokens)
        options = _SAMPLING | {"overflow": "crop"}  # a prompt may fill the whole context
        return tokens / _seconds(lambda: self._model.generate(prompt, max_tokens=1, **options))

    def decode(self, tokens: int, sequences: int = 1) -> float:
        """From one-token prompts, so that every step is a decoding step."""
        prompts = [self._prompt(1) for _ in range(sequences)]
        seconds = _seconds(lambda: self._model.batch(prompts, max_tokens=tokens, **_SAMPLING))
        return tokens * sequences / seconds


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def usual_cases(
    model: Model, *, prompt_tokens: int, new_tokens: int, sequences: int
) -> dict[str, Case]:
    """A prefill, a decode and a batch, by name."""
    context = model.info.context
    if prompt_tokens > context or new_tokens >= context:
        raise DunnockError(
            f"The context is {context} tokens, too few for {prompt_tokens} of prompt or "
            f"{new_tokens} new. Ask for fewer."
        )
    workloads = Workloads(model)
    cases: dict[str, Case] = {
        f"prefill of {prompt_tokens} tokens": lambda: workloads.prefill(prompt_tokens),
        f"decode of {new_tokens} tokens": lambda: workloads.decode(new_tokens),
    }
    if sequences > 1:
        cases[f"{sequences} sequences at once"] = lambda: workloads.decode(new_tokens, sequences)
    return cases


def in_turns(
    cases: Mapping[str, Case], repeats: int, run: Callable[[str, Case], _Result]
) -> dict[str, list[_Result]]:
    """So that a busy moment on the machine does not fall on one case alone."""
    turns = [name for _ in range(repeats) for name in cases]
    results: dict[str, list[_Result]] = {name: [] for name in cases}
    with Progress("Measuring", len(turns)) as progress:
        for done, name in enumerate(turns):
            progress.reach(done)
            results[name].append(run(name, cases[name]))
    return results


def bench(cases: Mapping[str, Case], repeats: int) -> list[Measurement]:
    speeds = in_turns(cases, repeats, lambda _, case: case())
    return [Measurement(name, statistics.median(s), min(s), max(s)) for name, s in speeds.items()]
