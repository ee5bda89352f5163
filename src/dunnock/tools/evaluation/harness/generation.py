"""Answering requests, each by its own `generation_kwargs`, which speak transformers' language."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from dunnock.decoding.request import Request, submit
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import MOST_SEQUENCES
from dunnock.options import SEEDS, TRUNCATIONS, checked_options, resolve
from dunnock.tools.evaluation.chance import without_chance

_NAMES = {
    "eos_token_id": "stop_tokens",
    "max_gen_toks": "max_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "num_beams": "beams",
    "stop_strings": "stop",
    "suppress_tokens": "ban_tokens",
}
# Answers are taken in order, so the batch would run dry behind a long one if no more waited.
_MOST_WAITING = 8 * MOST_SEQUENCES
_BEAMS_OF_TRANSFORMERS = {"length_norm": "power", "length_penalty": 1.0}


def options_of(
    speaker: Speaker, keys: Mapping[str, Any], prompt_length: int, number: int
) -> dict[str, Any]:
    """Any other key is taken for the name of an option. `number` is the request's."""
    given = {
        _NAMES.get(k, k): v for k, v in normalize_gen_kwargs(keys, DEFAULT_MAX_GEN_TOKS).items()
    }
    until = [text for text in given.pop("until") if text]
    if (total := given.pop("max_length", None)) is not None:
        given["max_tokens"] = max(total - prompt_length, 0)
    if given.pop("do_sample"):
        given = checked_options({"temperature": 1.0} | given)
        # The harness's --seed has set this generator.
        given["seed"] = (given.get("seed", random.getrandbits(32)) + number) % SEEDS
    else:  # tasks leave such keys in, as transformers then ignores them
        idle = ("temperature", *TRUNCATIONS)
        given = checked_options({k: v for k, v in given.items() if k not in idle})
        given = without_chance(given, speaker.defaults)
    if given.get("beams", 1) > 1:
        given = _BEAMS_OF_TRANSFORMERS | given
    own, end = resolve(given, speaker.defaults), speaker.tokenizer.end_token
    ends = () if end is None or end in own.stop_tokens else (end,)
    return given | {"stop": (*own.stop, *until), "stop_tokens": (*own.stop_tokens, *ends)}


def texts_of(speaker: Speaker, tasks: Iterable[Task]) -> Iterator[str]:
    """In order, and decoded as the harness's Hugging Face model does, with no special token."""
    tokenizer, waiting = speaker.tokenizer, deque[tuple[Task, Request]]()
    specials = set(tokenizer.specials.values())

    def oldest() -> str:
        task, request = waiting[0]
        text = tokenizer.decode([n for n in request.result().tokens if n not in specials])
        waiting.popleft()
        return str(postprocess_generated_text(text, task.options.stop, None))

    try:
        for task in tasks:
            waiting.append((task, submit(Request(speaker, task, streamed=False))))
            if len(waiting) > _MOST_WAITING:
                yield oldest()
        while waiting:
            yield oldest()
    finally:
        for _, request in waiting:
            request.cancel()
