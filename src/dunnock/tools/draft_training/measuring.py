"""What a head gains, on texts that it was not trained on."""

import statistics
import time
from typing import Any, NamedTuple

from dunnock.model import Completion, Model
from dunnock.notices import Progress
from dunnock.tools.draft_training.scripts import UNSEEN, Script, Scripts

_MOST_TOKENS, _FEWEST_TOKENS, _FEWEST_ROUNDS = 96, 8, 3


class Gain(NamedTuple):
    speed_up: float | None  # the median of the rounds; None if nothing was drafted
    drafted: int
    accepted: int


def gain(model: Model, head: str, scripts: Scripts, temperature: float, seconds: float) -> Gain:
    """Each round writes one text both ways, and they take turns to go first."""
    started = time.monotonic()
    # This loads the head, and shows how long a text the time allows.
    trial = _written(model, scripts[UNSEEN].prompt, _FEWEST_TOKENS, draft=head, ignore_eos=True)
    rate = len(trial.tokens) / max(trial.timing.decode_seconds, 1e-9)
    tokens = min(max(int(seconds * rate / (4 * _FEWEST_ROUNDS)), _FEWEST_TOKENS), _MOST_TOKENS)

    ratios: list[float] = []
    drafted = accepted = 0
    with Progress("Measuring", seconds) as progress:
        while (spent := time.monotonic() - started) < seconds or len(ratios) < _FEWEST_ROUNDS:
            progress.reach(min(spent, seconds))
            script = scripts[UNSEEN + len(ratios)]
            prompt, stops = _prompt(model, script, tokens), list(script.turns[-1].stop_tokens)
            options = {"temperature": temperature, "seed": script.seed, "stop_tokens": stops}
            ways = (head, None) if len(ratios) % 2 else (None, head)
            timings = {w: _written(model, prompt, tokens, draft=w, **options).timing for w in ways}
            plain, ours = (max(timings[way].decode_seconds, 1e-9) for way in (None, head))
            ratios.append(plain / ours)
            drafted, accepted = drafted + timings[head].drafted, accepted + timings[head].accepted
    return Gain(statistics.median(ratios) if drafted else None, drafted, accepted)


def _prompt(model: Model, script: Script, most: int) -> list[int]:
    """With a chat's question, or the first words, written out."""
    if model._speaker.two_way:
        return script.prompt
    *openings, answer = script.turns
    prompt = script.prompt
    for turn in openings:
        options = {"temperature": turn.temperature, "stop_tokens": list(turn.stop_tokens)}
        written = _written(model, prompt, min(turn.most, most), seed=script.seed, **options)
        prompt = prompt + written.tokens
    return prompt + answer.given


def _written(model: Model, prompt: list[int], most: int, **options: Any) -> Completion:
    return model.generate(prompt, max_tokens=most, beams=1, overflow="stop", **options)
