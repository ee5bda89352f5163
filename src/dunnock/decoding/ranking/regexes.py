"""How well a text serves as a JavaScript regular expression, `/pattern/flags`."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

import quickjs

from dunnock.decoding.ranking.scope import is_in_scope

SECONDS = 0.05  # of CPU time, for one pattern and all the examples
MEMORY_BYTES = 32 << 20
_STACK_BYTES = 96 << 10  # within the smallest stack that a thread has by default

_COUNT_MATCHES = """
data => {
    const [pattern, flags, examples] = JSON.parse(data);
    let regex;
    try { regex = new RegExp(pattern, flags); } catch { return null; }
    return examples.filter(example => example.search(regex) >= 0).length;
}
"""


class Merit(NamedTuple):
    """A sort key: the highest is best."""

    compiles: bool
    matched: int
    in_scope: bool


def merit(text: str, examples: Sequence[str]) -> Merit:
    literal = text.strip()
    pattern, slash, flags = literal[1:].rpartition("/")
    is_literal = literal.startswith("/") and slash
    matched = _count_matches(pattern, flags, examples) if is_literal else None
    if matched is None:
        return Merit(False, 0, False)
    return Merit(True, matched, is_in_scope(pattern, flags))


def _count_matches(pattern: str, flags: str, examples: Sequence[str]) -> int | None:
    """None if the pattern does not compile. One that runs out of time or memory matches nothing."""
    # A context is cheap, and must stay with one thread.
    context = quickjs.Context()
    count = context.eval(_COUNT_MATCHES)
    context.set_memory_limit(MEMORY_BYTES)
    context.set_max_stack_size(_STACK_BYTES)
    # As JSON, a NUL or a lone surrogate arrives whole.
    data = json.dumps([pattern, flags, list(examples)])
    # QuickJS counts the CPU time of the whole process, so busy threads could use up a harmless
    # pattern's time and change the order. Only this thread's time counts here.
    deadline = time.thread_time() + SECONDS
    while (left := deadline - time.thread_time()) > 0:
        context.set_time_limit(left)
        try:
            matched: int | None = count(data)
            return matched
        except quickjs.JSException as error:
            if "interrupted" not in str(error):
                break
    return 0
