"""What a head gains, on texts that it was not trained on."""

import statistics
import time
from typing import Any, NamedTuple

from dunnock.model import Model
from dunnock.notices import Progress
from dunnock.tools.draft_training.scripts import Script, Scripts

_FIRST_SCRIPT = 1 << 40  # far past any that training reaches
_TOKENS, _FEWEST_ROUNDS = 96, 3


class Gain(NamedTuple):
    speed_up: float  # the median of the rounds
    drafted: int
    accepted: int


def gain(model: Model, head: str, scripts: Scripts, temperature: float, seconds: float) -> Gain:
    """Each round writes one text both ways, and they take turns to go first."""
    ratios: list[float] = []
    drafted = accepted = 0
    started = time.monotonic()
    with Progress("Measuring", seconds) as progress:
        while (spent := time.monotonic() - started) < seconds or len(ratios) < _FEWEST_ROUNDS:
            progress.reach(min(spent, seconds))
            script = scripts[_FIRST_SCRIPT + len(ratios)]
            prompt, stops = _prompt(model, script), script.turns[-1].stop_tokens
            options: dict[str, Any] = {"temperature": temperature, "beams": 1, "seed": script.seed}
            options |= {"max_tokens": _TOKENS, "stop_tokens": list(stops), "overflow": "stop"}
            ways = (head, None) if len(ratios) % 2 else (None, head)
            timings = {way: model.generate(prompt, draft=way, **options).timing for way in ways}
            plain, ours = (max(timings[way].decode_seconds, 1e-9) for way in (None, head))
            ratios.append(plain / ours)
            drafted, accepted = drafted + timings[head].drafted, accepted + timings[head].accepted
    return Gain(statistics.median(ratios), drafted, accepted)


def _prompt(model: Model, script: Script) -> list[int]:
    """With a chat's question, or the first words, written out."""
    opening, answer = script.turns
    options: dict[str, Any] = {"temperature": opening.temperature, "beams": 1, "seed": script.seed}
    if not model._speaker.two_way:
        options |= {"max_tokens": opening.most, "stop_tokens": list(opening.stop_tokens)}
        written = model.generate(script.prompt, overflow="stop", **options).tokens
        return [*script.prompt, *written, *answer.given]
    return script.prompt
