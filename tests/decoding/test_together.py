"""Where one option or request meets another."""

import asyncio
import math

import pytest

from dunnock import DunnockError


def test_a_processor_that_uses_its_own_model_is_told_so(tiny):
    with pytest.raises(DunnockError, match="second time"):
        tiny.generate("a", processors=[lambda ids, logits: logits - tiny.logits(ids[-1:])[-1]])
    assert len(tiny.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_a_failing_processor_ends_no_other_request(tiny, error):
    def failing(*_):
        raise error

    options = {"max_tokens": 5, "seed": 1}
    healthy, failed = tiny.submit("a", **options), tiny.submit("b", processors=[failing])
    assert healthy.result().tokens == tiny.generate("a", **options).tokens
    with pytest.raises(DunnockError, match=error.__name__):
        failed.result()


def test_a_bias_of_minus_infinity_is_a_ban_to_a_constraint_too(tiny):
    found = tiny.candidates("a", regex="ab|cd", logit_bias={"b": -math.inf}, samples=40, seed=1)
    assert {each.text for each in found} == {"cd"}


def test_a_cancelled_requests_result_is_a_sample_that_had_begun(tiny):
    request = tiny.submit("a", samples=70, ignore_eos=True)
    next(iter(request))
    request.cancel()
    assert request.result().tokens


def test_the_muse_may_fade_out(tiny):
    options = {"muse_start": 0.0, "muse_ramp": 4, "max_tokens": 1, "explain": True}
    (step,) = tiny.generate("a", **options).steps
    assert "muse" in [stage.name for stage in step.stages]


def test_stop_strings_in_a_chat_join_the_end_of_the_turn(tiny):
    reply = tiny.chat([{"role": "user", "content": "Hi"}], regex="Yes\nUser: more", stop="never")
    assert reply.text == "Yes"
