"""Each bad request is one error that names its cause, and the model still works."""

import numpy as np
import pytest

import dunnock

NAN = float("nan")
BAD_OPTIONS = [
    ("temperature", -1), ("temperature", NAN), ("temperature", float("inf")), ("temperature", "1"),
    ("temperature", 10**400), ("top_k", -1), ("top_k", 1.5), ("top_k", True), ("top_p", 1.01),
    ("top_p", NAN), ("min_p", -0.1), ("max_tokens", -1), ("samples", 0), ("samples", 10**9),
    ("seed", -1), ("seed", 2**64), ("repetition_penalty", 0), ("logprobs", -1), ("stop", ""),
    ("stop", ["a", 3]), ("stop_tokens", [256]), ("stop_tokens", ["ab"]), ("ban_tokens", [-1]),
    ("ban_tokens", range(256)), ("ignore_eos", "no"), ("overflow", "wrap"), ("template", "text"),
    ("template", "{id:256}{prompt}"), ("template", "{id:x}{prompt}"), ("beam_width", 4),
]  # fmt: skip
BAD_CALLS = {
    "Did you mean temperature": lambda model: model.generate("a", temprature=1),
    "256 is out of range": lambda model: model.generate([1, 256]),
    "-1 is out of range": lambda model: model.logits([-1]),
    "whole numbers": lambda model: model.logits(np.array([1.0])),
    "flat list": lambda model: model.logits(np.array([[1, 2]])),
    "flat list, not": lambda model: model.generate([np.array([1, 2])]),
    "list of token ids, not None": lambda model: model.generate(None),
    "list of token ids, not b'a'": lambda model: model.stream(b"a"),
    "list of token ids, not 'ab'": lambda model: model.logits("ab"),
    "not valid Unicode": lambda model: model.generate("a\udcff"),
    "exactly as given": lambda model: model.generate([1], template="Q: {prompt}"),
    "use generate": lambda model: model.batch("abc"),
    "Prompt 1 of the batch": lambda model: model.batch(["a", [999]]),
    "161 positions, and the context is 160": lambda model: model.logits([0] * 161),
    "prefix must be": lambda model: model.logits([1, 2], prefix=3),
    "nothing to score": lambda model: model.score(""),
    "300 is out of range": lambda model: model.tokenizer.decode([300]),
}


def assert_refused(model, cause, call):
    expected = model.generate("a", seed=0, max_tokens=5).tokens
    with pytest.raises(dunnock.DunnockError, match=cause):
        call(model)
    assert model.generate("a", seed=0, max_tokens=5).tokens == expected
    assert model._speaker.scheduler.pool.in_use == 0


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS)
def test_bad_options(tiny, name, value):
    assert_refused(tiny, name, lambda model: model.generate("a", **{name: value}))


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_calls(tiny, cause):
    assert_refused(tiny, cause, BAD_CALLS[cause])


def test_numpy_values_huge_limits_and_empty_input_are_fine(tiny):
    plain = tiny.generate([5, 6], seed=1, top_k=0, max_tokens=4, logprobs=256)
    other = tiny.generate(
        np.array([5, 6]),
        seed=np.int64(1),
        top_k=10**30,
        max_tokens=np.int8(4),
        logprobs=10**30,
        top_p=None,
    )
    assert (other.tokens, other.logprobs) == (plain.tokens, plain.logprobs)
    assert tiny.batch([]) == []
    assert tiny.logits([]).shape == (0, 256)


def test_a_prompt_past_the_limit_is_refused(tiny):
    half = "a" * (2**23 + 1)
    for call, prompt in (
        (tiny.generate, 2 * half),
        (tiny.score, 2 * half),
        (tiny.chat, 2 * [{"role": "user", "content": half}]),
    ):
        with pytest.raises(dunnock.DunnockError, match="the limit is 16,777,216"):
            call(prompt)
