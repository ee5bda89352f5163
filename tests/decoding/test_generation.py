"""Requests from end to end, on models whose logits are chosen."""

import math

import numpy as np
import pytest
import torch

import dunnock
from support.models import edit_tensors, reference_logits, save_chain, save_recital

A, B, C, D, E = b"abcde"


@pytest.fixture
def abcde(tmp_path):
    return dunnock.load(save_recital(tmp_path, [A, B, C, D, E], eos_token_id=E), "bytes")


def both_ways(model, prompt, **options):
    """The completion, after checking that streaming gives the same."""
    chunks = list(model.stream(prompt, **options))
    completion = model.generate(prompt, **options)
    assert "".join(chunk.text for chunk in chunks) == completion.text
    assert [token for chunk in chunks for token in chunk.tokens] == completion.tokens
    return completion, [chunk.text for chunk in chunks if chunk.text]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "abcd", "stop"),
        ({"max_tokens": 4}, "abcd", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"ignore_eos": True, "max_tokens": 7}, "abcdeab", "length"),
        ({"stop_tokens": ["c"]}, "ab", "stop"),
        ({"stop_tokens": A}, "", "stop"),
        ({"stop_tokens": [], "max_tokens": 6}, "abcdea", "length"),
        ({"stop": "bc"}, "a", "stop"),
        ({"stop": ["abcd", "c"]}, "ab", "stop"),
        ({"stop": "cdx"}, "abcd", "stop"),
        ({"stop": "bcd", "max_tokens": 3}, "abc", "length"),
        ({"stop": "bc", "max_tokens": 3}, "a", "stop"),
        ({"stop": "?a"}, "abcd", "stop"),
        ({"ban_tokens": ["b"], "temperature": 0, "max_tokens": 3}, "a\0a", "length"),
    ],
)
def test_how_a_text_ends(abcde, options, text, reason):
    completion, _ = both_ways(abcde, "?", **options)
    assert (completion.text, completion.finish_reason) == (text, reason)
    assert completion.prompt_tokens == [ord("?")]


def test_a_stream_holds_back_only_what_may_be_a_stop(abcde):
    assert both_ways(abcde, "?", stop="bcx")[1] == ["a", "bcd"]


def test_a_character_split_between_tokens_streams_whole(tmp_path, gpt2_folder):
    model = dunnock.load(save_recital(tmp_path, [47249, 222], 50257), gpt2_folder)
    assert both_ways(model, "Hi", max_tokens=4)[1] == ["\U0001f600"] * 2
    assert both_ways(model, "Hi", max_tokens=1)[1] == ["\ufffd"]
    assert both_ways(model, [47249], max_tokens=1)[1] == ["\U0001f600"]
    assert [each.text for each in model.batch(["a", "b"], max_tokens=2)] == ["\U0001f600"] * 2


def test_a_special_token_that_does_not_stop_stays_in_the_text(tmp_path, gpt2_folder):
    model = dunnock.load(
        save_recital(tmp_path, [64, 50256], 50257, eos_token_id=50256), gpt2_folder
    )
    assert model.generate("Hi").text == "a"
    assert model.generate("Hi", ignore_eos=True, max_tokens=3).text == "a<|endoftext|>a"


def test_padding_rows_are_never_generated(tmp_path, gpt2_folder):
    model = dunnock.load(save_chain(tmp_path, {None: {50300: 90, 11: 0}}, 50304), gpt2_folder)
    for options in ({"temperature": 0}, {}, {"top_k": 0, "repetition_penalty": 1.1}):
        completion = model.generate([50300], max_tokens=5, logprobs=1, **options)
        assert completion.tokens == [11] * 5
        assert completion.score == pytest.approx(0)
    assert model.logits([0]).shape == (1, 50257)


def test_the_penalty_covers_prompt_and_output_even_when_greedy(tmp_path):
    model = dunnock.load(save_chain(tmp_path, {None: {A: 4, B: 3.5, C: 3, D: 1}}), "bytes")
    assert model.generate("b", temperature=0, repetition_penalty=2, max_tokens=4).text == "acaa"


def test_logprobs_are_the_models_own(tiny, tiny_reference):
    options = {"temperature": 0.5, "top_k": 4, "repetition_penalty": 2, "ban_tokens": range(100)}
    completion = tiny.generate("Hello", max_tokens=10, logprobs=3, seed=0, **options)
    logits = reference_logits(tiny_reference, completion.prompt_tokens + completion.tokens)
    expected = torch.tensor(logits).log_softmax(-1)[4:-1]
    for entry, token, row in zip(completion.logprobs, completion.tokens, expected, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert [each.token for each in entry.alternatives] == row.topk(3).indices.tolist()
        assert [each.logprob for each in entry.alternatives] == pytest.approx(
            row.topk(3).values, abs=1e-4
        )
    assert completion.score == pytest.approx(sum(each.logprob for each in completion.logprobs))
    assert tiny.score(completion.tokens, "Hello").logprobs == [
        each.logprob for each in completion.logprobs
    ]
    plain = tiny.generate("Hello", max_tokens=10, seed=0, **options)
    assert (plain.tokens, plain.logprobs) == (completion.tokens, None)


def test_score(tiny, tiny_reference):
    for prompt, ids, first in [("", [1, *b"hello"], 1), ("Oh, ", list(b"Oh, hello"), 4)]:
        score = tiny.score("hello", prompt)
        logprobs = torch.tensor(reference_logits(tiny_reference, ids)).log_softmax(-1)
        expected = logprobs[range(first - 1, len(ids) - 1), ids[first:]]
        assert (score.tokens, score.logprobs) == (list(b"hello"), pytest.approx(expected, abs=1e-4))
        assert score.perplexity == pytest.approx(math.exp(-expected.mean()), rel=1e-4)


def test_without_a_start_token_the_first_token_is_not_scored(abcde):
    assert abcde.score("abc").tokens == [B, C]
    with pytest.raises(dunnock.DunnockError, match="no start token"):
        abcde.generate("")


def test_seeds_and_samples(tiny):
    first, other = (tiny.generate("a", max_tokens=20) for _ in range(2))
    assert first.tokens != other.tokens
    samples = tiny.candidates("a", max_tokens=20, seed=first.seed, samples=3)
    assert samples[0].tokens == first.tokens
    assert len({each.text for each in samples}) == 3
    best = tiny.generate("a", max_tokens=20, seed=first.seed, samples=3)
    assert best.score == max(each.score for each in samples)
    texts = ["", "", ""]
    for chunk in tiny.stream("a", max_tokens=20, seed=first.seed, samples=3):
        texts[chunk.sample] += chunk.text
    assert texts == [each.text for each in samples]
    assert [each.seed for each in tiny.batch(["a", "b"], seed=2**64 - 1, max_tokens=1)] == [
        2**64 - 1,
        0,
    ]
    assert min(first.timing.prefill_seconds, first.timing.decode_seconds) > 0


def test_the_numpy_back_end_decodes_alike(tiny, tiny_folder):
    oracle = dunnock.load(tiny_folder, "bytes", backend="numpy")
    options = {"seed": 4, "max_tokens": 40, "samples": 3}
    assert oracle.backend == "numpy"
    assert [c.tokens for c in oracle.candidates("Hello", **options)] == [
        c.tokens for c in tiny.candidates("Hello", **options)
    ]


@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"backend": "numpy"}])
def test_nan_logits_end_their_own_request_and_no_other(tiny_copy, options):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][0] = np.nan

    edit_tensors(tiny_copy, poison)
    model = dunnock.load(tiny_copy, "bytes", **options)
    safe = {"seed": 0, "max_tokens": 20, "ban_tokens": [0]}
    expected = dunnock.load(tiny_copy, "bytes", **options).generate("x" * 33, **safe).tokens
    poisoned = model.submit("x" * 32 + "\0", temperature=0)
    assert model.generate("x" * 33, **safe).tokens == expected
    for call in (
        poisoned.result,
        lambda: list(model.stream("\0")),
        lambda: model.logits([0]),
        lambda: model.score("\0a"),
    ):
        with pytest.raises(dunnock.DunnockError, match="NaN"):
            call()
    assert model.generate("x" * 33, **safe).tokens == expected
