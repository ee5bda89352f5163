"""The speed of a published model, beside its peers."""

import random
from functools import partial

from contest import Contest, Rival, Row
from entrants import EIGHT, FOUR, STORED, Entrants, Width, Work
from llama_cpp import LlamaCpp

from dunnock.tools.bench import _SAMPLING

_PROMPT, _LONG_CONTEXT, _SEQUENCES = 512, 2048, 16
_DECODE_TARGETS = {STORED: 1.5, EIGHT: 1.9, FOUR: 2.4}
# By the start of the instruction set's name. The other sets have no target.
_PREFILL_TARGETS = {"avx2": 2, "avx512": 1.2}
_BATCH_TARGETS = {"avx2": 2.8, "avx512": 6}


def decode(width: Width, entrants: Entrants) -> Row:
    tokens = entrants.tokens
    ours = partial(entrants.workloads(width).decode, tokens)
    rivals = entrants.llama(width, LlamaCpp.decode, _DECODE_TARGETS[width], tokens=tokens)
    if width == EIGHT:
        rivals += entrants.openvino(Work(1, 1, tokens))
    if width == STORED:
        rivals += entrants.transformers(Work(1, 1, tokens))
    yield Contest(f"Decode, {width.name}", ours, rivals)


def long_context(entrants: Entrants) -> Row:
    model, tokens = entrants.model(EIGHT), entrants.tokens
    prompt = random.choices(range(model._speaker.vocabulary), k=_LONG_CONTEXT)

    def ours() -> float:
        # The first token comes from the prompt's own step.
        done = model.generate(prompt, max_tokens=tokens + 1, **_SAMPLING)
        return (len(done.tokens) - 1) / done.timing.decode_seconds

    rivals = entrants.llama(EIGHT, LlamaCpp.decode, 1.8, tokens=tokens, context=_LONG_CONTEXT)
    yield Contest(f"Decode at {_LONG_CONTEXT:,} tokens of context, 8 bits", ours, rivals)


def prefill(entrants: Entrants) -> Row:
    ours = partial(entrants.workloads(EIGHT).prefill, _PROMPT)
    ours()  # as each peer warms up
    work, target = Work(1, _PROMPT, 1), _PREFILL_TARGETS.get(entrants.isa.partition("-")[0])
    rivals = [
        *entrants.llama(EIGHT, LlamaCpp.prefill, target, tokens=_PROMPT),
        *entrants.openvino(work, target),
        *entrants.transformers(work),
    ]
    yield Contest(f"Prefill of {_PROMPT} tokens, 8 bits", ours, rivals)


def batch(entrants: Entrants) -> Row:
    tokens = max(entrants.tokens // 2, 1)
    ours = partial(entrants.workloads(EIGHT).decode, tokens, _SEQUENCES)
    work, target = Work(_SEQUENCES, 1, tokens), _BATCH_TARGETS.get(entrants.isa.partition("-")[0])
    rivals = [
        *entrants.llama(EIGHT, LlamaCpp.batch, target, tokens=tokens, sequences=_SEQUENCES),
        *entrants.openvino(work),
        *entrants.transformers(work),
    ]
    yield Contest(f"{_SEQUENCES} sequences, 8 bits", ours, rivals)


def few_rows(width: Width, entrants: Entrants) -> Row:
    """Where beams and drafts live. A step includes each row's draw."""
    workloads, steps = entrants.workloads(width), max(entrants.tokens // 4, 1)

    def milliseconds(rows: int) -> float:
        return 1000 * rows / workloads.decode(steps, rows)

    for rows in (2, 4, 8):
        target = 1.3 if (width, rows) == (STORED, 4) else None
        one = Rival("our step of 1 row", {"": partial(milliseconds, 1)}, target)
        work = f"A step of {rows} rows, {width.name}"
        yield Contest(work, partial(milliseconds, rows), [one], "ms")
