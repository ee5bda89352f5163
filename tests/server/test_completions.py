"""/v1/completions, through the official client, against the library and transformers."""

import json
import math

import numpy as np
import openai
import pytest
import torch
from openai.types import Completion

import dunnock
from support import models
from support.serving import HTTP, LEGACY_ROUTE, NAME, client_of, refusal, serving

pytestmark = LEGACY_ROUTE
PROMPT = "The ferry"


@pytest.fixture(scope="module")
def complete(url):
    client = client_of(url)

    def complete(prompt=PROMPT, extra=None, **fields):
        fields = {"max_tokens": 24, "seed": 3} | fields
        return client.completions.create(model=NAME, prompt=prompt, extra_body=extra, **fields)

    return complete


def joined(chunks):
    """Streamed choices, put together in the shape of unstreamed ones."""
    choices = {}
    for chunk in chunks:
        for part in chunk.choices:
            part = part.model_dump()
            if (whole := choices.setdefault(part["index"], part)) is part:
                continue
            assert whole["finish_reason"] is None
            for name, values in (part.pop("logprobs") or {}).items():
                whole["logprobs"][name] += values
            whole |= part | {k: whole[k] + part[k] for k in ("text", "steps") if k in part}
    return [choices[index] for index in sorted(choices)]


def untimed(choices):
    choices = [each if isinstance(each, dict) else each.model_dump() for each in choices]
    return [{k: v for k, v in each.items() if k != "timing"} for each in choices]


def test_an_answer_is_the_librarys_in_openais_shape(model, url):
    body = {"model": NAME, "prompt": PROMPT, "max_tokens": 9, "seed": 3}
    answer = Completion.model_validate(HTTP.post(f"{url}/v1/completions", json=body).json())
    (choice,) = answer.choices
    assert choice.text == model.generate(PROMPT, max_tokens=9, seed=3).text
    assert (choice.finish_reason, choice.logprobs, choice.seed) == ("length", None, 3)
    assert set(choice.timing) == {"prefill_seconds", "decode_seconds", "drafted", "accepted"}
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (9, 9)
    assert (answer.usage.total_tokens, answer.model) == (18, NAME)


def test_models(url):
    client = client_of(url)
    assert [each.id for each in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).object == "model"
    for ask in (
        lambda: client.models.retrieve("other"),
        lambda: client.completions.create(model="other", prompt="a"),
    ):
        with pytest.raises(openai.NotFoundError, match=f"{NAME}.*--name") as caught:
            ask()
        assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("prompts", [["a", "bc"], [[97], [98, 99]]])
def test_several_prompts_with_several_choices(model, complete, prompts):
    answer = complete(prompts, n=3)
    expected = [
        each.text
        for offset, prompt in enumerate(prompts)
        for each in model.candidates(prompt, max_tokens=24, seed=3 + offset, samples=3)
    ]
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 6 * 24)


def test_a_drawn_seed_gives_the_text_again_and_a_negative_one_works(complete):
    (first,) = complete(seed=None).choices
    assert complete(seed=first.seed).choices[0].text == first.text
    assert complete(seed=-1).choices[0].seed == 2**64 - 1


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 0},
        {"max_tokens": 400, "n": 3, "logprobs": 2},
        {"prompt": ["a", "bc"], "n": 2, "echo": True, "logprobs": 0},
        {"echo": True, "max_tokens": 0, "logprobs": 1},
        {"stop": ["e", "a"], "n": 4, "logprobs": 1},
        {"extra": {"explain": True, "stop_tokens": list(range(0, 256, 9))}, "n": 3},
        {"extra": {"beams": 3}, "n": 2, "logprobs": 1},
        {"extra": {"rank": "mbr"}, "echo": True},
        {"extra": {"draft": "lookup", "regex": "(ab){9}"}, "logprobs": 1},
    ],
    ids=str,
)
def test_a_stream_adds_up_to_the_whole_answer(complete, fields):
    whole = complete(**fields)
    *chunks, last = complete(**fields, stream=True, stream_options={"include_usage": True})
    assert untimed(joined(chunks)) == untimed(whole.choices)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_the_streams_bytes(url):
    response = HTTP.post(f"{url}/v1/completions", json={"prompt": "a", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    chunks = [json.loads(each.removeprefix("data: ")) for each in events]
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert len(reasons) >= 3
    assert reasons == [None] * (len(reasons) - 1) + ["length"]
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echoed_log_probabilities_are_those_of_transformers(
    model, complete, tiny_reference, max_tokens
):
    ids = models.random_ids(150, 128)
    options = {"max_tokens": max_tokens, "temperature": 0}
    (choice,) = complete(ids, echo=True, logprobs=3, **options).choices
    new = model.generate(ids, **options)
    assert choice.text == bytes(ids).decode() + new.text
    ids += new.tokens
    expected = torch.tensor(models.reference_logits(tiny_reference, ids)).log_softmax(-1).numpy()
    found = choice.logprobs
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.text_offset[:151] == list(range(len(ids)))[:151]
    assert found.tokens[:150] == list(map(chr, ids[:150]))
    for row, token, logprob, top in zip(
        expected[:-1], ids[1:], found.token_logprobs[1:], found.top_logprobs[1:], strict=True
    ):
        assert logprob == pytest.approx(row[token], abs=1e-4)
        best = dict.fromkeys([*np.argsort(-row)[:3], token])
        assert list(top.values()) == pytest.approx(row[list(best)], abs=1e-4)
        assert logprob in top.values()  # a scorer tells a greedy token by equality


def test_a_scorer_finds_one_entry_after_the_prompt_even_if_the_model_stops(complete):
    stops = {"stop_tokens": list(range(256))}
    (choice,) = complete("abc", stops, echo=True, logprobs=1, max_tokens=1).choices
    assert (choice.text, choice.finish_reason, len(choice.logprobs.tokens)) == ("abc", "stop", 4)


def test_a_templates_tokens_take_no_room_in_an_echo(complete):
    extra = {"template": "Q {prompt}:", "regex": "xy"}
    (choice,) = complete("hi", extra, echo=True, logprobs=0).choices
    assert (choice.text, "".join(choice.logprobs.tokens)) == ("hixy", "Q hi:xy")
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("template", "prompt", "offsets"),
    [
        ("ab: {prompt}", "ab", [0, 0, 0, 0, 0, 1]),
        ("a{prompt}a", "aa", [0, 0, 1, 2]),
        ("{id:97}b{prompt}", "ab", [0, 0, 0, 1]),
        ("é{prompt}|{prompt}", "é!", [0, 0, 0, 0, 1, 2, 2, 2, 2]),
    ],
)
def test_an_echo_is_not_placed_where_its_template_has_the_same_text(
    complete, template, prompt, offsets
):
    (choice,) = complete(
        prompt, {"template": template}, echo=True, logprobs=0, max_tokens=0
    ).choices
    assert choice.logprobs.text_offset == offsets


def test_logprobs_may_be_true_as_in_a_chat(complete):
    assert untimed(complete(logprobs=True).choices) == untimed(complete(logprobs=1).choices)


def test_parts_of_a_character(complete):
    (choice,) = complete("ab", {"regex": "é!"}, logprobs=0).choices
    assert choice.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9", "!"]
    assert (choice.text, choice.logprobs.text_offset) == ("é!", [2, 2, 3])


def test_best_of_goes_by_the_mean_log_probability(model, complete):
    options = {"stop_tokens": list(range(0, 256, 7))}
    drawn = model.candidates(PROMPT, max_tokens=24, seed=3, samples=8, **options)
    by_sum = sorted(drawn, key=lambda each: -each.score)
    drawn.sort(key=lambda each: -each.score / (len(each.tokens) + (each.finish_reason == "stop")))
    assert drawn[:3] != by_sum[:3]
    answer = complete(best_of=8, n=3, extra=options)
    assert [each.text for each in answer.choices] == [each.text for each in drawn[:3]]
    assert answer.usage.completion_tokens == sum(len(each.tokens) for each in drawn)
    assert len(complete(best_of=8).choices) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 0.1, "top_k": 0, "dry": 0.8, "repetition_penalty": 1.3},
        {"mirostat": 2, "mirostat_tau": 3},
        {"dynatemp": [0.5, 1.5], "order": ["top_k", "temperature"]},
        {"drugs": {"A": 0.3}, "drugs_shape": [[0, 0], [1, 1]]},
        {"beams": 4, "length_penalty": 1},
        {"rank": "mbr", "utility": "exact", "samples": 5},
        {"grammar": 'root ::= "x" [0-9]+', "heal": True},
        {"overflow": "crop", "max_tokens": 170},
        {"draft": "lookup", "draft_tokens": 3, "ban_tokens": ["a", 98]},
    ],
    ids=str,
)
def test_dunnocks_options_are_extra_fields(model, complete, options):
    (choice,) = complete(extra=options).choices
    assert choice.text == model.generate(PROMPT, **{"max_tokens": 24, "seed": 3} | options).text


def test_logit_bias_takes_ids_and_names(complete):
    assert complete(logit_bias={"55": 100}).choices[0].text == "7" * 24
    assert complete(logit_bias={"z": 100}).choices[0].text == "z" * 24


def test_explain(model, complete):
    (choice,) = complete(extra={"explain": True, "top_k": 2}).choices
    expected = model.generate(PROMPT, max_tokens=24, seed=3, explain=True, top_k=2)
    assert choice.prompt_tokens == list(PROMPT.encode())
    for found, step in zip(choice.steps, expected.steps, strict=True):
        assert found["chosen"] == step.chosen._asdict() | {"bytes": [step.chosen.token]}
        assert [each["removed_by"] for each in found["alternatives"]] == [None] * 2 + ["top_k"] * 3
        assert found["stages"][-1] == {"name": "top_k", "left": 2}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"frequency_penalty": 2},
        {"regex": "[a-c]{6}[0-9]{9}"},
        {"heal": True, "regex": "[a-z]*"},
    ],
)
def test_a_prefill_is_the_start_of_the_answer(model, complete, options):
    whole = model.generate(PROMPT, max_tokens=24, seed=3, **options)
    extra = options | {"prefill": whole.tokens[:8], "explain": True}
    (choice,) = complete(extra=extra, max_tokens=16).choices
    assert [step["chosen"]["token"] for step in choice.steps] == whole.tokens[8:]


def test_the_context(complete, url):
    assert complete("a" * 160, max_tokens=200).usage.completion_tokens == 200
    (choice,) = complete("a" * 158, {"overflow": "stop"}, logprobs=0).choices
    assert (choice.finish_reason, len(choice.logprobs.tokens)) == ("length", 2)
    for fields in (
        *({"prompt": "a" * 161, "overflow": mode} for mode in ("slide", "crop", "stop")),
        {"prompt": ["a", "a" * 161], "stream": True},
        {"prompt": "a" * 161, "heal": True},
        {"prompt": [1] * 160, "prefill": [1]},
    ):
        error = refusal(HTTP.post(f"{url}/v1/completions", json=fields))
        assert error["code"] == "context_length_exceeded"
        assert "161 tokens" in error["message"]
        assert "160" in error["message"]


def test_an_impossible_token_has_a_finite_log_probability(tiny_copy):
    def widen(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = np.concatenate([tensors[name], tensors[name][:4]])

    models.edit_tensors(tiny_copy, widen)
    models.edit_json(tiny_copy / "config.json", vocab_size=260)
    with serving(dunnock.load(tiny_copy, "bytes", threads=1)) as url:
        body = {"prompt": [97, 258, 98], "echo": True, "logprobs": 1, "max_tokens": 1}
        (choice,) = HTTP.post(f"{url}/v1/completions", json=body).json()["choices"]
    first, surplus, *others = choice["logprobs"]["token_logprobs"]
    assert (first, surplus) == (None, -9999)
    assert all(-9999 < each < 0 and math.isfinite(each) for each in others)
