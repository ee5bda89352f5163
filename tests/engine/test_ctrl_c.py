"""A real SIGINT at one moment after another, in every layer above the engine too."""

import contextlib
import functools
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import dunnock
from support.drafting import assert_nothing_is_held
from support.models import random_ids

PACKAGE = str(Path(dunnock.__file__).parent)
IDS = random_ids(31)
TEXT = {"seed": 0, "max_tokens": 4}
MOMENTS = 40


@contextlib.contextmanager
def ctrl_c_at(moment):
    """The clock is each start and end of a built-in that Dunnock calls. Yields those so far."""
    events = []

    def on_event(frame, event, argument):
        # Python reports a dropped generator's end as a call, but handles no signal there.
        if event.startswith("c_") and frame.f_code.co_filename.startswith(PACKAGE):
            events.append(event)
            if len(events) == moment:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(on_event)
    try:
        yield events
    finally:
        sys.setprofile(None)


def moments_of(work):
    """Spread over a run of it. They stop short of the end, as runs differ a little."""
    work()  # what happens only once would otherwise stretch the clock
    with ctrl_c_at(None) as events:
        work()
    return np.linspace(1, 0.98 * len(events), MOMENTS).astype(int)


CALLS = {
    "stream": lambda model, _: [chunk.text for chunk in model.stream(IDS, **TEXT)],
    "batch": lambda model, _: [each.tokens for each in model.batch([IDS, "b"], **TEXT)],
    "beams": lambda model, _: model.generate(IDS, beams=3, max_tokens=4).tokens,
    "regex": lambda model, _: model.generate("a", regex="[a-z]+", **TEXT).tokens,
    "drugs": lambda model, _: model.generate(IDS, drugs={"A": 0.3}, **TEXT).tokens,
    "draft": lambda model, draft: model.generate(IDS, draft=draft, draft_tokens=2, **TEXT).tokens,
    "score": lambda model, _: model.score(IDS).logprobs,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_leaves_nothing_behind_and_spares_other_requests(tiny, tiny_folder, name):
    draft = dunnock.load(tiny_folder, "bytes", threads=1)
    call = functools.partial(CALLS[name], tiny, draft)
    expected, expected_of_other = call(), tiny.generate("other", seed=2, max_tokens=2).tokens
    for moment in moments_of(call):
        other = tiny.submit("other", seed=2, max_tokens=2)
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(moment):
            call()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert other.result().tokens == expected_of_other
        assert tiny._speaker.scheduler.jobs == 0
        assert_nothing_is_held(tiny, draft)
        assert call() == expected


@pytest.mark.parametrize("bits", [0, 8])
def test_a_load_is_never_taken_for_a_bad_file_and_leaves_no_thread(tiny_folder, bits):
    load = functools.partial(dunnock.load, tiny_folder, "bytes", bits=bits, threads=2)
    expected, threads = load().logits(IDS), set(threading.enumerate())
    for moment in moments_of(load):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(moment):
            load()
        assert set(threading.enumerate()) <= threads
    np.testing.assert_array_equal(load().logits(IDS), expected)
