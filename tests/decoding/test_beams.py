"""Beam search, against brute force, transformers and the regex script."""

import itertools
import json
import math
import tracemalloc

import numpy as np
import pytest
import torch

import dunnock
from support.models import random_ids, reference_logits, save_chain
from support.needs import shared
from support.own_model import save_project

A, B, C, END = b"abc."
OTHERS = [token for token in range(256) if token not in (A, B, C, END)]
TINY_VOCABULARY = {"ban_tokens": OTHERS, "stop_tokens": [END]}
NOT_ASCII = list(range(128, 256))  # broken characters all read alike, and equal texts merge
PROMPT = random_ids(30)  # so that the beams cross into a new page


def logprobs_of(logits):
    return torch.tensor(logits, dtype=torch.float64).log_softmax(-1).numpy()


def every_text(logits_of, prompt, longest, divisor):
    """Each that ends in a stop token within `longest` tokens, with its score, best first."""
    scored = []
    for length in range(longest):
        for tokens in itertools.product((A, B, C), repeat=length):
            rows = logprobs_of(logits_of([*prompt, *tokens])[len(prompt) - 1 :])
            total = rows[np.arange(length + 1), [*tokens, END]].sum()
            scored.append((bytes(tokens).decode(), total / divisor(length)))
    return sorted(scored, key=lambda each: -each[1])


def assert_are(completions, expected, tolerance=1e-4):
    assert [each.text for each in completions] == [text for text, _ in expected]
    scores = [score for _, score in expected]
    assert [each.score for each in completions] == pytest.approx(scores, abs=tolerance)


@pytest.mark.parametrize(
    ("norm", "power", "divisor"),
    [
        ("gnmt", 0.6, lambda length: ((5 + length) / 6) ** 0.6),
        ("power", 1, lambda length: length + 1),
        ("power", -1, lambda length: 1 / (length + 1)),
        ("gnmt", 0, lambda length: 1),
    ],
)
def test_a_wide_beam_is_brute_force(tiny, tiny_reference, norm, power, divisor):
    options = {"beams": 64, "max_tokens": 3, "length_norm": norm, "length_penalty": power}
    expected = every_text(lambda ids: reference_logits(tiny_reference, ids), PROMPT, 3, divisor)
    assert_are(tiny.candidates(PROMPT, **options, **TINY_VOCABULARY), expected)


@pytest.mark.parametrize("backend", ["native", "numpy", "module"])
def test_on_a_users_model_and_each_back_end(tmp_path, backend):
    save_project(tmp_path)
    model = dunnock.load(tmp_path / "net.pt", "bytes", code=tmp_path / "model.py", backend=backend)
    found = model.candidates([1, 2], beams=32, max_tokens=3, length_penalty=0, **TINY_VOCABULARY)
    assert_are(found, every_text(model.logits, [1, 2], 3, lambda _: 1))


def test_with_no_stop_token_it_agrees_with_transformers(tiny, tiny_reference):
    theirs = tiny_reference.generate(
        torch.tensor([PROMPT]),
        attention_mask=torch.ones(1, len(PROMPT)),
        suppress_tokens=NOT_ASCII,
        num_beams=5,
        num_return_sequences=5,
        max_new_tokens=40,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    options = {"length_norm": "power", "length_penalty": 1, "ban_tokens": NOT_ASCII}
    ours = tiny.candidates(PROMPT, beams=5, max_tokens=40, ignore_eos=True, **options)
    assert [each.tokens for each in ours] == theirs.sequences[:, len(PROMPT) :].tolist()
    assert [each.score for each in ours] == pytest.approx(
        theirs.sequences_scores.tolist(), abs=1e-4
    )
    assert {each.finish_reason for each in ours} == {"length"}


@pytest.mark.parametrize("name", ["irex", "irex-prefix"])
def test_the_regex_scripts_requests(name):
    folder = shared(f"checkpoints/{name}")
    requests = json.loads((folder / "expected.json").read_text())["requests"]
    model, texts = dunnock.load(folder), [request["text"] for request in requests]
    assert [each.text for each in model.batch(texts, beams=1)] == [x["greedy"] for x in requests]
    assert [each.text for each in model.batch(texts)] == [x["best"][0] for x in requests]
    for request in requests:
        assert_are(model.candidates(request["text"], rank="score"), request["beam"])
        assert [each.text for each in model.candidates(request["text"])] == request["best"]


@pytest.fixture
def late_bloomer(tmp_path):
    """ "" and "a" finish early. "bcdefgh" starts badly, but its length makes it the best."""
    chain = dict(zip(b"bcdefgh", b"cdefgh.", strict=True))
    steps = {before: {after: 0} for before, after in chain.items()}
    steps[None] = {END: math.log(0.45), A: math.log(0.45), B: math.log(0.1)}
    return dunnock.load(save_chain(tmp_path, steps | {A: {END: 0}}, eos_token_id=END), "bytes")


def test_the_safe_rule_waits_for_what_the_heuristic_gives_up(late_bloomer):
    options = {"beams": 2, "length_norm": "power", "length_penalty": 1, "max_tokens": 20}
    best = late_bloomer.generate("?", **options)
    assert (best.text, best.score) == ("bcdefgh", pytest.approx(math.log(0.1) / 8))
    assert late_bloomer.generate("?", beam_stop="heuristic", **options).text == "a"


def test_the_safe_rule_does_stop(late_bloomer):
    assert late_bloomer.generate("?", beams=2, length_penalty=0, max_tokens=10**9).text == ""


def test_when_no_beam_finishes_it_says_so(late_bloomer, caplog):
    found = late_bloomer.candidates("b", beams=2, max_tokens=3, ban_tokens=[END])
    assert (found[0].text, found[0].finish_reason) == ("cde", "length")
    assert "No beam finished" in caplog.text


def test_a_stop_string_finishes_a_beam(late_bloomer):
    best = late_bloomer.generate("b", beams=3, stop="ef", length_penalty=0)
    assert (best.text, best.tokens, best.finish_reason) == ("cd", list(b"cdef"), "stop")


def test_under_a_constraint_it_is_brute_force_over_the_language(tiny):
    def total(text):
        return tiny.score(list(text.encode()), PROMPT).total

    language = [a + b + c for a in "ab" for b in ("x", "yy", "z") for c in "01"]
    found = tiny.candidates(PROMPT, beams=16, length_penalty=0, regex="[ab](x|yy|z)[01]")
    assert_are(found, sorted(((x, total(x)) for x in language), key=lambda each: -each[1]))


def test_other_spellings_of_a_text_do_not_crowd_out_the_rest(tmp_path, gpt2_folder):
    a, b, ab, c, d = 64, 65, 397, 66, 67
    steps = {None: {ab: 0, a: -0.1, c: -5}, a: {b: 0}, c: {d: 0}}
    model = dunnock.load(save_chain(tmp_path, steps, 50257), gpt2_folder)
    assert [each.text for each in model.candidates("?", beams=2, regex="ab|cd")] == ["ab", "cd"]


def test_each_beam_has_its_own_penalties(tiny):
    for each in tiny.candidates([A], beams=6, max_tokens=9, no_repeat_ngram=2, ban_tokens=OTHERS):
        pairs = list(itertools.pairwise([A, *each.tokens]))
        assert len(set(pairs)) == len(pairs) > 3


def test_logprobs_and_steps_are_each_beams_own(tiny):
    options = {"beams": 3, "max_tokens": 5, "ignore_eos": True, "logprobs": 2, "explain": True}
    for each in tiny.candidates(PROMPT, **options):
        rows = logprobs_of(tiny.logits(PROMPT + each.tokens)[len(PROMPT) - 1 : -1])
        own = rows[range(5), each.tokens]
        assert [entry.logprob for entry in each.logprobs] == pytest.approx(own, abs=1e-5)
        assert [entry.alternatives[0].token for entry in each.logprobs] == rows.argmax(1).tolist()
        assert [step.chosen.token for step in each.steps] == each.tokens


@pytest.mark.parametrize("overflow", ["slide", "crop"])
def test_past_the_context_the_scores_are_of_the_window(tiny_folder, overflow):
    model = dunnock.load(tiny_folder, "bytes", settings={"context": 8})
    options = {"beams": 3, "max_tokens": 12, "length_penalty": 0, "ignore_eos": True}
    for each in model.candidates([1, 2, 3], overflow=overflow, **options):
        seen, total = [1, 2, 3], 0
        for token in each.tokens:
            total += logprobs_of(model.logits(seen))[-1, token]
            seen = [*seen, token]
            seen = seen if len(seen) <= 8 else seen[-8 if overflow == "crop" else -4 :]
        assert each.score == pytest.approx(total, abs=1e-4)


def test_a_stream_is_one_chunk_and_a_batch_changes_nothing(tiny):
    options = {"beams": 4, "max_tokens": 6}
    alone = [tiny.generate(prompt, **options) for prompt in ("one", "two")]
    (chunk,) = tiny.stream("one", **options)
    assert (chunk.text, chunk.tokens) == (alone[0].text, alone[0].tokens)
    together = tiny.batch(["one", "two"] * 10, **options)
    assert [(x.tokens, x.score) for x in together] == [(x.tokens, x.score) for x in alone] * 10


def test_cancelling_gives_the_beams_so_far(tiny):
    request = tiny.submit("one", beams=4, ignore_eos=True)
    tiny.generate("two", max_tokens=5, ignore_eos=True)
    request.cancel()
    assert {(len(x.tokens), x.finish_reason) for x in request.candidates()} == {(5, "cancelled")}


def test_beams_that_do_not_fit_the_cache_are_refused(tiny_folder):
    model = dunnock.load(tiny_folder, "bytes", cache_mb=0.2)
    model.generate("one", max_tokens=40)
    with pytest.raises(dunnock.DunnockError, match="cache_mb"):
        model.generate("one", max_tokens=40, beams=64)


def test_memory_grows_no_faster_than_the_text(tiny):
    def peak(length):
        tracemalloc.start()
        tiny.generate("one", beams=4, max_tokens=length, ignore_eos=True, dry=0.8)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(800) < 5 * peak(200)
